package deletion

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/lost"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/protection"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

// Volume returns nil for a volume that is in order, or absent. Only its phase
// shows that a volume is Released: its claim may be in a namespace that was not read.
func Volume(w *world.World, volume *corev1.PersistentVolume) *report.Finding {
	switch {
	case volume == nil:
		return nil
	case w.HeirOf(volume) != nil && w.Query.Target == input.RefOf(volume):
		return lost.Replaced(w, w.HeirOf(volume))
	case w.HeirOf(volume) != nil:
		return nil // It is that claim's finding.
	case world.Kept(volume):
		return nil
	case volume.DeletionTimestamp != nil:
		return terminatingVolume(w, w.AroundVolume(volume))
	case volume.Status.Phase != corev1.VolumeReleased && volume.Status.Phase != corev1.VolumeFailed:
		return nil
	}
	at, ref := w.AroundVolume(volume), volume.Spec.ClaimRef
	if ref == nil || !binding.IsAbandoned(volume, w.Claim(ref.Namespace, ref.Name)) {
		return report.New(report.WaitsForBinder, volume, at, report.RoleVolume,
			"the volume has been freed, and the volume controller has not noticed yet").
			Fix(remedy.CheckController(w, volume))
	}

	step := w.Run(func() binding.Step { return w.Binder.ForVolume(w.Binder.Volume(volume.Name)) })
	finding := report.New(report.Released, volume, at, report.RoleVolume, "%s", step.Message)
	keep := report.Fix{Description: "keep the data, and stop the attempts to reclaim it", Command: remedy.Retain(w, volume)}
	switch {
	case step.Cause == binding.Retained:
		finding.Message += fmt.Sprintf("; no claim can take it while its claimRef still names the old claim %s/%s by UID",
			ref.Namespace, ref.Name)
		return finding.Fix(reuse(w, volume)...)
	case step.Cause == binding.WaitsForDeleter && abandoned(w, volume) != "":
		finding.Cause, finding.Message = report.ReclaimFailed,
			"the volume's claim is gone, and no driver will ever delete it: "+abandoned(w, volume)
		finding.At.Node = w.HomeOf(volume)
		return finding.Fix(forget(w, volume), remedy.Inspect(w, volume, "mend that, and the driver deletes the disk and the volume"))
	case step.Cause == binding.WaitsForDeleter && w.Outage(w.HomeOf(volume)) != "":
		finding.At.Node = w.HomeOf(volume)
		finding.Message += fmt.Sprintf(", but its disk lies on node %s, which %s", finding.At.Node, w.Outage(finding.At.Node))
		return finding.Fix(remedy.InspectNode(w, finding.At.Node, "bring that node back, and its driver deletes the disk"),
			forget(w, volume))
	case step.Cause == binding.WaitsForDeleter:
		trouble := deletionTrouble(w, at)
		finding.Message += trouble
		if trouble != "" {
			finding.Cause = report.ReclaimFailed
		}
		return finding.Fix(remedy.Inspect(w, volume, "if this lasts, check that "+binding.Deleter(volume)+" is running, and read its log"),
			keep)
	case volume.Status.Phase == corev1.VolumeFailed, step.Action == binding.None:
		finding.Cause, finding.Message = report.ReclaimFailed, cmp.Or(volume.Status.Message, step.Message)
		if step.Action == binding.None {
			finding.Message = step.Message
		}
		return finding.Fix(reuse(w, volume)...)
	default:
		return finding.Fix(remedy.CheckController(w, volume), keep)
	}
}

func reuse(w *world.World, volume *corev1.PersistentVolume) (fixes []report.Fix) {
	ref := volume.Spec.ClaimRef
	// A claim of that name that is bound has its data, and the next one should get that.
	if heir := w.Claim(ref.Namespace, ref.Name); heir == nil || heir.Status.Phase != corev1.ClaimBound {
		again := remedy.Reserve(w, volume, input.Key{Namespace: ref.Namespace, Name: ref.Name})
		again.Description = fmt.Sprintf("give the data to the next claim named %s/%s", ref.Namespace, ref.Name)
		fixes = append(fixes, again)
	}
	unchanged := []remedy.Op{remedy.Provided(remedy.ClaimUIDPath, ref.UID), remedy.Provided(remedy.PhasePath, volume.Status.Phase)}
	return append(fixes, report.Fix{
		Description: "make the volume Available to any claim",
		Command:     remedy.Patch(w, volume, append(unchanged, remedy.Remove("/spec/claimRef"))...),
		Warning:     "Any claim that fits, in any namespace, can then read and overwrite the data. Wipe the volume first.",
	}, report.Fix{
		Description: "delete the volume object; its disk stays, for you to remove",
		Command:     remedy.InTurn(remedy.Retain(w, volume, unchanged...), remedy.Kubectl(w, "delete", volume, "--wait=false")),
		Warning:     "The cluster forgets where the data is.",
	})
}

