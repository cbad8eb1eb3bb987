package deletion

import (
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/snapshots"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/snapshot"
)

// Group explains a group snapshot that is being deleted, or one that is not ready.
func Group(w *world.World, group *snapshot.Group) *report.Finding {
	if group.DeletionTimestamp == nil {
		return snapshots.Group(w, group)
	}
	at := report.Focus{Extra: &report.Link{Role: report.RoleSnapshot, Name: group.Name, State: "Terminating"}}
	finding := report.New(report.Terminating, group, at, report.RoleSnapshot, "the group snapshot is being deleted")
	return heldBy(finding, group.Finalizers, func(i int) hold {
		if group.Finalizers[i] != snapshot.GroupFinalizer {
			return foreign(w, group, i)
		}
		for _, member := range pick.OldestFirst(w.Snapshots) {
			restoring := w.Restoring(member)
			if member.Namespace == group.Namespace && snapshot.GroupOf(member) == group.Name && len(restoring) > 0 {
				return filling(w, group.Namespace, restoring, snapshotController, "restored")
			}
		}
		return hold{remover: snapshotController, waitsFor: "its snapshots and its content to be deleted", fixes: []report.Fix{
			remedy.Inspect(w, group, "check that a snapshot controller and the driver's snapshotter run, and that both serve groups"),
			strip(w, group, i, "if they will not run again", "The group's content and data are left for you to delete."),
		}}
	})
}
