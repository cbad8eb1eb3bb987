package unbound

import (
	"fmt"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/snapshots"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/migration"
	"github.com/stowage/stowage/internal/rules/provisioning"
	"github.com/stowage/stowage/internal/rules/snapshot"
)

func unusableSnapshot(w *world.World, claim *corev1.PersistentVolumeClaim, source provisioning.Source, driver string) *report.Finding {
	snap := w.Snapshots[input.Key{Namespace: source.Namespace, Name: source.Name}]
	finding := w.ClaimFinding(report.SourceUnusable, claim, report.RoleSnapshot,
		"the claim is to be restored from snapshot %s, which does not exist", source.Name)
	finding.At.Extra = &report.Link{Role: report.RoleSnapshot, Name: source.Name, State: w.Absent(input.KindSnapshot, "does not exist")}
	if snap == nil {
		if !w.Sees(input.KindSnapshot) && !input.Draft(claim) {
			return nil
		}
		return missingSource(w, finding, source, func() []string { return pick.NamesIn(w.Snapshots, source.Namespace) })
	}
	if own := snapshots.Snapshot(w, snap); own != nil {
		finding.Cause, finding.At.Extra = report.SnapshotNotReady, own.At.Extra
		finding.Message = fmt.Sprintf("the claim is to be restored from snapshot %s, which is not ready: %s", snap.Name, own.Message)
		return finding.Fix(own.Fixes...)
	}
	if input.Draft(snap) || !w.Sees(input.KindContent) {
		return nil
	}
	_, err := provisioning.CheckRestore(driver, claim, snap, w.Contents[snapshot.ContentName(snap)])
	if err != nil {
		finding.Message, finding.At.Extra.State = err.Error(), "ready"
		return growTo(w, finding, ptr.Deref(snap.Status, snapshotv1.VolumeSnapshotStatus{}).RestoreSize)
	}
	return nil
}

func unusableOriginal(w *world.World, claim *corev1.PersistentVolumeClaim, source provisioning.Source, driver string) *report.Finding {
	finding := w.ClaimFinding(report.SourceUnusable, claim, report.RoleClaim,
		"the claim is to be cloned from claim %s, which does not exist", source.Name)
	original := w.Claim(source.Namespace, source.Name)
	if original == nil {
		return missingSource(w, finding, source, func() []string {
			return pick.All(pick.NamesIn(w.Claims, source.Namespace), func(name string) bool { return name != claim.Name })
		})
	}
	if input.Draft(original) || !w.Sees(input.KindVolume) {
		return nil
	}
	var volume *corev1.PersistentVolume
	var err error
	if stored := w.Volumes[original.Spec.VolumeName]; stored != nil {
		volume, _, err = migration.Plugins{}.Volume(stored)
	}
	if err == nil {
		_, err = provisioning.CheckClone(driver, claim, original, volume)
	}
	if err == nil {
		return nil
	}
	finding.Message = err.Error()
	return growTo(w, finding, original.Spec.Resources.Requests.Storage())
}

func missingSource(w *world.World, finding *report.Finding, source provisioning.Source, others func() []string) *report.Finding {
	claim := finding.At.Claim
	meant := w.Spelling.Guess(input.Ref{Kind: string(source.Kind), Namespace: source.Namespace, Name: source.Name}, others)
	if meant != "" {
		finding.Message += "; did you mean " + meant + "?"
		// The API server fills in both fields.
		finding.Fix(remedy.CorrectClaim(w, claim,
			"the source "+meant, remedy.Set("/spec/dataSource/name", meant), remedy.Set("/spec/dataSourceRef/name", meant)))
	}
	return finding.Fix(report.Fix{Description: fmt.Sprintf("create %s %s in namespace %s", source.Kind, source.Name, source.Namespace)})
}

// growTo adds the fix for a source that the claim does not suit, given the source's size if known.
func growTo(w *world.World, finding *report.Finding, size *resource.Quantity) *report.Finding {
	claim := finding.At.Claim
	if size != nil && amount.Compare(*claim.Spec.Resources.Requests.Storage(), *size) < 0 {
		return finding.Fix(remedy.CorrectClaim(w, claim, "a request of "+size.String(), remedy.Set(remedy.RequestPath, size)))
	}
	return finding.Fix(report.Fix{Description: "use a source that is ready, with the volume mode and the driver of the claim"})
}
