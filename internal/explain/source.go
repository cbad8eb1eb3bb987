package explain

import (
	"cmp"
	"fmt"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/migration"
	"github.com/stowage/stowage/internal/rules/provisioning"
	"github.com/stowage/stowage/internal/rules/snapshot"
)

func (w *world) unusableSnapshot(claim *corev1.PersistentVolumeClaim, source provisioning.Source, driver string) *Finding {
	snap := w.snapshots[key{Namespace: source.Namespace, Name: source.Name}]
	finding := w.claimFinding(SourceUnusable, claim, roleSnapshot,
		"the claim is to be restored from snapshot %s, which does not exist", source.Name)
	finding.at.extra = &Link{Role: roleSnapshot, Name: source.Name, State: w.absent(kindSnapshot, "does not exist")}
	if snap == nil {
		if !w.sees(kindSnapshot) && !draft(claim) {
			return nil
		}
		return w.missingSource(finding, source, func() []string { return namesIn(w.snapshots, source.Namespace) })
	}
	if own := w.forSnapshot(snap); own != nil && own.Cause == SnapshotNotReady {
		finding.Cause, finding.at.extra = SnapshotNotReady, own.at.extra
		finding.Message = fmt.Sprintf("the claim is to be restored from snapshot %s, which is not ready: %s", snap.Name, own.Message)
		return finding.fix(own.Fixes...)
	}
	if draft(snap) || !w.sees(kindContent) {
		return nil
	}
	_, err := provisioning.CheckRestore(driver, claim, snap, w.contents[snapshot.ContentName(snap)])
	if err != nil {
		finding.Message, finding.at.extra.State = err.Error(), "ready"
		return w.growTo(finding, ptr.Deref(snap.Status, snapshotv1.VolumeSnapshotStatus{}).RestoreSize)
	}
	return nil
}

func (w *world) unusableOriginal(claim *corev1.PersistentVolumeClaim, source provisioning.Source, driver string) *Finding {
	finding := w.claimFinding(SourceUnusable, claim, roleClaim,
		"the claim is to be cloned from claim %s, which does not exist", source.Name)
	original := w.claim(source.Namespace, source.Name)
	if original == nil {
		return w.missingSource(finding, source, func() []string {
			return filter(namesIn(w.claims, source.Namespace), func(name string) bool { return name != claim.Name })
		})
	}
	if draft(original) || !w.sees(kindVolume) {
		return nil
	}
	var volume *corev1.PersistentVolume
	var err error
	if stored := w.volumes[original.Spec.VolumeName]; stored != nil {
		volume, _, err = migration.Plugins{}.Volume(stored)
	}
	if err == nil {
		_, err = provisioning.CheckClone(driver, claim, original, volume)
	}
	if err == nil {
		return nil
	}
	finding.Message = err.Error()
	return w.growTo(finding, original.Spec.Resources.Requests.Storage())
}

func (w *world) missingSource(finding *Finding, source provisioning.Source, others func() []string) *Finding {
	claim := finding.at.claim
	meant := w.spelling.guess(Ref{Kind: string(source.Kind), Namespace: source.Namespace, Name: source.Name}, others)
	if meant != "" {
		finding.Message += "; did you mean " + meant + "?"
		// The API server fills in both fields.
		finding.fix(w.correctClaim(claim, "the source "+meant, set("/spec/dataSource/name", meant), set("/spec/dataSourceRef/name", meant)))
	}
	return finding.fix(Fix{Description: fmt.Sprintf("create %s %s in namespace %s", source.Kind, source.Name, source.Namespace)})
}

// growTo adds the fix for a source that the claim does not suit, given the source's size if known.
func (w *world) growTo(finding *Finding, size *resource.Quantity) *Finding {
	claim := finding.at.claim
	if size != nil && amount.Compare(*claim.Spec.Resources.Requests.Storage(), *size) < 0 {
		return finding.fix(w.correctClaim(claim, "a request of "+size.String(), set(requestPath, size)))
	}
	return finding.fix(Fix{Description: "use a source that is ready, with the volume mode and the driver of the claim"})
}

