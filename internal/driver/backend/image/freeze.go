//go:build linux

package image

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/host/loop"
	"github.com/stowage/stowage/internal/host/mounts"
)

const (
	freezeRequest = 0xc0045877 // FIFREEZE
	thawRequest   = 0xc0045878 // FITHAW
)

// marker exists while we may have the volume frozen. It tells a driver that starts after a crash
// what to thaw, and what a backup tool has frozen and must be left so. A reboot thaws
// everything, so it need not be durable.
func marker(v *store.Entry) string { return filepath.Join(v.Dir, "frozen") }

// freeze brings the volume's file up to date, and blocks writes to its filesystem until Thaw.
func freeze(v *store.Entry, d loop.Device) error {
	if v.Block {
		return d.Flush()
	}
	return withFilesystem(v, d, func(fd int) error {
		if err := os.WriteFile(marker(v), nil, 0o600); err != nil {
			return err
		}
		err := unix.IoctlSetInt(fd, freezeRequest, 0)
		if errors.Is(err, unix.EBUSY) {
			return os.Remove(marker(v))
		}
		return os.NewSyscallError("freeze", err)
	})
}

// Thaw undoes freeze, also that of an earlier process.
func (*Backend) Thaw(v *store.Entry) error {
	if _, err := os.Lstat(marker(v)); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	d, ok, err := ours(v)
	if ok {
		err = withFilesystem(v, d, func(fd int) error {
			// EINVAL means that it is not frozen.
			if err := unix.IoctlSetInt(fd, thawRequest, 0); !errors.Is(err, unix.EINVAL) {
				return os.NewSyscallError("thaw", err)
			}
			return nil
		})
	}
	if err != nil {
		return err
	}
	return os.Remove(marker(v))
}

// withFilesystem calls use with a directory of the device's filesystem, if the kernel has that mounted.
func withFilesystem(v *store.Entry, d loop.Device, use func(fd int) error) error {
	if claimed, err := d.Claimed(); err != nil || !claimed {
		return err
	}
	fd, err := openFilesystem(v, d)
	if err != nil {
		return fmt.Errorf("open the filesystem on %s: %w", d.Path(), err)
	}
	return errors.Join(use(fd), unix.Close(fd))
}

const openDirectory = unix.O_RDONLY | unix.O_DIRECTORY | unix.O_CLOEXEC | unix.O_NOFOLLOW

func openFilesystem(v *store.Entry, d loop.Device) (int, error) {
	found, err := mounts.Of(d.Number)
	if err != nil {
		return -1, err
	}
	for _, m := range found {
		fd, err := unix.Open(m.Mountpoint, openDirectory, 0)
		if err != nil {
			continue
		}
		// If another mount covers ours, this could be any filesystem, even the host's.
		var st unix.Stat_t
		if unix.Fstat(fd, &st) == nil && st.Dev == d.Number {
			return fd, nil
		}
		_ = unix.Close(fd)
	}
	// It is mounted in another namespace, or was unmounted while frozen, which keeps it alive.
	// A mount that is attached nowhere reaches the same filesystem, and ends with its descriptor.
	config, err := unix.Fsopen(v.Filesystem, unix.FSOPEN_CLOEXEC)
	if err != nil {
		return -1, err
	}
	defer func() { _ = unix.Close(config) }()
	if err := errors.Join(unix.FsconfigSetString(config, "source", d.Path()), unix.FsconfigCreate(config)); err != nil {
		return -1, err
	}
	mount, err := unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	defer func() { _ = unix.Close(mount) }()
	return unix.Openat(mount, ".", openDirectory, 0)
}
