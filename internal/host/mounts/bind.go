//go:build linux

package mounts

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// Bind makes source appear at target too, without the mounts below it.
func Bind(source, target string, options Options) error {
	err := bind(unix.AT_FDCWD, source, unix.AT_SYMLINK_NOFOLLOW, target, &unix.MountAttr{Attr_set: options.restrictions()})
	if err != nil {
		return fmt.Errorf("bind %q to %q: %w", source, target, err)
	}
	return nil
}

// BindFile is Bind for an open file or directory, which leaves no moment in which a link could be swapped in.
// The mount is private: later mounts below the source do not appear in it, and undoing it unmounts nothing of the host's.
func BindFile(source *os.File, target string, options Options) error {
	attributes := &unix.MountAttr{Attr_set: options.restrictions(), Propagation: unix.MS_PRIVATE}
	if err := bind(int(source.Fd()), "", unix.AT_EMPTY_PATH, target, attributes); err != nil {
		return fmt.Errorf("bind %q to %q: %w", source.Name(), target, err)
	}
	return nil
}

// bind restricts the mount before it is put in place, so a crash cannot leave it writable, and other mount
// namespaces receive it restricted.
func bind(directory int, name string, lookup uint, target string, attributes *unix.MountAttr) error {
	tree, err := unix.OpenTree(directory, name, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|lookup)
	if err != nil {
		return err
	}
	err = unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH, attributes)
	if err == nil {
		err = unix.MoveMount(tree, "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH)
	}
	return errors.Join(err, unix.Close(tree))
}

// Restrict adds the restrictions among the options to the mount at path, and to every mount below it.
func Restrict(path string, options Options) error {
	attributes := &unix.MountAttr{Attr_set: options.restrictions()}
	if err := unix.MountSetattr(unix.AT_FDCWD, path, unix.AT_RECURSIVE|unix.AT_SYMLINK_NOFOLLOW, attributes); err != nil {
		return &fs.PathError{Op: "restrict the mount at", Path: path, Err: err}
	}
	return nil
}

// TakesWrites reports whether the block device at path, or else the filesystem there, can be written to.
func TakesWrites(path string) (bool, error) {
	info, err := os.Stat(path)
	if err != nil {
		return false, err
	}
	if info.Mode().Type() != fs.ModeDevice {
		var stat unix.Statfs_t
		if err := unix.Statfs(path, &stat); err != nil {
			return false, &fs.PathError{Op: "statfs", Path: path, Err: err}
		}
		return stat.Flags&unix.ST_RDONLY == 0, nil
	}
	device, err := os.Open(path)
	if err != nil {
		return false, err
	}
	readOnly, err := unix.IoctlGetUint32(int(device.Fd()), unix.BLKROGET)
	return readOnly == 0, errors.Join(err, device.Close())
}
