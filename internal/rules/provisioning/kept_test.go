package provisioning

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/rules/keep"
)

func TestAKeptDiskIsDeletedOnlyOnceItsVolumeSaysSo(t *testing.T) {
	expire := func(s *scene) { keep.Mark(s.volume, keep.Now) }
	for name, c := range map[string]struct {
		want   VolumeStep
		change func(*scene)
	}{
		"kept":                      {Postpone, func(*scene) {}},
		"past its time":             {Postpone, func(s *scene) { keep.Mark(s.volume, "2000-01-01T00:00:00Z") }},
		"marked as due":             {Delete, expire},
		"the volume is deleted too": {Postpone, func(s *scene) { s.volume.DeletionTimestamp = &metav1.Time{} }},
		"deleted and marked":        {Delete, func(s *scene) { expire(s); s.volume.DeletionTimestamp = &metav1.Time{} }},
		"with no finalizer":         {AddFinalizer, func(s *scene) { s.volume.Finalizers = nil }},
		"its claim exists":          {Hold, func(s *scene) { s.users.Claim, s.source.Spec.VolumeName = s.source, "volume" }},
		"a twin is kept":            {Hold, func(s *scene) { s.users.Twins = append(s.users.Twins, s.volume.DeepCopy()); expire(s) }},
	} {
		s := newScene(func(s *scene) {
			s.volume.Status.Phase = corev1.VolumeReleased
			s.volume.Spec.CSI.Driver, s.volume.Spec.CSI.VolumeAttributes = api.Driver, map[string]string{keep.Parameter: "1h"}
			c.change(s)
		})
		if got, reason := ForVolume(s.volume, s.users); got != c.want {
			t.Errorf("%s: got step %d (%s), want %d", name, got, reason, c.want)
		}
	}
}
