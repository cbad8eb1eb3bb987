package world

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/rules/protection"
)

func (w *World) Holders(claim *corev1.PersistentVolumeClaim) []*corev1.Pod {
	return pick.All(w.Users[binding.KeyOf(claim)], func(pod *corev1.Pod) bool { return protection.Holds(pod, claim) })
}

func SchedulerVerdict(pod *corev1.Pod) string {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == corev1.PodScheduled && condition.Status == corev1.ConditionFalse {
			return condition.Message
		}
	}
	return ""
}

type NodeTest = func(*corev1.Node) bool

func Admits(pod *corev1.Pod) NodeTest {
	selects := locality.Selects(pod)
	return func(node *corev1.Node) bool {
		_, tainted := locality.Untolerated(pod, node)
		return !tainted && selects(node)
	}
}

func Reaches(volume *corev1.PersistentVolume) NodeTest {
	return func(node *corev1.Node) bool { return locality.Reaches(node.Labels, volume) }
}

// Starting reports whether a pod may yet be waiting for its volumes. Its sandbox
// and its containers come only after they are mounted.
func Starting(pod *corev1.Pod) bool {
	containers := slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses)
	return pod.Status.Phase == corev1.PodPending && pod.DeletionTimestamp == nil &&
		!slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
			return c.Type == corev1.PodReadyToStartContainers && c.Status == corev1.ConditionTrue
		}) &&
		!slices.ContainsFunc(containers, func(s corev1.ContainerStatus) bool {
			return s.State.Waiting == nil || !slices.Contains([]string{"ContainerCreating", "PodInitializing"}, s.State.Waiting.Reason)
		})
}
