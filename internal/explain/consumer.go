package explain

import (
	"cmp"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/rules/binding"
)

// waitsForConsumer explains a claim whose class leaves the choice to the scheduler.
func (w *world) waitsForConsumer(claim *corev1.PersistentVolumeClaim, step binding.Step) *Finding {
	class := w.classes[storagehelpers.GetPersistentVolumeClaimClass(step.Claim)]
	pods := filter(w.activeUsers(claim), func(pod *corev1.Pod) bool { return pod.DeletionTimestamp == nil })
	pod := first(pods, func(pod *corev1.Pod) bool { return pod.Spec.NodeName == "" })
	switch {
	case provisionerOf(class) == "" && len(w.stock.fits(claim)) == 0 && (w.sees(kindVolume) || draft(claim)):
		step.Cause = binding.NoProvisioner
		return w.noFit(claim, step)
	case len(pods) == 0:
		finding := w.claimFinding(WaitsForConsumer, claim, rolePod, "%s", step.Message)
		if w.sees(kindPod) {
			finding.Message += ", and no pod uses this one"
		}
		return finding.fix(
			Fix{Description: "start the workload that uses the claim; until then, Pending is normal"},
			Fix{Description: "bind it now with a throwaway pod, whose node then decides where the volume lives", Command: w.usePod(claim)})
	case pod == nil:
		return w.bypassed(claim, class, pods[0])
	}

	obstacle := w.obstacle(pod)
	if obstacle != nil && obstacle.Object == refOf(claim) {
		return obstacle
	}
	if finding := w.provisionerFailed(claim, class); finding != nil {
		return finding
	}
	fits, rivals := len(w.stock.fits(claim)), w.rivals[binding.KeyOf(claim)]
	if provisionerOf(class) == "" && fits > 0 && rivals >= fits {
		return w.claimFinding(NoVolumeFits, claim, roleVolume,
			"the volumes of class %s are made by hand, and there are too few: %s for %s like this one",
			class.Name, count(fits, "volume"), count(rivals+1, "claim")).fix(addVolume(claim))
	}
	if draft(claim) {
		return w.refusedLater(claim, class)
	}
	finding := w.claimFinding(WaitsForScheduler, claim, rolePod, "%s", step.WithPods([]corev1.Pod{*pod}).Message)
	finding.at.pod = pod
	if verdict := schedulerVerdict(pod); verdict != "" {
		finding.Message += "; the scheduler says: " + verdict
	}
	return finding.fix(Fix{
		Description: "clear what keeps the pod from being scheduled, and the claim follows",
		Command:     w.kubectl("describe", pod),
	})
}

// countRivals notes, for each claim that waits for the scheduler, how many
// earlier ones with a pod ask for the very same.
func (w *world) countRivals() {
	earlier := map[string]int{}
	for _, claim := range oldestFirst(w.claims) {
		name := binding.KeyOf(claim)
		if w.steps[name].Cause == binding.WaitsForConsumer && claim.DeletionTimestamp == nil && len(w.activeUsers(claim)) > 0 {
			w.rivals[name] = earlier[wish(claim)]
			earlier[wish(claim)]++
		}
	}
}

// refusedLater looks ahead to when the scheduler has chosen a node for a manifest's claim.
func (w *world) refusedLater(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) *Finding {
	if len(w.stock.fits(claim)) > 0 {
		return nil
	}
	handed := claim.DeepCopy()
	handed.Annotations = map[string]string{
		storagehelpers.AnnSelectedNode:       "any",
		storagehelpers.AnnStorageProvisioner: provisionerOf(class),
	}
	return cmp.Or(w.refused(claim, handed, class), w.badParameters(claim, class))
}

func (w *world) bypassed(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, pod *corev1.Pod) *Finding {
	node := pod.Spec.NodeName
	finding := w.claimFinding(SchedulerBypassed, claim, rolePod,
		"pod %s sets nodeName, so the scheduler never sees it; class %s waits for the scheduler, so the claim waits for ever",
		pod.Name, class.Name)
	finding.at.pod = pod
	volume := first(w.stock.fits(claim), func(v *corev1.PersistentVolume) bool { return w.nodes[node] != nil && reaches(v)(w.nodes[node]) })
	if volume != nil && !hasSource(claim) {
		finding.fix(w.reserve(volume, binding.KeyOf(claim)))
	} else if provisionerOf(class) != "" && !draft(claim) {
		finding.fix(Fix{
			Description: "do the scheduler's part, and choose node " + node + " for the claim",
			Command:     w.kubectl("annotate", claim, storagehelpers.AnnSelectedNode+"="+node),
		})
	}
	selector := map[string]string{corev1.LabelHostname: node}
	if found := w.nodes[node]; found != nil {
		selector[corev1.LabelHostname] = cmp.Or(found.Labels[corev1.LabelHostname], node)
	}
	for name, value := range pod.Spec.NodeSelector {
		selector[name] = value
	}
	return finding.fix(w.changePod(pod, "a nodeSelector for "+node+" in place of nodeName",
		remove("/spec/nodeName"), set("/spec/nodeSelector", selector)))
}

func schedulerVerdict(pod *corev1.Pod) string {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == corev1.PodScheduled && condition.Status == corev1.ConditionFalse {
			return condition.Message
		}
	}
	return ""
}
