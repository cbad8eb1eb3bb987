//go:build linux

package setup

import (
	"fmt"
	"io/fs"
	"log/slog"
	"os"

	"github.com/moby/sys/mountinfo"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/node/engine"
	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// Survey finds what an earlier run left. A mount counts as mounted only if its setup was finished and
// the kernel still has it. Survey touches no mount, so one that hangs cannot keep the agent from starting.
func (h *Host) Survey() (found []engine.Found, _ error) {
	table, err := mountinfo.GetMounts(mountinfo.PrefixFilter(h.Root()))
	if err != nil {
		return nil, fmt.Errorf("read the mount table: %w", err)
	}
	mounted := map[string]bool{}
	for _, entry := range table {
		mounted[entry.Mountpoint] = true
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
		pod, have := pods[entry.Pod], podvolumes.Have{Mount: entry.Mount, Phase: podvolumes.Mounted}
		switch {
		case entry.Damage != nil:
			slog.Error("a mount's record cannot be read, so nothing of it will be torn down", "error", entry.Damage)
			have.Phase, have.Damage = podvolumes.Damaged, entry.Damage.Error()
			have.Namespace, have.PodName = pod.Name.Namespace, pod.Name.Name
			if !mounted[h.Target(entry.Mount)] {
				err = h.UnmarkMounted(have.Mount)
			}
		case !entry.Finished || !h.present(entry.Mount, mounted):
			// The stable directory must not lead a workload to a bare mount point.
			have.Phase, err = podvolumes.Uncertain, h.UnmarkMounted(entry.Mount)
		}
		if err != nil {
			return nil, err
		}
		pod.Name = types.NamespacedName{Namespace: have.Namespace, Name: have.PodName}
		pod.Named = pod.Named && have.Phase == podvolumes.Mounted
		pod.Mounts = append(pod.Mounts, have)
	}
	for _, pod := range pods {
		found = append(found, *pod)
	}
	return found, nil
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
	return there(h.Target(m), (m.Kind == podvolumes.EmptyDir || m.Kind.HoldsFiles()) && !h.inMemory(m))
}
