//go:build linux

package sandbox

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/stowage/stowage/internal/driver"
)

// MaxNodes bounds what a slip of the finger can start: a node is three processes.
const MaxNodes = 16

// poolPrefix starts the name of the directory that a sandbox makes in a pool's.
// The rest is random, so that sandboxes can share a disk.
const poolPrefix = "stowage-sandbox-"

// Shape is what a sandbox is asked to have. The zero value keeps it as it is.
type Shape struct {
	Nodes int `json:"nodes"`
	// Pools has the directory of each pool, by name.
	Pools map[string]string `json:"pools"`
}

// AddPool adds a pool that is given as NAME=DIR.
func (s *Shape) AddPool(text string) error {
	name, dir, _ := strings.Cut(text, "=")
	switch {
	case dir == "":
		return fmt.Errorf("%q is not NAME=DIR", text)
	case name == driver.DefaultPool:
		return fmt.Errorf("the name %q is that of each node's own store", name)
	case s.Pools[name] != "":
		return fmt.Errorf("the name %q is given twice", name)
	}
	if err := driver.CheckPoolName(name); err != nil {
		return err
	}
	dir, err := realPath(dir)
	if err != nil {
		return err
	}
	if info, err := os.Stat(dir); err != nil || !info.IsDir() {
		return fmt.Errorf("%s is not a directory", dir)
	}
	if s.Pools == nil {
		s.Pools = map[string]string{}
	}
	s.Pools[name] = dir
	return nil
}

func isPoolDir(dir string) bool {
	return filepath.IsAbs(dir) && dir == filepath.Clean(dir) && strings.HasPrefix(filepath.Base(dir), poolPrefix)
}

// reshape records a shape, and returns what the sandbox now has. It is for the
// holder of the lock.
func (s *Sandbox) reshape(shape Shape) (marker, error) {
	old, err := s.readMarker()
	if err != nil {
		return old, err
	}
	if err := s.checkShape(old, shape); err != nil {
		return old, err
	}
	next := marker{Version: formatVersion, Nodes: max(old.Nodes, shape.Nodes), Pools: map[string]string{}}
	maps.Copy(next.Pools, old.Pools)
	for name, dir := range shape.Pools {
		if next.Pools[name] != "" {
			continue
		}
		if next.Pools[name], err = os.MkdirTemp(dir, poolPrefix); err != nil {
			return old, fmt.Errorf("add pool %s: %w", name, err)
		}
	}
	if next.Version == old.Version && next.Nodes == old.Nodes && len(next.Pools) == len(old.Pools) {
		return old, nil
	}
	return next, s.writeMarker(next)
}

// checkShape refuses what would lose sight of volumes, or take over the user's files.
func (s *Sandbox) checkShape(have marker, want Shape) error {
	if want.Nodes != 0 && want.Nodes < have.Nodes {
		return fmt.Errorf("it has %d nodes and cannot shrink, because each may hold volumes; down --node takes one away", have.Nodes)
	}
	if _, err := os.Lstat(s.path(nodesDir)); err == nil && have.Version == oneNodeVersion {
		return fmt.Errorf("this Stowage would take over %s; move it away", s.path(nodesDir))
	}
	for name, dir := range have.Pools {
		// A new node knows no store there yet, and would make one on the disk beneath.
		if _, err := os.Stat(dir); err != nil && want.Nodes > have.Nodes {
			return fmt.Errorf("mount the disk of pool %s before adding a node: %w", name, err)
		}
	}
	ours := append(slices.Collect(maps.Values(have.Pools)), s.paths(have.entries())...)
	for name, dir := range want.Pools {
		if made := have.Pools[name]; made != "" && filepath.Dir(made) != dir {
			return fmt.Errorf("pool %s is in %s, and cannot move", name, filepath.Dir(made))
		}
		for _, own := range ours {
			if strings.HasPrefix(dir+"/", own+"/") {
				return fmt.Errorf("pool %s would lie inside the sandbox's own %s", name, own)
			}
		}
	}
	return nil
}
