//go:build linux

package setup

import (
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"

	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/host/mounts"
	"github.com/stowage/stowage/internal/host/remove"
	"github.com/stowage/stowage/internal/node/engine"
	"github.com/stowage/stowage/internal/node/statedir"
	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// Survey finds what an earlier run left. A mount counts as mounted only if its setup was finished and
// the kernel still has it. Survey touches no mount, so one that hangs cannot keep the agent from starting.
func (h *Host) Survey() (found []engine.Found, _ error) {
	table, err := mounts.Below(h.Root())
	if err != nil {
		return nil, fmt.Errorf("read the mount table: %w", err)
	}
	mounted, holding := map[string]bool{}, map[string]bool{}
	for _, point := range table {
		mounted[point], holding[filepath.Dir(point)] = true, true
	}
	names, err := h.Pods()
	if err != nil {
		return nil, err
	}
	entries, err := h.Records()
	if err != nil {
		return nil, err
	}

	pods := map[types.UID]*engine.Found{}
	for uid, name := range names {
		pods[uid] = &engine.Found{UID: uid, Name: name, Named: name.Name != ""}
	}
	for _, entry := range entries {
		if pods[entry.Pod] == nil {
			pods[entry.Pod] = &engine.Found{UID: entry.Pod}
		}
		pod := pods[entry.Pod]
		have := h.surveyMount(entry, pod.Name, mounted)
		pod.Name = types.NamespacedName{Namespace: have.Namespace, Name: have.PodName}
		pod.Mounts = append(pod.Mounts, have)
	}
	for _, pod := range pods {
		if err := h.surveyName(pod, mounted, holding[h.Volumes(pod.UID)]); err != nil {
			slog.Error("cannot put the pod's stable directory right", "pod", pod.Name.String(), "error", err)
			pod.Named = false
		}
		found = append(found, *pod)
	}
	return found, nil
}

func (h *Host) surveyMount(entry statedir.Entry, pod types.NamespacedName, mounted map[string]bool) podvolumes.Have {
	have := podvolumes.Have{Mount: entry.Mount, Phase: podvolumes.Mounted}
	var lost bool
	switch {
	case entry.Damage != nil:
		slog.Error("a mount's record cannot be read, so nothing of it will be torn down", "error", entry.Damage)
		have.Phase, have.Damage = podvolumes.Damaged, entry.Damage.Error()
		have.Namespace, have.PodName = pod.Namespace, pod.Name
		lost = !mounted[h.Target(entry.Mount)]
	case !entry.Finished || !h.present(entry.Mount, mounted):
		have.Phase, lost = podvolumes.Uncertain, true
	}
	if lost {
		// The next step for this mount meets the same error, and reports it for the pod.
		_ = h.UnmarkMounted(have.Mount)
	}
	return have
}

// surveyName keeps a pod's stable directory while a mount of the pod is left, and lets it lead to no bare mount point.
func (h *Host) surveyName(pod *engine.Found, mounted map[string]bool, hasMounts bool) error {
	if !pod.Named {
		return nil
	}
	for _, have := range pod.Mounts {
		if have.Phase == podvolumes.Mounted {
			continue
		}
		pod.Named = false
		if !hasMounts {
			return h.Unname(pod.UID, pod.Name.Namespace, pod.Name.Name)
		}
		for _, point := range h.mountPoints(have) {
			if !mounted[point] {
				// What has something in it stays, for the next step to deal with.
				_ = remove.MountPoint(point)
			}
		}
	}
	return h.ShowName(pod.UID, pod.Name.Namespace, pod.Name.Name)
}

// mountPoints returns the paths at which a volume is known to need a mount.
func (h *Host) mountPoints(have podvolumes.Have) (points []string) {
	for _, sub := range have.SubPaths {
		points = append(points, h.SubPathTarget(have.Mount, sub))
	}
	if have.Phase != podvolumes.Damaged && !h.plainDirectory(have.Mount) {
		points = append(points, h.Target(have.Mount))
	}
	return points
}

// plainDirectory reports whether a volume's content lies in the pod's directory itself.
func (h *Host) plainDirectory(m podvolumes.Mount) bool {
	return (m.Kind == podvolumes.EmptyDir || m.Kind.HoldsFiles()) && !h.inMemory(m)
}

func (h *Host) present(m podvolumes.Mount, mounted map[string]bool) bool {
	there := func(path string, plain bool) bool {
		if mounted[path] {
			return true
		}
		info, err := os.Lstat(path)
		if err == nil && info.Mode().Type() == fs.ModeSymlink {
			_, err = os.Stat(path)
			return err == nil
		}
		return err == nil && plain
	}
	for _, sub := range m.SubPaths {
		if !there(h.SubPathTarget(m, sub), false) {
			return false
		}
	}
	return there(h.Target(m), h.plainDirectory(m))
}
