// Package unbound explains a claim that has no volume yet.
package unbound

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/binding"
)

// Claim explains a claim that is not bound, from the step at which the binder rests.
func Claim(w *world.World, claim *corev1.PersistentVolumeClaim, step binding.Step) *report.Finding {
	switch step.Cause {
	case binding.Bound:
		finding := w.ClaimFinding(report.WaitsForBinder, claim, report.RoleClaim,
			"volume %s fits the claim, and the volume controller has not bound them yet", step.Volume.Name)
		finding.At.Volume = w.Volumes[step.Volume.Name]
		return finding.Fix(remedy.CheckController(w, claim))
	case binding.NamedVolumeMissing, binding.LostVolume:
		return namedVolumeMissing(w, claim, step)
	case binding.NamedVolumeMismatched, binding.NamedVolumeTaken:
		return namedVolumeUnfit(w, claim, step)
	case binding.InvalidSelector:
		return w.ClaimFinding(report.NoVolumeFits, claim, report.RoleClaim, "%s", step.Message).Fix(remedy.DropSelector(w, claim))
	case binding.WaitsForConsumer:
		return withNearest(w, waitsForConsumer(w, claim, step))
	case binding.WaitsForProvisioner:
		return withNearest(w, waitsForProvisioner(w, claim, step))
	case binding.ClassMissing:
		ofAClass := world.Because("WaitForFirstConsumer", "WaitForPodScheduled", "ExternalProvisioning")
		if !w.Sees(input.KindClass) && (!w.Offline || w.LastEvent(claim, ofAClass) != nil) {
			return withNearest(w, undetermined(w, claim, report.RoleClass))
		}
	}
	return noFit(w, claim, step)
}

func undetermined(w *world.World, claim *corev1.PersistentVolumeClaim, hidden report.Role) *report.Finding {
	finding := w.ClaimFinding(report.Undetermined, claim, hidden, "the claim is Pending, and its %s cannot be seen", hidden)
	if event := w.LastEvent(claim, func(*corev1.Event) bool { return true }); event != nil {
		finding.Message += fmt.Sprintf("; its last event is %s: %s", event.Reason, event.Message)
	}
	return finding.Fix(report.Fix{Description: "explain it again with storage classes and volumes in view, or ask an administrator to"})
}

func namedVolumeMissing(w *world.World, claim *corev1.PersistentVolumeClaim, step binding.Step) *report.Finding {
	if !w.Sees(input.KindVolume) && !input.Draft(claim) {
		return undetermined(w, claim, report.RoleVolume)
	}
	name := claim.Spec.VolumeName
	finding := w.ClaimFinding(report.VolumeMissing, claim, report.RoleVolume, "%s", step.Message)
	if meant := w.Spelling.Guess(input.Ref{Kind: input.KindVolume, Name: name}, w.Stock.FreeNames); meant != "" {
		finding.Message += "; did you mean " + meant + "?"
		fix := remedy.ChangeClaim(w, claim, "volumeName "+meant, remedy.Set(remedy.VolumeNamePath, meant))
		finding.Fix(fix.Warn("The claim gets whatever " + meant + " holds."))
	}
	return finding.Fix(report.Fix{Description: "create a PersistentVolume named " + name}, dropVolumeName(claim))
}

func dropVolumeName(claim *corev1.PersistentVolumeClaim) report.Fix {
	return report.Fix{
		Description: "if any volume will do, create the claim again with no volumeName",
		Warning:     "The claim will not get the data of " + claim.Spec.VolumeName + ".",
	}
}

func namedVolumeUnfit(w *world.World, claim *corev1.PersistentVolumeClaim, step binding.Step) *report.Finding {
	near := world.Measure(claim, w.Binder.Volume(claim.Spec.VolumeName))
	cause := report.VolumeMismatch
	if step.Cause == binding.NamedVolumeTaken {
		cause = takenCause(claim, near.Volume)
	}
	finding := w.ClaimFinding(cause, claim, report.RoleVolume, "%s", step.Message)
	if cause == report.VolumeMismatch {
		finding.Nearest = []report.Near{near.Describe()}
		finding.Message = "the claim names a volume that does not fit it"
	}
	class := w.Binder.DefaultClass()
	if near.Fails(binding.CheckClass) && storagehelpers.GetPersistentVolumeClass(near.Volume) == "" &&
		class != nil && class.Name == storagehelpers.GetPersistentVolumeClaimClass(claim) {
		finding.Message += `. A claim that leaves storageClassName unset gets the default class; only "" means no class`
	}
	return finding.Fix(remedy.TakeVolume(w, claim, near)...).Fix(dropVolumeName(claim))
}

func takenCause(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) report.Cause {
	if binding.NamesClaim(volume, claim) {
		return report.ReservedForOldClaim
	}
	return report.VolumeTaken
}
