// Package setclaims says which claims a StatefulSet's pods use.
package setclaims

import (
	"fmt"
	"iter"
	"maps"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
)

// Of yields each replica's claims as the StatefulSet controller would create them. That controller adopts them by name.
func Of(set *appsv1.StatefulSet) iter.Seq[*corev1.PersistentVolumeClaim] {
	first := int64(ptr.Deref(set.Spec.Ordinals, appsv1.StatefulSetOrdinals{}).Start)
	selected := ptr.Deref(set.Spec.Selector, metav1.LabelSelector{}).MatchLabels
	return func(yield func(*corev1.PersistentVolumeClaim) bool) {
		if len(set.Spec.VolumeClaimTemplates) == 0 {
			return
		}
		for replica := range int64(ptr.Deref(set.Spec.Replicas, 1)) {
			for i := range set.Spec.VolumeClaimTemplates {
				template := set.Spec.VolumeClaimTemplates[i].DeepCopy()
				claim := &corev1.PersistentVolumeClaim{Spec: template.Spec, ObjectMeta: metav1.ObjectMeta{
					Namespace: set.Namespace, Name: fmt.Sprintf("%s-%s-%d", template.Name, set.Name, first+replica),
					Labels: map[string]string{}, Annotations: template.Annotations, Finalizers: template.Finalizers,
				}}
				maps.Copy(claim.Labels, template.Labels)
				maps.Copy(claim.Labels, selected)
				if !yield(claim) {
					return
				}
			}
		}
	}
}
