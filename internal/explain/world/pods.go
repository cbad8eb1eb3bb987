package world

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/rules/podvolumes"
	"github.com/stowage/stowage/internal/rules/protection"
)

// Holders returns the pods that keep a deleted claim from going.
func (w *World) Holders(claim *corev1.PersistentVolumeClaim) []*corev1.Pod {
	return pick.All(w.Users[binding.KeyOf(claim)], func(pod *corev1.Pod) bool { return protection.Holds(pod, claim) })
}

// SchedulerVerdict returns why the scheduler has turned a pod down, or "".
func SchedulerVerdict(pod *corev1.Pod) string {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == corev1.PodScheduled && condition.Status == corev1.ConditionFalse {
			return condition.Message
		}
	}
	return ""
}

type NodeTest = func(*corev1.Node) bool

// Admits tests a pod's selectors and tolerations.
func Admits(pod *corev1.Pod) NodeTest {
	selects := locality.Selects(pod)
	return func(node *corev1.Node) bool {
		_, tainted := locality.Untolerated(pod, node)
		return !tainted && selects(node)
	}
}

// Reaches tests a volume's node affinity.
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

// Mounters returns the active users of a claim that have a node, oldest first.
func (w *World) Mounters(claim *corev1.PersistentVolumeClaim) []*corev1.Pod {
	return pick.All(w.ActiveUsers(claim), func(pod *corev1.Pod) bool { return pod.Spec.NodeName != "" })
}

// Quoted returns the claim of a pod that a node's message is about, or nil.
func (w *World) Quoted(pod *corev1.Pod, message string) *corev1.PersistentVolumeClaim {
	for i, volume := range pod.Spec.Volumes {
		claim := w.Claim(pod.Namespace, podvolumes.ClaimName(pod, &pod.Spec.Volumes[i]))
		if claim == nil {
			continue
		}
		for _, name := range []string{claim.Spec.VolumeName, volume.Name, claim.Name} {
			for _, form := range []string{`"%s"`, "volume %s:", "/%s/mount", "unmounted volumes=[%s"} {
				if name != "" && strings.Contains(message, fmt.Sprintf(form, name)) {
					return claim
				}
			}
		}
	}
	return nil
}

// Blamed returns the chain from a pod through the claim that a message is about, or with no message its only claim.
func (w *World) Blamed(pod *corev1.Pod, message string) report.Focus {
	claim := w.Quoted(pod, message)
	if names := protection.ClaimsOf(pod); message == "" && len(names) == 1 {
		claim = w.Claim(pod.Namespace, names[0])
	}
	at := w.Around(claim)
	at.Pod = pod
	return at
}
