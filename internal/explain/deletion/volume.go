package deletion

import (
	"cmp"
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/lost"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/binding"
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
