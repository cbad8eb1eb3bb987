package expansion

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/migration"
)

// ResizerAnnotation on a claim names the driver whose resizer grows its migrated volume.
const ResizerAnnotation = "volume.kubernetes.io/storage-resizer"

// Handoff is how a claim is left to the resizer of its driver.
type Handoff struct {
	// Resizer, if set, is the value that the claim's ResizerAnnotation needs.
	Resizer string
	// Waiting, if set, tells the user whom the claim waits for.
	Waiting string
}

// HandOff decides for a claim and its volume, which is nil if it is missing.
// drives reports whether a driver's resizer is at hand, and so speaks for itself.
func HandOff(
	claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume, plugins migration.Plugins, drives func(driver string) bool,
) (Handoff, error) {
	switch {
	case claim.Status.Phase != corev1.ClaimBound, !inspect.WantsMore(claim) && (volume == nil || !HalfGrown(volume, plugins)):
		return Handoff{}, nil
	case volume == nil:
		return Handoff{}, fmt.Errorf("volume %s does not exist", claim.Spec.VolumeName)
	case !inspect.Bound(claim, volume):
		return Handoff{}, fmt.Errorf("volume %s is not bound to it", volume.Name)
	}
	switch driver, migrated := plugins.VolumeDriver(volume); {
	case migrated:
		return Handoff{
			Resizer: driver, Waiting: fmt.Sprintf("the volume is migrated to CSI; waiting for the resizer of %s to expand it", driver),
		}, nil
	case !drives(driver):
		return Handoff{Waiting: "waiting for an external resizer to expand the volume"}, nil
	}
	return Handoff{}, nil
}

// HalfGrown reports whether a migrated volume was left in the middle of an expansion,
// which its resizer has to finish even if the claim asks for no more.
func HalfGrown(volume *corev1.PersistentVolume, plugins migration.Plugins) bool {
	if !metav1.HasAnnotation(volume.ObjectMeta, PreResizeCapacityAnnotation) {
		return false
	}
	_, migrated := plugins.VolumeDriver(volume)
	return migrated
}
