// Package attributes decides how a bound volume moves to the
// VolumeAttributesClass that its claim names. Functions named Mark… change the
// claim that they are given.
package attributes

import (
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/rules/conditions"
)

// InfeasibleRetry is the pause before a class that was refused is tried again.
const InfeasibleRetry = 5 * time.Minute

// Step is what to do next.
type Step string

// The steps of a change of class.
const (
	None         Step = "None"
	Modify       Step = "Modify"       // call the driver with the target class
	WaitForClass Step = "WaitForClass" // the target does not exist for this driver
	Infeasible   Step = "Infeasible"   // decide again after Plan.RetryIn
	Cancel       Step = "Cancel"       // the claim no longer wants the change; apply MarkIdle
)

// Plan is a step and its reason.
type Plan struct {
	Step    Step
	Reason  string
	RetryIn time.Duration
}

// Changing reports whether a claim has a change of class to make or to finish.
func Changing(claim *corev1.PersistentVolumeClaim) bool {
	wanted := ptr.Deref(claim.Spec.VolumeAttributesClassName, "")
	return claim.Status.Phase == corev1.ClaimBound &&
		(claim.Status.ModifyVolumeStatus != nil || wanted != "" && wanted != ptr.Deref(claim.Status.CurrentVolumeAttributesClassName, ""))
}

// Target returns the class to apply next. A call that has no answer is repeated
// before another is made, or it could land later and undo its successor.
func Target(claim *corev1.PersistentVolumeClaim) string {
	status := claim.Status.ModifyVolumeStatus
	if status != nil && status.Status == corev1.PersistentVolumeClaimModifyVolumeInProgress &&
		conditions.Find(claim, corev1.PersistentVolumeClaimVolumeModifyVolumeError) == nil {
		return status.TargetVolumeAttributesClassName
	}
	return ptr.Deref(claim.Spec.VolumeAttributesClassName, "")
}

// Decide returns the next step for a claim whose volume belongs to driver.
// class is the one that Target names, or nil if there is none.
func Decide(claim *corev1.PersistentVolumeClaim, class *storagev1.VolumeAttributesClass, driver string, now time.Time) Plan {
	target := Target(claim)
	status := ptr.Deref(claim.Status.ModifyVolumeStatus, corev1.ModifyVolumeStatus{})
	refusal := conditions.Find(claim, corev1.PersistentVolumeClaimVolumeModifyVolumeError)
	switch {
	case !Changing(claim):
		return Plan{Step: None, Reason: "the volume has the class that the claim asks for"}
	case target == "",
		status.Status == corev1.PersistentVolumeClaimModifyVolumePending &&
			target == ptr.Deref(claim.Status.CurrentVolumeAttributesClassName, ""):
		return Plan{Step: Cancel, Reason: "the claim no longer asks for class " + status.TargetVolumeAttributesClassName}
	case class == nil:
		return Plan{Step: WaitForClass, Reason: fmt.Sprintf("VolumeAttributesClass %s does not exist", target)}
	case class.DriverName != driver:
		return Plan{
			Step: WaitForClass,
			Reason: fmt.Sprintf("VolumeAttributesClass %s is for driver %s, and the volume belongs to %s",
				target, class.DriverName, driver),
		}
	case status.Status == corev1.PersistentVolumeClaimModifyVolumeInfeasible &&
		status.TargetVolumeAttributesClassName == target && refusal != nil:
		if wait := refusal.LastProbeTime.Add(InfeasibleRetry).Sub(now); wait > 0 {
			return Plan{
				Step: Infeasible, RetryIn: min(wait, InfeasibleRetry),
				Reason: fmt.Sprintf("the driver refused class %s: %s", target, refusal.Message),
			}
		}
	}
	// Going back to the current class takes a call too: the one that failed may have applied a part.
	return Plan{Step: Modify, Reason: "applying VolumeAttributesClass " + target}
}

// MarkPending records that the target class cannot be used yet.
func MarkPending(claim *corev1.PersistentVolumeClaim, target, reason string, now time.Time) {
	status := claim.Status.ModifyVolumeStatus
	if status != nil && status.TargetVolumeAttributesClassName == target &&
		status.Status == corev1.PersistentVolumeClaimModifyVolumeInProgress {
		// Pending would say that the driver was never called.
		return
	}
	mark(claim, target, corev1.PersistentVolumeClaimModifyVolumePending, reason, now)
}

// MarkStarted records that the driver is about to be called.
func MarkStarted(claim *corev1.PersistentVolumeClaim, target string, now time.Time) {
	mark(claim, target, corev1.PersistentVolumeClaimModifyVolumeInProgress, "", now)
}

// MarkFailed records a definite refusal. A call with no answer leaves the claim as MarkStarted left it.
func MarkFailed(claim *corev1.PersistentVolumeClaim, message string, infeasible bool, now time.Time) {
	if infeasible {
		claim.Status.ModifyVolumeStatus.Status = corev1.PersistentVolumeClaimModifyVolumeInfeasible
	}
	conditions.Set(claim, corev1.PersistentVolumeClaimVolumeModifyVolumeError, message, now).LastProbeTime = metav1.NewTime(now)
}

// MarkDone records that the volume has the class.
func MarkDone(claim *corev1.PersistentVolumeClaim, class string) {
	claim.Status.CurrentVolumeAttributesClassName = &class
	MarkIdle(claim)
}

// MarkIdle removes every trace of a change.
func MarkIdle(claim *corev1.PersistentVolumeClaim) {
	claim.Status.ModifyVolumeStatus = nil
	conditions.Drop(claim, corev1.PersistentVolumeClaimVolumeModifyingVolume, corev1.PersistentVolumeClaimVolumeModifyVolumeError)
}

func mark(
	claim *corev1.PersistentVolumeClaim, target string, status corev1.PersistentVolumeClaimModifyVolumeStatus,
	message string, now time.Time,
) {
	claim.Status.ModifyVolumeStatus = &corev1.ModifyVolumeStatus{TargetVolumeAttributesClassName: target, Status: status}
	conditions.Drop(claim, corev1.PersistentVolumeClaimVolumeModifyVolumeError)
	conditions.Set(claim, corev1.PersistentVolumeClaimVolumeModifyingVolume, message, now)
}
