package deletion

import (
	"strings"

	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/explain/nodes"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
)

// attacherPrefix starts an attacher's finalizer, on an attachment and on its volume.
const attacherPrefix = "external-attacher/"

// Attachment explains a detach that fails or takes long.
func Attachment(w *world.World, a *storagev1.VolumeAttachment) *report.Finding {
	if a.DeletionTimestamp == nil || a.Status.DetachError == nil && !w.Overdue(a.DeletionTimestamp, grace) {
		return nil
	}
	return lingering(w, a)
}

// lingering explains an attachment that should have gone.
func lingering(w *world.World, a *storagev1.VolumeAttachment) *report.Finding {
	var at report.Focus
	if volume := w.Volumes[ptr.Deref(a.Spec.Source.PersistentVolumeName, "")]; volume != nil {
		at = w.AroundVolume(volume)
	}
	node := a.Spec.NodeName
	at.Node = node
	where := "node " + node
	if w.Outage(node) != "" {
		where += ", which " + w.Outage(node)
	}
	if a.DeletionTimestamp == nil {
		finding := report.New(report.Terminating, a, at, report.RoleAttachment, "nothing has asked to detach the volume from %s", where)
		if w.Outage(node) != "" && !w.Gone(node) {
			return finding.Fix(nodes.Release(w, w.Nodes[node])...)
		}
		return finding.Fix(remedy.CheckController(w, a), report.Fix{
			Description: "if the node does not have the volume mounted, delete the attachment, and the driver detaches it",
			Command:     remedy.Kubectl(w, "delete", a, "--wait=false"),
			Warning:     "Detaching a mounted disk loses writes, and can corrupt it.",
		})
	}
	finding := report.New(report.Terminating, a, at, report.RoleAttachment, "the attachment is being deleted")
	return heldBy(finding, a.Finalizers, func(i int) hold {
		if !strings.HasPrefix(a.Finalizers[i], attacherPrefix) {
			return foreign(w, a, i)
		}
		h := hold{remover: "the attacher of " + a.Spec.Attacher, waitsFor: "its driver to detach the volume from " + where}
		advice := "check that " + h.remover + " is running"
		if a.Status.DetachError != nil {
			h.waitsFor += "; that fails: " + a.Status.DetachError.Message
			advice = "put right what the error names; the attacher tries again by itself"
		}
		h.fixes = []report.Fix{
			remedy.Inspect(w, a, advice),
			strip(w, a, i, "if the storage system shows the disk as detached, or the machine has been destroyed",
				"If the disk is still attached, two nodes can write to it and corrupt it."),
		}
		return h
	})
}
