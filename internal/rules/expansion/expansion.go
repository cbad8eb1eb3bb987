// Package expansion decides how a claim grows. The controller's half (Decide)
// grows the disk; the node's half (DecideNode) grows what is on it. They hand
// over through the claim's status, in the states that the stock resizer and the
// kubelet use, so either half can work with its stock counterpart.
//
// Functions named Mark… change the object that they are given.
package expansion

import (
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/conditions"
	"github.com/stowage/stowage/internal/rules/inspect"
)

const (
	// PreResizeCapacityAnnotation on a volume holds the size of its filesystem until the node has grown it.
	PreResizeCapacityAnnotation = "volume.alpha.kubernetes.io/pre-resize-capacity"
	// NodeNotRequiredAnnotation on a claim tells the nodes that share it that they have nothing to grow.
	NodeNotRequiredAnnotation = "volume.kubernetes.io/node-expansion-not-required"

	// InfeasibleRetry is the pause before a size that was refused is tried again.
	InfeasibleRetry = 5 * time.Minute
)

// Step is what to do next.
type Step string

// The steps of both halves.
const (
	// None means that there is nothing to do.
	None Step = "None"
	// Expand means to call the driver for Plan.Size.
	Expand Step = "Expand"
	// Finish means that no call is needed, and the status must say that the claim has Plan.Size.
	Finish Step = "Finish"
	// WaitForController means that the disk has yet to grow.
	WaitForController Step = "WaitForController"
	// WaitForNode means that the disk has grown, and a node must mount it to grow the rest.
	WaitForNode Step = "WaitForNode"
	// WaitUntilUnused means that the driver grows a volume only while nothing uses it.
	WaitUntilUnused Step = "WaitUntilUnused"
	// Infeasible means that the size was refused. Decide again after Plan.RetryIn, if that is set.
	Infeasible Step = "Infeasible"
)

// Plan is a step and its reason.
type Plan struct {
	Step    Step
	Reason  string
	Size    resource.Quantity
	RetryIn time.Duration
}

// Facts is what Decide needs beyond the claim and its volume. The zero value
// describes a driver that grows disks while they are in use.
type Facts struct {
	Now time.Time
	// NodeOnly is set for a driver that expands on the node and has no controller call for it.
	NodeOnly bool
	// MustBeUnused is set while the volume is in use and the driver cannot grow it so.
	MustBeUnused bool
}

// Decide returns the controller's next step for a claim and its volume.
func Decide(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume, facts Facts) Plan {
	if !inspect.Bound(claim, volume) {
		return Plan{Step: None, Reason: "the claim and the volume are not bound to each other"}
	}
	plan := decideBound(claim, volume, facts)
	if plan.Step == Expand && facts.MustBeUnused {
		return Plan{
			Step: WaitUntilUnused, Size: plan.Size, Reason: "the driver cannot grow a volume that is in use; stop the pods that use it",
		}
	}
	return plan
}

