package controller

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/controller/kit/contain"
	"github.com/stowage/stowage/internal/rules/locality"
)

// cacheOptions also returns what to call, if anything, when a driver has said which node it serves.
func cacheOptions(options Options) (_ cache.Options, narrow func(driver string, node *locality.Node)) {
	settings := cache.Options{DefaultTransform: new(sharer).lean, NewInformer: contain.NewInformer}
	node := options.CSI.NodeName
	if node == "" || len(options.enabled()) > 0 {
		return settings, nil
	}
	// One of these runs on every node, and each must not pay for all the others.
	own := cache.ByObject{Field: fields.OneTermEqualSelector("metadata.name", node)}
	settings.ByObject = map[client.Object]cache.ByObject{&corev1.Node{}: own, &storagev1.CSINode{}: own}
	if len(options.CSI.Addresses) != 1 {
		return settings, nil
	}
	narrowed := newNarrowing(options.Migration)
	settings.NewInformer = narrowed.newInformer
	return settings, narrowed.serve
}

// lean drops, before an object enters the cache, what no reconciler reads. Claims
// and volumes must stay whole but for their managed fields, because package write
// may send them back whole.
func (s *sharer) lean(object any) (any, error) {
	if object, ok := object.(metav1.Object); ok {
		object.SetManagedFields(nil)
	}
	switch object := object.(type) {
	case *corev1.PersistentVolumeClaim:
		s.claim(object)
	case *corev1.PersistentVolume:
		s.volume(object)
	case *corev1.Pod:
		leanPod(object)
	case *corev1.Node:
		object.Status = corev1.NodeStatus{
			Conditions:      object.Status.Conditions,
			VolumesInUse:    object.Status.VolumesInUse,
			VolumesAttached: object.Status.VolumesAttached,
		}
	}
	return object, nil
}

// leanPod keeps where a pod runs, its storage, and whether it may still be running.
func leanPod(pod *corev1.Pod) {
	pod.Labels, pod.Annotations = nil, nil
	volumes := slices.DeleteFunc(pod.Spec.Volumes, func(v corev1.Volume) bool {
		return v.Projected != nil || v.Secret != nil || v.ConfigMap != nil || v.DownwardAPI != nil || v.EmptyDir != nil
	})
	pod.Spec = corev1.PodSpec{NodeName: pod.Spec.NodeName, Volumes: append([]corev1.Volume(nil), volumes...)}
	pod.Status = corev1.PodStatus{
		Phase:                      pod.Status.Phase,
		InitContainerStatuses:      leanStatuses(pod.Status.InitContainerStatuses),
		ContainerStatuses:          leanStatuses(pod.Status.ContainerStatuses),
		EphemeralContainerStatuses: leanStatuses(pod.Status.EphemeralContainerStatuses),
	}
}

func leanStatuses(statuses []corev1.ContainerStatus) []corev1.ContainerStatus {
	for i, status := range statuses {
		statuses[i] = corev1.ContainerStatus{Name: status.Name, State: status.State}
	}
	return statuses
}
