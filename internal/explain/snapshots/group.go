package snapshots

import (
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/snapshot"
)

// Group returns nil for a group snapshot that is ready. Its controller's reason is in its status.
func Group(w *world.World, group *snapshot.Group) *report.Finding {
	if snapshot.GroupReady(group) {
		return nil
	}
	if input.Draft(group) {
		w.NotChecked(group, "the taking of", "it is not applied yet")
		return nil
	}
	at := report.Focus{Extra: &report.Link{Role: report.RoleSnapshot, Name: group.Name, State: "not ready"}}
	finding := report.New(report.SnapshotNotReady, group, at, report.RoleSnapshot, "the group has reported no error")
	if group.Status == nil || group.Status.Error == nil {
		return finding.Fix(remedy.Inspect(w, group,
			"if this lasts, check that a snapshot controller and the driver's snapshotter run, and that both serve groups"))
	}
	finding.Message = ptr.Deref(group.Status.Error.Message, "the group has failed")
	return finding.Fix(report.Fix{
		Description: "mend that, and the group is taken; these are the claims and their labels",
		Command:     remedy.Command(w, "get", "pvc", "-n", group.Namespace, "--show-labels"),
	})
}
