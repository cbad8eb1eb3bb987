package remedy

import (
	"fmt"
	"reflect"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/binding"
)

// ChangeClaim is the fix that gives a pending claim another spec, to suit one volume or node.
func ChangeClaim(w *world.World, claim *corev1.PersistentVolumeClaim, change string, ops ...Op) report.Fix {
	return respec(w, claim, change, ops, nil)
}

// CorrectClaim is ChangeClaim for a mistake, which it also takes out of a StatefulSet's template.
func CorrectClaim(w *world.World, claim *corev1.PersistentVolumeClaim, change string, ops ...Op) report.Fix {
	place := w.ReplicaOf(claim)
	if place == nil || place.Template == nil {
		return respec(w, claim, change, ops, nil)
	}
	return respec(w, claim, change, ops, pick.All(ops, func(o Op) bool {
		inTemplate := valueAt(place.Template, o.Path)
		return inTemplate != nil && reflect.DeepEqual(inTemplate, valueAt(claim, o.Path))
	}))
}

// valueAt returns what a claim has at the path of a patch, or nil.
func valueAt(claim *corev1.PersistentVolumeClaim, path string) any {
	fields, err := runtime.DefaultUnstructuredConverter.ToUnstructured(claim)
	if err != nil {
		return nil
	}
	steps := strings.Split(path, "/")[1:]
	for i, step := range steps {
		steps[i] = strings.ReplaceAll(step, "~1", "/")
	}
	value, _, _ := unstructured.NestedFieldNoCopy(fields, steps...)
	return value
}

func respec(w *world.World, claim *corev1.PersistentVolumeClaim, change string, ops, templateOps []Op) report.Fix {
	pod, source := w.EphemeralOf(claim)
	switch {
	case input.Draft(claim):
		return report.Fix{Description: "in the manifest, give the claim " + change}
	case pod != nil:
		return changeEphemeral(w, pod, source, change, ops)
	case w.OperatorOf(claim) != "":
		return report.Fix{Description: fmt.Sprintf("have %s, which manages the claim, create it again with %s", w.OperatorOf(claim),
			change)}
	case w.MayBeReplica(claim):
		return report.Fix{Description: "create the claim again with " + change +
			"; for the command, explain it with pods or StatefulSets in view"}
	}

	fix := report.Fix{Description: "create the claim again with " + change + " (it holds no data yet)"}
	plan := Remaking{Guards: []Op{Provided(PhasePath, corev1.ClaimPending)}, Changes: ops, Pause: w.ReplicaOf(claim)}
	switch {
	case plan.Pause != nil:
		if len(templateOps) > 0 {
			fix.Description += ", and correct the template of StatefulSet " + plan.Pause.Set.Name
			sameTemplate := Provided("/metadata/name", plan.Pause.Template.Name)
			path := fmt.Sprint("/spec/volumeClaimTemplates/", plan.Pause.Position)
			plan.templateChanges = under(path, append([]Op{sameTemplate}, templateOps...))
		}
		fix.Command, fix.Warning = Remake(w, claim, plan), AsideWarning(plan.Pause.Set)
	case Held(w, claim):
		fix.Command, fix.Warning = Remake(w, claim, plan), SavedWarning
	default:
		fix.Command = CopyInto(w, claim, ops, "replace", "--force")
	}
	// A volume that holds the claim's UID would be released with it, and reclaimed.
	for _, pointing := range w.Stock.Pointing[binding.KeyOf(claim)] {
		volume := w.Volumes[pointing.Name]
		if claim.UID != "" && volume.Spec.ClaimRef != nil && volume.Spec.ClaimRef.UID == claim.UID {
			byName := Patch(w, volume, Provided(PhasePath, volume.Status.Phase), Provided(ClaimUIDPath, claim.UID), Remove(ClaimUIDPath))
			fix.Description = "keep " + volume.Name + " reserved by name, and " + fix.Description
			fix.Command = InTurn(byName, fix.Command)
		}
	}
	return fix
}

