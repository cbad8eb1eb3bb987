package startup

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// twice explains a pod that has one disk under two volume names. A kubelet of 1.34 keeps one name for each disk, and waits
// in silence for the other. One of 1.37 keeps them all, and so does Stowage's agent.
func twice(w *world.World, pod *corev1.Pod, uses []podvolumes.Use) *report.Finding {
	seen := map[[2]string]*corev1.Volume{}
	for _, use := range uses {
		name := podvolumes.ClaimName(pod, use.Volume)
		if name == "" {
			continue
		}
		at := w.Around(w.Claim(pod.Namespace, name))
		at.Pod, at.ClaimName = pod, name
		disk := [2]string{"", name}
		if at.Volume != nil && at.Volume.Spec.CSI != nil {
			disk = [2]string{at.Volume.Spec.CSI.Driver, at.Volume.Spec.CSI.VolumeHandle}
		}
		first := seen[disk]
		if first == nil {
			seen[disk] = use.Volume
			continue
		}
		if mountsTwice(w, pod) {
			return nil
		}
		const waits = "a kubelet of 1.34 or older mounts it for one name, and waits for ever for the other"
		if other := podvolumes.ClaimName(pod, first); other != name {
			return report.New(report.SameVolumeTwice, pod, at, report.RoleVolume,
				"the volumes of claims %s and %s have the same volumeHandle, %s, so they count as one disk; %s", other, name, disk[1],
				waits).
				Fix(report.Fix{
					Description: "if they are meant to differ, create one of the PersistentVolumes again with a volumeHandle of its own, " +
						"as the driver's manual describes; the field cannot be edited",
					Warning: "Set the reclaim policy of both to Retain first: deleting either can delete the disk.",
				}, report.Fix{Description: "if they are the same data, use claim " + other + " alone, with two mounts"})
		}
		return report.New(report.SameVolumeTwice, pod, at, report.RolePod,
			"volumes %s and %s are the same claim, %s; %s", first.Name, use.Volume.Name, name, waits).Fix(merge(w, pod, name))
	}
	return nil
}

// mountsTwice reports whether the pod's node, or else every node, is known to cope.
func mountsTwice(w *world.World, pod *corev1.Pod) bool {
	fails := func(node *corev1.Node) bool {
		release, err := version.ParseGeneric(node.Status.NodeInfo.KubeletVersion)
		agent := strings.HasPrefix(node.Status.NodeInfo.ContainerRuntimeVersion, "stowage:")
		return !agent && (err != nil || release.LessThan(version.MajorMinor(1, 37)))
	}
	if node := w.Nodes[pod.Spec.NodeName]; node != nil {
		return !fails(node)
	}
	return len(w.NodeList) > 0 && !slices.ContainsFunc(w.NodeList, fails)
}

// merge is the fix that leaves one volume for a claim, and gives it the mounts of the others. What was read-only stays so.
func merge(w *world.World, pod *corev1.Pod, claim string) report.Fix {
	var same []int
	readOnly := map[string]bool{}
	for i, volume := range pod.Spec.Volumes {
		if podvolumes.ClaimName(pod, &volume) == claim {
			same = append(same, i)
			readOnly[volume.Name] = volume.PersistentVolumeClaim != nil && volume.PersistentVolumeClaim.ReadOnly
		}
	}
	// The volume that stays must be the one that brings the claim about, or else one that can write.
	rank := func(i int) int {
		volume := pod.Spec.Volumes[i]
		return slices.Index([]bool{volume.Ephemeral != nil || claim == volume.Name+"-"+pod.Name, !readOnly[volume.Name], true}, true)
	}
	kept := pod.Spec.Volumes[slices.MinFunc(same, func(a, b int) int { return cmp.Compare(rank(a), rank(b)) })].Name
	var ops []remedy.Op
	rename := func(path string, containers []corev1.Container) {
		for i, container := range containers {
			for j, mount := range container.VolumeMounts {
				if fixed, listed := readOnly[mount.Name]; listed && mount.Name != kept {
					mount.Name, mount.ReadOnly = kept, mount.ReadOnly || fixed
					ops = append(ops, remedy.Replace(fmt.Sprintf("%s/%d/volumeMounts/%d", path, i, j), mount))
				}
			}
			for j, device := range container.VolumeDevices {
				if _, listed := readOnly[device.Name]; listed {
					ops = append(ops, remedy.Set(fmt.Sprintf("%s/%d/volumeDevices/%d/name", path, i, j), kept))
				}
			}
		}
	}
	rename("/spec/initContainers", pod.Spec.InitContainers)
	rename("/spec/containers", pod.Spec.Containers)
	for _, i := range slices.Backward(same) {
		if pod.Spec.Volumes[i].Name != kept {
			ops = append(ops, remedy.Remove(fmt.Sprint("/spec/volumes/", i)))
		}
	}
	return remedy.ChangePod(w, pod, "one volume, "+kept+", with a mount for each path", ops...)
}
