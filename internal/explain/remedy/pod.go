package remedy

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/strategicpatch"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/inspect"
)

// VolumePath is that of a volume in a pod's spec.
func VolumePath(pod *corev1.Pod, source *corev1.Volume) string {
	return fmt.Sprintf("/spec/volumes/%d", slices.IndexFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == source.Name }))
}

// editable are the workloads whose pod template can be patched.
var editable = []string{input.KindDeployment, input.KindStatefulSet, input.KindDaemonSet, "ReplicaSet", "ReplicationController"}

// ChangePod is the fix that gives a pending pod another spec.
func ChangePod(w *world.World, pod *corev1.Pod, change string, ops ...Op) report.Fix {
	workload := world.WorkloadOf(pod)
	switch {
	case input.Draft(pod):
		return report.Fix{Description: "in the manifest, give the pod " + change}
	case workload == input.Ref{}:
		return recreatePod(w, pod, change, ops)
	case workload.Kind == input.KindJob:
		return report.Fix{
			Description: fmt.Sprintf("delete %s, whose pod template cannot be edited, and create it again with %s", workload, change),
		}
	case workload.Kind == input.KindNode:
		return report.Fix{Description: fmt.Sprintf("in its manifest on node %s, give the static pod %s", workload.Name, change)}
	case w.OperatorOver(pod) != "":
		return report.Fix{Description: fmt.Sprintf("have %s, which manages the pod, give it %s", w.OperatorOver(pod), change)}
	}
	fix := report.Fix{Description: fmt.Sprintf("give the pod template of %s %s, and delete the pod", workload, change)}
	patch, err := templatePatch(pod, ops)
	if err != nil || !slices.Contains(editable, workload.Kind) {
		return fix
	}
	// A rollout does not replace a StatefulSet's pod that has never been ready.
	fix.Command = InTurn(Check(w, pod, Provided(PhasePath, corev1.PodPending)),
		Command(w, "patch", workload.String(), "-n", pod.Namespace, "-p", string(patch)),
		Kubectl(w, "delete", pod, "--ignore-not-found", "--wait=false"))
	fix.Warning = fmt.Sprintf("The other pods of %s are replaced too.", workload)
	return fix
}

func recreatePod(w *world.World, pod *corev1.Pod, change string, ops []Op) report.Fix {
	fix := report.Fix{Description: "create the pod again with " + change}
	if pod.Spec.NodeName == "" && len(pod.Finalizers) == 0 {
		fix.Command = CopyInto(w, pod, ops, "replace", "--force")
		return fix
	}
	// The pod has nothing to stop, but replace would wait for its node to say so, and the node may be down.
	fix.Command = withSaved(save(w, pod, savedWorkload, append([]Op{Provided(PhasePath, corev1.PodPending)}, ops...)...),
		Kubectl(w, "delete", pod, "--force", TimeoutFor(nil)), createSaved(w, savedWorkload))
	return fix.Warn(SavedWarning)
}

// templatePatch turns operations on a pod into a strategic patch of its workload. That
// goes by names, since the pod has volumes and containers that the template lacks.
func templatePatch(pod *corev1.Pod, ops []Op) (json.RawMessage, error) {
	changed, err := patched(pod, ops...)
	if err != nil {
		return nil, err
	}
	text, err := strategicpatch.CreateTwoWayMergePatch(Encode(pod.Spec), Encode(changed.Spec), corev1.PodSpec{})
	if err != nil {
		return nil, err
	}
	var spec map[string]any
	if err := json.Unmarshal(text, &spec); err != nil {
		return nil, err
	}
	dropOrders(spec)
	return fmt.Appendf(nil, `{"spec":{"template":{"spec":%s}}}`, Encode(spec)), nil
}

// dropOrders removes the directives that list every element of the pod's lists.
func dropOrders(value any) {
	switch v := value.(type) {
	case map[string]any:
		maps.DeleteFunc(v, func(name string, _ any) bool { return strings.HasPrefix(name, "$setElementOrder/") })
		for _, member := range v {
			dropOrders(member)
		}
	case []any:
		for _, item := range v {
			dropOrders(item)
		}
	}
}

