//go:build linux

package mounts

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// Unmount removes the topmost mount at path. It is never lazy and never forced.
func Unmount(path string) error {
	err := unix.Unmount(path, unix.UMOUNT_NOFOLLOW)
	// Measuring a volume holds its mount for a moment, and so does a child between fork and exec.
	for pause := time.Millisecond; errors.Is(err, unix.EBUSY) && pause < time.Second; pause *= 2 {
		time.Sleep(pause)
		err = unix.Unmount(path, unix.UMOUNT_NOFOLLOW)
	}
	if err != nil {
		return fmt.Errorf("unmount %q: %w", path, err)
	}
	return nil
}

// UnmountAll removes every mount at path, of which there may be none.
func UnmountAll(path string) error {
	for {
		_, mounted, err := At(path)
		if !mounted {
			return err
		}
		err = Unmount(path)
		if errors.Is(err, unix.EBUSY) {
			return fmt.Errorf("%w: a process has a file open in it, or something is mounted inside", err)
		}
		if err != nil {
			return err
		}
	}
}

// Below returns the mount points inside a directory, each after those that it lies in. The directory may be missing.
func Below(directory string) (points []string, _ error) {
	directory, err := filepath.Abs(directory)
	if err == nil {
		directory, err = filepath.EvalSymlinks(directory)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	table, err := mountinfo.GetMounts(mountinfo.PrefixFilter(directory))
	for _, mount := range table {
		if mount.Mountpoint != directory {
			points = append(points, mount.Mountpoint)
		}
	}
	slices.Sort(points)
	return slices.Compact(points), err
}

// UnmountBelow removes the mounts inside a directory, and not one at the directory itself. It goes on past a busy one.
func UnmountBelow(directory string) error {
	points, err := Below(directory)
	for _, point := range slices.Backward(points) {
		err = errors.Join(err, UnmountAll(point))
	}
	return err
}

// Busy reports whether a process of this mount namespace is using the mount at path, and leaves the mount in place.
// Two calls for one path must not overlap.
//
// It asks for an expiry, which the kernel refuses for a mount that is in use. It only marks an idle mount, and
// would unmount one that bears the mark already. Any access clears the mark, as At does on both sides.
func Busy(path string) bool {
	if _, mounted, _ := At(path); !mounted {
		return false
	}
	err := unix.Unmount(path, unix.MNT_EXPIRE|unix.UMOUNT_NOFOLLOW)
	_, _, _ = At(path)
	return !errors.Is(err, unix.EAGAIN)
}
