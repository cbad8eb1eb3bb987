package lost

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/binding"
)

// Replaced returns nil unless a replica has, or is getting, a volume without its earlier data.
func Replaced(w *world.World, claim *corev1.PersistentVolumeClaim) *report.Finding {
	earlier := w.EarlierVolumes(claim)
	if len(earlier) == 0 {
		return nil
	}
	place := w.ReplicaOf(claim)
	finding := w.ClaimFinding(report.ClaimReplaced, claim, report.RoleVolume,
		"the claim was deleted and StatefulSet %s made a new one, so pod %s does not have its earlier data, which is on %s",
		place.Set.Name, place.Pod.Name, prose.List("volume", pick.Names(earlier)))
	for _, volume := range earlier[:min(len(earlier), world.NearestShown)] {
		finding.Fix(goBack(w, finding.At, volume))
	}
	return finding.Fix(report.Fix{Description: "if the fresh start was meant, annotate the claim with " + world.FreshStart + "=true"})
}

// goBack is the fix that gives a replica an earlier volume, and keeps its present one.
func goBack(w *world.World, at report.Focus, earlier *corev1.PersistentVolume) report.Fix {
	if world.Kept(earlier) {
		return remedy.Restore(w, earlier)
	}
	claim, place := at.Claim, w.ReplicaOf(at.Claim)
	fix := report.Fix{Description: fmt.Sprintf("give pod %s the data of %s again", place.Pod.Name, earlier.Name)}
	if operator := w.OperatorOf(claim); operator != "" {
		fix.Description += fmt.Sprintf(": pause %s and remove its owner reference from the StatefulSet, then explain again", operator)
		return fix
	}
	handOver := remedy.Reserve(w, earlier, binding.KeyOf(claim))
	plan := remedy.Remaking{
		Guards:  []remedy.Op{remedy.Provided(remedy.UIDPath, claim.UID), remedy.Provided(remedy.PhasePath, claim.Status.Phase)},
		Changes: remedy.BindTo(claim, earlier),
		Pause:   place,
		Before:  []string{remedy.Retain(w, earlier, remedy.Provided(remedy.PhasePath, earlier.Status.Phase))},
		Between: []string{handOver.Command},
		Stop:    w.Holders(claim),
	}
	_, adapted := remedy.AdaptAll(claim, world.Measure(bare(claim), earlier))
	plan.Changes = append(plan.Changes, adapted...)

	var warnings []string
	if len(plan.Stop) > 0 {
		warnings = append(warnings, "This restarts "+prose.List("pod", pick.Names(plan.Stop))+".")
	}
	if at.Volume != nil {
		plan.Before = append(plan.Before, remedy.Retain(w, at.Volume))
		warnings = append(warnings, "What was written since stays on "+at.Volume.Name+", which is Released and kept.")
	}
	if policy := earlier.Spec.PersistentVolumeReclaimPolicy; policy != corev1.PersistentVolumeReclaimRetain {
		warnings = append(warnings, fmt.Sprintf("The policy of %s is %s, so its data may already be gone.", earlier.Name, policy))
	}
	fix.Command, fix.Warning = remedy.Remake(w, claim, plan), strings.Join(append(warnings, remedy.AsideWarning(place.Set)), " ")
	return fix
}

// bare returns a claim as it is before it has a volume.
func bare(claim *corev1.PersistentVolumeClaim) *corev1.PersistentVolumeClaim {
	claim = claim.DeepCopy()
	claim.Spec.VolumeName = ""
	return claim
}
