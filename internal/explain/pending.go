package explain

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/rules/binding"
)

// pending explains a claim that is not bound, from the step at which the binder rests.
func (w *world) pending(claim *corev1.PersistentVolumeClaim, step binding.Step) *Finding {
	switch step.Cause {
	case binding.Bound:
		finding := w.claimFinding(WaitsForBinder, claim, roleClaim,
			"volume %s fits the claim, and the volume controller has not bound them yet", step.Volume.Name)
		finding.at.volume = w.volumes[step.Volume.Name]
		return finding.fix(w.checkController())
	case binding.NamedVolumeMissing, binding.LostVolume:
		return w.namedVolumeMissing(claim, step)
	case binding.NamedVolumeMismatched, binding.NamedVolumeTaken:
		return w.namedVolumeUnfit(claim, step)
	case binding.InvalidSelector:
		return w.claimFinding(NoVolumeFits, claim, roleClaim, "%s", step.Message).fix(w.dropSelector(claim))
	case binding.WaitsForConsumer:
		return w.withNearest(w.waitsForConsumer(claim, step))
	case binding.WaitsForProvisioner:
		return w.withNearest(w.waitsForProvisioner(claim, step))
	case binding.ClassMissing:
		ofAClass := because("WaitForFirstConsumer", "WaitForPodScheduled", "ExternalProvisioning")
		if !w.sees(kindClass) && (!w.offline || w.lastEvent(claim, ofAClass) != nil) {
			return w.withNearest(w.undetermined(claim, roleClass))
		}
	}
	return w.noFit(claim, step)
}

func (w *world) undetermined(claim *corev1.PersistentVolumeClaim, hidden Role) *Finding {
	finding := w.claimFinding(Undetermined, claim, hidden, "the claim is Pending, and its %s cannot be seen", hidden)
	if event := w.lastEvent(claim, func(*corev1.Event) bool { return true }); event != nil {
		finding.Message += fmt.Sprintf("; its last event is %s: %s", event.Reason, event.Message)
	}
	return finding.fix(Fix{Description: "explain it again with storage classes and volumes in view, or ask an administrator to"})
}

func (w *world) namedVolumeMissing(claim *corev1.PersistentVolumeClaim, step binding.Step) *Finding {
	if !w.sees(kindVolume) && !draft(claim) {
		return w.undetermined(claim, roleVolume)
	}
	name := claim.Spec.VolumeName
	finding := w.claimFinding(VolumeMissing, claim, roleVolume, "%s", step.Message)
	if meant := w.spelling.guess(Ref{Kind: kindVolume, Name: name}, w.stock.freeNames); meant != "" {
		finding.Message += "; did you mean " + meant + "?"
		fix := w.changeClaim(claim, "volumeName "+meant, set(volumeNamePath, meant))
		finding.fix(fix.warn("The claim gets whatever " + meant + " holds."))
	}
	return finding.fix(Fix{Description: "create a PersistentVolume named " + name}, dropVolumeName(claim))
}

func dropVolumeName(claim *corev1.PersistentVolumeClaim) Fix {
	return Fix{
		Description: "if any volume will do, create the claim again with no volumeName",
		Warning:     "The claim will not get the data of " + claim.Spec.VolumeName + ".",
	}
}

func (w *world) namedVolumeUnfit(claim *corev1.PersistentVolumeClaim, step binding.Step) *Finding {
	near := measure(claim, w.binder.Volume(claim.Spec.VolumeName))
	cause := VolumeMismatch
	if step.Cause == binding.NamedVolumeTaken {
		cause = takenCause(claim, near.volume)
	}
	finding := w.claimFinding(cause, claim, roleVolume, "%s", step.Message)
	if cause == VolumeMismatch {
		finding.Nearest = []Near{near.describe()}
		finding.Message = "the claim names a volume that does not fit it"
	}
	class := w.binder.DefaultClass()
	if near.fails(binding.CheckClass) && storagehelpers.GetPersistentVolumeClass(near.volume) == "" &&
		class != nil && class.Name == storagehelpers.GetPersistentVolumeClaimClass(claim) {
		finding.Message += `. A claim that leaves storageClassName unset gets the default class; only "" means no class`
	}
	return finding.fix(w.takeVolume(claim, near)...).fix(dropVolumeName(claim))
}

func takenCause(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) Cause {
	if binding.NamesClaim(volume, claim) {
		return ReservedForOldClaim
	}
	return VolumeTaken
}
