package deletion

import (
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/protection"
	"github.com/stowage/stowage/internal/rules/provisioning"
	"github.com/stowage/stowage/internal/rules/snapshot"
)

// Claim explains a claim that is being deleted.
func Claim(w *world.World, claim *corev1.PersistentVolumeClaim) *report.Finding {
	finding := w.ClaimFinding(report.Terminating, claim, report.RoleClaim, "the claim is being deleted")
	finding.Fix(takeBack(w, finding.At)...)
	return heldBy(finding, claim.Finalizers, func(i int) hold {
		h := claimHold(w, claim, i)
		var fixes []report.Fix
		for _, fix := range h.fixes {
			if fix.Warning == "" {
				fixes = append(fixes, fix) // It only looks, or mends.
			} else {
				fixes = append(fixes, remedy.WithDataKept(w, finding.At, fix)...)
			}
		}
		h.fixes = fixes
		return h
	})
}

// claimHold says what stands behind the claim's i-th finalizer.
func claimHold(w *world.World, claim *corev1.PersistentVolumeClaim, i int) hold {
	switch claim.Finalizers[i] {
	case protection.ClaimFinalizer:
		return podsHold(w, claim)
	case snapshot.ClaimFinalizer:
		taking := pick.All(w.SnapshotsOf[binding.KeyOf(claim)], func(snap *snapshotv1.VolumeSnapshot) bool {
			return snapshot.HoldsClaim(snap, claim.Name)
		})
		if len(taking) == 0 {
			return leftBehind(w, claim, i, snapshotController, "no snapshot is being taken of it", input.KindSnapshot)
		}
		h := behind(snapshotController, prose.List("snapshot", pick.Names(taking))+" to be taken", Snapshot(w, taking[0]))
		if taking[0].DeletionTimestamp == nil {
			h.fixes = append(h.fixes, report.Fix{
				Description: "give up snapshot " + taking[0].Name + ", and delete it",
				Command:     remedy.Kubectl(w, "delete", taking[0], "--wait=false"),
				Warning:     "The snapshot is not ready, so it keeps none of the claim's data.",
			})
		}
		return h
	case provisioning.CloneFinalizer:
		names := w.Filling[provisioning.Source{Kind: provisioning.FromClaim, Namespace: claim.Namespace, Name: claim.Name}]
		if len(names) == 0 {
			return leftBehind(w, claim, i, provisioner, "no claim is being cloned from it", input.KindClaim)
		}
		return filling(w, claim.Namespace, names, provisioner, "cloned")
	}
	return foreign(w, claim, i)
}

func podsHold(w *world.World, claim *corev1.PersistentVolumeClaim) hold {
	pods := w.Holders(claim)
	switch {
	case len(pods) == 0 && !w.Sees(input.KindPod):
		return behind(volumeController,
			"the pods that use it to be deleted", nil, remedy.Inspect(w, claim, "find the pods that use the claim"))
	case len(pods) == 0:
		return behind(volumeController, "the volume controller to notice that no pod uses it", nil, remedy.CheckController(w, claim))
	}
	waitsFor := prose.List("pod", pick.Names(pods)) + " to be deleted"
	if staying := pick.All(pods, func(pod *corev1.Pod) bool { return pod.DeletionTimestamp == nil }); len(staying) > 0 {
		return behind(volumeController, waitsFor, nil, remedy.StopPods(w, staying).Warn("The claim's deletion then goes on."))
	}
	for _, pod := range pods {
		if root := Pod(w, pod); root != nil {
			return behind(volumeController, waitsFor, root)
		}
	}
	return behind(volumeController, waitsFor, nil, remedy.Inspect(w, pods[0], "wait for the pod, which is ending"))
}

// takeBack returns the fix that undoes the deletion of a bound claim, or failing that spares its data.
// Its pods run on: a node keeps what it has mounted for as long as the pod lives.
func takeBack(w *world.World, at report.Focus) []report.Fix {
	claim, volume := at.Claim, at.Volume
	if volume == nil || volume.DeletionTimestamp != nil || !world.InService(volume) || volume.Spec.ClaimRef.UID != claim.UID ||
		!remedy.Held(w, claim) {
		return nil
	}
	plan := remedy.Remaking{
		Guards:  []remedy.Op{remedy.Provided(remedy.UIDPath, claim.UID)},
		Changes: remedy.BindTo(claim, volume),
		Before:  []string{remedy.Retain(w, volume)},
		Between: []string{remedy.Patch(w, volume, remedy.Provided(remedy.ClaimUIDPath, claim.UID), remedy.Remove(remedy.ClaimUIDPath))},
	}
	fix := report.Fix{
		Description: "if the deletion was a mistake, take it back: " +
			"create the claim again on " + volume.Name + ", whose policy becomes Retain",
		Warning: remedy.SavedWarning,
	}
	place, owner := w.ReplicaOf(claim), metav1.GetControllerOf(claim)
	possible := len(claim.OwnerReferences) == 0 && !w.MayBeReplica(claim)
	if place != nil {
		pod := w.Pods[place.Pod]
		if pod != nil && pod.Status.Phase == corev1.PodRunning && pod.DeletionTimestamp == nil {
			plan.Before = append(plan.Before, remedy.Check(w, pod, remedy.Provided(remedy.PhasePath, corev1.PodRunning)))
			possible = owner == nil || owner.Name == place.Set.Name
		} else {
			plan.Pause, fix.Warning = place, remedy.AsideWarning(place.Set)
			possible = w.OperatorOf(claim) == ""
		}
	}
	// Nothing can be created in a namespace that is being deleted.
	doomed := w.Namespaces[claim.Namespace] != nil && w.Namespaces[claim.Namespace].DeletionTimestamp != nil
	switch {
	case possible && !doomed:
		fix.Command = remedy.Remake(w, claim, plan)
		return []report.Fix{fix}
	case (doomed || w.RemakerOf(claim) != "") && volume.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain:
		return []report.Fix{{Description: "make the data safe, so that " + volume.Name +
			" outlives the claim", Command: remedy.Retain(w, volume)}}
	default:
		return nil
	}
}
