package expansion

import (
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/conditions"
)

// Failure says how a call to grow a disk went wrong.
type Failure int

const (
	// Unanswered means that the call may have taken effect.
	Unanswered Failure = iota
	// Failed means that it did not, and may work later.
	Failed
	// Refused means that the driver cannot reach this size.
	Refused
	// Busy means that the driver will not grow the volume while it is in use.
	Busy
)

const busyReason = "VolumeInUse"

// MarkStarted records that the controller is about to ask the driver for size.
// From here on the size counts against the namespace's quota.
func MarkStarted(claim *corev1.PersistentVolumeClaim, size resource.Quantity, now time.Time) {
	state := State(claim)
	if !amount.Equal(size, allocated(claim)) || state == "" || state == corev1.PersistentVolumeClaimNodeResizeInfeasible {
		// Errors about another size say nothing of this one.
		conditions.Drop(claim, corev1.PersistentVolumeClaimControllerResizeError, corev1.PersistentVolumeClaimNodeResizeError,
			corev1.PersistentVolumeClaimFileSystemResizePending)
	}
	conditions.Set(claim, corev1.PersistentVolumeClaimResizing, "", now)
	setState(claim, corev1.PersistentVolumeClaimControllerResizeInProgress)
	setStorage(&claim.Status.AllocatedResources, size)
	delete(claim.Annotations, NodeNotRequiredAnnotation)
}

// MarkFailed records the driver's error. The error condition stands only for a
// definite answer: its presence is what allows a change of size.
func MarkFailed(claim *corev1.PersistentVolumeClaim, failure Failure, message string, now time.Time) {
	if failure == Unanswered {
		conditions.Drop(claim, corev1.PersistentVolumeClaimControllerResizeError)
		conditions.Set(claim, corev1.PersistentVolumeClaimResizing, message, now)
		return
	}
	refusal := conditions.Set(claim, corev1.PersistentVolumeClaimControllerResizeError, message, now)
	refusal.Reason = ""
	switch failure {
	case Busy:
		refusal.Reason = busyReason
	case Refused:
		refusal.LastProbeTime.Time = now
		setState(claim, corev1.PersistentVolumeClaimControllerResizeInfeasible)
	}
}

// MarkWaiting shows on the claim that its plan is WaitUntilUnused.
func MarkWaiting(claim *corev1.PersistentVolumeClaim, plan Plan, now time.Time) {
	if State(claim) == corev1.PersistentVolumeClaimControllerResizeInProgress &&
		conditions.Find(claim, corev1.PersistentVolumeClaimControllerResizeError) == nil {
		// An earlier call still has no answer.
		MarkFailed(claim, Unanswered, plan.Reason, now)
		return
	}
	MarkStarted(claim, plan.Size, now)
	MarkFailed(claim, Busy, plan.Reason, now)
}

// WasBusy reports whether the driver's last answer was that the volume is in use.
func WasBusy(claim *corev1.PersistentVolumeClaim) bool {
	refusal := conditions.Find(claim, corev1.PersistentVolumeClaimControllerResizeError)
	return refusal != nil && refusal.Reason == busyReason
}

// MarkVolumeGrown records the disk's new size, and for the node's sake the claim's old one.
func MarkVolumeGrown(volume *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim, size resource.Quantity, nodeRequired bool) {
	setStorage(&volume.Spec.Capacity, size)
	if nodeRequired {
		metav1.SetMetaDataAnnotation(&volume.ObjectMeta, PreResizeCapacityAnnotation, claim.Status.Capacity.Storage().String())
	}
}

// MarkNodePending hands the expansion over to the node.
func MarkNodePending(claim *corev1.PersistentVolumeClaim, now time.Time) {
	conditions.Drop(claim, corev1.PersistentVolumeClaimControllerResizeError)
	conditions.Set(claim, corev1.PersistentVolumeClaimFileSystemResizePending,
		"The volume has grown. Its node completes the expansion while a pod uses the claim.", now)
	setState(claim, corev1.PersistentVolumeClaimNodeResizePending)
}

// MarkFinished ends an expansion, in either half, with the claim at size.
func MarkFinished(claim *corev1.PersistentVolumeClaim, size resource.Quantity) {
	setStorage(&claim.Status.Capacity, size)
	if amount.Compare(*claim.Status.AllocatedResources.Storage(), size) > 0 {
		setStorage(&claim.Status.AllocatedResources, size)
	}
	delete(claim.Status.AllocatedResourceStatuses, corev1.ResourceStorage)
	conditions.Drop(claim, corev1.PersistentVolumeClaimResizing, corev1.PersistentVolumeClaimFileSystemResizePending,
		corev1.PersistentVolumeClaimControllerResizeError, corev1.PersistentVolumeClaimNodeResizeError)
}

// MarkFinishedWithoutNode ends an expansion in which nodes have no part.
func MarkFinishedWithoutNode(claim *corev1.PersistentVolumeClaim, size resource.Quantity) {
	MarkFinished(claim, size)
	metav1.SetMetaDataAnnotation(&claim.ObjectMeta, NodeNotRequiredAnnotation, "true")
}

func setStorage(list *corev1.ResourceList, size resource.Quantity) {
	if *list == nil {
		*list = corev1.ResourceList{}
	}
	(*list)[corev1.ResourceStorage] = size
}

func setState(claim *corev1.PersistentVolumeClaim, state corev1.ClaimResourceStatus) {
	if claim.Status.AllocatedResourceStatuses == nil {
		claim.Status.AllocatedResourceStatuses = map[corev1.ResourceName]corev1.ClaimResourceStatus{}
	}
	claim.Status.AllocatedResourceStatuses[corev1.ResourceStorage] = state
}
