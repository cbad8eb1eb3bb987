package podvolumes

import (
	"fmt"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// Use is a volume that at least one container of a pod mounts or maps.
type Use struct {
	Volume *corev1.Volume
	// Mounted is set by volumeMounts, and Mapped by volumeDevices.
	Mounted, Mapped bool
	// ReadOnly is true if no container asks to write.
	ReadOnly bool

	parts []part
}

// part is a volumeMount with a subPath or a subPathExpr.
type part struct {
	container *corev1.Container
	index     int
}

// Uses returns the volumes of a pod that need setting up, in the order of its spec.
func Uses(pod *corev1.Pod) []Use {
	all := containers(pod)
	var uses []Use
	for i := range pod.Spec.Volumes {
		use := Use{Volume: &pod.Spec.Volumes[i], ReadOnly: true}
		for _, container := range all {
			for index, mount := range container.VolumeMounts {
				if mount.Name != use.Volume.Name {
					continue
				}
				use.Mounted = true
				use.ReadOnly = use.ReadOnly && mount.ReadOnly
				if mount.SubPath != "" || mount.SubPathExpr != "" {
					use.parts = append(use.parts, part{container, index})
				}
			}
			for _, device := range container.VolumeDevices {
				if device.Name == use.Volume.Name {
					use.Mapped, use.ReadOnly = true, false
				}
			}
		}
		if use.Mounted || use.Mapped {
			uses = append(uses, use)
		}
	}
	return uses
}

func containers(pod *corev1.Pod) []*corev1.Container {
	var all []*corev1.Container
	for i := range pod.Spec.InitContainers {
		all = append(all, &pod.Spec.InitContainers[i])
	}
	for i := range pod.Spec.Containers {
		all = append(all, &pod.Spec.Containers[i])
	}
	for i := range pod.Spec.EphemeralContainers {
		all = append(all, (*corev1.Container)(&pod.Spec.EphemeralContainers[i].EphemeralContainerCommon))
	}
	return all
}

func (u Use) subPaths(pod *corev1.Pod) ([]SubPath, error) {
	var subPaths []SubPath
	for _, part := range u.parts {
		mount := part.container.VolumeMounts[part.index]
		inside := mount.SubPath
		var err error
		if mount.SubPathExpr != "" {
			inside, err = expand(mount.SubPathExpr, pod, part.container.Env)
		}
		if err == nil {
			err = checkRelative(inside)
		}
		if err != nil {
			return nil, fmt.Errorf("subPath of container %s: %w", part.container.Name, err)
		}
		subPaths = append(subPaths, SubPath{
			Container: part.container.Name, Index: part.index,
			MountPath: mount.MountPath, Path: path.Clean(inside), ReadOnly: mount.ReadOnly,
		})
	}
	return subPaths, nil
}

func checkRelative(name string) error {
	if name == "" || path.IsAbs(name) || strings.ContainsRune(name, 0) || slices.Contains(strings.Split(name, "/"), "..") {
		return fmt.Errorf("%q must be a relative path without '..'", name)
	}
	return nil
}

// longestPath stops variables that double each other from filling the memory.
const longestPath = 4096

// expand replaces each $(NAME) with that variable, and $$ with $. A variable that is missing or empty
// is an error, since the path would then name another pod's directory, or the parent of all.
func expand(text string, pod *corev1.Pod, env []corev1.EnvVar) (string, error) {
	known := map[string]string{}
	for _, variable := range env {
		value, err := substitute(variable.Value, known)
		if from := variable.ValueFrom; from != nil && from.FieldRef != nil {
			value, err = podField(pod, from.FieldRef.FieldPath)
		}
		if err != nil {
			value = ""
		}
		known[variable.Name] = value
	}
	return substitute(text, known)
}

func substitute(text string, known map[string]string) (string, error) {
	var out strings.Builder
	for text != "" {
		piece, rest := text[:1], text[1:]
		if strings.HasPrefix(text, "$$") {
			rest = text[2:]
		} else if strings.HasPrefix(text, "$(") {
			if name, after, closed := strings.Cut(text[2:], ")"); closed {
				piece, rest = known[name], after
				if piece == "" {
					return "", fmt.Errorf("variable %q has no value: only env entries with a value or a fieldRef can be used", name)
				}
			}
		}
		out.WriteString(piece)
		if out.Len() > longestPath {
			return "", fmt.Errorf("longer than %d bytes", longestPath)
		}
		text = rest
	}
	return out.String(), nil
}
