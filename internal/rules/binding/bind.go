package binding

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/expansion"
	"github.com/stowage/stowage/internal/rules/protection"
)

// bind returns the first of the four writes of a bind that is still missing. The
// volume comes first: its resourceVersion decides between claims that compete.
func bind(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) Step {
	step := Step{Cause: Binding, Message: "the claim and its volume are being bound", Claim: claim, Volume: volume}
	points := NamesClaim(volume, claim) && volume.Spec.ClaimRef.UID == claim.UID
	switch {
	case !points && released(volume):
		// A provisioner deletes a volume that says Released, whoever it points at.
		step.Action, step.Volume = SaveVolumeStatus, inPhase(volume, corev1.VolumeAvailable, "")
	case !points:
		step.Action, step.Volume = SaveVolume, pointedAt(claim, volume)
	case volume.Status.Phase != corev1.VolumeBound:
		step.Action, step.Volume = SaveVolumeStatus, inPhase(volume, corev1.VolumeBound, "")
	case !bindCompleted(claim):
		step.Action, step.Claim = SaveClaim, completed(claim, volume)
	case claim.Status.Phase != corev1.ClaimBound || !slices.Equal(claim.Status.AccessModes, volume.Spec.AccessModes):
		step.Action, step.Claim = SaveClaimStatus, withBoundStatus(claim, volume)
	default:
		step.Cause, step.Message = Bound, "the claim is bound"
	}
	return step
}

func pointedAt(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) *corev1.PersistentVolume {
	next := volume.DeepCopy()
	if !storagehelpers.IsVolumeBoundToClaim(volume, claim) {
		metav1.SetMetaDataAnnotation(&next.ObjectMeta, storagehelpers.AnnBoundByController, "yes")
	}
	next.Spec.ClaimRef = &corev1.ObjectReference{
		APIVersion: "v1", Kind: "PersistentVolumeClaim",
		Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID, ResourceVersion: claim.ResourceVersion,
	}
	return next
}

func inPhase(volume *corev1.PersistentVolume, phase corev1.PersistentVolumePhase, message string) *corev1.PersistentVolume {
	next := volume.DeepCopy()
	next.Status.Phase, next.Status.Message = phase, message
	return next
}

func completed(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) *corev1.PersistentVolumeClaim {
	next := claim.DeepCopy()
	if claim.Spec.VolumeName == "" {
		next.Spec.VolumeName = volume.Name
		metav1.SetMetaDataAnnotation(&next.ObjectMeta, storagehelpers.AnnBoundByController, "yes")
	}
	metav1.SetMetaDataAnnotation(&next.ObjectMeta, storagehelpers.AnnBindCompleted, "yes")
	return next
}

// withBoundStatus copies the capacity and the attributes class only as the claim
// becomes Bound. From then on they belong to expansion and modification.
func withBoundStatus(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) *corev1.PersistentVolumeClaim {
	next := claim.DeepCopy()
	next.Status.Phase, next.Status.AccessModes = corev1.ClaimBound, slices.Clone(volume.Spec.AccessModes)
	if claim.Status.Phase == corev1.ClaimBound {
		return next
	}
	next.Status.Capacity = volume.Spec.Capacity.DeepCopy()
	if text, ok := volume.Annotations[expansion.PreResizeCapacityAnnotation]; ok {
		// The filesystem has not grown yet. The smaller figure makes the node grow it.
		if size, err := amount.Parse(text); err == nil {
			next.Status.Capacity = corev1.ResourceList{corev1.ResourceStorage: size}
		}
	}
	if name := volume.Spec.VolumeAttributesClassName; claim.Status.Phase != corev1.ClaimLost {
		next.Status.CurrentVolumeAttributesClassName = nil
		if name != nil {
			next.Status.CurrentVolumeAttributesClassName = new(*name)
		}
	}
	return next
}

// protected adds a missing protection finalizer to the object that a step writes.
func (s *State) protected(step Step) Step {
	switch step.Action {
	case SaveClaim, SaveClaimStatus:
		if s.claimNeedsProtection(step.Claim) {
			step.Claim.Finalizers = append(step.Claim.Finalizers, protection.ClaimFinalizer)
		}
	case SaveVolume, SaveVolumeStatus:
		if s.volumeNeedsProtection(step.Volume) {
			step.Volume.Finalizers = append(step.Volume.Finalizers, protection.VolumeFinalizer)
		}
	}
	return step
}

func (s *State) claimNeedsProtection(claim *corev1.PersistentVolumeClaim) bool {
	return s.options.ProtectClaims && protection.For(claim, protection.ClaimFinalizer) == protection.Add
}

func (s *State) volumeNeedsProtection(volume *corev1.PersistentVolume) bool {
	return s.options.ProtectVolumes && protection.For(volume, protection.VolumeFinalizer) == protection.Add
}
