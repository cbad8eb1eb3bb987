//go:build linux

package mounts

import (
	"errors"

	"golang.org/x/sys/unix"
)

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
