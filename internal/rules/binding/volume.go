package binding

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/rules/inspect"
)

// ForVolume returns the next step for a volume.
func (s *State) ForVolume(volume *corev1.PersistentVolume) Step {
	if marked := s.options.Migration.MarkVolume(volume); marked != volume {
		return s.protected(Step{
			Action: SaveVolume, Cause: Marking, Message: "the volume's migration annotation or deletion finalizers are out of date",
			Volume: marked,
		})
	}
	var step Step
	switch ref := volume.Spec.ClaimRef; {
	case ref == nil:
		step = s.forFreeVolume(volume)
	case ref.UID == "":
		step = s.forReservedVolume(volume)
	default:
		step = s.forTakenVolume(volume)
	}
	if step.Action == None && step.Cause != Binding && s.volumeNeedsProtection(volume) {
		step = Step{Action: SaveVolume, Cause: Marking, Message: "the volume lacks its protection finalizer", Volume: volume.DeepCopy()}
	}
	return s.protected(step)
}

func (s *State) forFreeVolume(volume *corev1.PersistentVolume) Step {
	if heir := s.heir(volume); heir != nil {
		return leftToClaim(volume, heir)
	}
	if s.free.stocked[volume.Name] != nil {
		if claim := s.parked.firstFor(volume); claim != nil {
			step := leftToClaim(volume, claim)
			step.Action = Offer
			return step
		}
	}
	return phased(volume, corev1.VolumeAvailable, Available, "the volume is free")
}

func (s *State) forReservedVolume(volume *corev1.PersistentVolume) Step {
	key := referenceOf(volume).Key
	if claim := s.claims[key]; claim != nil && !bindCompleted(claim) && claim.Spec.VolumeName == volume.Name {
		return leftToClaim(volume, claim)
	}
	return phased(volume, corev1.VolumeAvailable, Reserved, "the volume is reserved for claim "+key.String())
}

func (s *State) forTakenVolume(volume *corev1.PersistentVolume) Step {
	claim := s.claims[referenceOf(volume).Key]
	switch {
	case IsAbandoned(volume, claim):
		return release(volume)
	case claim.Spec.VolumeName == volume.Name:
		step := phased(volume, corev1.VolumeBound, Bound, "the volume is bound")
		step.Claim = claim
		return step
	case claim.Spec.VolumeName != "":
		message := fmt.Sprintf("claim %s has gone to volume %s", KeyOf(claim), claim.Spec.VolumeName)
		return Step{Action: SaveVolume, Cause: ClaimWentElsewhere, Message: message, Volume: Freed(volume), Claim: claim}
	case inspect.VolumeMode(claim.Spec.VolumeMode) != inspect.VolumeMode(volume.Spec.VolumeMode):
		message := fmt.Sprintf("volume %s is reserved for claim %s, but %s", volume.Name,
			KeyOf(claim), CheckVolumeMode.describe(claim, volume))
		return Step{Cause: ReservedWrongMode, Message: message, Volume: volume, Claim: claim}
	}
	return Step{Cause: Reserved, Message: "the volume is reserved for claim " + KeyOf(claim).String(), Volume: volume, Claim: claim}
}

// IsAbandoned reports whether a volume is to be released. claim is the one that
// has the name in its claimRef, or nil if there is none.
func IsAbandoned(volume *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) bool {
	ref := volume.Spec.ClaimRef
	switch {
	case ref == nil || ref.UID == "":
		return false
	case claim == nil || claim.UID != ref.UID:
		return true
	}
	// A claim's volumeName never changes once set, so a volume that was made for a
	// claim that has another can never be used.
	_, provisioned := volume.Annotations[storagehelpers.AnnDynamicallyProvisioned]
	return claim.Spec.VolumeName != "" && claim.Spec.VolumeName != volume.Name &&
		provisioned && volume.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete
}

// Freed returns a copy of a volume that no longer belongs to its claim. A
// reservation that the user made stays, without the UID.
func Freed(volume *corev1.PersistentVolume) *corev1.PersistentVolume {
	next := volume.DeepCopy()
	if pointedByController(volume) {
		next.Spec.ClaimRef = nil
		delete(next.Annotations, storagehelpers.AnnBoundByController)
	} else {
		next.Spec.ClaimRef.UID = ""
	}
	return next
}

// leftToClaim spares the write of a phase that the claim's next steps would replace.
func leftToClaim(volume *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) Step {
	return Step{Cause: Binding, Message: "the volume is about to be bound to a claim that waits for it", Volume: volume, Claim: claim}
}

func phased(volume *corev1.PersistentVolume, phase corev1.PersistentVolumePhase, cause Cause, message string) Step {
	if volume.Status.Phase == phase {
		return Step{Cause: cause, Message: message, Volume: volume}
	}
	return Step{Action: SaveVolumeStatus, Cause: cause, Message: message, Volume: inPhase(volume, phase, "")}
}
