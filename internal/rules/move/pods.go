package move

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/protection"
	"github.com/stowage/stowage/internal/rules/restore"
)

// PodsOf returns the pods that use a claim or wait to.
func (w *World) PodsOf(claim string) (pods []corev1.Pod) {
	for i := range w.Pods {
		if pod := &w.Pods[i]; !inspect.Finished(pod) && slices.Contains(protection.ClaimsOf(pod), claim) {
			pods = append(pods, *pod)
		}
	}
	return pods
}

// Users returns those of a claim's pods that have a node, and so may have its volume.
func (w *World) Users(claim string) []corev1.Pod {
	return only(w.PodsOf(claim), func(pod *corev1.Pod) bool { return pod.Spec.NodeName != "" })
}

// Beside returns the other claims of a claim's pods. An ephemeral one is left out: the next pod gets its own.
func (w *World) Beside(claim string) (names []string) {
	for _, pod := range w.PodsOf(claim) {
		for _, volume := range pod.Spec.Volumes {
			if source := volume.PersistentVolumeClaim; source != nil && source.ClaimName != claim {
				names = append(names, source.ClaimName)
			}
		}
	}
	return names
}

// Group returns, in order, a claim and those that must leave its node with it, because pods tie them together.
func (w *World) Group(claim string) []string {
	group, node := []string{claim}, w.NodeOf(claim)
	for i := 0; i < len(group) && node != ""; i++ {
		for _, other := range w.Beside(group[i]) {
			if w.NodeOf(other) == node && !slices.Contains(group, other) {
				group = append(group, other)
			}
		}
	}
	slices.Sort(group)
	return group
}

// VolumeOf returns the PV that a claim owns, or nil.
func (w *World) VolumeOf(name string) *corev1.PersistentVolume {
	if claim := w.Claims[name]; claim != nil && heldBy(w.Volumes[claim.Spec.VolumeName], claim.UID) {
		return w.Volumes[claim.Spec.VolumeName]
	}
	return nil
}

// NodeOf returns the node of a claim's volume, if that is one of the local driver, or "".
func (w *World) NodeOf(claim string) string {
	if volume := w.VolumeOf(claim); volume != nil {
		return restore.NodeOf(volume)
	}
	return ""
}

// checkRestart says why evicting the pods would be more than a restart.
func checkRestart(pods []corev1.Pod, force bool) error {
	for i := range pods {
		pod := &pods[i]
		switch owner := metav1.GetControllerOf(pod); {
		case pod.DeletionTimestamp != nil:
		case pod.Annotations[corev1.MirrorPodAnnotationKey] != "":
			return fmt.Errorf("pod %s is a static pod, which no eviction stops", pod.Name)
		case force:
		case owner == nil:
			return fmt.Errorf("nothing would recreate pod %s: stop it yourself, or add --force", pod.Name)
		case owner.Kind == "Job":
			return fmt.Errorf("the Job %s would count the eviction of pod %s as a failure: let it end, or add --force",
				owner.Name, pod.Name)
		}
	}
	return nil
}

// strays returns the pods that wait on a node which does not have their volume, and would wait for ever.
func (w *World) strays(claim, home string, force bool) []corev1.Pod {
	return restore.Strays(w.Users(claim), home, func(pods []corev1.Pod) error { return checkRestart(pods, force) })
}

func running(pods []corev1.Pod) []corev1.Pod {
	return only(pods, func(pod *corev1.Pod) bool { return pod.DeletionTimestamp == nil })
}

func only(pods []corev1.Pod, keep func(*corev1.Pod) bool) []corev1.Pod {
	return slices.DeleteFunc(slices.Clone(pods), func(pod corev1.Pod) bool { return !keep(&pod) })
}

// stop evicts pods, of which there must be some, and waits for them to go.
func stop(pods []corev1.Pod, force bool) Step {
	if err := checkRestart(pods, force); err != nil {
		return wait("%v", err)
	}
	if len(running(pods)) > 0 {
		return onPods(Evict, running(pods))
	}
	return wait("waiting for pod %s to stop", pods[0].Name)
}
