package restore

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/keep"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

// All that a later run needs to know stands on the volumes.
const (
	// restoredAnnotation has the UID of the deleted claim, on a volume that is brought back.
	restoredAnnotation = api.Driver + "/restored-from"
	// claimAnnotation has the claim to create for such a volume, until it is bound.
	claimAnnotation = api.Driver + "/next-claim"
	// replacesAnnotation names the deleted PersistentVolume whose disk a volume has taken over.
	replacesAnnotation = api.Driver + "/replaces"
	// displacedAnnotation names the volume that took a volume's place, and policyAnnotation has its reclaim policy until then.
	displacedAnnotation = api.Driver + "/displaced-by"
	policyAnnotation    = api.Driver + "/reclaim-policy"
)

// Action is what the command does next to bring a volume back.
type Action string

// The actions.
const (
	SaveVolume   Action = "SaveVolume"   // write Move.Volume in place of Move.Seen
	CreateVolume Action = "CreateVolume" // create Move.Volume, and go on with that one
	SaveClaim    Action = "SaveClaim"    // write Move.Claim
	CreateClaim  Action = "CreateClaim"  // create Move.Claim
	DeleteClaim  Action = "DeleteClaim"  // delete the claim, if it is still as seen
	EvictPods    Action = "EvictPods"
	Wait         Action = "Wait"
	Finished     Action = "Finished"
)

// Move is an action, and what it needs.
type Move struct {
	Action Action
	// Reason is a sentence for the user. That of Wait and EvictPods completes "waiting for".
	Reason       string
	Seen, Volume *corev1.PersistentVolume
	Claim        *corev1.PersistentVolumeClaim
}

// Scene is a volume to bring back, and what was read after it; nil is what does not exist.
type Scene struct {
	Name   types.NamespacedName
	Volume *corev1.PersistentVolume
	// Replaced is the volume that Replaces names.
	Replaced *corev1.PersistentVolume
	// Claim has the name now. Present is the volume that it names, and Pods are its Holders.
	Claim   *corev1.PersistentVolumeClaim
	Present *corev1.PersistentVolume
	Pods    []corev1.Pod
}

// Displaces reports whether a claim has to go before the volume can have its name.
func (s Scene) Displaces() bool {
	switch {
	case s.Claim == nil:
		return false
	case s.Claim.DeletionTimestamp != nil:
		return true
	case s.Claim.Spec.VolumeName == "":
		return misfit(s.Claim, s.Volume) != ""
	}
	return s.Claim.Spec.VolumeName != s.Volume.Name
}

// Next returns the next move, or why there is none. The volume is reserved for the name before the claim
// of that name goes, so whoever creates the next claim, the command or a StatefulSet, that claim gets the volume.
func Next(s Scene) (Move, error) {
	volume, claim := s.Volume, s.Claim
	if err := s.check(); err != nil {
		return Move{}, err
	}
	switch {
	case s.Replaced != nil && replacementName(s.Replaced) == volume.Name && guarded(s.Replaced):
		return save(s.Replaced, letGo, "Let the deleted PV %s go", s.Replaced.Name), nil
	case volume.DeletionTimestamp != nil && !belongsTo(volume, claim):
		return s.replace(), nil
	case !s.reserved():
		return save(volume, s.reserve, "Reserved %s for the name %s", volume.Name, s.Name.Name), nil
	case s.Displaces():
		return s.displace(), nil
	case claim == nil:
		next, err := nextClaim(s.Name, volume)
		return Move{Action: CreateClaim, Claim: next, Reason: "Created claim " + s.Name.Name}, err
	}
	if next := pointed(claim, volume); !equality.Semantic.DeepEqual(claim, next) {
		return Move{Action: SaveClaim, Claim: next}, nil
	}
	switch {
	case !inspect.Bound(claim, volume):
		return Move{Action: Wait, Reason: fmt.Sprintf("claim %s to be bound", claim.Name)}, nil
	case metav1.HasAnnotation(volume.ObjectMeta, claimAnnotation) || DisplacedBy(volume) != "":
		return save(volume, settle, ""), nil
	}
	return Move{Action: Finished}, nil
}

// check comes before every move, so a refusal that can be foreseen comes before the first write.
func (s Scene) check() error {
	volume, claim := s.Volume, s.Claim
	switch {
	case !namesClaim(volume, s.Name):
		return fmt.Errorf("volume %s no longer names claim %s", volume.Name, s.Name)
	case volume.Spec.ClaimRef.UID == "" && volume.DeletionTimestamp != nil:
		return fmt.Errorf("volume %s is being deleted", volume.Name)
	case volume.Spec.ClaimRef.UID == "" && restored(volume), belongsTo(volume, claim):
	default:
		if err := restorable(volume); err != nil {
			return err
		}
	}
	switch {
	case claim != nil && claim.Spec.VolumeName == volume.Name && volume.DeletionTimestamp != nil && !belongsTo(volume, claim):
		return fmt.Errorf("claim %s asks for volume %s, which is being deleted: delete the claim, then restore", claim.Name, volume.Name)
	case !s.Displaces():
		return nil
	case belongsTo(volume, claim):
		return fmt.Errorf("claim %s was given volume %s, but cannot keep it: restore again once the claim has gone",
			claim.Name, volume.Name)
	case belongsTo(s.Present, claim) && s.Present.DeletionTimestamp != nil:
		return fmt.Errorf("volume %s, which claim %s has now, is being deleted and could not be kept", s.Present.Name, claim.Name)
	case len(s.Pods) > 0 && misfit(claim, volume) != "":
		return fmt.Errorf("volume %s %s, and so would the claim that its pods get next: scale their workload to zero, then restore",
			volume.Name, misfit(claim, volume))
	}
	return CheckRestart(s.Pods, claim)
}

