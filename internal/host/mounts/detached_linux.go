package mounts

import (
	"errors"

	"golang.org/x/sys/unix"
)

// OpenDetached opens the root of a device's filesystem through a mount that is attached nowhere, and ends with the descriptor.
// If the kernel has that filesystem mounted already, in whichever namespace, this reaches the same one.
func OpenDetached(device, filesystem string) (int, error) {
	config, err := unix.Fsopen(filesystem, unix.FSOPEN_CLOEXEC)
	if err != nil {
		return -1, err
	}
	defer func() { _ = unix.Close(config) }()
	if err := errors.Join(unix.FsconfigSetString(config, "source", device), unix.FsconfigCreate(config)); err != nil {
		return -1, err
	}
	mount, err := unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	defer func() { _ = unix.Close(mount) }()
	return unix.Openat(mount, ".", unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
}
