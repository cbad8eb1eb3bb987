package explain

import (
	"fmt"
	"reflect"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/stowage/stowage/internal/rules/binding"
)

// changeClaim is the fix that gives a pending claim another spec, to suit one volume or node.
func (w *world) changeClaim(claim *corev1.PersistentVolumeClaim, change string, ops ...op) Fix {
	return w.respec(claim, change, ops, nil)
}

// correctClaim is changeClaim for a mistake, which it also takes out of a StatefulSet's template.
func (w *world) correctClaim(claim *corev1.PersistentVolumeClaim, change string, ops ...op) Fix {
	place := w.replicaOf(claim)
	if place == nil || place.template == nil {
		return w.respec(claim, change, ops, nil)
	}
	return w.respec(claim, change, ops, filter(ops, func(o op) bool {
		inTemplate := valueAt(place.template, o.Path)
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

func (w *world) respec(claim *corev1.PersistentVolumeClaim, change string, ops, templateOps []op) Fix {
	pod, source := w.ephemeralOf(claim)
	switch {
	case draft(claim):
		return Fix{Description: "in the manifest, give the claim " + change}
	case pod != nil:
		return w.changeEphemeral(pod, source, change, ops)
	case w.operatorOf(claim) != "":
		return Fix{Description: fmt.Sprintf("have %s, which manages the claim, create it again with %s", w.operatorOf(claim), change)}
	case w.mayBeReplica(claim):
		return Fix{Description: "create the claim again with " + change + "; for the command, explain it with pods or StatefulSets in view"}
	}

	fix := Fix{Description: "create the claim again with " + change + " (it holds no data yet)"}
	plan := remaking{guards: []op{provided(phasePath, corev1.ClaimPending)}, changes: ops, pause: w.replicaOf(claim)}
	switch {
	case plan.pause != nil:
		if len(templateOps) > 0 {
			fix.Description += ", and correct the template of StatefulSet " + plan.pause.set.Name
			sameTemplate := provided("/metadata/name", plan.pause.template.Name)
			path := fmt.Sprint("/spec/volumeClaimTemplates/", plan.pause.position)
			plan.templateChanges = under(path, append([]op{sameTemplate}, templateOps...))
		}
		fix.Command, fix.Warning = w.remake(claim, plan), asideWarning(plan.pause.set)
	case w.held(claim):
		fix.Command, fix.Warning = w.remake(claim, plan), savedWarning
	default:
		fix.Command = w.copyInto(claim, ops, "replace", "--force")
	}
	// A volume that holds the claim's UID would be released with it, and reclaimed.
	for _, pointing := range w.stock.pointing[binding.KeyOf(claim)] {
		volume := w.volumes[pointing.Name]
		if claim.UID != "" && volume.Spec.ClaimRef != nil && volume.Spec.ClaimRef.UID == claim.UID {
			byName := w.patch(volume, provided(phasePath, volume.Status.Phase), provided(claimUIDPath, claim.UID), remove(claimUIDPath))
			fix.Description = "keep " + volume.Name + " reserved by name, and " + fix.Description
			fix.Command = inTurn(byName, fix.Command)
		}
	}
	return fix
}

// changeEphemeral changes the pod, since its claim would come back at once as it was.
func (w *world) changeEphemeral(pod *corev1.Pod, source *corev1.Volume, change string, ops []op) Fix {
	// The claim has defaults that its template can lack.
	ops = filter(under(volumePath(pod, source)+"/ephemeral/volumeClaimTemplate", ops), func(o op) bool {
		_, err := patched(pod, o)
		return err == nil
	})
	return w.changePod(pod, change+" in the ephemeral volume "+source.Name, ops...)
}

// deleteClaim gives no command for a claim that would not go, or would come back empty.
func (w *world) deleteClaim(claim *corev1.PersistentVolumeClaim, description string) Fix {
	fix := Fix{Description: description}
	switch holders, remaker := w.holders(claim), w.remakerOf(claim); {
	case len(holders) > 0:
		fix.Description += "; it goes only after " + listOf("pod", namesOf(holders))
	case remaker == "":
		fix.Command = w.kubectl("delete", claim, "--wait=false")
	}
	return fix
}

func setClass(claim *corev1.PersistentVolumeClaim, class string) op {
	if metav1.HasAnnotation(claim.ObjectMeta, corev1.BetaStorageClassAnnotation) {
		return set(annotationPath(corev1.BetaStorageClassAnnotation), class)
	}
	return set("/spec/storageClassName", class)
}

func (w *world) useClass(claim *corev1.PersistentVolumeClaim, class string) Fix {
	return w.correctClaim(claim, fmt.Sprintf("storageClassName %q", class), setClass(claim, class)).warn(w.fillWarning(claim))
}

func (w *world) dropSelector(claim *corev1.PersistentVolumeClaim) Fix {
	return w.correctClaim(claim, "no selector", remove("/spec/selector")).
		warn("The claim can then get a new or empty volume, not the one that it selects.")
}

// usePod returns a command that runs a pod which mounts a claim and exits.
func (w *world) usePod(claim *corev1.PersistentVolumeClaim) string {
	if draft(claim) {
		return ""
	}
	use := `"volumeMounts":[{"name":"v","mountPath":"/v"}]`
	if isBlock(claim.Spec.VolumeMode) {
		use = `"volumeDevices":[{"name":"v","devicePath":"/v"}]`
	}
	spec := fmt.Sprintf(`{"spec":{"containers":[{"name":"use","image":"busybox",%s}],`+
		`"volumes":[{"name":"v","persistentVolumeClaim":{"claimName":%s}}]}}`, use, encode(claim.Name))
	name := fmt.Sprintf("use-%.50s-once", claim.Name)
	return w.command("run", name, "-n", claim.Namespace, "--image=busybox", "--restart=Never", "--overrides", spec)
}
