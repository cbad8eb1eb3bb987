package restore

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/rules/keep"
)

// Choice is the volume to bring back.
type Choice struct {
	Volume *corev1.PersistentVolume
	// Begun says that an earlier run chose it.
	Begun bool
	// Others could be chosen by name. The one that was deleted last comes first.
	Others []*corev1.PersistentVolume
}

// Choose picks the volume that a claim's name gets back: the one that an earlier run took, else the
// named one, else the newest. So a repeated run never undoes its own work by taking the volume that it displaced.
// claim has the name now, or is nil, and was read after the volumes.
func Choose(
	name types.NamespacedName, volumes []corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim, named string,
) (Choice, error) {
	var begun, present *corev1.PersistentVolume
	var kept []*corev1.PersistentVolume
	for i := range volumes {
		switch volume := &volumes[i]; {
		case !namesClaim(volume, name):
		case restored(volume) && volume.Spec.ClaimRef.UID == "":
			begun = volume
		case belongsTo(volume, claim):
			present = volume
		case restorable(volume) == nil:
			kept = append(kept, volume)
		}
	}
	slices.SortFunc(kept, newestFirst)
	asked := func(v *corev1.PersistentVolume) bool {
		return named == "" || named == v.Name || named == v.Annotations[replacesAnnotation]
	}
	deleting, pick := claim != nil && claim.DeletionTimestamp != nil, slices.IndexFunc(kept, asked)
	switch {
	case begun != nil && !asked(begun):
		return Choice{}, fmt.Errorf("the restore of volume %s is not finished: run the command without --volume first", begun.Name)
	case begun != nil:
		return Choice{begun, true, kept}, nil
	case present != nil && deleting && named == "":
		// An older volume is not what its owner is looking for.
		return Choice{}, stillHeld(claim, present)
	case present != nil && !deleting && restored(present) && asked(present):
		return Choice{present, true, kept}, nil
	case pick >= 0:
		return Choice{kept[pick], false, slices.Concat(kept[:pick], kept[pick+1:])}, nil
	case len(kept) > 0:
		names := make([]string, len(kept))
		for i, volume := range kept {
			names[i] = volume.Name
		}
		return Choice{}, fmt.Errorf("volume %s is not a kept volume of claim %s: choose from %s", named, name, strings.Join(names, ", "))
	}
	return Choice{}, fmt.Errorf("no volume of a deleted claim %s is kept: that takes a class with the parameter %s, "+
		"whose time has not passed, or the reclaim policy Retain", name, keep.Parameter)
}

func stillHeld(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) error {
	if retained(volume) || keep.OnceReleased(volume).Kept {
		return fmt.Errorf("claim %s is being deleted but still has volume %s: stop its pods, and restore once it has gone",
			claim.Name, volume.Name)
	}
	return fmt.Errorf("claim %s is being deleted but still has volume %s, which will NOT be kept: "+
		"set that volume's reclaim policy to Retain, then stop the claim's pods, and restore once it has gone", claim.Name, volume.Name)
}

// restorable says why a volume whose claim has gone cannot come back.
func restorable(volume *corev1.PersistentVolume) error {
	switch {
	case volume.Spec.ClaimRef.UID == "":
		return fmt.Errorf("volume %s is reserved, and not released", volume.Name)
	case !retained(volume) && !keep.OnceReleased(volume).Kept:
		return fmt.Errorf("volume %s is no longer kept, and its data is being deleted", volume.Name)
	case volume.DeletionTimestamp != nil && (retained(volume) || !guarded(volume)):
		return fmt.Errorf("volume %s is being deleted", volume.Name)
	}
	return nil
}

func newestFirst(a, b *corev1.PersistentVolume) int {
	// A volume that is not Released yet has only just lost its claim.
	at := func(v *corev1.PersistentVolume) time.Time { return cmp.Or(keep.ReleasedAt(v), time.Unix(1<<40, 0)) }
	return cmp.Or(at(b).Compare(at(a)), b.CreationTimestamp.Compare(a.CreationTimestamp.Time), strings.Compare(a.Name, b.Name))
}

func namesClaim(volume *corev1.PersistentVolume, name types.NamespacedName) bool {
	ref := volume.Spec.ClaimRef
	return ref != nil && ref.Namespace == name.Namespace && ref.Name == name.Name
}

// belongsTo reports whether a volume is a claim's, or about to be. Either may be nil.
func belongsTo(volume *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) bool {
	return volume != nil && claim != nil && volume.Spec.ClaimRef != nil && volume.Spec.ClaimRef.UID == claim.UID &&
		(claim.Spec.VolumeName == "" || claim.Spec.VolumeName == volume.Name)
}
