package nodes

import (
	"fmt"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/rules/move"
	"github.com/stowage/stowage/internal/rules/snapshot"
)

// WaysOut adds the fixes for a volume that lies on a lost node, from the one that loses least.
func WaysOut(w *world.World, finding *report.Finding, node string) *report.Finding {
	claim, volume := finding.At.Claim, finding.At.Volume
	finding.At.Node = node
	back := report.Fix{
		Description: "bring that node back, with its disk and its name",
		Command:     remedy.Command(w, "get", "nodes", "--show-labels"),
		Warning:     "Do not just put the label on another node: the pod would get whatever is at the volume's path there, not its data.",
	}
	if !w.Gone(node) {
		back = remedy.InspectNode(w, node, "bring that node back; the volume is then as it was")
	}
	finding.Fix(back)
	if claim.Spec.VolumeName != volume.Name || input.Draft(claim) {
		return finding // The claim has no data there.
	}
	if standby := standbyOf(w, claim); standby != nil {
		finding.Fix(report.Fix{
			Description: "if the node is off, start from the standby on node " + standby.Spec.ToNode,
			Command:     remedy.Stowage(w, "move", claim, "--from-standby"),
			Warning:     "What was written after " + prose.Time(standby.Status.Target.AsOf.Time) + " stays behind on " + node + ".",
		})
	} else if world.DriverOf(volume) == api.Driver && w.Sees(input.KindTransfer) {
		finding.Message += "; the claim has no standby"
	} else if world.DriverOf(volume) == api.Driver {
		finding.Fix(report.Fix{Description: "if the claim has a standby, start from it with stowage move --from-standby"})
	}
	again := "delete claim " + claim.Name + " and its pods, and create it again"
	if remaker := w.RemakerOf(claim); remaker != "" {
		again = fmt.Sprintf("delete claim %s and its pods, and %s makes a new one", claim.Name, remaker)
	}
	return finding.Fix(fromBackup(w, claim, volume), report.Fix{
		Description: "start empty: " + again,
		Warning:     "The workload loses its data. " + remedy.LossWarning(volume),
	})
}

func standbyOf(w *world.World, claim *corev1.PersistentVolumeClaim) *api.VolumeTransfer {
	seen := move.World{Transfers: w.Transfers[binding.KeyOf(claim)]}
	if standby := seen.StandbyOf(claim); standby != nil && !standby.Status.Target.AsOf.IsZero() {
		return standby
	}
	return nil
}

// lastBackup returns the newest snapshot of a claim whose data is in a repository, or nil.
func lastBackup(w *world.World, claim *corev1.PersistentVolumeClaim) (last *snapshotv1.VolumeSnapshot) {
	for _, snap := range w.SnapshotsOf[binding.KeyOf(claim)] {
		content := w.Contents[snapshot.ContentName(snap)]
		if snapshot.Ready(snap) && snap.DeletionTimestamp == nil && content != nil && locality.IsBackup(content) {
			last = snap
		}
	}
	return last
}

// fromBackup makes the claim again, since a restore in place needs the volume's node.
func fromBackup(w *world.World, claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) report.Fix {
	backup := lastBackup(w, claim)
	if backup == nil || w.OperatorOf(claim) != "" || w.MayBeReplica(claim) {
		fix := report.Fix{Description: "if the claim has a backup, restore that to a new claim on another node"}
		if world.DriverOf(volume) == api.Driver {
			fix.Description += ": see stowage backup list, and stowage restore --as"
		}
		return fix
	}
	source := corev1.TypedLocalObjectReference{APIGroup: new(snapshotv1.GroupName), Kind: input.KindSnapshot, Name: backup.Name}
	plan := remedy.Remaking{
		Guards:  []remedy.Op{remedy.Provided(remedy.UIDPath, claim.UID), remedy.Provided(remedy.VolumeNamePath, volume.Name)},
		Changes: append(remedy.Unbind(claim), remedy.Set("/spec/dataSource", source), remedy.Set("/spec/dataSourceRef", source)),
		Pause:   w.ReplicaOf(claim),
		Before:  []string{remedy.Check(w, backup, remedy.Provided(remedy.UIDPath, backup.UID)), remedy.Retain(w, volume)},
	}
	fix := report.Fix{Description: "if the node is off, create the claim again from backup " + backup.Name, Warning: remedy.SavedWarning}
	if plan.Pause != nil {
		fix.Warning = remedy.AsideWarning(plan.Pause.Set)
	}
	if pods := w.Mounters(claim); len(pods) > 0 {
		plan.Between = []string{remedy.DeletePods(w, pods, "--force", "--ignore-not-found", "--wait=false")}
		fix = fix.Warn(remedy.StopWarning(pods))
	}
	fix.Command = remedy.Remake(w, claim, plan)
	return fix.Warn(fmt.Sprintf("What was written after %s stays behind on %s, which is Released and kept.",
		prose.Time(backup.CreationTimestamp.Time), volume.Name))
}
