//go:build linux

package setup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/rules/podvolumes"
)

const (
	groupFile      = 0o660
	groupDirectory = 0o770 | fs.ModeSetgid
)

// applyFSGroup gives a volume's files to the pod's fsGroup.
func (h *Host) applyFSGroup(want *podvolumes.Want) error {
	if !h.root || want.FSGroup == nil {
		return nil
	}
	root, err := os.OpenRoot(h.Target(want.Mount))
	if err != nil {
		return err
	}
	defer func() { _ = root.Close() }()
	gid := int(*want.FSGroup)
	top, err := root.Lstat(".")
	if err != nil {
		return err
	}
	if want.OnRootMismatch && belongs(top, gid, groupDirectory) {
		return nil
	}
	if err := giveTree(root, gid); err != nil {
		return fmt.Errorf("apply fsGroup %d: %w", gid, err)
	}
	return nil
}

func belongs(info fs.FileInfo, gid int, mode fs.FileMode) bool {
	stat, ok := info.Sys().(*syscall.Stat_t)
	return ok && int(stat.Gid) == gid && info.Mode()&mode == mode
}

// giveTree changes a directory after its content, so a top that matches proves that the walk ended.
func giveTree(root *os.Root, gid int) error {
	directory, err := root.Open(".")
	if err != nil {
		return err
	}
	entries, err := directory.ReadDir(-1)
	if err := errors.Join(err, directory.Close()); err != nil {
		return err
	}
	for _, entry := range entries {
		if entry.IsDir() {
			var child *os.Root
			child, err = root.OpenRoot(entry.Name())
			if err == nil {
				err = errors.Join(giveTree(child, gid), child.Close())
			}
		} else {
			err = give(root, entry.Name(), gid, groupFile)
		}
		// Another pod may be at work in the volume, and a driver may keep read-only snapshots in it.
		if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.EROFS) {
			return err
		}
	}
	return give(root, ".", gid, groupDirectory)
}

func give(root *os.Root, name string, gid int, mode fs.FileMode) error {
	info, err := root.Lstat(name)
	if err != nil || belongs(info, gid, mode) {
		return err
	}
	if err := root.Lchown(name, -1, gid); err != nil || info.Mode().Type() == fs.ModeSymlink {
		return err
	}
	// A set-group-ID program must not come to run as the new group, least of all a writable one.
	kept := info.Mode()
	if !info.IsDir() {
		kept &^= fs.ModeSetuid | fs.ModeSetgid
	}
	return root.Chmod(name, kept|mode)
}