func decideBound(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume, facts Facts) Plan {
	var (
		request = *claim.Spec.Resources.Requests.Storage()
		have    = *claim.Status.Capacity.Storage()
		disk    = *volume.Spec.Capacity.Storage()
		target  = allocated(claim)
		state   = State(claim)
		refusal = conditions.Find(claim, corev1.PersistentVolumeClaimControllerResizeError)

		expand  = Plan{Step: Expand, Size: request, Reason: fmt.Sprintf("the claim asks for %s and has %s", &request, &have)}
		repeat  = Plan{Step: Expand, Size: target, Reason: fmt.Sprintf("the expansion to %s is not complete", &target)}
		finish  = Plan{Step: Finish, Size: have, Reason: "the claim has what it asks for"}
		forNode = Plan{
			Step: WaitForNode, Size: disk,
			Reason: fmt.Sprintf("the volume has grown to %s; its node completes the expansion while a pod uses the claim", &disk),
		}
	)
	switch state {
	case "":
		switch {
		case amount.Compare(request, have) <= 0:
			return Plan{Step: None, Reason: finish.Reason}
		case amount.Compare(disk, request) >= 0 && conditions.Find(claim, corev1.PersistentVolumeClaimFileSystemResizePending) != nil:
			// Older resizers hand over with the condition alone.
			return forNode
		}
		return expand

	case corev1.PersistentVolumeClaimControllerResizeInProgress, corev1.PersistentVolumeClaimControllerResizeInfeasible:
		infeasible := state == corev1.PersistentVolumeClaimControllerResizeInfeasible
		switch {
		case !infeasible && (refusal == nil || amount.Compare(disk, target) >= 0):
			// The last call may have taken effect, so its size stands whatever the claim asks for now.
			return repeat
		case amount.Compare(request, have) <= 0:
			return finish
		case infeasible && amount.Compare(request, target) == 0:
			return retrySlowly(expand, refusal, facts.Now)
		}
		return expand

	case corev1.PersistentVolumeClaimNodeResizePending, corev1.PersistentVolumeClaimNodeResizeInProgress:
		if amount.Compare(have, disk) >= 0 {
			return finish
		}
		return forNode

	case corev1.PersistentVolumeClaimNodeResizeInfeasible:
		// A disk cannot shrink, but with a node-only driver none has grown yet.
		if amount.Compare(request, disk) > 0 || facts.NodeOnly && amount.Compare(request, target) != 0 {
			return expand
		}
		return Plan{
			Step: Infeasible, Size: disk, Reason: refused(disk, conditions.Find(claim, corev1.PersistentVolumeClaimNodeResizeError)),
		}
	}
	return Plan{Step: None, Reason: fmt.Sprintf("the state %q belongs to another controller", state)}
}

// retrySlowly holds back a plan until InfeasibleRetry has passed since its refusal.
func retrySlowly(plan Plan, refusal *corev1.PersistentVolumeClaimCondition, now time.Time) Plan {
	if refusal == nil {
		return plan
	}
	last := refusal.LastProbeTime
	if last.IsZero() {
		last = refusal.LastTransitionTime
	}
	wait := last.Add(InfeasibleRetry).Sub(now)
	if wait <= 0 {
		return plan
	}
	return Plan{Step: Infeasible, Size: plan.Size, RetryIn: min(wait, InfeasibleRetry), Reason: refused(plan.Size, refusal)}
}

func refused(size resource.Quantity, refusal *corev1.PersistentVolumeClaimCondition) string {
	reason := fmt.Sprintf("the driver cannot grow the volume to %s", &size)
	if refusal != nil && refusal.Message != "" {
		reason += ": " + refusal.Message
	}
	return reason
}

// State returns the stage that the claim's expansion is in, or "" outside one.
func State(claim *corev1.PersistentVolumeClaim) corev1.ClaimResourceStatus {
	return claim.Status.AllocatedResourceStatuses[corev1.ResourceStorage]
}

// Growing reports whether a claim has an expansion to start or to finish.
func Growing(claim *corev1.PersistentVolumeClaim) bool {
	return inspect.WantsMore(claim) || claim.Status.Phase == corev1.ClaimBound && State(claim) != ""
}

// Settled reports whether the volume's pre-resize capacity has served its purpose and must go.
func Settled(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) bool {
	_, marked := volume.Annotations[PreResizeCapacityAnnotation]
	return marked && inspect.Bound(claim, volume) && amount.Compare(*claim.Status.Capacity.Storage(), *volume.Spec.Capacity.Storage()) >= 0
}

// allocated returns the size that the expansion under way is for.
func allocated(claim *corev1.PersistentVolumeClaim) resource.Quantity {
	if size, ok := claim.Status.AllocatedResources[corev1.ResourceStorage]; ok {
		return size
	}
	return *claim.Spec.Resources.Requests.Storage()
}
