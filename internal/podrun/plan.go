//go:build linux

// Package podrun runs a program of the host among a container's volumes.
//
// The caller starts a second Stowage as the first process of a PID namespace. That one arranges a private mount
// namespace, starts the program, and takes every descendant with it when the program or the caller ends.
package podrun

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/host/mounts"
	"github.com/stowage/stowage/internal/node/status"
	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// Request is what the user asks for.
type Request struct {
	Command []string
	// Container is empty for the pod's default one.
	Container string
	// User and Group, if set, replace the pod's.
	User, Group *int64
}

// SetUser reads UID or UID:GID.
func (r *Request) SetUser(text string) error {
	user, group, both := strings.Cut(text, ":")
	uid, err := strconv.ParseUint(user, 10, 31)
	r.User = new(int64(uid))
	if both && err == nil {
		var gid uint64
		gid, err = strconv.ParseUint(group, 10, 31)
		r.Group = new(int64(gid))
	}
	if err != nil {
		return fmt.Errorf("%q is not UID or UID:GID, in numbers", text)
	}
	return nil
}

// Plan is all that the first process needs to know.
type Plan struct {
	mounts.Tree
	Groups  []uint32
	Command []string
	// Dirs are tried in turn as the working directory.
	Dirs []string
	// Unprivileged is set for a user namespace, in which the caller's own IDs appear as the pod's.
	Unprivileged bool
}

// NewPlan places a container's volumes. Each source is a mount of the agent's, which has kept subPaths inside their volumes.
func NewPlan(pod *corev1.Pod, onNode status.Pod, r Request) (Plan, error) {
	container, err := choose(pod, r.Container)
	if err != nil {
		return Plan{}, err
	}
	plan := Plan{Command: r.Command, Unprivileged: os.Geteuid() != 0}
	if err := plan.setIdentity(pod, container, r); err != nil {
		return Plan{}, err
	}
	for _, group := range onNode.SupplementalGroups {
		plan.Groups = append(plan.Groups, uint32(group))
	}
	if container.WorkingDir != "" {
		plan.Dirs = []string{container.WorkingDir}
	} else if here, err := os.Getwd(); err == nil {
		plan.Dirs = []string{here}
	}
	plan.Dirs = append(plan.Dirs, "/")
	plan.Grafts, err = grafts(container, onNode)
	return plan, err
}

func choose(pod *corev1.Pod, name string) (corev1.Container, error) {
	name = cmp.Or(name, pod.Annotations["kubectl.kubernetes.io/default-container"], pod.Spec.Containers[0].Name)
	var names []string
	for _, container := range slices.Concat(pod.Spec.Containers, pod.Spec.InitContainers) {
		if container.Name == name {
			return container, nil
		}
		names = append(names, container.Name)
	}
	return corev1.Container{}, fmt.Errorf("it has no container %q, only %s", name, strings.Join(names, ", "))
}

// setIdentity has no image to ask. The user is then the caller, and the group has the user's number, since a runtime's
// group 0 would open files of the host.
func (p *Plan) setIdentity(pod *corev1.Pod, container corev1.Container, r Request) error {
	own := ptr.Deref(container.SecurityContext, corev1.SecurityContext{})
	shared := ptr.Deref(pod.Spec.SecurityContext, corev1.PodSecurityContext{})
	user := cmp.Or(r.User, own.RunAsUser, shared.RunAsUser)
	p.UID = int(ptr.Deref(user, int64(os.Geteuid())))
	p.GID = int(ptr.Deref(cmp.Or(r.Group, own.RunAsGroup, shared.RunAsGroup, user), int64(os.Getegid())))
	if p.UID == 0 && r.User == nil && ptr.Deref(cmp.Or(own.RunAsNonRoot, shared.RunAsNonRoot), false) {
		return errors.New("it has runAsNonRoot, and no runAsUser other than root; give --user")
	}
	return nil
}

// grafts puts a mount after those that it lies in.
func grafts(container corev1.Container, onNode status.Pod) ([]mounts.Graft, error) {
	volumes := map[string]status.Volume{}
	for _, v := range onNode.Volumes {
		volumes[v.Name] = v
	}
	var all []mounts.Graft
	for _, mount := range container.VolumeMounts {
		v := volumes[mount.Name]
		source := v.Path
		if mount.SubPath != "" || mount.SubPathExpr != "" {
			source = ""
			for _, sub := range v.SubPaths {
				if sub.Container == container.Name && sub.MountPath == mount.MountPath {
					source = sub.Path
				}
			}
		}
		readOnly := mount.ReadOnly || v.ReadOnly || podvolumes.Kind(v.Kind).HoldsFiles()
		all = append(all, mounts.Graft{Source: source, Target: path.Join("/", mount.MountPath), ReadOnly: readOnly})
	}
	for _, device := range container.VolumeDevices {
		all = append(all, mounts.Graft{Source: volumes[device.Name].Path, Target: path.Join("/", device.DevicePath), Device: true})
	}
	for _, graft := range all {
		if graft.Source == "" {
			return nil, fmt.Errorf("the volume for %q is not mounted", graft.Target)
		}
	}
	slices.SortStableFunc(all, func(a, b mounts.Graft) int { return strings.Compare(a.Target, b.Target) })
	return all, nil
}

// nameUser gives a user that the host does not know an entry, without which programs such as initdb refuse to start.
func (p *Plan) nameUser() {
	const file = "/etc/passwd"
	users, err := os.ReadFile(file)
	if err != nil {
		return
	}
	for line := range strings.Lines(string(users)) {
		if fields := strings.Split(line, ":"); len(fields) > 2 && fields[2] == strconv.Itoa(p.UID) {
			return
		}
	}
	entry := fmt.Appendf(nil, "pod%d:x:%d:%d::/:/bin/sh\n", p.UID, p.UID, p.GID)
	p.Grafts = slices.Concat([]mounts.Graft{{Target: file, Content: append(entry, users...), ReadOnly: true}}, p.Grafts)
}
