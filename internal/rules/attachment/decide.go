package attachment

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/stowage/stowage/internal/rules/inspect"
)

const (
	// ManagedAnnotation is on the nodes whose disks a controller attaches.
	ManagedAnnotation = "volumes.kubernetes.io/controller-managed-attach-detach"
	// UnmountPatience is how long a node that is not healthy is given to unmount a disk.
	UnmountPatience = 6 * time.Minute
)

// Place is how a disk stands on one node.
type Place struct {
	NodeName string
	// Node is nil if it is gone.
	Node *corev1.Node
	// Wanted says that a pod on the node needs the disk. UnwantedFor is how long none has.
	Wanted      bool
	UnwantedFor time.Duration
	Attachment  *storagev1.VolumeAttachment
}

// Policy is what holds for a disk on all nodes.
type Policy struct {
	SingleNode bool
	// NeverTimeOut detaches a disk that may be mounted only from a node that is out of service.
	NeverTimeOut bool
}

// Step is what to do about a disk on a node.
type Step int

const (
	// None means that all is as it should be.
	None Step = iota
	// Attach creates the VolumeAttachment.
	Attach
	// Report adds the disk to the node's volumesAttached, which lets the node mount it.
	Report
	// Withdraw takes it out again.
	Withdraw
	// Detach withdraws the disk and then deletes its VolumeAttachment.
	Detach
	// ForceDetach is Detach for a disk that may still be mounted.
	ForceDetach
	// WaitForDriver means that the attacher has the next move.
	WaitForDriver
	// WaitForOtherNode means that the disk is for one node, and another has it.
	WaitForOtherNode
	// WaitForUnmount means that the node has the next move.
	WaitForUnmount
)

// Plan is the next step for one place, and its reason.
type Plan struct {
	Step   Step
	Reason string
	// RetryIn is set if time alone will change the plan.
	RetryIn time.Duration
}

// Decide returns a plan for each place. The places must include every node that has the disk.
func Decide(disk Disk, places []Place, policy Policy) []Plan {
	var holders []string
	for _, place := range places {
		if place.Attachment != nil || Listed(place.Node, disk) {
			holders = append(holders, place.NodeName)
		}
	}
	plans := make([]Plan, len(places))
	for i, place := range places {
		rival := ""
		if other := slices.IndexFunc(holders, func(node string) bool { return node != place.NodeName }); policy.SingleNode && other >= 0 {
			rival = holders[other]
		}
		plans[i] = decide(disk, place, rival, policy)
		if step := plans[i].Step; step == Attach || step == Report {
			holders = append(holders, place.NodeName)
		}
	}
	return plans
}

func decide(disk Disk, place Place, rival string, policy Policy) Plan {
	a, listed := place.Attachment, Listed(place.Node, disk)
	present, attached := a != nil, a != nil && a.Status.Attached && a.DeletionTimestamp == nil
	if disk.Direct() {
		present, attached = listed, listed
	}
	plan := func(step Step, format string) Plan {
		return Plan{Step: step, Reason: fmt.Sprintf(format, place.NodeName)}
	}
	switch {
	case place.Node != nil && !Managed(place.Node):
		return plan(None, "node %s lacks the annotation "+ManagedAnnotation+", so nothing is attached to it")
	case listed && !attached:
		return plan(Withdraw, "the volume is not attached to node %s")
	case a != nil && a.DeletionTimestamp != nil:
		return waitForDriver(plan(WaitForDriver, "the volume is being detached from node %s"), a.Status.DetachError)
	case !place.Wanted && (!present || a != nil && a.Name != disk.AttachmentName(place.NodeName)):
		return plan(None, "no pod on node %s needs the volume")
	case !place.Wanted:
		return release(disk, place, policy)
	case !present && rival != "":
		return Plan{Step: WaitForOtherNode, Reason: fmt.Sprintf("the volume can be attached to only one node, and node %s has it", rival)}
	case !present && disk.Direct():
		return plan(Report, "a pod on node %s needs the volume")
	case !present:
		return plan(Attach, "a pod on node %s needs the volume")
	case !attached:
		return waitForDriver(plan(WaitForDriver, "the volume is being attached to node %s"), a.Status.AttachError)
	case !listed:
		return plan(Report, "the volume is attached to node %s, which does not know yet")
	default:
		return plan(None, "the volume is attached to node %s")
	}
}

func waitForDriver(plan Plan, failure *storagev1.VolumeError) Plan {
	if failure != nil {
		plan.Reason += ", which failed: " + failure.Message
	}
	return plan
}

// release decides about a disk that is on a node where no pod needs it. A node that is gone may
// still be running, with the disk mounted.
func release(disk Disk, place Place, policy Policy) Plan {
	node, name := place.Node, place.NodeName
	switch {
	case node != nil && !slices.Contains(node.Status.VolumesInUse, corev1.UniqueVolumeName(disk.String())):
		return Plan{Step: Detach, Reason: fmt.Sprintf("no pod on node %s needs the volume, and it is not mounted there", name)}
	case OutOfService(node):
		return Plan{Step: ForceDetach, Reason: fmt.Sprintf("node %s is out of service", name)}
	case Healthy(node):
		return Plan{Step: WaitForUnmount, Reason: fmt.Sprintf("node %s has not unmounted the volume", name)}
	case policy.NeverTimeOut:
		return Plan{
			Step: WaitForUnmount,
			Reason: fmt.Sprintf("node %s is down and may have the volume mounted: once it is off, taint it %s",
				name, corev1.TaintNodeOutOfService),
		}
	case place.UnwantedFor < UnmountPatience:
		return Plan{Step: WaitForUnmount, RetryIn: UnmountPatience - place.UnwantedFor, Reason: fmt.Sprintf(
			"node %s is down and may have the volume mounted: it is detached after six minutes, or at once if the node is tainted %s",
			name, corev1.TaintNodeOutOfService)}
	default:
		return Plan{Step: ForceDetach, Reason: fmt.Sprintf("node %s is down and has not unmounted the volume in six minutes", name)}
	}
}

// Listed reports whether a node's volumesAttached has a disk.
func Listed(node *corev1.Node, disk Disk) bool {
	name := corev1.UniqueVolumeName(disk.String())
	return node != nil && slices.ContainsFunc(node.Status.VolumesAttached, func(v corev1.AttachedVolume) bool { return v.Name == name })
}

// Managed reports whether a node leaves attaching to a controller.
func Managed(node *corev1.Node) bool {
	_, managed := node.Annotations[ManagedAnnotation]
	return managed
}

// Healthy reports whether a node exists and is Ready.
func Healthy(node *corev1.Node) bool {
	return node != nil && slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	})
}

// OutOfService reports whether an administrator has declared a node to be off.
func OutOfService(node *corev1.Node) bool {
	return node != nil && slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == corev1.TaintNodeOutOfService })
}

// NeedsDisks reports whether a pod is on a node and may be running or about to.
func NeedsDisks(pod *corev1.Pod) bool { return pod.Spec.NodeName != "" && !inspect.Ended(pod) }
