// Package remove deletes trees and mount points, and never what is mounted on them.
//
// What is already gone counts as removed, so every call can be repeated.
package remove

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/moby/sys/mountinfo"
)

// Errors that callers tell apart. Each follows a path in a message.
var (
	ErrMounted  = errors.New("is a mount point, and nothing is deleted across one: unmount it")
	ErrOccupied = errors.New("holds data that is not a volume's, and is not deleted: move it away")
)

// Tree is os.RemoveAll, but it stops at a mount point with ErrMounted, and it also removes
// directories that their owner may not read or write. A link is removed, not followed.
// A btrfs subvolume goes with its qgroup.
//
// Files beside a mount point may be gone by then. For all or nothing, call RefuseMounts first.
func Tree(path string) error {
	path = filepath.Clean(path)
	return TreeIn(filepath.Dir(path), filepath.Base(path))
}

// TreeIn is Tree for a relative name that must not lead out of dir, by ".." or by a link.
func TreeIn(dir, name string) error {
	if name = filepath.Clean(name); name == "." || !filepath.IsLocal(name) {
		return fmt.Errorf("remove %q: it does not lie inside %q", name, dir)
	}
	parent, err := openParent(dir, name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer func() { _ = parent.Close() }()
	return removeFrom(parent, filepath.Base(name), filepath.Join(dir, name))
}

func openParent(dir, name string) (*os.Root, error) {
	top, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	defer func() { _ = top.Close() }()
	return top.OpenRoot(filepath.Dir(name))
}

// RefuseMounts returns ErrMounted if anything is mounted at or under path. It reads the whole
// table of mounts.
func RefuseMounts(path string) error {
	path, err := filepath.Abs(path)
	if err != nil {
		return err
	}
	// The table's paths have no links.
	parent, err := filepath.EvalSymlinks(filepath.Dir(path))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(filepath.Join(parent, filepath.Base(path))))
	if err != nil || len(mounts) == 0 {
		return err
	}
	return fmt.Errorf("%q %w", mounts[0].Mountpoint, ErrMounted)
}

// MountPoint removes an empty directory or an empty file that nothing is mounted on. Anything else,
// a link too, stays and gives ErrMounted or ErrOccupied.
func MountPoint(path string) error {
	info, err := os.Lstat(path)
	switch {
	case err != nil:
	case info.IsDir() || info.Mode().IsRegular() && info.Size() == 0:
		err = os.Remove(path)
	default:
		// A bound file or device shows its own type, not that of its mount point.
		if err = RefuseMounts(path); err == nil {
			err = syscall.ENOTEMPTY
		}
	}
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case errors.Is(err, syscall.EBUSY):
		return fmt.Errorf("%q %w", path, ErrMounted)
	case errors.Is(err, syscall.ENOTEMPTY):
		return fmt.Errorf("%q %w", path, ErrOccupied)
	}
	return err
}
