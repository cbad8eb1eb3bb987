//go:build linux

package setup

import (
	"fmt"
	"slices"
	"sort"
	"strings"

	"github.com/prometheus/procfs"

	"github.com/stowage/stowage/internal/rules/podvolumes"
)

const mostHoldersNamed = 5

// nameHolders adds to the error of a busy mount the processes that use it. A driver's error is only text,
// and the driver often cannot see the host's processes.
func (h *Host) nameHolders(m podvolumes.Mount, err error) error {
	if err == nil || !strings.Contains(err.Error(), "busy") {
		return err
	}
	points := []string{h.Target(m), h.Staging(m)}
	for _, sub := range m.SubPaths {
		points = append(points, h.SubPathTarget(m, sub))
	}
	inside := func(path string) bool {
		return slices.ContainsFunc(points, func(point string) bool { return path == point || strings.HasPrefix(path, point+"/") })
	}
	processes, _ := procfs.AllProcs()
	sort.Sort(processes)
	var holders []string
	for _, process := range processes {
		if len(holders) < mostHoldersNamed && slices.ContainsFunc(pathsOf(process), inside) {
			name, _ := process.Comm()
			holders = append(holders, fmt.Sprintf("process %d (%s)", process.PID, name))
		}
	}
	if len(holders) == 0 {
		return err
	}
	return fmt.Errorf("%w; held by %s", err, strings.Join(holders, ", "))
}

// pathsOf touches no filesystem but /proc, so it cannot hang. A process that has ended meanwhile has none.
func pathsOf(process procfs.Proc) []string {
	paths, _ := process.FileDescriptorTargets()
	directory, _ := process.Cwd()
	root, _ := process.RootDir()
	mappings, _ := process.ProcMaps()
	for _, mapping := range mappings {
		paths = append(paths, mapping.Pathname)
	}
	return append(paths, directory, root)
}
