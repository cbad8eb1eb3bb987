package explain

import (
	"cmp"
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/protection"
)

// forClaim returns nil for a claim that is in order, or absent.
func (w *world) forClaim(claim *corev1.PersistentVolumeClaim) *Finding {
	if claim == nil {
		return nil
	}
	finding := w.moving(claim)
	step := w.steps[binding.KeyOf(claim)]
	// A dump, or a user's permissions, may leave out the volume of a sound claim.
	unknown := step.Cause == binding.LostVolume && claim.Spec.VolumeName != "" && (!w.sees(kindVolume) || w.offline)
	gone := step.Cause == binding.Misbound || step.Cause == binding.LostVolume && !unknown
	switch {
	case finding != nil:
	case claim.DeletionTimestamp != nil:
		finding = w.terminatingClaim(claim)
	case gone, claim.Status.Phase == corev1.ClaimLost && step.Cause != binding.Bound:
		finding = w.lost(claim, step)
	case len(w.earlierVolumes(claim)) > 0:
		finding = w.replaced(claim)
	case claim.Status.Phase == corev1.ClaimBound:
		return cmp.Or(w.changing(claim), w.moved(claim))
	default:
		finding = w.pending(claim, step)
	}
	if finding != nil {
		finding.Waiting = namesOf(filter(w.activeUsers(claim), starting))
	}
	return finding
}

func (w *world) lost(claim *corev1.PersistentVolumeClaim, step binding.Step) *Finding {
	finding := w.claimFinding(Lost, claim, roleVolume, "%s", step.Message)
	volume := finding.at.volume
	switch {
	case volume == nil && claim.Spec.VolumeName != "":
		if !w.sees(kindVolume) {
			finding.Message = fmt.Sprintf("volume %s is gone, or now belongs to another claim", claim.Spec.VolumeName)
		}
		finding.fix(Fix{Description: fmt.Sprintf(
			"if the disk still exists, create a PersistentVolume named %s for it, with no claimRef, and the claim binds again",
			claim.Spec.VolumeName)})
	case volume != nil && binding.NamesClaim(volume, claim):
		finding.Message += ", as happens when a claim is restored from a backup"
		ops := []op{set(claimUIDPath, claim.UID)}
		if volume.Spec.ClaimRef.UID != "" {
			ops = append([]op{provided(claimUIDPath, volume.Spec.ClaimRef.UID)}, ops...)
		}
		fix := Fix{
			Description: "point the volume at this claim",
			Warning:     "The claim gets whatever the volume holds. Check that it is this claim's data.",
		}
		if !draft(claim) {
			fix.Command = w.patch(volume, ops...)
		}
		return finding.fix(fix)
	}
	return finding.fix(Fix{
		Description: "if the data is gone for good, delete the claim and its pods, so that the workload can start over",
		Warning:     "A new claim starts empty, and this one is the last record of which volume held the data.",
	})
}

func (w *world) holders(claim *corev1.PersistentVolumeClaim) []*corev1.Pod {
	return filter(w.users[binding.KeyOf(claim)], func(pod *corev1.Pod) bool { return protection.Holds(pod, claim) })
}
