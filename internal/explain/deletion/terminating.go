// Package deletion explains what does not go: an object that a finalizer holds, and a volume whose claim is gone.
package deletion

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/protection"
	"github.com/stowage/stowage/internal/rules/provisioning"
	"github.com/stowage/stowage/internal/rules/snapshot"
)

func Claim(w *world.World, claim *corev1.PersistentVolumeClaim) *report.Finding {
	finding := w.ClaimFinding(report.Terminating, claim, report.RoleClaim, "the claim is being deleted")
	finding.Fix(takeBack(w, finding.At)...)
	var holds []string
	for i, finalizer := range claim.Finalizers {
		hold, fixes := claimHold(w, finding.At, i)
		holds = append(holds, fmt.Sprintf("%s (finalizer %s)", hold, finalizer))
		finding.Fix(fixes...)
	}
	return heldBy(finding, holds)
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
	switch {
	case possible:
		fix.Command = remedy.Remake(w, claim, plan)
		return []report.Fix{fix}
	case w.RemakerOf(claim) != "" && volume.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain:
		return []report.Fix{{Description: "make the data safe, so that " + volume.Name +
			" outlives the claim", Command: remedy.Retain(w, volume)}}
	default:
		return nil
	}
}

func heldBy(f *report.Finding, holds []string) *report.Finding {
	if len(holds) > 0 {
		f.Message += ", and waits for " + strings.Join(holds, " and for ")
	}
	return f
}

// claimHold says what stands behind the claim's i-th finalizer.
func claimHold(w *world.World, at report.Focus, i int) (string, []report.Fix) {
	claim := at.Claim
	switch claim.Finalizers[i] {
	case protection.ClaimFinalizer:
		if pods := w.Holders(claim); len(pods) > 0 {
			return prose.List("pod", pick.Names(pods)) + " to be deleted", remedy.WithDataKept(w, at, remedy.StopPods(w, pods))
		}
		if !w.Sees(input.KindPod) {
			return "the pods that use it to be deleted", []report.Fix{{
				Description: "find the pods that use the claim",
				Command:     remedy.Kubectl(w, "describe", claim),
			}}
		}
		return "the volume controller to notice that no pod uses it", []report.Fix{remedy.CheckController(w, claim)}
	case snapshot.ClaimFinalizer:
		var names []string
		for _, snap := range w.Snapshots {
			if snap.Namespace == claim.Namespace && snapshot.HoldsClaim(snap, claim.Name) {
				names = append(names, snap.Name)
			}
		}
		if len(names) > 0 {
			return prose.List("snapshot", names) + " to be taken", []report.Fix{{
				Description: "let the snapshot become ready, or delete it",
				Warning:     remedy.LossWarning(at.Volume),
			}}
		}
	case provisioning.CloneFinalizer:
		names := w.Filling[provisioning.Source{Kind: provisioning.FromClaim, Namespace: claim.Namespace, Name: claim.Name}]
		if len(names) > 0 {
			return prose.List("claim", names) + " to be cloned from it", []report.Fix{{
				Description: "let the clone be provisioned, or delete it",
				Warning:     remedy.LossWarning(at.Volume),
			}}
		}
	}
	return "a controller to clean up", remedy.WithDataKept(w, at, dropFinalizer(w, claim, i))
}

func dropFinalizer(w *world.World, object metav1.Object, i int) report.Fix {
	path, finalizer := fmt.Sprintf("/metadata/finalizers/%d", i), object.GetFinalizers()[i]
	return report.Fix{
		Description: "remove the finalizer, if the controller behind " + finalizer + " is gone for good",
		Command:     remedy.Patch(w, object, remedy.Provided(path, finalizer), remedy.Remove(path)),
		Warning:     "Whatever the finalizer was guarding, such as a backup or a disk to delete, is skipped.",
	}
}

func terminatingVolume(w *world.World, at report.Focus) *report.Finding {
	volume := at.Volume
	finding := report.New(report.Terminating, volume, at, report.RoleVolume, "the volume is being deleted")
	if protection.VolumeInUse(volume) && volume.Spec.ClaimRef != nil && slices.Contains(volume.Finalizers, protection.VolumeFinalizer) {
		// The other finalizers have their turn only after the claim.
		ref := volume.Spec.ClaimRef
		hold := fmt.Sprintf("claim %s/%s to be deleted (finalizer %s)", ref.Namespace, ref.Name, protection.VolumeFinalizer)
		heldBy(finding, []string{hold})
		if volume.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain {
			finding.Fix(report.Fix{
				Description: "if the deletion was a mistake, keep the claim, which goes on working, and make the data safe",
				Command:     remedy.Retain(w, volume),
			})
		}
		if at.Claim != nil {
			finding.Fix(remedy.WithDataKept(w, at, remedy.DeleteClaim(w, at.Claim, "delete the claim"))...)
		}
		return finding.Fix(report.Fix{Description: "leave it: the claim goes on working, though the deletion cannot be taken back"})
	}
	var holds []string
	for i, finalizer := range volume.Finalizers {
		hold, fix := "a controller to clean up", dropFinalizer(w, volume, i)
		switch attachments := w.Attachments[volume.Name]; {
		case finalizer == protection.VolumeFinalizer:
			hold, fix = "the volume controller to notice that it is not bound", remedy.CheckController(w, volume)
		case strings.HasPrefix(finalizer, "external-attacher/") && len(attachments) > 0:
			hold = "node " + attachments[0].Spec.NodeName + " to let it go"
			fix = report.Fix{Description: "see why the volume is not detached", Command: remedy.Kubectl(w, "describe", attachments[0])}
		case finalizer == provisioning.VolumeFinalizer, finalizer == storagehelpers.PVDeletionInTreeProtectionFinalizer:
			hold = "its provisioner to delete the disk" + deletionTrouble(w, at)
			finding.Fix(remedy.Inspect(w, volume, "check that the provisioner is running, and read its log"))
		}
		holds = append(holds, fmt.Sprintf("%s (finalizer %s)", hold, finalizer))
		finding.Fix(fix)
	}
	return heldBy(finding, holds)
}
