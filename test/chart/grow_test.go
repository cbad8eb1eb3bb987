//go:build linux

package chart

import (
	"strings"
	"testing"

	"github.com/stowage/stowage/internal/testkit/testhost"
)

// exerciseAutoGrow needs no kubelet's statistics: the agents here serve none.
func (s *site) exerciseAutoGrow(t *testing.T) {
	claim := testhost.Claim(s.Namespace(t), "filling", "stowage", size)
	claim.Annotations = map[string]string{"stowage.local/grow-at": "20%", "stowage.local/grow-limit": "40Mi"}
	w := s.deploy(t, claim)
	w.write(t, strings.Repeat("x", size/4))
	volume := w.volume()
	s.await(t, volume, "grow", func() bool { return volume.Spec.Capacity.Storage().String() == "40Mi" })
	s.discard(t, w)
}

func TestTheRightToReachKubeletsMustBeAskedFor(t *testing.T) {
	t.Parallel()
	for values, want := range map[string]bool{
		"": false, "autoGrow=null": false, "autoGrow.otherDrivers=true": true, "autoGrow.otherDrivers=true,autoGrow.enabled=false": false,
	} {
		if output, err := template(t, values); err != nil || strings.Contains(output, "[nodes/proxy]") != want {
			t.Errorf("with %q (error %v), want nodes/proxy granted: %t", values, err, want)
		}
	}
}
