// Package lost explains a claim that no longer has its data.
package lost

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/binding"
)

// Claim explains a claim whose volume is gone, or points elsewhere.
func Claim(w *world.World, claim *corev1.PersistentVolumeClaim, step binding.Step) *report.Finding {
	finding := w.ClaimFinding(report.Lost, claim, report.RoleVolume, "%s", step.Message)
	volume := finding.At.Volume
	switch {
	case volume == nil && claim.Spec.VolumeName != "":
		if !w.Sees(input.KindVolume) {
			finding.Message = fmt.Sprintf("volume %s is gone, or now belongs to another claim", claim.Spec.VolumeName)
		}
		finding.Fix(report.Fix{Description: fmt.Sprintf(
			"if the disk still exists, create a PersistentVolume named %s for it, with no claimRef, and the claim binds again",
			claim.Spec.VolumeName)})
	case volume != nil && binding.NamesClaim(volume, claim):
		finding.Message += ", as happens when a claim is restored from a backup"
		ops := []remedy.Op{remedy.Set(remedy.ClaimUIDPath, claim.UID)}
		if volume.Spec.ClaimRef.UID != "" {
			ops = append([]remedy.Op{remedy.Provided(remedy.ClaimUIDPath, volume.Spec.ClaimRef.UID)}, ops...)
		}
		fix := report.Fix{
			Description: "point the volume at this claim",
			Warning:     "The claim gets whatever the volume holds. Check that it is this claim's data.",
		}
		if !input.Draft(claim) {
			fix.Command = remedy.Patch(w, volume, ops...)
		}
		return finding.Fix(fix)
	}
	return finding.Fix(report.Fix{
		Description: "if the data is gone for good, delete the claim and its pods, so that the workload can start over",
		Warning:     "A new claim starts empty, and this one is the last record of which volume held the data.",
	})
}
