package expansion

import (
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/conditions"
	"github.com/stowage/stowage/internal/rules/inspect"
)

// DecideNode returns the next step of a node that has the volume mounted and
// writable: None, WaitForController, Infeasible or Expand. To expand, write
// MarkNodeStarted to the claim's status, call the driver, then write
// MarkFinished or MarkNodeFailed.
func DecideNode(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume, now time.Time) Plan {
	have, disk := *claim.Status.Capacity.Storage(), *volume.Spec.Capacity.Storage()
	if !inspect.Bound(claim, volume) || amount.Compare(disk, have) <= 0 {
		return Plan{Step: None, Reason: "the claim has all of its volume"}
	}
	expand := Plan{Step: Expand, Size: disk, Reason: fmt.Sprintf("the volume has %s and the claim %s", &disk, &have)}
	target := allocated(claim)
	switch State(claim) {
	case "":
		// An older resizer, or an administrator, grew the volume.
		return expand
	case corev1.PersistentVolumeClaimNodeResizePending, corev1.PersistentVolumeClaimNodeResizeInProgress:
		// The claim's update can arrive before the volume's.
		if amount.Compare(disk, target) >= 0 {
			return expand
		}
	case corev1.PersistentVolumeClaimNodeResizeInfeasible:
		return retrySlowly(expand, conditions.Find(claim, corev1.PersistentVolumeClaimNodeResizeError), now)
	}
	return Plan{Step: WaitForController, Size: target, Reason: "the controller has not handed the expansion over"}
}

// MarkNodeStarted records that a node is about to call the driver.
func MarkNodeStarted(claim *corev1.PersistentVolumeClaim) {
	setState(claim, corev1.PersistentVolumeClaimNodeResizeInProgress)
}

// MarkNodeFailed records the driver's error. An infeasible size is one that no retry is likely to reach.
func MarkNodeFailed(claim *corev1.PersistentVolumeClaim, message string, infeasible bool, now time.Time) {
	failure := conditions.Set(claim, corev1.PersistentVolumeClaimNodeResizeError, message, now)
	if infeasible {
		failure.LastProbeTime.Time = now
		setState(claim, corev1.PersistentVolumeClaimNodeResizeInfeasible)
	}
}