func (w *world) forSnapshot(snap *snapshotv1.VolumeSnapshot) *Finding {
	if snapshot.Ready(snap) && snap.DeletionTimestamp == nil {
		return nil
	}
	source := ptr.Deref(snap.Spec.Source.PersistentVolumeClaimName, "")
	at := w.around(w.claim(snap.Namespace, source))
	at.claimName, at.extra = source, &Link{Role: roleSnapshot, Name: snap.Name, State: "not ready"}
	plan := snapshot.Decide(snapshot.Observed{
		Snapshot: snap, Content: w.contents[snapshot.ContentName(snap)], Claim: at.claim, Volume: at.volume, Classes: w.snapshotClasses,
		Restoring: w.filling[provisioning.Source{Kind: provisioning.FromSnapshot, Namespace: snap.Namespace, Name: snap.Name}],
	})
	finding := newFinding(SnapshotNotReady, snap, at, roleSnapshot, "%s", plan.Reason)
	if snap.DeletionTimestamp != nil {
		finding.Cause, at.extra.State = Terminating, "Terminating"
	}
	failure := ptr.Deref(ptr.Deref(snap.Status, snapshotv1.VolumeSnapshotStatus{}).Error, snapshotv1.VolumeSnapshotError{})

	switch trusted := w.seesWhatDecides(plan); {
	case plan.Step == snapshot.Fail && trusted && (plan.Cause != snapshot.ClaimNotBound || !draft(at.claim)):
		return finding.fix(w.snapshotFixes(snap, plan, at)...)
	case draft(snap):
		return nil
	case plan.Step == snapshot.WaitForRestore:
		return finding.fix(Fix{Description: "let that claim be provisioned, or delete it"})
	case plan.Step == snapshot.WaitForDriver:
		return finding.fix(w.findPods("if this lasts, read the log of the driver's snapshotter"))
	case trusted:
		finding.Message = "the snapshot controller has not acted on it yet"
	default:
		finding.Message = "it has reported no error"
	}
	finding.Message = cmp.Or(ptr.Deref(failure.Message, ""), finding.Message)
	return finding.fix(w.findPods("if this lasts, check that a snapshot controller is running: the stock one, or stowage controller"))
}

// seesWhatDecides reports whether a plan rests on objects that are absent, not merely hidden.
func (w *world) seesWhatDecides(plan snapshot.Plan) bool {
	switch plan.Cause {
	case snapshot.ClaimMissing:
		return w.sees(kindClaim)
	case snapshot.ClaimNotBound:
		return w.sees(kindVolume)
	case snapshot.ClassMissing, snapshot.NoDefaultClass:
		return w.sees(kindSnapshotClass)
	case "", snapshot.ContentMissing:
		return w.sees(kindContent)
	}
	return true
}

func (w *world) snapshotFixes(snap *snapshotv1.VolumeSnapshot, plan snapshot.Plan, at focus) []Fix {
	switch plan.Cause {
	case snapshot.ClaimMissing, snapshot.ClaimNotBound:
		return []Fix{{Description: "bring claim " + at.claimName + " to Bound; the snapshot is taken then"}}
	case snapshot.ClassMissing, snapshot.NoDefaultClass, snapshot.SeveralDefaults, snapshot.WrongDriver:
		driver := driverOf(at.volume)
		for _, class := range w.snapshotClasses {
			if class.Driver == driver {
				return []Fix{{
					Description: "give the snapshot volumeSnapshotClassName " + class.Name,
					Command:     w.patch(snap, set("/spec/volumeSnapshotClassName", class.Name)),
				}}
			}
		}
		return []Fix{{Description: "create a VolumeSnapshotClass for driver " + driver + ", and name it in the snapshot"}}
	case snapshot.BadParameters:
		return []Fix{{Description: "correct the parameters of the VolumeSnapshotClass"}}
	case snapshot.ContentMissing:
		return []Fix{{
			Description: "if the driver still has the snapshot's data, create VolumeSnapshotContent " +
				snapshot.ContentName(snap) + " for it",
		}}
	}
	return []Fix{{Description: "this snapshot cannot become ready; take another, of a bound CSI volume"}}
}
