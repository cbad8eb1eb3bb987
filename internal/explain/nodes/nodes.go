// Package nodes explains a volume or a pod whose node is down or gone, and gives the ways out.
package nodes

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/attachment"
	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/protection"
)

// Claim explains a bound claim whose volume lies on such a node. A pod that waits to be scheduled says the same itself.
func Claim(w *world.World, claim *corev1.PersistentVolumeClaim) *report.Finding {
	volume := w.Volumes[claim.Spec.VolumeName]
	home := w.HomeOf(volume)
	unscheduled := func(pod *corev1.Pod) bool { return pod.Spec.NodeName == "" && world.Starting(pod) }
	if w.Outage(home) == "" || input.Draft(claim) || slices.ContainsFunc(w.Users[binding.KeyOf(claim)], unscheduled) {
		return nil
	}
	finding := w.ClaimFinding(report.NodeDown, claim, report.RoleNode,
		"volume %s lies on node %s, which %s", volume.Name, home, w.Outage(home))
	return WaysOut(w, finding, home)
}

// Pod explains a pod that is on such a node, with volumes that another node could take.
func Pod(w *world.World, pod *corev1.Pod) *report.Finding {
	node, claims := pod.Spec.NodeName, protection.ClaimsOf(pod)
	if w.Outage(node) == "" || len(claims) == 0 || input.Draft(pod) || inspect.Finished(pod) && pod.DeletionTimestamp == nil {
		return nil
	}
	var at report.Focus
	for _, name := range claims {
		at = w.Around(w.Claim(pod.Namespace, name))
		if w.HomeOf(at.Volume) == node && at.Claim.DeletionTimestamp == nil {
			return nil // It is that claim's finding.
		}
	}
	at.Pod = pod
	finding := report.New(report.NodeDown, pod, at, report.RoleNode,
		"the pod is on node %s, which %s, so nothing confirms that it has stopped and let its volumes go", node, w.Outage(node))
	if w.Gone(node) {
		return finding.Fix(report.Fix{
			Description: "if the machine is off, delete the pod without waiting for it",
			Command:     remedy.Kubectl(w, "delete", pod, "--force", "--wait=false"),
			Warning:     "If the machine still runs, two pods can write to the disk and corrupt it.",
		})
	}
	return finding.Fix(Release(w, w.Nodes[node])...)
}

// Release returns the fixes by which a node that is down gives up its attached volumes.
func Release(w *world.World, node *corev1.Node) []report.Fix {
	back := remedy.Inspect(w, node, "bring "+node.Name+" back, so that it can let the volume go")
	if attachment.OutOfService(node) {
		return []report.Fix{remedy.CheckController(w, node), back}
	}
	off := report.Fix{
		Description: "if " + node.Name + " is powered off, say so; its pods are then deleted and its volumes detached",
		Warning: "If the node is still running, two nodes can write to the disk and corrupt it. " +
			"Remove the taint when the node has been repaired.",
	}
	if !input.Draft(node) {
		off.Command = remedy.Command(w,
			"taint", "nodes", "--overwrite", "--", node.Name, corev1.TaintNodeOutOfService+"=nodeshutdown:NoExecute")
	}
	return []report.Fix{back, off}
}