func (s Scene) reserved() bool {
	return restored(s.Volume) && (s.Volume.Spec.ClaimRef.UID == s.heir() || belongsTo(s.Volume, s.Claim))
}

// heir is the UID of a claim that names the volume already. A binder would call it lost, if it was ever bound, until it has the volume.
func (s Scene) heir() types.UID {
	if s.Claim == nil || s.Claim.DeletionTimestamp != nil || s.Claim.Spec.VolumeName != s.Volume.Name {
		return ""
	}
	return s.Claim.UID
}

func (s Scene) reserve(volume *corev1.PersistentVolume) {
	if deleted := volume.Spec.ClaimRef.UID; deleted != "" {
		metav1.SetMetaDataAnnotation(&volume.ObjectMeta, restoredAnnotation, string(deleted))
	}
	if s.Displaces() {
		metav1.SetMetaDataAnnotation(&volume.ObjectMeta, claimAnnotation, likeness(s.Claim))
	}
	keep.Unmark(volume)
	// With this mark, a binder may free the volume for any claim at all.
	delete(volume.Annotations, storagehelpers.AnnBoundByController)
	volume.Spec.ClaimRef = &corev1.ObjectReference{
		APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: s.Name.Namespace, Name: s.Name.Name, UID: s.heir(),
	}
}

func (s Scene) displace() Move {
	switch present := s.Present; {
	case s.Volume.Status.Phase != corev1.VolumeAvailable:
		// A binder that has not seen the reservation would have the next claim provisioned.
		return Move{Action: Wait, Reason: fmt.Sprintf("volume %s to become Available", s.Volume.Name)}
	case belongsTo(present, s.Claim) && (!retained(present) || DisplacedBy(present) != s.Volume.Name):
		return save(present, s.setAside, "Set the reclaim policy of %s, the claim's present volume, to Retain", present.Name)
	case s.Claim.DeletionTimestamp == nil:
		return Move{Action: DeleteClaim, Reason: "Deleted the present claim " + s.Claim.Name}
	case slices.ContainsFunc(s.Pods, func(pod corev1.Pod) bool { return pod.DeletionTimestamp == nil }):
		return Move{Action: EvictPods, Reason: "the eviction of the claim's pods"}
	case len(s.Pods) > 0:
		return Move{Action: Wait, Reason: fmt.Sprintf("pod %s to stop", s.Pods[0].Name)}
	}
	return Move{Action: Wait, Reason: fmt.Sprintf("the present claim %s to go", s.Claim.Name)}
}

func (s Scene) setAside(present *corev1.PersistentVolume) {
	if !retained(present) {
		metav1.SetMetaDataAnnotation(&present.ObjectMeta, policyAnnotation, string(present.Spec.PersistentVolumeReclaimPolicy))
	}
	metav1.SetMetaDataAnnotation(&present.ObjectMeta, displacedAnnotation, s.Volume.Name)
	keep.Unmark(present)
	present.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
}

// replace gives the disk a new PersistentVolume, since nothing takes back the deletion of an object.
func (s Scene) replace() Move {
	old := s.Volume
	// The disk must not expire between this write and the next.
	if !keep.OnceReleased(old).Until.IsZero() || old.Annotations[keep.UntilAnnotation] != keep.Forever {
		return save(old, func(v *corev1.PersistentVolume) { keep.Mark(v, keep.Forever) }, "")
	}
	next := old.DeepCopy()
	next.ObjectMeta = metav1.ObjectMeta{
		Name: replacementName(old), Labels: next.Labels, Annotations: next.Annotations, Finalizers: []string{provisioning.VolumeFinalizer},
	}
	next.Status = corev1.PersistentVolumeStatus{}
	next.Annotations[replacesAnnotation] = old.Name
	s.reserve(next)
	reason := fmt.Sprintf("PV %s was deleted too, so its data comes back as %s", old.Name, next.Name)
	return Move{Action: CreateVolume, Volume: next, Reason: reason}
}

func letGo(volume *corev1.PersistentVolume) {
	volume.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	volume.Finalizers = slices.DeleteFunc(volume.Finalizers, func(f string) bool { return f == provisioning.VolumeFinalizer })
}

func settle(volume *corev1.PersistentVolume) {
	if volume.Annotations[policyAnnotation] == string(corev1.PersistentVolumeReclaimDelete) {
		volume.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimDelete
	}
	for _, key := range []string{claimAnnotation, policyAnnotation, displacedAnnotation} {
		delete(volume.Annotations, key)
	}
}

func save(seen *corev1.PersistentVolume, change func(*corev1.PersistentVolume), format string, args ...any) Move {
	next := seen.DeepCopy()
	change(next)
	return Move{Action: SaveVolume, Seen: seen, Volume: next, Reason: fmt.Sprintf(format, args...)}
}

// Replaces returns the name of the deleted PersistentVolume that a volume stands in for, or "".
func Replaces(volume *corev1.PersistentVolume) string { return volume.Annotations[replacesAnnotation] }

// DisplacedBy returns the name of the volume that a volume was set aside for, or "".
func DisplacedBy(volume *corev1.PersistentVolume) string {
	return volume.Annotations[displacedAnnotation]
}

func replacementName(volume *corev1.PersistentVolume) string {
	return provisioning.VolumeName(volume.UID)
}

func restored(volume *corev1.PersistentVolume) bool {
	return metav1.HasAnnotation(volume.ObjectMeta, restoredAnnotation)
}

func retained(volume *corev1.PersistentVolume) bool {
	return volume.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain
}

func guarded(volume *corev1.PersistentVolume) bool {
	return slices.Contains(volume.Finalizers, provisioning.VolumeFinalizer)
}
