package deletion

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/explain/nodes"
	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/protection"
	"github.com/stowage/stowage/internal/usage"
)

const unmountFailed = "FailedUnmount"

// Pod explains a pod that does not let its volumes go.
func Pod(w *world.World, pod *corev1.Pod) *report.Finding {
	if pod.DeletionTimestamp == nil {
		return nil
	}
	at, claims := report.Focus{}, protection.ClaimsOf(pod)
	if len(claims) > 0 {
		at = w.Around(w.Claim(pod.Namespace, claims[0]))
	}
	at.Pod = pod
	if w.Outage(pod.Spec.NodeName) != "" {
		return nodes.Pod(w, pod)
	}
	if event := w.LastEvent(pod, world.Because(unmountFailed)); event != nil {
		return report.New(report.UnmountHeld, pod, w.Blamed(pod, event.Message), report.RoleNode, "%s", prose.Event("the pod's", event)).
			Fix(endHolder(w, pod.Spec.NodeName))
	}
	running := slices.ContainsFunc(pod.Status.ContainerStatuses, func(s corev1.ContainerStatus) bool { return s.State.Running != nil })
	switch {
	case len(claims) == 0:
		return nil
	case !w.Overdue(pod.DeletionTimestamp, grace): // A pod's deletionTimestamp is the end of its grace period.
		w.NotChecked(pod, "the unmounting for", "it is still being deleted")
		return nil
	case len(pod.Finalizers) > 0 && ptr.Deref(pod.DeletionGracePeriodSeconds, 0) == 0:
		finding := report.New(report.Terminating, pod, at, report.RolePod, "the pod is being deleted")
		return heldBy(finding, pod.Finalizers, func(i int) hold { return foreign(w, pod, i) })
	case running:
		return report.New(report.Terminating, pod, at, report.RolePod, "the pod should have ended at %s, and a container still runs; "+
			"one that waits for a disk or a file server cannot be killed", prose.Time(pod.DeletionTimestamp.Time)).
			Fix(remedy.Inspect(w, pod, "read the kubelet's log and the kernel's on node "+pod.Spec.NodeName))
	}
	return report.New(report.UnmountHeld, pod, at, report.RoleNode, "the pod should have gone at %s, and no container runs, "+
		"so node %s probably cannot unmount a volume; a kubelet tells that only to its log, under UnmountVolume",
		prose.Time(pod.DeletionTimestamp.Time), pod.Spec.NodeName).Fix(endHolder(w, pod.Spec.NodeName))
}

// Unmount explains a claim that its node cannot unmount, though the pod has gone from the API.
func Unmount(w *world.World, claim *corev1.PersistentVolumeClaim) *report.Finding {
	reading := w.Usage.Claims[binding.KeyOf(claim)]
	told := func(pod *corev1.Pod) bool {
		return pod.DeletionTimestamp != nil && w.LastEvent(pod, world.Because(unmountFailed)) != nil
	}
	i := slices.IndexFunc(reading.Problems, func(p usage.Problem) bool { return p.Reason == unmountFailed })
	if i < 0 || slices.ContainsFunc(w.Users[binding.KeyOf(claim)], told) {
		return nil
	}
	finding := w.ClaimFinding(report.UnmountHeld, claim, report.RoleNode, "node %s reports: %s", reading.Node, reading.Problems[i].Message)
	finding.At.Node = reading.Node
	return finding.Fix(endHolder(w, reading.Node))
}

func endHolder(w *world.World, node string) report.Fix {
	return remedy.InspectNode(w, node, "on node "+node+", end the process that has the volume open, or move its working directory; "+
		"fuser -vm on the mount's path lists them, and the node tries again by itself").
		Warn("Do not force the pod's deletion: the volume would stay mounted there.")
}
