//go:build linux

// Package mounts makes, finds and undoes every mount of Stowage's, with system calls and the kernel's own table.
// It never runs mount(8), whose options can name helpers and whose output is ambiguous.
package mounts

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// At reports whether something is mounted at path, and the number of its filesystem's device.
// It asks about that one path, so its cost does not grow with the node's mounts.
func At(path string) (device uint64, mounted bool, _ error) {
	var stat unix.Statx_t
	switch err := unix.Statx(unix.AT_FDCWD, path, unix.AT_SYMLINK_NOFOLLOW|unix.AT_NO_AUTOMOUNT|unix.AT_STATX_DONT_SYNC, 0, &stat); {
	case err == nil:
		return unix.Mkdev(stat.Dev_major, stat.Dev_minor), stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0, nil
	case errors.Is(err, unix.ENOENT):
		return 0, false, nil
	}
	// A filesystem that has shut down answers nothing, but is still in the table.
	top, err := listedAt(path)
	if top == nil {
		return 0, false, err
	}
	return deviceOf(top), true, nil
}

// listedAt returns the topmost mount at path, or nil, and does not touch the mounted filesystem.
func listedAt(path string) (*mountinfo.Info, error) {
	parent, err := filepath.EvalSymlinks(filepath.Dir(path))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	path = filepath.Join(parent, filepath.Base(path))
	stack, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) { return m.Mountpoint != path, false })
	if err != nil || len(stack) == 0 {
		return nil, err
	}
	return stack[len(stack)-1], nil
}

func deviceOf(m *mountinfo.Info) uint64 { return unix.Mkdev(uint32(m.Major), uint32(m.Minor)) }

// Of returns the mounts of a device's filesystem.
func Of(device uint64) ([]*mountinfo.Info, error) {
	return mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) { return deviceOf(m) != device, false })
}

// Mount mounts a device's filesystem on a directory.
func Mount(device, path, filesystem string, options Options) error {
	err := unix.Mount(device, path, filesystem, options.flags, options.data())
	if errors.Is(err, unix.EINVAL) {
		// The options stay out of the message, because CSI allows them to be secret.
		return fmt.Errorf("mount %s at %q: the kernel refused a mount option or the filesystem, and its log says which: %w",
			filesystem, path, err)
	} else if err != nil {
		return fmt.Errorf("mount %s at %q: %w", filesystem, path, err)
	}
	return nil
}

// MakeWritable remounts a device's filesystem if it was mounted read-only at path. One that the kernel has made
// read-only, after an error, stays so.
func MakeWritable(device, path string, options Options) error {
	if writable, err := TakesWrites(path); writable || err != nil {
		return err
	}
	top, err := listedAt(path)
	if top == nil || !slices.Contains(strings.Split(top.Options, ","), "ro") {
		return err
	}
	// A remount of a bound directory would reach the host's whole filesystem.
	wanted, wantedErr := os.Stat(device)
	mounted, mountedErr := os.Stat(top.Source)
	if wantedErr != nil || mountedErr != nil || !os.SameFile(wanted, mounted) {
		return fmt.Errorf("what is mounted at %q is not %s", path, device)
	}
	if err := unix.Mount("", path, "", options.flags&^unix.MS_RDONLY|unix.MS_REMOUNT, options.data()); err != nil {
		return fmt.Errorf("remount %s for writing: %w", device, err)
	}
	return nil
}

// Memory mounts a tmpfs that only its owner can enter. A size of zero leaves the limit to the kernel.
func Memory(path string, size int64) error {
	options := Options{flags: unix.MS_NOSUID | unix.MS_NODEV}.With("mode=0700")
	if size > 0 {
		options = options.With("size=" + strconv.FormatInt(size, 10))
	}
	return Mount("tmpfs", path, "tmpfs", options)
}

// Permitted reports whether this process may mount.
func Permitted() bool { return Capable(unix.CAP_SYS_ADMIN) }

// Capable reports whether this process has a capability. Root in a container often has not.
func Capable(capability uint) bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[capability/32].Effective&(1<<(capability%32)) != 0
}