// deletionTrouble returns a clause that says why a provisioner does not delete a disk, or "".
func deletionTrouble(w *world.World, at report.Focus) string {
	users := provisioning.Users{Claim: at.Claim}
	for _, attachment := range w.Attachments[at.Volume.Name] {
		users.Nodes = append(users.Nodes, attachment.Spec.NodeName)
	}
	if step, reason := provisioning.ForVolume(at.Volume, users); step == provisioning.Hold {
		return ", but " + reason
	}
	if event := w.LastEvent(at.Volume, world.Because("VolumeFailedDelete")); event != nil {
		return ", which fails: " + event.Message
	}
	return ""
}

func terminatingVolume(w *world.World, at report.Focus) *report.Finding {
	volume := at.Volume
	finding := report.New(report.Terminating, volume, at, report.RoleVolume, "the volume is being deleted")
	if protection.VolumeInUse(volume) && volume.Spec.ClaimRef != nil && slices.Contains(volume.Finalizers, protection.VolumeFinalizer) {
		// The other finalizers have their turn only after the claim.
		return heldBy(finding, []string{protection.VolumeFinalizer}, func(int) hold { return boundHold(w, at) })
	}
	return heldBy(finding, volume.Finalizers, func(i int) hold {
		switch finalizer, attachments := volume.Finalizers[i], w.Attachments[volume.Name]; {
		case finalizer == protection.VolumeFinalizer:
			return behind(volumeController, "the volume controller to notice that it is not bound", nil, remedy.CheckController(w, volume))
		case strings.HasPrefix(finalizer, attacherPrefix) && len(attachments) > 0:
			return behind("the driver's attacher", "node "+attachments[0].Spec.NodeName+" to let it go", lingering(w, attachments[0]))
		case strings.HasPrefix(finalizer, attacherPrefix):
			return leftBehind(w, volume, i, "the driver's attacher", "it is attached to no node", input.KindAttachment)
		case finalizer != provisioning.VolumeFinalizer && finalizer != storagehelpers.PVDeletionInTreeProtectionFinalizer:
			return foreign(w, volume, i)
		}
		const waitsFor, diskStays = "its provisioner to delete the disk", "The disk is not deleted, and the cluster forgets where it is."
		if reason := abandoned(w, volume); reason != "" {
			return behind(provisioner, waitsFor+", but "+reason, nil, strip(w, volume, i, "if that is for good", diskStays))
		}
		return behind(provisioner, waitsFor+deletionTrouble(w, at), nil,
			remedy.Inspect(w, volume, "check that the provisioner is running, and read its log"),
			strip(w, volume, i, "if the provisioner is gone for good", diskStays))
	})
}

// boundHold is that of a deleted volume that still has its claim.
func boundHold(w *world.World, at report.Focus) hold {
	ref := at.Volume.Spec.ClaimRef
	waitsFor := fmt.Sprintf("claim %s/%s to be deleted", ref.Namespace, ref.Name)
	if at.Claim != nil && at.Claim.DeletionTimestamp != nil {
		return behind(volumeController, waitsFor, Claim(w, at.Claim))
	}
	var fixes []report.Fix
	if at.Volume.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain {
		fixes = append(fixes, report.Fix{
			Description: "if the deletion was a mistake, keep the claim, which goes on working, and make the data safe",
			Command:     remedy.Retain(w, at.Volume),
		})
	}
	if at.Claim != nil {
		fixes = append(fixes, remedy.WithDataKept(w, at, remedy.DeleteClaim(w, at.Claim, "delete the claim"))...)
	}
	return behind(volumeController, waitsFor, nil,
		append(fixes, report.Fix{Description: "leave it: the claim goes on working, though the deletion cannot be taken back"})...)
}

// abandoned says why no driver will ever delete a volume's disk, or gives "".
func abandoned(w *world.World, volume *corev1.PersistentVolume) string {
	driver, home := binding.Deleter(volume), w.HomeOf(volume)
	switch {
	case w.Gone(home):
		return "its disk lies on node " + home + ", which no longer exists"
	case volume.Spec.CSI == nil || w.LastEvent(volume, world.Because("VolumeFailedDelete")) != nil:
		return ""
	case !w.Registered[driver] && w.Drivers[driver] == nil && len(w.CSINodes) > 0 && knowsAll(w, input.KindDriver):
		return "driver " + driver + " is not installed: it has no CSIDriver, and no node has registered it"
	}
	return ""
}

// forget is the fix that removes a Released volume without its driver. Under Retain, nothing puts the finalizer back.
func forget(w *world.World, volume *corev1.PersistentVolume) report.Fix {
	ops := []remedy.Op{remedy.Provided(remedy.ClaimUIDPath, volume.Spec.ClaimRef.UID),
		remedy.Provided(remedy.PhasePath, volume.Status.Phase)}
	fix := report.Fix{Description: "if that is for good, delete the volume object",
		Warning: "The disk, if it still exists, stays for you to remove."}
	if i := slices.Index(volume.Finalizers, provisioning.VolumeFinalizer); i >= 0 {
		ops = append(ops, without(volume, i)...)
		fix.Description += ", without the finalizer that only its driver would remove"
	}
	fix.Command = remedy.InTurn(remedy.Retain(w, volume, ops...), remedy.Kubectl(w, "delete", volume, "--wait=false"))
	return fix
}
