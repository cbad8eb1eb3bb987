package podvolumes

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
)

const staticPrefix = "static-"

// IsStatic reports whether a UID is one that AdmitStatic gives.
func IsStatic(uid types.UID) bool { return strings.HasPrefix(string(uid), staticPrefix) }

// AdmitStatic does for a pod from a file what the API server does for others: it fills in defaults,
// and refuses names that are unsafe as paths. The UID depends on the name alone, so an edit leaves the
// volumes that it does not touch mounted.
func AdmitStatic(pod *corev1.Pod, node string) error {
	pod.Namespace = cmp.Or(pod.Namespace, metav1.NamespaceDefault)
	pod.UID = types.UID(staticPrefix + digest(pod.Namespace+"/"+pod.Name))
	pod.DeletionTimestamp, pod.Status = nil, corev1.PodStatus{}
	pod.Spec.NodeName = cmp.Or(pod.Spec.NodeName, node)
	if pod.Spec.NodeName != node {
		return fmt.Errorf("spec.nodeName: %q is not this node, %s", pod.Spec.NodeName, node)
	}
	if err := cmp.Or(
		check("metadata.name", pod.Name, validation.IsDNS1123Subdomain),
		check("metadata.namespace", pod.Namespace, validation.IsDNS1123Label),
	); err != nil {
		return err
	}
	access := AccessOf(pod)
	for _, id := range slices.Concat(access.Users, access.Groups) {
		if len(validation.IsValidUserID(id)) > 0 {
			return fmt.Errorf("securityContext: %d is not a valid user or group", id)
		}
	}
	declared := map[string]bool{}
	for i := range pod.Spec.Volumes {
		if err := admitVolume(&pod.Spec.Volumes[i], declared); err != nil {
			return fmt.Errorf("spec.volumes[%d]%w", i, err)
		}
	}
	if err := checkContainers(pod, declared); err != nil {
		return err
	}
	if len(Uses(pod)) == 0 {
		return errors.New("spec.containers: no container mounts a volume, so there is nothing to do")
	}
	return nil
}

func admitVolume(volume *corev1.Volume, declared map[string]bool) error {
	if err := check(".name", volume.Name, validation.IsDNS1123Label); err != nil {
		return err
	}
	switch kinds := fieldsSet(volume.VolumeSource); {
	case declared[volume.Name]:
		return fmt.Errorf(".name: %q is used twice", volume.Name)
	case len(kinds) == 0:
		volume.EmptyDir = &corev1.EmptyDirVolumeSource{}
	case len(kinds) > 1:
		return fmt.Errorf(": a volume has one kind, not %s", strings.Join(kinds, " and "))
	case volume.HostPath != nil && (!path.IsAbs(volume.HostPath.Path) || slices.Contains(strings.Split(volume.HostPath.Path, "/"), "..")):
		return fmt.Errorf(".hostPath.path: %q must be an absolute path without '..'", volume.HostPath.Path)
	case volume.Ephemeral != nil:
		return errors.New(".ephemeral: a static pod cannot own a claim")
	}
	declared[volume.Name] = true
	return nil
}

func checkContainers(pod *corev1.Pod, declared map[string]bool) error {
	seen := map[string]bool{}
	for _, container := range containers(pod) {
		if err := check("a container's name", container.Name, validation.IsDNS1123Label); err != nil {
			return err
		}
		if seen[container.Name] {
			return fmt.Errorf("a container's name: %q is used twice", container.Name)
		}
		seen[container.Name] = true
		for i, mount := range container.VolumeMounts {
			if !declared[mount.Name] {
				return fmt.Errorf("container %s: volumeMounts[%d].name: spec.volumes has no %q", container.Name, i, mount.Name)
			}
			if mount.SubPath != "" {
				if err := checkRelative(mount.SubPath); err != nil {
					return fmt.Errorf("container %s: volumeMounts[%d].subPath: %w", container.Name, i, err)
				}
			}
		}
		for i, device := range container.VolumeDevices {
			if !declared[device.Name] {
				return fmt.Errorf("container %s: volumeDevices[%d].name: spec.volumes has no %q", container.Name, i, device.Name)
			}
		}
	}
	return nil
}

func check(field, value string, rule func(string) []string) error {
	if faults := rule(value); len(faults) > 0 {
		return fmt.Errorf("%s: %q is invalid: %s", field, value, faults[0])
	}
	return nil
}
