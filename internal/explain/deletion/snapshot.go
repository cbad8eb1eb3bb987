package deletion

import (
	"fmt"
	"slices"
	"strings"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/snapshots"
	"github.com/stowage/stowage/internal/explain/unbound"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/provisioning"
	"github.com/stowage/stowage/internal/rules/snapshot"
)

// Snapshot explains a snapshot that is being deleted, or one that is not ready.
func Snapshot(w *world.World, snap *snapshotv1.VolumeSnapshot) *report.Finding {
	if snap.DeletionTimestamp == nil {
		return snapshots.Snapshot(w, snap)
	}
	plan, at := snapshots.Plan(w, snap)
	at.Extra.State = "Terminating"
	finding := report.New(report.Terminating, snap, at, report.RoleSnapshot, "the snapshot is being deleted")
	restoring := w.Restoring(snap)
	content := w.Contents[snapshot.ContentName(snap)]
	return heldBy(finding, snap.Finalizers, func(i int) hold {
		remover := snapshotController
		switch snap.Finalizers[i] {
		case provisioning.RestoreFinalizer:
			remover = provisioner
		case snapshot.SourceFinalizer, snapshot.BoundFinalizer:
		default:
			if group := ptr.Deref(snap.Status, snapshotv1.VolumeSnapshotStatus{}).VolumeGroupSnapshotName; group != nil &&
				strings.HasSuffix(snap.Finalizers[i], "/volumesnapshot-in-group-protection") {
				return behind(remover, "VolumeGroupSnapshot "+*group+" to be deleted", nil, report.Fix{
					Description: "leave it, or delete VolumeGroupSnapshot " + *group + ", since a member goes only with its group",
					Warning:     "That deletes every snapshot of the group.",
				})
			}
			return foreign(w, snap, i)
		}
		switch {
		case len(restoring) > 0:
			return filling(w, snap.Namespace, restoring, remover, "restored")
		case remover == provisioner:
			return leftBehind(w, snap, i, remover, "no claim is being restored from it", input.KindClaim)
		case slices.Contains(snap.Finalizers, provisioning.RestoreFinalizer):
			return hold{remover: remover, waitsFor: "the provisioner to let it go"}
		case content != nil && content.DeletionTimestamp != nil:
			return behind(remover, "its content to be deleted", terminatingContent(w, content))
		}
		h := hold{remover: remover, waitsFor: "the snapshot controller to act", fixes: []report.Fix{
			remedy.Inspect(w, snap, "check that a snapshot controller is running: the stock one, or stowage controller"),
			strip(w, snap, i, "if no snapshot controller will run again", "The snapshot's content and data are left for you to delete."),
		}}
		if content != nil && plan.Reason != "" {
			h.waitsFor += ", since " + plan.Reason
		}
		return h
	})
}

// filling is the hold of claims that are yet to be filled from the deleted object.
func filling(w *world.World, namespace string, names []string, remover, how string) hold {
	claim := w.Claim(namespace, slices.Min(names))
	return behind(remover, prose.List("claim", names)+" to be "+how+" from it", unbound.Claim(w, claim, w.Steps[binding.KeyOf(claim)]),
		remedy.DeleteClaim(w, claim, "give up claim "+claim.Name+", and delete it").Warn("Its source then goes too, with the data."))
}

// leftBehind is the hold of a finalizer that has nothing to wait for among the objects of a kind.
func leftBehind(w *world.World, object metav1.Object, i int, remover, fact, kind string) hold {
	if !knowsAll(w, kind) {
		return hold{remover: remover, waitsFor: remover + " to find that " + fact + ", which cannot be seen from here", fixes: []report.Fix{
			remedy.Inspect(w, object, "explain it again with the right to list each "+kind),
		}}
	}
	return hold{remover: remover, waitsFor: remover + " to notice that " + fact, fixes: []report.Fix{
		strip(w, object, i, "if this lasts, since "+fact, "The deletion then goes on, and cannot be taken back."),
	}}
}

// Content explains a snapshot's content whose deletion fails or takes long, unless its snapshot does.
func Content(w *world.World, content *snapshotv1.VolumeSnapshotContent) *report.Finding {
	ref := content.Spec.VolumeSnapshotRef
	snap := w.Snapshots[input.Key{Namespace: ref.Namespace, Name: ref.Name}]
	if content.DeletionTimestamp == nil || snap != nil && snap.DeletionTimestamp != nil ||
		contentError(w, content) == "" && !w.Overdue(content.DeletionTimestamp, grace) {
		return nil
	}
	return terminatingContent(w, content)
}

func contentError(w *world.World, content *snapshotv1.VolumeSnapshotContent) string {
	if content.Status != nil && content.Status.Error != nil {
		return ptr.Deref(content.Status.Error.Message, "")
	}
	return ptr.Deref(w.LastEvent(content, world.Because("SnapshotDeleteError")), corev1.Event{}).Message
}

func terminatingContent(w *world.World, content *snapshotv1.VolumeSnapshotContent) *report.Finding {
	ref := content.Spec.VolumeSnapshotRef
	at := report.Focus{Extra: &report.Link{Role: report.RoleSnapshot, Name: ref.Name, State: "its content is Terminating"}}
	finding := report.New(report.Terminating, content, at, report.RoleSnapshot, "the content is being deleted")
	snap := w.Snapshots[input.Key{Namespace: ref.Namespace, Name: ref.Name}]
	return heldBy(finding, content.Finalizers, func(i int) hold {
		if content.Finalizers[i] != snapshot.ContentFinalizer {
			return foreign(w, content, i)
		}
		driver := "driver " + content.Spec.Driver
		h := hold{remover: "the snapshotter of " + driver, waitsFor: driver + " to delete the snapshot's data"}
		if snap != nil && snap.DeletionTimestamp == nil && snap.UID == ref.UID {
			h.waitsFor = fmt.Sprintf("snapshot %s/%s to be deleted", ref.Namespace, ref.Name)
			h.fixes = []report.Fix{{Description: "leave it, or delete that snapshot if it is no longer needed"}}
			return h
		}
		if step, _ := snapshot.DecideContent(content); step != snapshot.Destroy {
			h.waitsFor = "its snapshotter to let it go"
		}
		if failure := contentError(w, content); failure != "" {
			h.waitsFor += ", which fails: " + failure
		}
		h.fixes = []report.Fix{
			remedy.Inspect(w, content, "check that "+h.remover+" is running, and read its log"),
			strip(w, content, i, "if the driver, or the node with the data, is gone for good",
				"Data that is left stays in the storage system, for you to delete."),
		}
		return h
	})
}
