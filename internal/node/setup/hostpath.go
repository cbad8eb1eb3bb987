//go:build linux

package setup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// Allowed lists the paths at or under which hostPath and local volumes may lie. Nil allows all, and an
// empty list none.
type Allowed []string

func (a Allowed) locate(path string) (place, error) {
	if !filepath.IsAbs(path) {
		return place{}, fmt.Errorf("host path %q is not absolute", path)
	}
	if a == nil {
		return place{filepath.Clean(path), "."}, nil
	}
	var found place
	for _, top := range a {
		name, err := filepath.Rel(top, path)
		if err == nil && filepath.IsLocal(name) && (found.top == "" || len(top) < len(found.top)) {
			found = place{top, name}
		}
	}
	if found.top == "" {
		return place{}, fmt.Errorf("host path %s is not among those that --allow-host-path allows on this node", path)
	}
	return found, nil
}

var pathTypes = map[corev1.HostPathType]struct {
	mode fs.FileMode
	name string
}{
	corev1.HostPathDirectory:         {fs.ModeDir, "a directory"},
	corev1.HostPathDirectoryOrCreate: {fs.ModeDir, "a directory"},
	corev1.HostPathFile:              {0, "a file"},
	corev1.HostPathFileOrCreate:      {0, "a file"},
	corev1.HostPathSocket:            {fs.ModeSocket, "a socket"},
	corev1.HostPathCharDev:           {fs.ModeDevice | fs.ModeCharDevice, "a character device"},
	corev1.HostPathBlockDev:          {fs.ModeDevice, "a block device"},
}

// openHostPath opens a path that is allowed and of the given type, and creates it if the type says so.
func (h *Host) openHostPath(path string, kind corev1.HostPathType) (*os.File, error) {
	expected, checked := pathTypes[kind]
	if !checked && kind != corev1.HostPathUnset {
		return nil, fmt.Errorf("%q is not a type of host path", kind)
	}
	where, err := h.allowed.locate(path)
	if err != nil {
		return nil, err
	}
	source, err := where.open()
	if errors.Is(err, fs.ErrNotExist) {
		if err := create(where, kind, err); err != nil {
			return nil, err
		}
		source, err = where.open()
	}
	if err != nil {
		return nil, err
	}
	info, err := source.Stat()
	if err == nil && checked && info.Mode().Type() != expected.mode {
		err = fmt.Errorf("host path %s is not %s", path, expected.name)
	}
	if err != nil {
		return nil, errors.Join(err, source.Close())
	}
	return source, nil
}

func create(where place, kind corev1.HostPathType, missing error) error {
	switch kind {
	case corev1.HostPathUnset, corev1.HostPathDirectoryOrCreate:
		// With no type, it is the container runtime that makes the directory for a kubelet.
		if err := os.MkdirAll(where.top, 0o755); err != nil {
			return err
		}
		return where.makeDirectories(0o755)
	case corev1.HostPathFileOrCreate:
		if where.name == "." {
			where = place{filepath.Dir(where.top), filepath.Base(where.top)}
		}
		root, err := os.OpenRoot(where.top)
		if err != nil {
			return err
		}
		defer func() { _ = root.Close() }()
		file, err := root.OpenFile(where.name, os.O_CREATE|os.O_RDONLY, 0o644)
		if err != nil {
			return err
		}
		return file.Close()
	}
	return missing
}

func (h *Host) publishHostPath(want *podvolumes.Want, kind corev1.HostPathType) error {
	source, err := h.openHostPath(want.Path, kind)
	if err != nil {
		return err
	}
	defer func() { _ = source.Close() }()
	return h.publishFile(want, source)
}
