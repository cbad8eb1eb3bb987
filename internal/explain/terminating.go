package explain

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/rules/protection"
	"github.com/stowage/stowage/internal/rules/provisioning"
	"github.com/stowage/stowage/internal/rules/snapshot"
)

func (w *world) terminatingClaim(claim *corev1.PersistentVolumeClaim) *Finding {
	finding := w.claimFinding(Terminating, claim, roleClaim, "the claim is being deleted")
	finding.fix(w.takeBack(finding.at)...)
	var holds []string
	for i, finalizer := range claim.Finalizers {
		hold, fixes := w.claimHold(finding.at, i)
		holds = append(holds, fmt.Sprintf("%s (finalizer %s)", hold, finalizer))
		finding.fix(fixes...)
	}
	return finding.heldBy(holds)
}

// takeBack returns the fix that undoes the deletion of a bound claim, or failing that spares its data.
// Its pods run on: a node keeps what it has mounted for as long as the pod lives.
func (w *world) takeBack(at focus) []Fix {
	claim, volume := at.claim, at.volume
	if volume == nil || volume.DeletionTimestamp != nil || !inService(volume) || volume.Spec.ClaimRef.UID != claim.UID || !w.held(claim) {
		return nil
	}
	plan := remaking{
		guards:  []op{provided(uidPath, claim.UID)},
		changes: bindTo(claim, volume),
		before:  []string{w.retain(volume)},
		between: []string{w.patch(volume, provided(claimUIDPath, claim.UID), remove(claimUIDPath))},
	}
	fix := Fix{
		Description: "if the deletion was a mistake, take it back: " +
			"create the claim again on " + volume.Name + ", whose policy becomes Retain",
		Warning: savedWarning,
	}
	place, owner := w.replicaOf(claim), metav1.GetControllerOf(claim)
	possible := len(claim.OwnerReferences) == 0 && !w.mayBeReplica(claim)
	if place != nil {
		pod := w.pods[place.pod]
		if pod != nil && pod.Status.Phase == corev1.PodRunning && pod.DeletionTimestamp == nil {
			plan.before = append(plan.before, w.check(pod, provided(phasePath, corev1.PodRunning)))
			possible = owner == nil || owner.Name == place.set.Name
		} else {
			plan.pause, fix.Warning = place, asideWarning(place.set)
			possible = w.operatorOf(claim) == ""
		}
	}
	switch {
	case possible:
		fix.Command = w.remake(claim, plan)
		return []Fix{fix}
	case w.remakerOf(claim) != "" && volume.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain:
		return []Fix{{Description: "make the data safe, so that " + volume.Name + " outlives the claim", Command: w.retain(volume)}}
	default:
		return nil
	}
}

func (f *Finding) heldBy(holds []string) *Finding {
	if len(holds) > 0 {
		f.Message += ", and waits for " + strings.Join(holds, " and for ")
	}
	return f
}

// claimHold says what stands behind the claim's i-th finalizer.
func (w *world) claimHold(at focus, i int) (string, []Fix) {
	claim := at.claim
	switch claim.Finalizers[i] {
	case protection.ClaimFinalizer:
		if pods := w.holders(claim); len(pods) > 0 {
			return listOf("pod", namesOf(pods)) + " to be deleted", w.withDataKept(at, w.stopPods(pods))
		}
		if !w.sees(kindPod) {
			return "the pods that use it to be deleted", []Fix{{
				Description: "find the pods that use the claim",
				Command:     w.kubectl("describe", claim),
			}}
		}
		return "the volume controller to notice that no pod uses it", []Fix{w.checkController()}
	case snapshot.ClaimFinalizer:
		var names []string
		for _, snap := range w.snapshots {
			if snap.Namespace == claim.Namespace && snapshot.HoldsClaim(snap, claim.Name) {
				names = append(names, snap.Name)
			}
		}
		if len(names) > 0 {
			return listOf("snapshot", names) + " to be taken", []Fix{{
				Description: "let the snapshot become ready, or delete it",
				Warning:     lossWarning(at.volume),
			}}
		}
	case provisioning.CloneFinalizer:
		names := w.filling[provisioning.Source{Kind: provisioning.FromClaim, Namespace: claim.Namespace, Name: claim.Name}]
		if len(names) > 0 {
			return listOf("claim", names) + " to be cloned from it", []Fix{{
				Description: "let the clone be provisioned, or delete it",
				Warning:     lossWarning(at.volume),
			}}
		}
	}
	return "a controller to clean up", w.withDataKept(at, w.dropFinalizer(claim, i))
}

