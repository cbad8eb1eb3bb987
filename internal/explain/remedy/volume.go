package remedy

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/keep"
)

// Restore is the fix that gives a kept volume back to the name of its claim.
func Restore(w *world.World, volume *corev1.PersistentVolume) report.Fix {
	ref := volume.Spec.ClaimRef
	fix := report.Fix{
		Description: fmt.Sprintf("bring claim %s back with the data of %s, which is kept %s",
			ref.Name, volume.Name, keep.Of(volume).Phrase()),
		Command: commandOf(w, "stowage", "restore", "pvc/"+ref.Name, "-n", ref.Namespace, "--from", "deleted", "--volume="+volume.Name),
	}
	if w.Claim(ref.Namespace, ref.Name) != nil {
		fix.Warning = "This replaces the present claim and restarts its pods. Its volume, if it has one, is kept."
	}
	return fix
}

// ClaimAgain is the fix that creates a missing claim for the volume that it left.
func ClaimAgain(w *world.World, name input.Key, volume *corev1.PersistentVolume) report.Fix {
	if world.Kept(volume) {
		return Restore(w, volume)
	}
	claim := corev1.PersistentVolumeClaim{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: input.KindClaim},
		ObjectMeta: metav1.ObjectMeta{Namespace: name.Namespace, Name: name.Name},
		Spec: corev1.PersistentVolumeClaimSpec{
			VolumeName:                volume.Name,
			StorageClassName:          new(storagehelpers.GetPersistentVolumeClass(volume)),
			AccessModes:               volume.Spec.AccessModes,
			VolumeMode:                volume.Spec.VolumeMode,
			VolumeAttributesClassName: volume.Spec.VolumeAttributesClassName,
			Resources:                 corev1.VolumeResourceRequirements{Requests: volume.Spec.Capacity},
		},
	}
	fix := Reserve(w, volume, name)
	fix.Description = fmt.Sprintf("create claim %s with the data of %s", name.Name, volume.Name)
	fix.Command = InTurn(fix.Command, create(w, Encode(claim)))
	return fix
}

// Retain returns the command that lets a disk outlive its claim, after some other operations.
func Retain(w *world.World, volume *corev1.PersistentVolume, tests ...Op) string {
	return Patch(w, volume, append(tests, Set(policyPath, corev1.PersistentVolumeReclaimRetain))...)
}

// TakeVolume returns the fixes by which a claim gets a volume that it just
// misses. There are none for a volume that is being deleted or serves another
// claim, or that would stand in for the data of the claim's source.
func TakeVolume(w *world.World, claim *corev1.PersistentVolumeClaim, near world.NearMiss) (fixes []report.Fix) {
	volume := near.Volume
	own := binding.NamesClaim(volume, claim)
	switch {
	case world.Kept(volume) && own:
		return []report.Fix{Restore(w, volume)}
	case world.Kept(volume), len(near.Lacks) == 0, near.Fails(binding.CheckDeleting):
		return nil
	case near.Fails(binding.CheckTaken) && world.InService(volume) && !own:
		return nil
	case world.HasSource(claim) && !own && claim.Spec.VolumeName != volume.Name:
		return nil
	}
	selector := claim.Spec.Selector
	if len(near.Lacks) == 1 && near.Fails(binding.CheckSelector) && len(selector.MatchExpressions) == 0 {
		args := []string{"--overwrite", "--"}
		for _, name := range slices.Sorted(maps.Keys(selector.MatchLabels)) {
			args = append(args, name+"="+selector.MatchLabels[name])
		}
		fixes = append(fixes, report.Fix{
			Description: "give " + volume.Name + " the labels that the claim selects",
			Command:     Kubectl(w, "label", volume, args...),
		})
	}

	change, ops := AdaptAll(claim, near)
	if !near.Fails(binding.CheckTaken) {
		return append(fixes, ChangeClaim(w, claim, change, ops...))
	}
	reserve := Reserve(w, volume, binding.KeyOf(claim))
	switch {
	case len(ops) == 0:
		return append(fixes, reserve)
	case w.IsEphemeral(claim):
		return fixes // The changed pod may get another name, and its claim too.
	}
	// Until the volume is reserved, the new claim must take no other.
	changed := ChangeClaim(w, claim, change, append(ops, BindTo(claim, volume)...)...)
	both := report.Fix{
		Description: changed.Description + ", then " + reserve.Description,
		Command:     InTurn(changed.Command, reserve.Command),
		Warning:     changed.Warning,
	}
	return append(fixes, both.Warn(reserve.Warning))
}

