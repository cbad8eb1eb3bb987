package explain

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/strategicpatch"

	"github.com/stowage/stowage/internal/rules/inspect"
)

// editable are the workloads whose pod template can be patched.
var editable = []string{kindDeployment, kindStatefulSet, kindDaemonSet, "ReplicaSet", "ReplicationController"}

// changePod is the fix that gives a pending pod another spec.
func (w *world) changePod(pod *corev1.Pod, change string, ops ...op) Fix {
	workload := workloadOf(pod)
	switch {
	case draft(pod):
		return Fix{Description: "in the manifest, give the pod " + change}
	case workload == Ref{}:
		return w.recreatePod(pod, change, ops)
	case workload.Kind == kindJob:
		return Fix{
			Description: fmt.Sprintf("delete %s, whose pod template cannot be edited, and create it again with %s", workload, change),
		}
	case workload.Kind == kindNode:
		return Fix{Description: fmt.Sprintf("in its manifest on node %s, give the static pod %s", workload.Name, change)}
	case w.operatorOver(pod) != "":
		return Fix{Description: fmt.Sprintf("have %s, which manages the pod, give it %s", w.operatorOver(pod), change)}
	}
	fix := Fix{Description: fmt.Sprintf("give the pod template of %s %s, and delete the pod", workload, change)}
	patch, err := templatePatch(pod, ops)
	if err != nil || !slices.Contains(editable, workload.Kind) {
		return fix
	}
	// A rollout does not replace a StatefulSet's pod that has never been ready.
	fix.Command = inTurn(w.check(pod, provided(phasePath, corev1.PodPending)),
		w.command("patch", workload.String(), "-n", pod.Namespace, "-p", string(patch)),
		w.kubectl("delete", pod, "--ignore-not-found", "--wait=false"))
	fix.Warning = fmt.Sprintf("The other pods of %s are replaced too.", workload)
	return fix
}

func (w *world) recreatePod(pod *corev1.Pod, change string, ops []op) Fix {
	fix := Fix{Description: "create the pod again with " + change}
	if pod.Spec.NodeName == "" && len(pod.Finalizers) == 0 {
		fix.Command = w.copyInto(pod, ops, "replace", "--force")
		return fix
	}
	// The pod has nothing to stop, but replace would wait for its node to say so, and the node may be down.
	fix.Command = withSaved(w.save(pod, savedWorkload, append([]op{provided(phasePath, corev1.PodPending)}, ops...)...),
		w.kubectl("delete", pod, "--force", timeoutFor(nil)), w.createSaved(savedWorkload))
	return fix.warn(savedWarning)
}

// templatePatch turns operations on a pod into a strategic patch of its workload. That
// goes by names, since the pod has volumes and containers that the template lacks.
func templatePatch(pod *corev1.Pod, ops []op) (json.RawMessage, error) {
	changed, err := patched(pod, ops...)
	if err != nil {
		return nil, err
	}
	text, err := strategicpatch.CreateTwoWayMergePatch(encode(pod.Spec), encode(changed.Spec), corev1.PodSpec{})
	if err != nil {
		return nil, err
	}
	var spec map[string]any
	if err := json.Unmarshal(text, &spec); err != nil {
		return nil, err
	}
	dropOrders(spec)
	return fmt.Appendf(nil, `{"spec":{"template":{"spec":%s}}}`, encode(spec)), nil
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

func (w *world) deletePods(pods []*corev1.Pod, flags ...string) string {
	var others []string
	for _, pod := range pods[1:] {
		others = append(others, refOf(pod).String())
	}
	return w.kubectl("delete", pods[0], append(others, flags...)...)
}

// stopPods does not wait, since a pod's node may be down and its successor may have its name.
func (w *world) stopPods(pods []*corev1.Pod) Fix {
	fix := Fix{Description: "delete " + listOf("pod", namesOf(pods)), Command: w.deletePods(pods, "--wait=false")}
	running := filter(pods, func(pod *corev1.Pod) bool { return !inspect.Finished(pod) })
	if len(running) == 0 {
		return fix
	}
	fix.Warning = stopWarning(running)
	switch workload := workloadOf(running[0]); workload.Kind {
	case "":
	case kindJob:
		fix.Warning += fmt.Sprintf(" Job %s counts that as a failure, and may start another.", workload.Name)
	default:
		fix.Warning += fmt.Sprintf(" %s %s will start another.", workload.Kind, workload.Name)
	}
	return fix
}

func stopWarning(pods []*corev1.Pod) string {
	warning := "This stops " + listOf("pod", namesOf(pods)) + "."
	for _, pod := range pods {
		if slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Ephemeral != nil }) {
			return warning + " The data of an ephemeral volume goes with its pod."
		}
	}
	return warning
}

// makeWay returns the fixes by which a pod gets a volume that other pods have.
func (w *world) makeWay(pod *corev1.Pod, holders []*corev1.Pod) []Fix {
	workload, theirs := workloadOf(pod), workloadOf(holders[0])
	switch {
	case theirs == Ref{}:
		return []Fix{w.stopPods(holders)}
	case workload != theirs:
		// A pod that is merely deleted has a successor, which can take the volume again.
		return []Fix{{
			Description: fmt.Sprintf("take the claim out of %s, or let that workload end", theirs),
			Warning:     stopWarning(holders),
		}}
	case workload.Kind == kindDeployment && pod.Labels[templateHash] != holders[0].Labels[templateHash]:
		return []Fix{w.stopRollout(pod.Namespace, workload)}
	default:
		return []Fix{{Description: fmt.Sprintf("have %s run one pod at a time", workload)}}
	}
}

// switchMode returns the operations that move a volume between volumeMounts and volumeDevices.
func switchMode(path string, containers []corev1.Container, name string, toBlock bool) (ops []op) {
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
			ops = append(ops, set(at+"/volumeMounts", mounts), set(at+"/volumeDevices", devices))
		}
	}
	return ops
}

// moveBarePod offers nothing for a workload's pod, whose template should not name a node.
func (w *world) moveBarePod(pod *corev1.Pod, node, why string) []Fix {
	if metav1.GetControllerOf(pod) != nil {
		return nil
	}
	return []Fix{w.changePod(pod, "nodeName "+node+", "+why, set("/spec/nodeName", node))}
}

// stopRollout ends the deadlock of a rolling update, in which the old pod waits
// for the new one to be ready and the new one for the old one's volume.
func (w *world) stopRollout(namespace string, deployment Ref) Fix {
	const recreate = `[{"op":"add","path":"/spec/strategy","value":{"type":"Recreate"}}]`
	return Fix{
		Description: "have " + deployment.String() + " stop its old pod before it starts a new one",
		Command:     w.command("patch", deployment.String(), "-n", namespace, "--type=json", "-p", recreate),
		Warning:     "The Deployment is then down for a moment at each update, starting now.",
	}
}
