package restore

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/protection"
)

// Holders returns the pods that keep a claim from being deleted.
func Holders(pods []corev1.Pod, claim *corev1.PersistentVolumeClaim) []corev1.Pod {
	return slices.DeleteFunc(slices.Clone(pods), func(pod corev1.Pod) bool { return !protection.Holds(&pod, claim) })
}

// Users returns the pods that may have a claim's volume mounted.
func Users(pods []corev1.Pod, claim *corev1.PersistentVolumeClaim) []corev1.Pod {
	return slices.DeleteFunc(Holders(pods, claim), func(pod corev1.Pod) bool { return inspect.Finished(&pod) })
}

// Strays returns those of a claim's users that wait on another node than its volume's, would wait for ever, and may be
// restarted. A scheduler sends them there while it still sees the claim's earlier volume.
func Strays(users []corev1.Pod, home string, checkRestart func([]corev1.Pod) error) []corev1.Pod {
	return slices.DeleteFunc(slices.Clone(users), func(pod corev1.Pod) bool {
		return home == "" || pod.Spec.NodeName == home || pod.DeletionTimestamp != nil || checkRestart([]corev1.Pod{pod}) != nil
	})
}

// CheckRestart says why evicting a claim's pods would be more than a restart.
func CheckRestart(pods []corev1.Pod, claim *corev1.PersistentVolumeClaim) error {
	if owner := metav1.GetControllerOf(claim); owner != nil && owner.Kind == "Pod" {
		return fmt.Errorf("claim %s is an ephemeral volume of pod %s, and would go with it", claim.Name, owner.Name)
	}
	for i := range pods {
		pod := &pods[i]
		switch owner := metav1.GetControllerOf(pod); {
		case pod.DeletionTimestamp != nil:
		case owner == nil:
			return fmt.Errorf("nothing would recreate pod %s, which uses claim %s: delete the pod yourself, then restore",
				pod.Name, claim.Name)
		case owner.Kind == "Job" && !inspect.Finished(pod):
			return fmt.Errorf("pod %s uses claim %s, and its Job %s would count a restart as a failure: let the Job end, or suspend it",
				pod.Name, claim.Name, owner.Name)
		}
	}
	return nil
}
