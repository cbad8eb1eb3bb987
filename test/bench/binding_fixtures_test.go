//go:build linux

package bench

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/testkit/must"
)

// modelPair binds a pair through the API server, so that its copies carry the
// defaults, finalizers and managed fields of real objects.
func (a *arena) modelPair() (*corev1.PersistentVolumeClaim, *corev1.PersistentVolume) {
	claim := arenaClaim("model")
	must.Do(a.b, a.Client.Create(a.b.Context(), claim))
	claim, volume, err := fourWrites(a.b.Context(), a.core, claim, a.availableVolumes("model", 1)[0])
	must.Do(a.b, err)
	return claim, volume
}

// clonePair names the volume as a provisioner would.
func clonePair(
	claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume, i int,
) (*corev1.PersistentVolumeClaim, *corev1.PersistentVolume) {
	claim, volume = claim.DeepCopy(), volume.DeepCopy()
	claim.Name, claim.UID = fmt.Sprint("data-", i), uuid.NewUUID()
	volume.Name, volume.UID = "pvc-"+string(claim.UID), uuid.NewUUID()
	claim.Spec.VolumeName, volume.Spec.CSI.VolumeHandle = volume.Name, volume.Name
	volume.Spec.ClaimRef.Name, volume.Spec.ClaimRef.UID = claim.Name, claim.UID
	return claim, volume
}

// seedCrowd adds n Released volumes, and n claims that are too large for any volume,
// all of the class that is being timed.
func (a *arena) seedCrowd(n int) {
	claim, volume := a.modelPair()
	stuck := arenaClaim("stuck")
	stuck.Spec.Resources.Requests = gibibytes(100)
	stuck = must.Value(a.core.PersistentVolumeClaims(stuck.Namespace).Create(a.b.Context(), stuck, metav1.CreateOptions{}))
	a.Seed(a.b, func(yield func(client.Object) bool) {
		for i := range n {
			_, released := clonePair(claim, volume, i)
			released.Status.Phase = corev1.VolumeReleased
			waiting := stuck.DeepCopy()
			waiting.Name, waiting.UID = fmt.Sprint("stuck-", i), ""
			_ = yield(released) && yield(waiting)
		}
	})
}
