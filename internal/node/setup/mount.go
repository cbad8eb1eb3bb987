//go:build linux

package setup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/host/mounts"
	"github.com/stowage/stowage/internal/host/remove"
)

var mountAttributes = map[string]uint64{
	"ro": unix.MOUNT_ATTR_RDONLY, "noexec": unix.MOUNT_ATTR_NOEXEC, "nosuid": unix.MOUNT_ATTR_NOSUID, "nodev": unix.MOUNT_ATTR_NODEV,
}

// attach shows an open file or directory at target. Binding the descriptor, not its name, leaves no
// moment in which a link could be swapped in, and the mount is read-only before it can be seen.
func (h *Host) attach(source *os.File, target string, readOnly bool, options []string) error {
	if !h.root {
		if err := os.Symlink(source.Name(), target); !errors.Is(err, fs.ErrExist) {
			return err
		}
		if existing, err := os.Readlink(target); err != nil || existing != source.Name() {
			return fmt.Errorf("%s exists, and is not a link to %s", target, source.Name())
		}
		return nil
	}
	if _, mounted, err := mounts.At(target); mounted || err != nil {
		return err
	}
	if err := makeMountPoint(source, target); err != nil {
		return err
	}
	// The bind is private and not recursive, so undoing it can never unmount anything of the host's.
	attributes := unix.MountAttr{Propagation: unix.MS_PRIVATE}
	for _, option := range options {
		attributes.Attr_set |= mountAttributes[option]
	}
	if readOnly {
		attributes.Attr_set |= unix.MOUNT_ATTR_RDONLY
	}
	tree, err := unix.OpenTree(int(source.Fd()), "", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_EMPTY_PATH)
	if err == nil {
		defer func() { _ = unix.Close(tree) }()
		err = unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH, &attributes)
	}
	if err == nil {
		err = unix.MoveMount(tree, "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH)
	}
	if err != nil {
		return fmt.Errorf("bind %s to %s: %w", source.Name(), target, err)
	}
	return nil
}

func makeMountPoint(source *os.File, target string) error {
	info, err := source.Stat()
	if err != nil {
		return err
	}
	// What an earlier try left may be of the other type.
	if err := vacate(target); err != nil {
		return err
	}
	if info.IsDir() {
		return os.Mkdir(target, 0o700)
	}
	return os.WriteFile(target, nil, 0o600)
}

func mountMemory(target string, size int64) error {
	if _, mounted, err := mounts.At(target); mounted || err != nil {
		return err
	}
	options := "mode=0700"
	if size > 0 {
		options += ",size=" + strconv.FormatInt(size, 10)
	}
	if err := unix.Mount("tmpfs", target, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, options); err != nil {
		return &fs.PathError{Op: "mount a tmpfs on", Path: target, Err: err}
	}
	return nil
}

// unmount is never lazy and never forced.
func unmount(target string) error {
	for {
		if _, mounted, err := mounts.At(target); !mounted {
			return err
		}
		switch err := unix.Unmount(target, unix.UMOUNT_NOFOLLOW); {
		case errors.Is(err, unix.EBUSY):
			return fmt.Errorf("%s is busy: a process has a file open in it, or something is mounted inside", target)
		case err != nil:
			return &fs.PathError{Op: "unmount", Path: target, Err: err}
		}
	}
}

// detach undoes attach.
func detach(target string) error {
	if err := unmount(target); err != nil {
		return err
	}
	return vacate(target)
}

// vacate removes a bare mount point, or the link that stands in for a mount without root.
func vacate(target string) error {
	if info, err := os.Lstat(target); err == nil && info.Mode().Type() == fs.ModeSymlink {
		return os.Remove(target)
	}
	return remove.MountPoint(target)
}