// StopPods does not wait, since a pod's node may be down and its successor may have its name.
func StopPods(w *world.World, pods []*corev1.Pod) report.Fix {
	fix := report.Fix{Description: "delete " + prose.List("pod", pick.Names(pods)), Command: DeletePods(w, pods, "--wait=false")}
	running := pick.All(pods, func(pod *corev1.Pod) bool { return !inspect.Finished(pod) })
	if len(running) == 0 {
		return fix
	}
	fix.Warning = StopWarning(running)
	switch workload := world.WorkloadOf(running[0]); workload.Kind {
	case "":
	case input.KindJob:
		fix.Warning += fmt.Sprintf(" Job %s counts that as a failure, and may start another.", workload.Name)
	default:
		fix.Warning += fmt.Sprintf(" %s %s will start another.", workload.Kind, workload.Name)
	}
	return fix
}

// StopWarning goes with a fix that stops pods.
func StopWarning(pods []*corev1.Pod) string {
	warning := "This stops " + prose.List("pod", pick.Names(pods)) + "."
	for _, pod := range pods {
		if slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Ephemeral != nil }) {
			return warning + " The data of an ephemeral volume goes with its pod."
		}
	}
	return warning
}

// MakeWay returns the fixes by which a pod gets a volume that other pods have.
func MakeWay(w *world.World, pod *corev1.Pod, holders []*corev1.Pod) []report.Fix {
	workload, theirs := world.WorkloadOf(pod), world.WorkloadOf(holders[0])
	switch {
	case theirs == input.Ref{}:
		return []report.Fix{StopPods(w, holders)}
	case workload != theirs:
		// A pod that is merely deleted has a successor, which can take the volume again.
		return []report.Fix{{
			Description: fmt.Sprintf("take the claim out of %s, or let that workload end", theirs),
			Warning:     StopWarning(holders),
		}}
	case workload.Kind == input.KindDeployment && pod.Labels[world.TemplateHash] != holders[0].Labels[world.TemplateHash]:
		return []report.Fix{stopRollout(w, pod.Namespace, workload)}
	default:
		return []report.Fix{{Description: fmt.Sprintf("have %s run one pod at a time", workload)}}
	}
}

// SwitchMode returns the operations that move a volume between volumeMounts and volumeDevices.
func SwitchMode(path string, containers []corev1.Container, name string, toBlock bool) (ops []Op) {
	for i, container := range containers {
		var mounts []corev1.VolumeMount
		var devices []corev1.VolumeDevice
		moved := false
		for _, mount := range container.VolumeMounts {
			if mount.Name != name || !toBlock {
				mounts = append(mounts, mount)
			} else if !moved {
				devices, moved = append(devices, corev1.VolumeDevice{Name: name, DevicePath: mount.MountPath}), true
			}
		}
		for _, device := range container.VolumeDevices {
			if device.Name != name || toBlock {
				devices = append(devices, device)
			} else {
				mounts, moved = append(mounts, corev1.VolumeMount{Name: name, MountPath: device.DevicePath}), true
			}
		}
		if moved {
			at := fmt.Sprintf("%s/%d", path, i)
			ops = append(ops, Set(at+"/volumeMounts", mounts), Set(at+"/volumeDevices", devices))
		}
	}
	return ops
}

// MoveBarePod offers nothing for a workload's pod, whose template should not name a node.
func MoveBarePod(w *world.World, pod *corev1.Pod, node, why string) []report.Fix {
	if metav1.GetControllerOf(pod) != nil {
		return nil
	}
	return []report.Fix{ChangePod(w, pod, "nodeName "+node+", "+why, Set("/spec/nodeName", node))}
}

// stopRollout ends the deadlock of a rolling update, in which the old pod waits
// for the new one to be ready and the new one for the old one's volume.
func stopRollout(w *world.World, namespace string, deployment input.Ref) report.Fix {
	const recreate = `[{"op":"add","path":"/spec/strategy","value":{"type":"Recreate"}}]`
	return report.Fix{
		Description: "have " + deployment.String() + " stop its old pod before it starts a new one",
		Command:     Command(w, "patch", deployment.String(), "-n", namespace, "--type=json", "-p", recreate),
		Warning:     "The Deployment is then down for a moment at each update, starting now.",
	}
}

// DeletePods returns the command that deletes pods of one namespace.
func DeletePods(w *world.World, pods []*corev1.Pod, flags ...string) string {
	return onPods(w, "delete", pods, flags...)
}

func onPods(w *world.World, verb string, pods []*corev1.Pod, flags ...string) string {
	var others []string
	for _, pod := range pods[1:] {
		others = append(others, input.RefOf(pod).String())
	}
	return Kubectl(w, verb, pods[0], append(others, flags...)...)
}
