//go:build linux

// Package sandbox is a cluster on one machine: a real control plane, nodes that
// each run Stowage's three servers, and no containers.
//
// A detached supervisor runs etcd and is the parent of every other process.
// All of them inherit one lock, so the lock is free exactly when none is left.
package sandbox

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// What the sandbox keeps in its directory.
const (
	markerFile     = "sandbox.json"
	kubeconfigFile = "kubeconfig"
	clusterDir     = "cluster"
	storeDir       = "store"
	agentDir       = "node"
	nodesDir       = "nodes"
	logsDir        = "logs"
	runDir         = "run"
)

var ownDirs = []string{agentDir, storeDir, nodesDir, clusterDir, logsDir, runDir}

// ErrAbsent says that a directory holds no sandbox.
var ErrAbsent = errors.New("there is no sandbox")

// Sandbox is the directory of a sandbox, running or not.
type Sandbox struct{ dir string }

// DefaultDir is the sandbox's place in the user's state directory.
func DefaultDir() (string, error) {
	home, err := os.UserHomeDir()
	if err != nil && os.Getenv("XDG_STATE_HOME") == "" {
		return "", fmt.Errorf("find the state directory: %w; give --dir", err)
	}
	return filepath.Join(cmp.Or(os.Getenv("XDG_STATE_HOME"), filepath.Join(home, ".local", "state")), "stowage", "sandbox"), nil
}

// Open returns the sandbox in dir, or ErrAbsent.
func Open(dir string) (*Sandbox, error) {
	_, err := os.Stat(filepath.Join(dir, markerFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w in %s", ErrAbsent, dir)
	} else if err != nil {
		return nil, err
	}
	s, err := resolve(dir)
	if err != nil {
		return nil, err
	}
	if _, err := s.readMarker(); err != nil {
		return nil, err
	}
	return s, nil
}

// Create returns the sandbox in dir, making it if there is none.
func Create(dir string) (*Sandbox, error) {
	if s, err := Open(dir); !errors.Is(err, ErrAbsent) {
		return s, err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	s, err := resolve(dir)
	if err != nil {
		return nil, err
	}
	fresh := marker{Version: formatVersion, Nodes: 1}
	for _, name := range fresh.entries() {
		if _, err := os.Lstat(s.path(name)); err == nil {
			if s, err := Open(dir); err == nil {
				return s, nil // Another up got there first.
			}
			return nil, fmt.Errorf("%s is no sandbox, and one would take over its %q; choose another --dir", dir, name)
		}
	}
	return s, s.writeMarker(fresh)
}

// realPath returns the path by which the kernel lists mounts and loop devices.
func realPath(path string) (string, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(path)
}

// resolve refuses a directory in which another user could swap our files.
func resolve(dir string) (*Sandbox, error) {
	dir, err := realPath(dir)
	if err != nil {
		return nil, err
	}
	info, err := os.Stat(dir)
	if err != nil {
		return nil, err
	}
	if owner := int(info.Sys().(*syscall.Stat_t).Uid); owner != os.Geteuid() {
		return nil, fmt.Errorf("%s belongs to user %d; run as that user or choose another --dir", dir, owner)
	}
	if info.Mode().Perm()&0o002 != 0 {
		return nil, fmt.Errorf("any user can write to %s; choose a --dir of your own", dir)
	}
	return &Sandbox{dir}, nil
}

func (s *Sandbox) path(elements ...string) string {
	return filepath.Join(append([]string{s.dir}, elements...)...)
}

func (s *Sandbox) paths(names []string) []string {
	paths := make([]string, len(names))
	for i, name := range names {
		paths[i] = s.path(name)
	}
	return paths
}

// Dir returns the sandbox's directory.
func (s *Sandbox) Dir() string { return s.dir }

// Kubeconfig returns the path of the administrator's credentials.
func (s *Sandbox) Kubeconfig() string { return s.path(kubeconfigFile) }

// EnforcesSizes reports whether volumes are loop devices, which takes root.
func EnforcesSizes() bool { return os.Geteuid() == 0 }
