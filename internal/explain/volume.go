package explain

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

// forVolume returns nil for a volume that is in order, or absent. Only its phase
// shows that a volume is Released: its claim may be in a namespace that was not read.
func (w *world) forVolume(volume *corev1.PersistentVolume) *Finding {
	switch {
	case volume == nil:
		return nil
	case w.heirOf(volume) != nil && w.query.Target == refOf(volume):
		return w.replaced(w.heirOf(volume))
	case w.heirOf(volume) != nil:
		return nil // It is that claim's finding.
	case kept(volume):
		return nil
	case volume.DeletionTimestamp != nil:
		return w.terminatingVolume(w.aroundVolume(volume))
	case volume.Status.Phase != corev1.VolumeReleased && volume.Status.Phase != corev1.VolumeFailed:
		return nil
	}
	at, ref := w.aroundVolume(volume), volume.Spec.ClaimRef
	if ref == nil || !binding.IsAbandoned(volume, w.claim(ref.Namespace, ref.Name)) {
		return newFinding(WaitsForBinder, volume, at, roleVolume,
			"the volume has been freed, and the volume controller has not noticed yet").
			fix(w.checkController())
	}

	step := w.run(func() binding.Step { return w.binder.ForVolume(w.binder.Volume(volume.Name)) })
	finding := newFinding(Released, volume, at, roleVolume, "%s", step.Message)
	keep := Fix{Description: "keep the data, and stop the attempts to reclaim it", Command: w.retain(volume)}
	switch {
	case step.Cause == binding.Retained:
		finding.Message += fmt.Sprintf("; no claim can take it while its claimRef still names the old claim %s/%s by UID",
			ref.Namespace, ref.Name)
		return finding.fix(w.reuse(volume)...)
	case step.Cause == binding.WaitsForDeleter:
		trouble := w.deletionTrouble(at)
		finding.Message += trouble
		if trouble != "" {
			finding.Cause = ReclaimFailed
		}
		return finding.fix(w.findPods("if this lasts, check that "+binding.Deleter(volume)+" is running, and read its log"), keep)
	case volume.Status.Phase == corev1.VolumeFailed, step.Action == binding.None:
		finding.Cause, finding.Message = ReclaimFailed, cmp.Or(volume.Status.Message, step.Message)
		if step.Action == binding.None {
			finding.Message = step.Message
		}
		return finding.fix(w.reuse(volume)...)
	default:
		return finding.fix(w.checkController(), keep)
	}
}

// heirOf returns the claim that lacks its earlier data, if that is on this volume.
func (w *world) heirOf(volume *corev1.PersistentVolume) *corev1.PersistentVolumeClaim {
	ref := volume.Spec.ClaimRef
	if ref == nil || inService(volume) {
		return nil
	}
	claim := w.claim(ref.Namespace, ref.Name)
	if !slices.Contains(w.earlierVolumes(claim), volume) {
		return nil
	}
	return claim
}

func (w *world) reuse(volume *corev1.PersistentVolume) (fixes []Fix) {
	ref := volume.Spec.ClaimRef
	// A claim of that name that is bound has its data, and the next one should get that.
	if heir := w.claim(ref.Namespace, ref.Name); heir == nil || heir.Status.Phase != corev1.ClaimBound {
		again := w.reserve(volume, key{Namespace: ref.Namespace, Name: ref.Name})
		again.Description = fmt.Sprintf("give the data to the next claim named %s/%s", ref.Namespace, ref.Name)
		fixes = append(fixes, again)
	}
	unchanged := []op{provided(claimUIDPath, ref.UID), provided(phasePath, volume.Status.Phase)}
	return append(fixes, Fix{
		Description: "make the volume Available to any claim",
		Command:     w.patch(volume, append(unchanged, remove("/spec/claimRef"))...),
		Warning:     "Any claim that fits, in any namespace, can then read and overwrite the data. Wipe the volume first.",
	}, Fix{
		Description: "delete the volume object; its disk stays, for you to remove",
		Command:     inTurn(w.retain(volume, unchanged...), w.kubectl("delete", volume, "--wait=false")),
		Warning:     "The cluster forgets where the data is.",
	})
}

// deletionTrouble returns a clause that says why a provisioner does not delete a disk, or "".
func (w *world) deletionTrouble(at focus) string {
	users := provisioning.Users{Claim: at.claim}
	for _, attachment := range w.attachments[at.volume.Name] {
		users.Nodes = append(users.Nodes, attachment.Spec.NodeName)
	}
	if step, reason := provisioning.ForVolume(at.volume, users); step == provisioning.Hold {
		return ", but " + reason
	}
	if event := w.lastEvent(at.volume, because("VolumeFailedDelete")); event != nil {
		return ", which fails: " + event.Message
	}
	return ""
}
