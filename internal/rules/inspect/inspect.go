// Package inspect answers the questions about claims, volumes and pods that
// several rules ask, so that all of them give one answer.
package inspect

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/rules/amount"
)

// Bound reports whether a claim is Bound and the volume is its own. Anybody can
// write a volume's name into a claim, so only the UID in the volume's claimRef
// gives a claim the right to the data. The volume may be nil.
func Bound(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) bool {
	if volume == nil || claim.Status.Phase != corev1.ClaimBound || claim.Spec.VolumeName != volume.Name {
		return false
	}
	ref := volume.Spec.ClaimRef
	return ref != nil && ref.Namespace == claim.Namespace && ref.UID == claim.UID
}

// WantsMore reports whether a Bound claim requests more than it has.
func WantsMore(claim *corev1.PersistentVolumeClaim) bool {
	return claim.Status.Phase == corev1.ClaimBound &&
		amount.Compare(*claim.Spec.Resources.Requests.Storage(), *claim.Status.Capacity.Storage()) > 0
}

// Provisioner returns the provisioner that the binder has handed a claim to, if it has.
func Provisioner(claim *corev1.PersistentVolumeClaim) (name string, ok bool) {
	name, ok = claim.Annotations[storagehelpers.AnnStorageProvisioner]
	if !ok {
		name, ok = claim.Annotations[storagehelpers.AnnBetaStorageProvisioner]
	}
	return name, ok
}

// VolumeMode gives the mode of a claim or a volume its default.
func VolumeMode(mode *corev1.PersistentVolumeMode) corev1.PersistentVolumeMode {
	return ptr.Deref(mode, corev1.PersistentVolumeFilesystem)
}

// WaitsForConsumer reports whether the scheduler places the claims of a class, which may be nil.
func WaitsForConsumer(class *storagev1.StorageClass) bool {
	return class != nil && ptr.Deref(class.VolumeBindingMode, "") == storagev1.VolumeBindingWaitForFirstConsumer
}

// Finished reports whether a pod's containers have ended for good.
func Finished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// Ended reports whether a pod has finished, or is being deleted and has no container that may still run.
func Ended(pod *corev1.Pod) bool {
	status := &pod.Status
	return Finished(pod) || pod.DeletionTimestamp != nil &&
		!slices.ContainsFunc(slices.Concat(status.InitContainerStatuses, status.ContainerStatuses, status.EphemeralContainerStatuses),
			func(c corev1.ContainerStatus) bool { return c.State.Terminated == nil && c.State.Waiting == nil })
}