// AdaptAll returns the changes that make a claim suit a volume.
func AdaptAll(claim *corev1.PersistentVolumeClaim, near world.NearMiss) (description string, ops []Op) {
	var changes []string
	for _, lack := range near.Lacks {
		if change, op := adapt(claim, near.Volume, lack.Check); change != "" {
			changes, ops = append(changes, change), append(ops, op)
		}
	}
	return strings.Join(changes, " and "), ops
}

// adapt returns the change to a claim that makes a volume pass a check, if there is one.
func adapt(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume, check binding.Check) (string, Op) {
	switch spec := &volume.Spec; check {
	case binding.CheckSize:
		return "a request of " + spec.Capacity.Storage().String(), Set(RequestPath, spec.Capacity.Storage())
	case binding.CheckAccessModes:
		return "accessModes " + world.Shape(spec.AccessModes, nil), Set("/spec/accessModes", spec.AccessModes)
	case binding.CheckVolumeMode:
		mode := inspect.VolumeMode(spec.VolumeMode)
		return "volumeMode " + string(mode), Set("/spec/volumeMode", mode)
	case binding.CheckAttributesClass:
		if spec.VolumeAttributesClassName == nil {
			return "no volumeAttributesClassName", Remove("/spec/volumeAttributesClassName")
		}
		name := *spec.VolumeAttributesClassName
		return "volumeAttributesClassName " + name, Set("/spec/volumeAttributesClassName", name)
	case binding.CheckClass:
		class := storagehelpers.GetPersistentVolumeClass(volume)
		return fmt.Sprintf("storageClassName %q", class), SetClass(claim, class)
	case binding.CheckSelector:
		return "no selector", Remove("/spec/selector")
	}
	return "", Op{}
}

// Reserve is the fix that hands a volume to one claim, so that no other can take it meanwhile.
func Reserve(w *world.World, volume *corev1.PersistentVolume, claim input.Key) report.Fix {
	fix := report.Fix{Description: fmt.Sprintf("reserve %s for claim %s", volume.Name, claim)}
	ops := []Op{Provided(PhasePath, volume.Status.Phase)}
	switch ref := volume.Spec.ClaimRef; {
	case ref == nil:
	case ref.UID == "":
		ops = append(ops, Provided("/spec/claimRef/name", ref.Name))
		fix.Warning = fmt.Sprintf("Claim %s/%s loses its reservation, and whatever was put on the volume for it goes to this claim.",
			ref.Namespace, ref.Name)
	default:
		ops = []Op{Provided(ClaimUIDPath, ref.UID)}
		if !world.InService(volume) {
			ops = append(ops, Provided(PhasePath, volume.Status.Phase))
		}
		fix.Warning = fmt.Sprintf("The claim can read and overwrite the data that the earlier claim %s/%s left.", ref.Namespace, ref.Name)
		if policy := volume.Spec.PersistentVolumeReclaimPolicy; policy != corev1.PersistentVolumeReclaimRetain {
			ops = append(ops, Set(policyPath, corev1.PersistentVolumeReclaimRetain))
			fix.Warning += fmt.Sprintf(" The policy was %s, so that data may already be gone.", policy)
		}
	}
	byName := corev1.ObjectReference{Namespace: claim.Namespace, Name: claim.Name}
	fix.Command = Patch(w, volume, append(ops, Set("/spec/claimRef", byName))...)
	return fix
}
