package provisioning

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"
)

func TestAnEmptyClaimYieldsToACopyOnceAndNotForEver(t *testing.T) {
	for name, c := range map[string]struct {
		selected, volume string
		older, waited    time.Duration
		sentBack         bool
		want             CompanionStep
	}{
		"the scheduler may be about to select it": {want: AwaitCopy},
		"it has no pod":                {waited: selectionSpan, want: Proceed},
		"its node has yet to take it":  {selected: "a", waited: selectionSpan, want: AwaitCopy},
		"its node is down":             {selected: "a", waited: takeOverSpan, want: Proceed},
		"its node took it":             {selected: "b", older: time.Hour, want: SendBack},
		"its node has filled it":       {selected: "b", volume: "made", want: SendBack},
		"it was filled long ago":       {selected: "b", volume: "made", older: time.Hour, want: Proceed},
		"the scheduler chose us again": {selected: "b", sentBack: true, want: Proceed},
	} {
		s := newScene(perNode)
		s.claim.CreationTimestamp = metav1.Now()
		other := s.claim.DeepCopy()
		other.Annotations[storagehelpers.AnnSelectedNode], other.Spec.VolumeName = c.selected, c.volume
		other.CreationTimestamp.Time = other.CreationTimestamp.Add(-c.older)
		got := s.p.ForCompanion(s.claim, []*corev1.PersistentVolumeClaim{other}, c.waited, c.sentBack)
		if got != c.want {
			t.Errorf("%s: got step %d, want %d", name, got, c.want)
		}
	}
}
