package remedy

import (
	"fmt"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
)

// StopUntil is the fix that keeps pods away while a command waits. They return whether or not it succeeds.
// Pods with no controller are only deleted.
func StopUntil(w *world.World, pods []*corev1.Pod, until, wait string) report.Fix {
	workload := world.WorkloadOf(pods[0])
	mixed := slices.ContainsFunc(pods, func(pod *corev1.Pod) bool { return world.WorkloadOf(pod) != workload })
	fix := report.Fix{Description: fmt.Sprintf("stop %s until %s", prose.List("pod", pick.Names(pods)), until), Warning: StopWarning(pods)}
	named := metav1.ObjectMeta{Namespace: pods[0].Namespace, Name: workload.Name}
	var owner metav1.Object
	switch {
	case mixed, w.OperatorOver(pods[0]) != "":
		return fix
	case workload == input.Ref{}:
		fix = StopPods(w, pods)
		fix.Description += ", and start again once " + until
		return fix
	case workload.Kind == input.KindDeployment:
		deployment := &appsv1.Deployment{ObjectMeta: named}
		fix.Command = InTurn("replicas=$("+Kubectl(w, "get", deployment, "-o", "jsonpath={.spec.replicas}")+")",
			Kubectl(w, "scale", deployment, "--replicas=0"), regardless(wait), Kubectl(w, "scale", deployment)+` --replicas="$replicas"`)
		fix.Warning += fmt.Sprintf(" Deployment %s has no pods meanwhile.", workload.Name)
		return fix
	case workload.Kind == input.KindStatefulSet:
		owner = &appsv1.StatefulSet{ObjectMeta: named}
	case workload.Kind == input.KindDaemonSet:
		owner = &appsv1.DaemonSet{ObjectMeta: named}
	default:
		return fix
	}
	stop := DeletePods(w, pods, "--ignore-not-found", "--wait=false")
	fix.Command = withSaved(setAside(w, owner), stop, regardless(wait), createSaved(w, savedWorkload))
	fix.Warning += " " + AsideWarning(owner)
	return fix
}

// Remount is the fix that has a claim's filesystem unmounted and mounted again. Deleting a pod is not enough:
// a successor on the same node would keep the old mount.
func Remount(w *world.World, claim *corev1.PersistentVolumeClaim, why string) report.Fix {
	pods := w.Mounters(claim)
	if len(pods) == 0 {
		return report.Fix{Description: "start the workload; " + why}
	}
	if w.IsEphemeral(claim) {
		return report.Fix{Description: "replace the pod, which then gets a new volume", Warning: StopWarning(pods)}
	}
	// A node unmounts the device just after its last pod has gone, and nothing in the API shows when.
	gone := onPods(w, "wait", pods, "--for=delete", TimeoutFor(pods)) + " && sleep 3"
	fix := StopUntil(w, pods, "the volume is unmounted", gone)
	fix.Description += "; " + why
	return fix
}

// Grow is the fix that gives a bound claim a larger request.
func Grow(w *world.World, claim *corev1.PersistentVolumeClaim, size *resource.Quantity) report.Fix {
	class, volume := w.Classes[storagehelpers.GetPersistentVolumeClaimClass(claim)], w.Volumes[claim.Spec.VolumeName]
	fix := report.Fix{Description: "grow the claim to " + size.String()}
	switch {
	case volume != nil && world.DriverOf(volume) == "", class == nil && w.Sees(input.KindClass):
		return report.Fix{Description: "copy the data to a claim of " + size.String() + ", since nothing can grow this one"}
	case w.OperatorOf(claim) != "" && !w.IsEphemeral(claim):
		fix.Description = fmt.Sprintf("have %s, which manages the claim, grow it to %s", w.OperatorOf(claim), size)
		return fix
	}
	fix.Command = Patch(w, claim, Provided(RequestPath, claim.Spec.Resources.Requests.Storage().String()), Set(RequestPath, size))
	fix.Warning = "A volume cannot shrink again."
	if class != nil && !ptr.Deref(class.AllowVolumeExpansion, false) {
		fix.Description = fmt.Sprintf("if its driver can expand volumes, let class %s allow that, and %s", class.Name, fix.Description)
		fix.Command = InTurn(Patch(w, class, Set("/allowVolumeExpansion", true)), fix.Command)
	}
	return fix
}
