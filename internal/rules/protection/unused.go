package protection

import (
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/rules/conditions"
	"github.com/stowage/stowage/internal/rules/inspect"
)

// Tracked reports whether a claim's condition Unused is to be kept true to its pods. On a cluster without the feature, one
// that is there already is kept all the same: people delete claims by it.
func Tracked(claim *corev1.PersistentVolumeClaim, feature bool) bool {
	return claim.Status.Phase == corev1.ClaimBound && claim.DeletionTimestamp == nil &&
		(feature || conditions.Find(claim, corev1.PersistentVolumeClaimUnused) != nil)
}

// Uses reports whether a pod keeps a claim from being Unused. Unlike with Holds, one that waits for a node does, and one
// that has ended does not.
func Uses(pod *corev1.Pod, claim *corev1.PersistentVolumeClaim) bool {
	return !inspect.Ended(pod) && names(pod, claim, true)
}

// Marked reports whether a claim's condition Unused says so already.
func Marked(claim *corev1.PersistentVolumeClaim, used bool) bool {
	have := conditions.Find(claim, corev1.PersistentVolumeClaimUnused)
	return have != nil && have.Status == unusedCondition(used).Status
}

// Mark sets a claim's condition Unused. Its time changes only with its status.
func Mark(claim *corev1.PersistentVolumeClaim, used bool, now time.Time) {
	if Marked(claim, used) {
		return
	}
	want := unusedCondition(used)
	want.LastTransitionTime = metav1.NewTime(now)
	*conditions.Set(claim, want.Type, want.Message, now) = want
}

func unusedCondition(used bool) corev1.PersistentVolumeClaimCondition {
	c := corev1.PersistentVolumeClaimCondition{Type: corev1.PersistentVolumeClaimUnused}
	if used {
		c.Status, c.Reason, c.Message = corev1.ConditionFalse, "PodUsingPVC", "A pod that has not ended names this claim"
	} else {
		c.Status, c.Reason, c.Message = corev1.ConditionTrue, "NoPodsUsingPVC", "No pod names this claim, or all that do have ended"
	}
	return c
}
