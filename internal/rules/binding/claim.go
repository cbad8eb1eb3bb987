package binding

import (
	"cmp"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"
)

// ForClaim returns the next step for a claim.
func (s *State) ForClaim(claim *corev1.PersistentVolumeClaim) Step {
	if marked := s.options.Migration.MarkClaim(claim); marked != claim {
		return s.protected(Step{
			Action: SaveClaim, Cause: Marking, Message: "the claim's migration annotation is out of date", Claim: marked,
		})
	}
	var step Step
	switch {
	case bindCompleted(claim):
		step = s.forBoundClaim(claim)
	case claim.Spec.VolumeName != "":
		step = s.forNamingClaim(claim)
	default:
		step = s.forOpenClaim(claim)
	}
	if step.Action == None && s.claimNeedsProtection(claim) {
		step = Step{Action: SaveClaim, Cause: Marking, Message: "the claim lacks its protection finalizer", Claim: claim.DeepCopy()}
	}
	return s.protected(step)
}

func (s *State) forBoundClaim(claim *corev1.PersistentVolumeClaim) Step {
	volume := s.volumes[claim.Spec.VolumeName]
	switch {
	case claim.Spec.VolumeName == "":
		return lost(claim, LostVolume, "the claim was bound but no longer names a volume")
	case volume == nil:
		step := lost(claim, LostVolume, fmt.Sprintf("volume %s, which held the claim's data, is gone", claim.Spec.VolumeName))
		step.NeedsProof = step.Action != None
		return step
	case IsLost(claim, volume):
		step := lost(claim, Misbound, fmt.Sprintf("the claim names volume %s, whose claimRef is %s/%s with UID %q and not this claim",
			volume.Name, volume.Spec.ClaimRef.Namespace, volume.Spec.ClaimRef.Name, volume.Spec.ClaimRef.UID))
		step.NeedsProof = step.Action != None
		return step
	case volume.Spec.ClaimRef == nil:
		if heir := s.heir(volume); heir != nil && heir.UID != claim.UID {
			return promised(claim, volume, heir)
		}
	}
	return bind(claim, volume)
}

// IsLost reports whether a claim that has been bound has lost its volume, which
// is nil if it does not exist.
func IsLost(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) bool {
	return volume == nil || (volume.Spec.ClaimRef != nil && volume.Spec.ClaimRef.UID != claim.UID)
}

func (s *State) forNamingClaim(claim *corev1.PersistentVolumeClaim) Step {
	volume := s.volumes[claim.Spec.VolumeName]
	switch {
	case volume == nil:
		return pending(claim, NamedVolumeMissing, fmt.Sprintf("the claim asks for volume %s, which does not exist", claim.Spec.VolumeName))
	case storagehelpers.IsVolumeBoundToClaim(volume, claim):
		return bind(claim, volume)
	case volume.Spec.ClaimRef != nil:
		return pending(claim, NamedVolumeTaken,
			fmt.Sprintf("the claim asks for volume %s, which %s", volume.Name, describeHolder(claim, volume)))
	}
	if mismatches := Mismatches(claim, volume); len(mismatches) > 0 {
		return pending(claim, NamedVolumeMismatched,
			fmt.Sprintf("the claim asks for volume %s, which %s", volume.Name, joinMismatches(mismatches)))
	}
	if heir := s.heir(volume); heir != nil && heir.UID != claim.UID {
		return promised(claim, volume, heir)
	}
	return bind(claim, volume)
}

func (s *State) forOpenClaim(claim *corev1.PersistentVolumeClaim) Step {
	if _, err := metav1.LabelSelectorAsSelector(claim.Spec.Selector); err != nil {
		return pending(claim, InvalidSelector, fmt.Sprintf("the claim's selector is invalid: %v", err))
	}
	if volume := s.match(claim); volume != nil {
		return bind(claim, volume)
	}
	step := s.provision(claim)
	step.Park = step.Action == None && !s.schedulerChooses(claim)
	return step
}

// match returns the best volume for a claim that names none, or nil.
func (s *State) match(claim *corev1.PersistentVolumeClaim) *corev1.PersistentVolume {
	selector := selectorOf(claim)
	var begun, best *corev1.PersistentVolume
	for volume := range s.reservedFor(claim) {
		switch {
		case !fits(claim, selector, volume):
		case volume.Spec.ClaimRef.UID != "" && pointedByController(volume):
			begun = better(begun, volume)
		default:
			best = better(best, volume)
		}
	}
	if begun != nil || s.schedulerChooses(claim) {
		return cmp.Or(begun, best)
	}
	return better(best, s.free.best(claim, selector))
}

// outranks orders the claims that name one volume.
func outranks(a, b *corev1.PersistentVolumeClaim) bool {
	return cmp.Or(
		trueFirst(a.Status.Phase == corev1.ClaimBound, b.Status.Phase == corev1.ClaimBound),
		trueFirst(bindCompleted(a), bindCompleted(b)),
		a.CreationTimestamp.Compare(b.CreationTimestamp.Time),
		strings.Compare(a.Namespace, b.Namespace),
		strings.Compare(a.Name, b.Name),
	) < 0
}

func promised(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume, heir *corev1.PersistentVolumeClaim) Step {
	message := fmt.Sprintf("the claim asks for volume %s, which goes to claim %s", volume.Name, KeyOf(heir))
	return Step{Cause: NamedVolumeTaken, Message: message, Claim: claim}
}

func pending(claim *corev1.PersistentVolumeClaim, cause Cause, message string) Step {
	return unbound(claim, corev1.ClaimPending, cause, message)
}

func lost(claim *corev1.PersistentVolumeClaim, cause Cause, message string) Step {
	return unbound(claim, corev1.ClaimLost, cause, message)
}

func unbound(claim *corev1.PersistentVolumeClaim, phase corev1.PersistentVolumeClaimPhase, cause Cause, message string) Step {
	status := &claim.Status
	if status.Phase == phase && len(status.AccessModes) == 0 && len(status.Capacity) == 0 &&
		status.CurrentVolumeAttributesClassName == nil {
		return Step{Cause: cause, Message: message, Claim: claim}
	}
	claim = claim.DeepCopy()
	status = &claim.Status
	status.Phase, status.AccessModes, status.Capacity, status.CurrentVolumeAttributesClassName = phase, nil, nil, nil
	return Step{Action: SaveClaimStatus, Cause: cause, Message: message, Claim: claim}
}

func bindCompleted(claim *corev1.PersistentVolumeClaim) bool {
	_, ok := claim.Annotations[storagehelpers.AnnBindCompleted]
	return ok
}

func pointedByController(volume *corev1.PersistentVolume) bool {
	_, ok := volume.Annotations[storagehelpers.AnnBoundByController]
	return ok
}