func lossWarning(volume *corev1.PersistentVolume) string {
	switch {
	case volume == nil:
		return "Once the claim is gone, its volume, if it has one, may be deleted with its data."
	case volume.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain && volume.DeletionTimestamp != nil:
		return "Once the claim is gone, volume " + volume.Name + " goes too, and the cluster forgets where its data is."
	case volume.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain:
		return "Once the claim is gone, volume " + volume.Name + " is Released and keeps its data."
	default:
		return fmt.Sprintf("Once the claim is gone, the data of volume %s is destroyed: its reclaim policy is %s.",
			volume.Name, volume.Spec.PersistentVolumeReclaimPolicy)
	}
}

// withDataKept puts before a fix that ends a claim a variant that spares its data.
// If an empty claim would take the place of this one, the fix loses its command instead.
func (w *world) withDataKept(at focus, fix Fix) (fixes []Fix) {
	volume, remaker := at.volume, w.remakerOf(at.claim)
	switch {
	case remaker != "" && (at.claim.Spec.VolumeName != "" || hasSource(at.claim)):
		fix = Fix{
			Description: "if the data is meant to go, " + fix.Description,
			Warning:     sentence(remaker + " then starts over with a new claim"),
		}
	case volume != nil && volume.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain && fix.Command != "":
		fixes = append(fixes, Fix{"keep the volume's data, then " + fix.Description, inTurn(w.retain(volume), fix.Command), fix.Warning})
	}
	if at.claim.Spec.VolumeName != "" {
		fix.Warning = strings.TrimSpace(fix.Warning + " " + lossWarning(at.volume))
	}
	return append(fixes, fix)
}

func (w *world) retain(volume *corev1.PersistentVolume, tests ...op) string {
	return w.patch(volume, append(tests, set(policyPath, corev1.PersistentVolumeReclaimRetain))...)
}

func (w *world) dropFinalizer(object metav1.Object, i int) Fix {
	path, finalizer := fmt.Sprintf("/metadata/finalizers/%d", i), object.GetFinalizers()[i]
	return Fix{
		Description: "remove the finalizer, if the controller behind " + finalizer + " is gone for good",
		Command:     w.patch(object, provided(path, finalizer), remove(path)),
		Warning:     "Whatever the finalizer was guarding, such as a backup or a disk to delete, is skipped.",
	}
}

func (w *world) terminatingVolume(at focus) *Finding {
	volume := at.volume
	finding := newFinding(Terminating, volume, at, roleVolume, "the volume is being deleted")
	if protection.VolumeInUse(volume) && volume.Spec.ClaimRef != nil && slices.Contains(volume.Finalizers, protection.VolumeFinalizer) {
		// The other finalizers have their turn only after the claim.
		ref := volume.Spec.ClaimRef
		hold := fmt.Sprintf("claim %s/%s to be deleted (finalizer %s)", ref.Namespace, ref.Name, protection.VolumeFinalizer)
		finding.heldBy([]string{hold})
		if volume.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain {
			finding.fix(Fix{
				Description: "if the deletion was a mistake, keep the claim, which goes on working, and make the data safe",
				Command:     w.retain(volume),
			})
		}
		if at.claim != nil {
			finding.fix(w.withDataKept(at, w.deleteClaim(at.claim, "delete the claim"))...)
		}
		return finding.fix(Fix{Description: "leave it: the claim goes on working, though the deletion cannot be taken back"})
	}
	var holds []string
	for i, finalizer := range volume.Finalizers {
		hold, fix := "a controller to clean up", w.dropFinalizer(volume, i)
		switch attachments := w.attachments[volume.Name]; {
		case finalizer == protection.VolumeFinalizer:
			hold, fix = "the volume controller to notice that it is not bound", w.checkController()
		case strings.HasPrefix(finalizer, "external-attacher/") && len(attachments) > 0:
			hold = "node " + attachments[0].Spec.NodeName + " to let it go"
			fix = Fix{Description: "see why the volume is not detached", Command: w.kubectl("describe", attachments[0])}
		case finalizer == provisioning.VolumeFinalizer, finalizer == storagehelpers.PVDeletionInTreeProtectionFinalizer:
			hold = "its provisioner to delete the disk" + w.deletionTrouble(at)
			finding.fix(w.findPods("check that the provisioner is running, and read its log"))
		}
		holds = append(holds, fmt.Sprintf("%s (finalizer %s)", hold, finalizer))
		finding.fix(fix)
	}
	return finding.heldBy(holds)
}
