package unbound

import (
	"cmp"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/placement"
	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/binding"
)

// waitsForConsumer explains a claim whose class leaves the choice to the scheduler.
func waitsForConsumer(w *world.World, claim *corev1.PersistentVolumeClaim, step binding.Step) *report.Finding {
	class := w.Classes[storagehelpers.GetPersistentVolumeClaimClass(step.Claim)]
	pods := pick.All(w.ActiveUsers(claim), func(pod *corev1.Pod) bool { return pod.DeletionTimestamp == nil })
	pod := pick.First(pods, func(pod *corev1.Pod) bool { return pod.Spec.NodeName == "" })
	switch {
	case world.ProvisionerOf(class) == "" && len(w.Stock.Fits(claim)) == 0 && (w.Sees(input.KindVolume) || input.Draft(claim)):
		step.Cause = binding.NoProvisioner
		return noFit(w, claim, step)
	case len(pods) == 0:
		finding := w.ClaimFinding(report.WaitsForConsumer, claim, report.RolePod, "%s", step.Message)
		if w.Sees(input.KindPod) {
			finding.Message += ", and no pod uses this one"
		}
		return finding.Fix(
			report.Fix{Description: "start the workload that uses the claim; until then, Pending is normal"},
			report.Fix{Description: "bind it now with a throwaway pod, whose node then decides where the volume lives",
				Command: remedy.UsePod(w, claim)})
	case pod == nil:
		return bypassed(w, claim, class, pods[0])
	}

	// A driver reports no room for a class that it refuses, so the claim never gets as far as an error.
	if finding := misfit(w, claim, class, ""); finding != nil && len(w.Stock.Fits(claim)) == 0 {
		return finding
	}
	obstacle := placement.Obstacle(w, pod)
	if obstacle != nil && obstacle.Object == input.RefOf(claim) {
		return obstacle
	}
	if finding := provisionerFailed(w, claim, class); finding != nil {
		return finding
	}
	fits, rivals := len(w.Stock.Fits(claim)), w.Rivals[binding.KeyOf(claim)]
	if world.ProvisionerOf(class) == "" && fits > 0 && rivals >= fits {
		return w.ClaimFinding(report.NoVolumeFits, claim, report.RoleVolume,
			"the volumes of class %s are made by hand, and there are too few: %s for %s like this one",
			class.Name, prose.Count(fits, "volume"), prose.Count(rivals+1, "claim")).Fix(addVolume(claim))
	}
	if input.Draft(claim) {
		return refusedLater(w, claim, class)
	}
	finding := w.ClaimFinding(report.WaitsForScheduler, claim, report.RolePod, "%s", step.WithPods([]corev1.Pod{*pod}).Message)
	finding.At.Pod = pod
	if verdict := world.SchedulerVerdict(pod); verdict != "" {
		finding.Message += "; the scheduler says: " + verdict
	}
	return finding.Fix(report.Fix{
		Description: "clear what keeps the pod from being scheduled, and the claim follows",
		Command:     remedy.Kubectl(w, "describe", pod),
	})
}

// refusedLater looks ahead to when the scheduler has chosen a node for a manifest's claim.
func refusedLater(w *world.World, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) *report.Finding {
	if len(w.Stock.Fits(claim)) > 0 {
		return nil
	}
	handed := claim.DeepCopy()
	handed.Annotations = map[string]string{
		storagehelpers.AnnSelectedNode:       "any",
		storagehelpers.AnnStorageProvisioner: world.ProvisionerOf(class),
	}
	return cmp.Or(populated(w, claim), refused(w, claim, handed, class), badParameters(w, claim, class))
}

func bypassed(w *world.World, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, pod *corev1.Pod) *report.Finding {
	node := pod.Spec.NodeName
	finding := w.ClaimFinding(report.SchedulerBypassed, claim, report.RolePod,
		"pod %s sets nodeName, so the scheduler never sees it; class %s waits for the scheduler, so the claim waits for ever",
		pod.Name, class.Name)
	finding.At.Pod = pod
	volume := pick.First(w.Stock.Fits(claim),
		func(v *corev1.PersistentVolume) bool { return w.Nodes[node] != nil && world.Reaches(v)(w.Nodes[node]) })
	if volume != nil && !world.HasSource(claim) {
		finding.Fix(remedy.Reserve(w, volume, binding.KeyOf(claim)))
	} else if world.ProvisionerOf(class) != "" && !input.Draft(claim) {
		finding.Fix(report.Fix{
			Description: "do the scheduler's part, and choose node " + node + " for the claim",
			Command:     remedy.Kubectl(w, "annotate", claim, storagehelpers.AnnSelectedNode+"="+node),
		})
	}
	selector := map[string]string{corev1.LabelHostname: node}
	if found := w.Nodes[node]; found != nil {
		selector[corev1.LabelHostname] = cmp.Or(found.Labels[corev1.LabelHostname], node)
	}
	for name, value := range pod.Spec.NodeSelector {
		selector[name] = value
	}
	return finding.Fix(remedy.ChangePod(w, pod, "a nodeSelector for "+node+" in place of nodeName",
		remedy.Remove("/spec/nodeName"), remedy.Set("/spec/nodeSelector", selector)))
}
