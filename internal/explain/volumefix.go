package explain

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/inspect"
)

// takeVolume returns the fixes by which a claim gets a volume that it just
// misses. There are none for a volume that is being deleted or serves another
// claim, or that would stand in for the data of the claim's source.
func (w *world) takeVolume(claim *corev1.PersistentVolumeClaim, near nearMiss) (fixes []Fix) {
	volume := near.volume
	own := binding.NamesClaim(volume, claim)
	switch {
	case kept(volume) && own:
		return []Fix{w.restore(volume)}
	case kept(volume), len(near.lacks) == 0, near.fails(binding.CheckDeleting):
		return nil
	case near.fails(binding.CheckTaken) && inService(volume) && !own:
		return nil
	case hasSource(claim) && !own && claim.Spec.VolumeName != volume.Name:
		return nil
	}
	selector := claim.Spec.Selector
	if len(near.lacks) == 1 && near.fails(binding.CheckSelector) && len(selector.MatchExpressions) == 0 {
		args := []string{"--overwrite", "--"}
		for _, name := range slices.Sorted(maps.Keys(selector.MatchLabels)) {
			args = append(args, name+"="+selector.MatchLabels[name])
		}
		fixes = append(fixes, Fix{
			Description: "give " + volume.Name + " the labels that the claim selects",
			Command:     w.kubectl("label", volume, args...),
		})
	}

	change, ops := adaptAll(claim, near)
	if !near.fails(binding.CheckTaken) {
		return append(fixes, w.changeClaim(claim, change, ops...))
	}
	reserve := w.reserve(volume, binding.KeyOf(claim))
	switch {
	case len(ops) == 0:
		return append(fixes, reserve)
	case w.isEphemeral(claim):
		return fixes // The changed pod may get another name, and its claim too.
	}
	// Until the volume is reserved, the new claim must take no other.
	changed := w.changeClaim(claim, change, append(ops, bindTo(claim, volume)...)...)
	both := Fix{changed.Description + ", then " + reserve.Description, inTurn(changed.Command, reserve.Command), changed.Warning}
	return append(fixes, both.warn(reserve.Warning))
}

func adaptAll(claim *corev1.PersistentVolumeClaim, near nearMiss) (description string, ops []op) {
	var changes []string
	for _, lack := range near.lacks {
		if change, op := adapt(claim, near.volume, lack.Check); change != "" {
			changes, ops = append(changes, change), append(ops, op)
		}
	}
	return strings.Join(changes, " and "), ops
}

// adapt returns the change to a claim that makes a volume pass a check, if there is one.
func adapt(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume, check binding.Check) (string, op) {
	switch spec := &volume.Spec; check {
	case binding.CheckSize:
		return "a request of " + spec.Capacity.Storage().String(), set(requestPath, spec.Capacity.Storage())
	case binding.CheckAccessModes:
		return "accessModes " + shape(spec.AccessModes, nil), set("/spec/accessModes", spec.AccessModes)
	case binding.CheckVolumeMode:
		mode := inspect.VolumeMode(spec.VolumeMode)
		return "volumeMode " + string(mode), set("/spec/volumeMode", mode)
	case binding.CheckAttributesClass:
		if spec.VolumeAttributesClassName == nil {
			return "no volumeAttributesClassName", remove("/spec/volumeAttributesClassName")
		}
		name := *spec.VolumeAttributesClassName
		return "volumeAttributesClassName " + name, set("/spec/volumeAttributesClassName", name)
	case binding.CheckClass:
		class := storagehelpers.GetPersistentVolumeClass(volume)
		return fmt.Sprintf("storageClassName %q", class), setClass(claim, class)
	case binding.CheckSelector:
		return "no selector", remove("/spec/selector")
	}
	return "", op{}
}

// reserve is the fix that hands a volume to one claim, so that no other can take it meanwhile.
func (w *world) reserve(volume *corev1.PersistentVolume, claim key) Fix {
	fix := Fix{Description: fmt.Sprintf("reserve %s for claim %s", volume.Name, claim)}
	ops := []op{provided(phasePath, volume.Status.Phase)}
	switch ref := volume.Spec.ClaimRef; {
	case ref == nil:
	case ref.UID == "":
		ops = append(ops, provided("/spec/claimRef/name", ref.Name))
		fix.Warning = fmt.Sprintf("Claim %s/%s loses its reservation, and whatever was put on the volume for it goes to this claim.",
			ref.Namespace, ref.Name)
	default:
		ops = []op{provided(claimUIDPath, ref.UID)}
		if !inService(volume) {
			ops = append(ops, provided(phasePath, volume.Status.Phase))
		}
		fix.Warning = fmt.Sprintf("The claim can read and overwrite the data that the earlier claim %s/%s left.", ref.Namespace, ref.Name)
		if policy := volume.Spec.PersistentVolumeReclaimPolicy; policy != corev1.PersistentVolumeReclaimRetain {
			ops = append(ops, set(policyPath, corev1.PersistentVolumeReclaimRetain))
			fix.Warning += fmt.Sprintf(" The policy was %s, so that data may already be gone.", policy)
		}
	}
	byName := corev1.ObjectReference{Namespace: claim.Namespace, Name: claim.Name}
	fix.Command = w.patch(volume, append(ops, set("/spec/claimRef", byName))...)
	return fix
}
