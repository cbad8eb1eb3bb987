// Package snapshots explains a snapshot that is not ready, and a schedule that fails.
package snapshots

import (
	"cmp"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/snapshot"
)

// Plan returns the snapshot controller's next step, and the chain through the snapshot.
func Plan(w *world.World, snap *snapshotv1.VolumeSnapshot) (snapshot.Plan, report.Focus) {
	source := ptr.Deref(snap.Spec.Source.PersistentVolumeClaimName, "")
	at := w.Around(w.Claim(snap.Namespace, source))
	at.ClaimName, at.Extra = source, &report.Link{Role: report.RoleSnapshot, Name: snap.Name, State: "not ready"}
	return snapshot.Decide(snapshot.Observed{
		Snapshot: snap, Content: w.Contents[snapshot.ContentName(snap)], Claim: at.Claim, Volume: at.Volume, Classes: w.SnapshotClasses,
		Restoring: w.Restoring(snap),
	}), at
}

// Snapshot returns nil for a snapshot that is ready, or being deleted.
func Snapshot(w *world.World, snap *snapshotv1.VolumeSnapshot) *report.Finding {
	if snapshot.Ready(snap) || snap.DeletionTimestamp != nil {
		return nil
	}
	plan, at := Plan(w, snap)
	finding := report.New(report.SnapshotNotReady, snap, at, report.RoleSnapshot, "%s", plan.Reason)
	failure := ptr.Deref(ptr.Deref(snap.Status, snapshotv1.VolumeSnapshotStatus{}).Error, snapshotv1.VolumeSnapshotError{})

	switch trusted := seesWhatDecides(w, plan); {
	case plan.Step == snapshot.Fail && trusted && (plan.Cause != snapshot.ClaimNotBound || !input.Draft(at.Claim)):
		return finding.Fix(snapshotFixes(w, snap, plan, at)...)
	case input.Draft(snap):
		return nil

	case plan.Step == snapshot.WaitForDriver:
		return finding.Fix(remedy.Inspect(w, snap, "if this lasts, read the log of the driver's snapshotter"))
	case trusted:
		finding.Message = "the snapshot controller has not acted on it yet"
	default:
		finding.Message = "it has reported no error"
	}
	finding.Message = cmp.Or(ptr.Deref(failure.Message, ""), finding.Message)
	return finding.Fix(remedy.Inspect(w, snap,
		"if this lasts, check that a snapshot controller is running: the stock one, or stowage controller"))
}

// seesWhatDecides reports whether a plan rests on objects that are absent, not merely hidden.
func seesWhatDecides(w *world.World, plan snapshot.Plan) bool {
	switch plan.Cause {
	case snapshot.ClaimMissing:
		return w.Sees(input.KindClaim)
	case snapshot.ClaimNotBound:
		return w.Sees(input.KindVolume)
	case snapshot.ClassMissing, snapshot.NoDefaultClass:
		return w.Sees(input.KindSnapshotClass)
	case "", snapshot.ContentMissing:
		return w.Sees(input.KindContent)
	}
	return true
}

func snapshotFixes(w *world.World, snap *snapshotv1.VolumeSnapshot, plan snapshot.Plan, at report.Focus) []report.Fix {
	switch plan.Cause {
	case snapshot.ClaimMissing, snapshot.ClaimNotBound:
		return []report.Fix{{Description: "bring claim " + at.ClaimName + " to Bound; the snapshot is taken then"}}
	case snapshot.ClassMissing, snapshot.NoDefaultClass, snapshot.SeveralDefaults, snapshot.WrongDriver:
		driver := world.DriverOf(at.Volume)
		for _, class := range w.SnapshotClasses {
			if class.Driver == driver {
				return []report.Fix{{
					Description: "give the snapshot volumeSnapshotClassName " + class.Name,
					Command:     remedy.Patch(w, snap, remedy.Set("/spec/volumeSnapshotClassName", class.Name)),
				}}
			}
		}
		return []report.Fix{{Description: "create a VolumeSnapshotClass for driver " + driver + ", and name it in the snapshot"}}
	case snapshot.BadParameters:
		return []report.Fix{{Description: "correct the parameters of the VolumeSnapshotClass"}}
	case snapshot.ContentMissing:
		return []report.Fix{{
			Description: "if the driver still has the snapshot's data, create VolumeSnapshotContent " +
				snapshot.ContentName(snap) + " for it",
		}}
	}
	return []report.Fix{{Description: "this snapshot cannot become ready; take another, of a bound CSI volume"}}
}
