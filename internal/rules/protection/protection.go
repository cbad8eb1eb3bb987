// Package protection decides when the finalizers that keep claims, volumes and
// attributes classes from vanishing while in use are added and removed, and when a claim is marked Unused.
package protection

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/storage/ephemeral"
	"k8s.io/utils/ptr"
)

// The finalizers, under Kubernetes' names.
const (
	ClaimFinalizer           = "kubernetes.io/pvc-protection"
	VolumeFinalizer          = "kubernetes.io/pv-protection"
	AttributesClassFinalizer = "kubernetes.io/vac-protection"
)

// Step is what an object's finalizer needs next.
type Step int

const (
	// Keep means that the finalizer is as it should be.
	Keep Step = iota
	// Add means that the object lives and is unprotected.
	Add
	// RemoveIfUnused means that the object is being deleted, and goes once nothing uses it.
	RemoveIfUnused
)

// For returns the step for one of this package's finalizers on an object.
func For(object metav1.Object, finalizer string) Step {
	deleting, protected := object.GetDeletionTimestamp() != nil, slices.Contains(object.GetFinalizers(), finalizer)
	switch {
	case deleting && protected:
		return RemoveIfUnused
	case !deleting && !protected:
		return Add
	}
	return Keep
}

// VolumeInUse reports whether a volume must outlive its deletion.
func VolumeInUse(volume *corev1.PersistentVolume) bool {
	return volume.Status.Phase == corev1.VolumeBound
}

// ClaimsOf lists the names of the claims that a pod uses, ephemeral ones included.
func ClaimsOf(pod *corev1.Pod) []string {
	var claims []string
	for i := range pod.Spec.Volumes {
		switch volume := &pod.Spec.Volumes[i]; {
		case volume.PersistentVolumeClaim != nil:
			claims = append(claims, volume.PersistentVolumeClaim.ClaimName)
		case volume.Ephemeral != nil:
			claims = append(claims, ephemeral.VolumeClaimName(pod, volume))
		}
	}
	return claims
}

// Holds reports whether a pod keeps a claim from being deleted. A pod that has
// finished still does, until it is deleted itself.
func Holds(pod *corev1.Pod, claim *corev1.PersistentVolumeClaim) bool {
	// A pod deleted in the foreground waits for the claim that it owns, so
	// the claim must not wait for the pod once the node has let that go.
	return pod.Spec.NodeName != "" && names(pod, claim, !shutDown(pod))
}

// names reports whether a claim is one of a pod's volumes. An ephemeral one counts only if asked for.
func names(pod *corev1.Pod, claim *corev1.PersistentVolumeClaim, ephemerals bool) bool {
	return pod.Namespace == claim.Namespace && slices.ContainsFunc(pod.Spec.Volumes, func(volume corev1.Volume) bool {
		if volume.PersistentVolumeClaim != nil {
			return volume.PersistentVolumeClaim.ClaimName == claim.Name
		}
		return ephemerals && volume.Ephemeral != nil &&
			ephemeral.VolumeClaimName(pod, &volume) == claim.Name && ephemeral.VolumeIsForPod(pod, claim) == nil
	})
}

func shutDown(pod *corev1.Pod) bool {
	return pod.DeletionTimestamp != nil && ptr.Deref(pod.DeletionGracePeriodSeconds, 1) == 0
}

// AttributesClassesOfClaim lists the attributes classes that a claim has, wants
// or is changing to.
func AttributesClassesOfClaim(claim *corev1.PersistentVolumeClaim) []string {
	names := []string{ptr.Deref(claim.Spec.VolumeAttributesClassName, ""), ptr.Deref(claim.Status.CurrentVolumeAttributesClassName, "")}
	if change := claim.Status.ModifyVolumeStatus; change != nil {
		names = append(names, change.TargetVolumeAttributesClassName)
	}
	return slices.DeleteFunc(names, func(name string) bool { return name == "" })
}

// AttributesClassesOfVolume lists the attributes class of a volume, if it has one.
func AttributesClassesOfVolume(volume *corev1.PersistentVolume) []string {
	if name := ptr.Deref(volume.Spec.VolumeAttributesClassName, ""); name != "" {
		return []string{name}
	}
	return nil
}
