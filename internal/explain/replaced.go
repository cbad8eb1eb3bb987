package explain

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/rules/binding"
)

// freshStart is the annotation by which a user says that a claim need not have its earlier data.
const freshStart = "stowage.local/fresh-start"

// leftBy returns the volumes that earlier claims of a name have left, oldest first.
func (w *world) leftBy(claim key) (left []*corev1.PersistentVolume) {
	for _, pointing := range w.stock.pointing[claim] {
		volume := w.volumes[pointing.Name]
		ref := volume.Spec.ClaimRef
		if ref != nil && !inService(volume) && !draft(volume) && (volume.DeletionTimestamp == nil || kept(volume)) &&
			(ref.UID == "" || binding.IsAbandoned(volume, w.claims[claim])) {
			left = append(left, volume)
		}
	}
	slices.SortFunc(left, byAge)
	return left
}

// earlierVolumes returns the volumes with a replica's data, if its StatefulSet
// has made it a new claim that gets another volume.
func (w *world) earlierVolumes(claim *corev1.PersistentVolumeClaim) []*corev1.PersistentVolume {
	if claim == nil || claim.DeletionTimestamp != nil || draft(claim) || metav1.HasAnnotation(claim.ObjectMeta, freshStart) {
		return nil
	}
	place, step := w.replicaOf(claim), w.steps[binding.KeyOf(claim)]
	onItsWay := slices.Contains([]binding.Cause{binding.Bound, binding.WaitsForProvisioner, binding.WaitsForConsumer}, step.Cause)
	if place == nil || !onItsWay || chosenByHand(claim, place.template) || inherited(claim, w.volumes[claim.Spec.VolumeName]) {
		return nil
	}
	return filter(w.leftBy(binding.KeyOf(claim)), func(volume *corev1.PersistentVolume) bool {
		// A claim that is still Pending may yet take a volume that is reserved for it.
		return volume.Name != claim.Spec.VolumeName && (volume.Spec.ClaimRef.UID != "" || claim.Status.Phase == corev1.ClaimBound)
	})
}

// chosenByHand reports whether a person gave a claim its volume or its source.
func chosenByHand(claim, template *corev1.PersistentVolumeClaim) bool {
	if metav1.HasAnnotation(claim.ObjectMeta, storagehelpers.AnnBindCompleted) &&
		!metav1.HasAnnotation(claim.ObjectMeta, storagehelpers.AnnBoundByController) {
		return true
	}
	return hasSource(claim) && (template == nil || sourceOf(claim) != sourceOf(template))
}

// inherited reports whether a claim has a volume that was provisioned for an earlier claim, as after stowage restore.
func inherited(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) bool {
	return volume != nil && metav1.HasAnnotation(volume.ObjectMeta, storagehelpers.AnnDynamicallyProvisioned) &&
		volume.CreationTimestamp.Before(&claim.CreationTimestamp) && !strings.Contains(volume.Name, string(claim.UID))
}

// replaced returns nil unless a replica has, or is getting, a volume without its earlier data.
func (w *world) replaced(claim *corev1.PersistentVolumeClaim) *Finding {
	earlier := w.earlierVolumes(claim)
	if len(earlier) == 0 {
		return nil
	}
	place := w.replicaOf(claim)
	finding := w.claimFinding(ClaimReplaced, claim, roleVolume,
		"the claim was deleted and StatefulSet %s made a new one, so pod %s does not have its earlier data, which is on %s",
		place.set.Name, place.pod.Name, listOf("volume", namesOf(earlier)))
	for _, volume := range earlier[:min(len(earlier), nearestShown)] {
		finding.fix(w.goBack(finding.at, volume))
	}
	return finding.fix(Fix{Description: "if the fresh start was meant, annotate the claim with " + freshStart + "=true"})
}

// goBack is the fix that gives a replica an earlier volume, and keeps its present one.
func (w *world) goBack(at focus, earlier *corev1.PersistentVolume) Fix {
	if kept(earlier) {
		return w.restore(earlier)
	}
	claim, place := at.claim, w.replicaOf(at.claim)
	fix := Fix{Description: fmt.Sprintf("give pod %s the data of %s again", place.pod.Name, earlier.Name)}
	if operator := w.operatorOf(claim); operator != "" {
		fix.Description += fmt.Sprintf(": pause %s and remove its owner reference from the StatefulSet, then explain again", operator)
		return fix
	}
	handOver := w.reserve(earlier, binding.KeyOf(claim))
	plan := remaking{
		guards:  []op{provided(uidPath, claim.UID), provided(phasePath, claim.Status.Phase)},
		changes: bindTo(claim, earlier),
		pause:   place,
		before:  []string{w.retain(earlier, provided(phasePath, earlier.Status.Phase))},
		between: []string{handOver.Command},
		stop:    w.holders(claim),
	}
	_, adapted := adaptAll(claim, measure(bare(claim), earlier))
	plan.changes = append(plan.changes, adapted...)

	var warnings []string
	if len(plan.stop) > 0 {
		warnings = append(warnings, "This restarts "+listOf("pod", namesOf(plan.stop))+".")
	}
	if at.volume != nil {
		plan.before = append(plan.before, w.retain(at.volume))
		warnings = append(warnings, "What was written since stays on "+at.volume.Name+", which is Released and kept.")
	}
	if policy := earlier.Spec.PersistentVolumeReclaimPolicy; policy != corev1.PersistentVolumeReclaimRetain {
		warnings = append(warnings, fmt.Sprintf("The policy of %s is %s, so its data may already be gone.", earlier.Name, policy))
	}
	fix.Command, fix.Warning = w.remake(claim, plan), strings.Join(append(warnings, asideWarning(place.set)), " ")
	return fix
}

// bare returns a claim as it is before it has a volume.
func bare(claim *corev1.PersistentVolumeClaim) *corev1.PersistentVolumeClaim {
	claim = claim.DeepCopy()
	claim.Spec.VolumeName = ""
	return claim
}

// claimAgain is the fix that creates a missing claim for the volume that it left.
func (w *world) claimAgain(name key, volume *corev1.PersistentVolume) Fix {
	if kept(volume) {
		return w.restore(volume)
	}
	claim := corev1.PersistentVolumeClaim{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: kindClaim},
		ObjectMeta: metav1.ObjectMeta{Namespace: name.Namespace, Name: name.Name},
		Spec: corev1.PersistentVolumeClaimSpec{
			VolumeName:                volume.Name,
			StorageClassName:          new(storagehelpers.GetPersistentVolumeClass(volume)),
			AccessModes:               volume.Spec.AccessModes,
			VolumeMode:                volume.Spec.VolumeMode,
			VolumeAttributesClassName: volume.Spec.VolumeAttributesClassName,
			Resources:                 corev1.VolumeResourceRequirements{Requests: volume.Spec.Capacity},
		},
	}
	fix := w.reserve(volume, name)
	fix.Description = fmt.Sprintf("create claim %s with the data of %s", name.Name, volume.Name)
	fix.Command = inTurn(fix.Command, w.create(encode(claim)))
	return fix
}
