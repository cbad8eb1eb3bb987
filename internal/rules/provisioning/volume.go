package provisioning

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/rules/keep"
)

// Owns reports whether deleting a volume's disk is this provisioner's job.
func (p Provisioner) Owns(volume *corev1.PersistentVolume) bool {
	by, provisioned := volume.Annotations[storagehelpers.AnnDynamicallyProvisioned]
	driver, _ := p.Migration.VolumeDriver(volume)
	switch {
	case driver != p.Driver || !p.Home.Has(volume):
		return false
	case volume.Annotations[storagehelpers.AnnMigratedTo] == p.Driver:
		return true
	case provisioned:
		return p.Serves(by)
	default:
		return volume.Spec.CSI != nil
	}
}

// VolumeStep is what a provisioner does next about a volume.
type VolumeStep int

const (
	// Keep means that there is nothing to do.
	Keep VolumeStep = iota
	// AddFinalizer makes the volume object outlast its disk.
	AddFinalizer
	// RemoveFinalizer lets the volume object go, and leaves the disk.
	RemoveFinalizer
	// Hold means that the disk is due for deletion but in use.
	Hold
	// Delete means that the disk should be deleted, and then the volume.
	Delete
	// Postpone means that the disk is kept for a time, which package keep decides.
	Postpone
)

// Users is what may still depend on a volume's disk.
type Users struct {
	// Claim is the claim of the name in the volume's claimRef, if there is one.
	Claim *corev1.PersistentVolumeClaim
	// Nodes are those with a VolumeAttachment for the volume.
	Nodes []string
	// Twins are the other volumes that name the same disk.
	Twins []*corev1.PersistentVolume
}

// ForVolume returns the next step for a volume that the provisioner owns, and its reason.
func ForVolume(volume *corev1.PersistentVolume, users Users) (VolumeStep, string) {
	policy, phase, ref := volume.Spec.PersistentVolumeReclaimPolicy, volume.Status.Phase, volume.Spec.ClaimRef
	guarded, deleting := slices.Contains(volume.Finalizers, VolumeFinalizer), volume.DeletionTimestamp != nil
	claimed := ref != nil && ref.UID != ""
	twin := slices.IndexFunc(users.Twins, func(v *corev1.PersistentVolume) bool { return !due(v) || keep.Of(v).Kept })
	kept := keep.Of(volume)
	switch {
	case policy != corev1.PersistentVolumeReclaimDelete && guarded:
		return RemoveFinalizer, fmt.Sprintf("the reclaim policy is %s, so the disk outlives the volume", policy)
	case policy != corev1.PersistentVolumeReclaimDelete:
		return Keep, fmt.Sprintf("the reclaim policy is %s", policy)
	case deleting && !guarded:
		return Keep, "the volume is being deleted without the provisioner's finalizer, so its disk stays"
	case deleting && !claimed:
		return RemoveFinalizer, "no claim released the volume, so its disk stays"
	case (phase == corev1.VolumeBound || kept.Kept) && !guarded:
		return AddFinalizer, "the disk must be deleted before the volume"
	case !due(volume):
		return Keep, "the volume's claim has not released it"
	case stillWants(users.Claim, volume):
		return Hold, fmt.Sprintf("the claim %s/%s still exists", ref.Namespace, ref.Name)
	case kept.Kept:
		return Postpone, "the volume's class keeps its data " + kept.Phrase()
	case len(users.Nodes) > 0:
		return Hold, fmt.Sprintf("the volume is still attached to node %s", users.Nodes[0])
	case twin >= 0:
		return Hold, fmt.Sprintf("the volume %s uses the same disk: set this volume's reclaim policy to Retain and delete it",
			users.Twins[twin].Name)
	default:
		return Delete, "the volume is released and its reclaim policy is Delete, so its driver must delete the disk"
	}
}

// stillWants reports whether the claim that a volume is reserved for exists, and has no other volume.
func stillWants(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) bool {
	if claim == nil || claim.UID != volume.Spec.ClaimRef.UID {
		return false
	}
	return claim.Spec.VolumeName == "" || claim.Spec.VolumeName == volume.Name
}

// due does not trust the phase alone: it lags behind an administrator who clears the claimRef to
// use the volume again.
func due(volume *corev1.PersistentVolume) bool {
	return volume.Status.Phase == corev1.VolumeReleased && volume.Spec.ClaimRef != nil && volume.Spec.ClaimRef.UID != "" &&
		volume.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete
}

// Spare reports whether a new disk that got no volume may be deleted. users are the volumes that
// name the disk, and namesake is the volume that has the name meant for it, or nil.
func (p Provisioner) Spare(handle string, users []*corev1.PersistentVolume, namesake *corev1.PersistentVolume) bool {
	switch {
	case handle == "" || len(users) > 0:
		return false
	case namesake == nil || !p.Home.MayHave(namesake):
		return true
	}
	// Only a volume that is certainly another disk makes this one spare.
	return namesake.Spec.CSI != nil && namesake.Spec.CSI.VolumeHandle != handle
}
