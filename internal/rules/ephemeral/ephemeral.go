// Package ephemeral decides which claim stands behind a pod's generic ephemeral
// volume.
package ephemeral

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/storage/ephemeral"
)

// ClaimName returns the name of the claim for an ephemeral volume of a pod.
func ClaimName(pod *corev1.Pod, volume *corev1.Volume) string {
	return ephemeral.VolumeClaimName(pod, volume)
}

// Missing returns the claim to create for a volume of a pod, or nil if none is
// needed. existing is the claim that has ClaimName, or nil. One that the pod does
// not own is an error: it may hold someone else's data.
func Missing(pod *corev1.Pod, volume *corev1.Volume, existing *corev1.PersistentVolumeClaim) (*corev1.PersistentVolumeClaim, error) {
	switch {
	case volume.Ephemeral == nil || volume.Ephemeral.VolumeClaimTemplate == nil || pod.DeletionTimestamp != nil:
		return nil, nil
	case existing != nil && !metav1.IsControlledBy(existing, pod):
		return nil, fmt.Errorf("claim %s/%s exists but was not created for pod %s, which is not its owner",
			existing.Namespace, existing.Name, pod.Name)
	case existing != nil:
		return nil, nil
	}
	template := volume.Ephemeral.VolumeClaimTemplate.DeepCopy()
	return &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{
			Namespace:       pod.Namespace,
			Name:            ClaimName(pod, volume),
			Labels:          template.Labels,
			Annotations:     template.Annotations,
			OwnerReferences: []metav1.OwnerReference{*metav1.NewControllerRef(pod, corev1.SchemeGroupVersion.WithKind("Pod"))},
		},
		Spec: template.Spec,
	}, nil
}
