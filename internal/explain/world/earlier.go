package world

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/rules/binding"
)

// FreshStart is the annotation by which a user says that a claim need not have its earlier data.
const FreshStart = "stowage.local/fresh-start"

// LeftBy returns the volumes that earlier claims of a name have left, oldest first.
func (w *World) LeftBy(claim input.Key) (left []*corev1.PersistentVolume) {
	for _, pointing := range w.Stock.Pointing[claim] {
		volume := w.Volumes[pointing.Name]
		ref := volume.Spec.ClaimRef
		if ref != nil && !InService(volume) && !input.Draft(volume) && (volume.DeletionTimestamp == nil || Kept(volume)) &&
			(ref.UID == "" || binding.IsAbandoned(volume, w.Claims[claim])) {
			left = append(left, volume)
		}
	}
	slices.SortFunc(left, pick.ByAge)
	return left
}

// EarlierVolumes returns the volumes with a replica's data, if its StatefulSet
// has made it a new claim that gets another volume.
func (w *World) EarlierVolumes(claim *corev1.PersistentVolumeClaim) []*corev1.PersistentVolume {
	if claim == nil || claim.DeletionTimestamp != nil || input.Draft(claim) || metav1.HasAnnotation(claim.ObjectMeta, FreshStart) {
		return nil
	}
	place, step := w.ReplicaOf(claim), w.Steps[binding.KeyOf(claim)]
	onItsWay := slices.Contains([]binding.Cause{binding.Bound, binding.WaitsForProvisioner, binding.WaitsForConsumer}, step.Cause)
	if place == nil || !onItsWay || chosenByHand(claim, place.Template) || inherited(claim, w.Volumes[claim.Spec.VolumeName]) {
		return nil
	}
	return pick.All(w.LeftBy(binding.KeyOf(claim)), func(volume *corev1.PersistentVolume) bool {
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
	return HasSource(claim) && (template == nil || sourceOf(claim) != sourceOf(template))
}

// inherited reports whether a claim has a volume that was provisioned for an earlier claim, as after stowage restore.
func inherited(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) bool {
	return volume != nil && metav1.HasAnnotation(volume.ObjectMeta, storagehelpers.AnnDynamicallyProvisioned) &&
		volume.CreationTimestamp.Before(&claim.CreationTimestamp) && !strings.Contains(volume.Name, string(claim.UID))
}

// HeirOf returns the claim that lacks its earlier data, if that is on this volume.
func (w *World) HeirOf(volume *corev1.PersistentVolume) *corev1.PersistentVolumeClaim {
	ref := volume.Spec.ClaimRef
	if ref == nil || InService(volume) {
		return nil
	}
	claim := w.Claim(ref.Namespace, ref.Name)
	if !slices.Contains(w.EarlierVolumes(claim), volume) {
		return nil
	}
	return claim
}