// changeEphemeral changes the pod, since its claim would come back at once as it was.
func changeEphemeral(w *world.World, pod *corev1.Pod, source *corev1.Volume, change string, ops []Op) report.Fix {
	// The claim has defaults that its template can lack.
	ops = pick.All(under(VolumePath(pod, source)+"/ephemeral/volumeClaimTemplate", ops), func(o Op) bool {
		_, err := patched(pod, o)
		return err == nil
	})
	return ChangePod(w, pod, change+" in the ephemeral volume "+source.Name, ops...)
}

// DeleteClaim gives no command for a claim that would not go, or would come back empty.
func DeleteClaim(w *world.World, claim *corev1.PersistentVolumeClaim, description string) report.Fix {
	fix := report.Fix{Description: description}
	switch holders, remaker := w.Holders(claim), w.RemakerOf(claim); {
	case len(holders) > 0:
		fix.Description += "; it goes only after " + prose.List("pod", pick.Names(holders))
	case remaker == "":
		fix.Command = Kubectl(w, "delete", claim, "--wait=false")
	}
	return fix
}

// SetClass writes the old annotation if the claim has it, since that wins over the field.
func SetClass(claim *corev1.PersistentVolumeClaim, class string) Op {
	if metav1.HasAnnotation(claim.ObjectMeta, corev1.BetaStorageClassAnnotation) {
		return Set(annotationPath(corev1.BetaStorageClassAnnotation), class)
	}
	return Set("/spec/storageClassName", class)
}

// UseClass is the fix that gives a pending claim another class.
func UseClass(w *world.World, claim *corev1.PersistentVolumeClaim, class string) report.Fix {
	return CorrectClaim(w, claim, fmt.Sprintf("storageClassName %q", class), SetClass(claim, class)).Warn(w.FillWarning(claim))
}

// DropSelector is the fix that lets a pending claim take any volume.
func DropSelector(w *world.World, claim *corev1.PersistentVolumeClaim) report.Fix {
	return CorrectClaim(w, claim, "no selector", Remove("/spec/selector")).
		Warn("The claim can then get a new or empty volume, not the one that it selects.")
}

// UsePod returns a command that runs a pod which mounts a claim and exits.
func UsePod(w *world.World, claim *corev1.PersistentVolumeClaim) string {
	if input.Draft(claim) {
		return ""
	}
	use := `"volumeMounts":[{"name":"v","mountPath":"/v"}]`
	if world.IsBlock(claim.Spec.VolumeMode) {
		use = `"volumeDevices":[{"name":"v","devicePath":"/v"}]`
	}
	spec := fmt.Sprintf(`{"spec":{"containers":[{"name":"use","image":"busybox",%s}],`+
		`"volumes":[{"name":"v","persistentVolumeClaim":{"claimName":%s}}]}}`, use, Encode(claim.Name))
	name := fmt.Sprintf("use-%.50s-once", claim.Name)
	return Command(w, "run", name, "-n", claim.Namespace, "--image=busybox", "--restart=Never", "--overrides", spec)
}

// LossWarning says what becomes of a volume, which may be nil, once its claim is gone.
func LossWarning(volume *corev1.PersistentVolume) string {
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

// WithDataKept puts before a fix that ends a claim a variant that spares its data.
// If an empty claim would take the place of this one, the fix loses its command instead.
func WithDataKept(w *world.World, at report.Focus, fix report.Fix) (fixes []report.Fix) {
	volume, remaker := at.Volume, w.RemakerOf(at.Claim)
	switch {
	case remaker != "" && (at.Claim.Spec.VolumeName != "" || world.HasSource(at.Claim)):
		fix = report.Fix{
			Description: "if the data is meant to go, " + fix.Description,
			Strips:      fix.Strips,
			Warning:     prose.Sentence(remaker + " then starts over with a new claim"),
		}
	case volume != nil && volume.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain && fix.Command != "":
		fixes = append(fixes, report.Fix{
			Description: "keep the volume's data, then " + fix.Description,
			Command:     InTurn(Retain(w, volume), fix.Command),
			Warning:     fix.Warning,
			Strips:      fix.Strips,
		})
	}
	if at.Claim.Spec.VolumeName != "" {
		fix.Warning = strings.TrimSpace(fix.Warning + " " + LossWarning(at.Volume))
	}
	return append(fixes, fix)
}
