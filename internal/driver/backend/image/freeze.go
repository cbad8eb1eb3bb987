//go:build linux

package image

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/host/freeze"
	"github.com/stowage/stowage/internal/host/loop"
	"github.com/stowage/stowage/internal/host/mounts"
)

// Thaw ends a freeze that outlived its guardian.
func (*Backend) Thaw(v *store.Entry) error { return thaw(v) }

func thaw(v *store.Entry) error {
	if !freeze.Marked(v.FreezeMarker()) {
		return nil
	}
	var dir *os.File
	d, ok, err := ours(v)
	if ok {
		dir, err = mountedDirectory(v, d)
	}
	if err != nil {
		return err
	}
	if dir == nil {
		return freeze.Thaw(nil, v.FreezeMarker())
	}
	return errors.Join(freeze.Thaw(dir, v.FreezeMarker()), dir.Close())
}

// holdFilesystem freezes the device's filesystem, if it is mounted. release returns for how long it was frozen.
func holdFilesystem(v *store.Entry, d loop.Device) (release func() (time.Duration, error), _ error) {
	// A freeze of ours that is still in place would pass for someone else's, and never end.
	if err := thaw(v); err != nil {
		return nil, err
	}
	dir, err := mountedDirectory(v, d)
	if dir == nil {
		return holdNothing, err
	}
	frozen, err := freeze.Freeze(dir, v.FreezeMarker())
	if err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	return func() (time.Duration, error) {
		length, err := frozen.Thaw()
		return length, errors.Join(err, dir.Close())
	}, nil
}

// holdDevice is the nearest that a raw device has to a freeze: one pause after another, with a few requests slipping in between.
func holdDevice(d loop.Device) (release func() (time.Duration, error)) {
	var released atomic.Bool
	start, ended := time.Now(), make(chan error, 1)
	go func() { ended <- d.Pause(func() bool { return !released.Load() }) }()
	return func() (time.Duration, error) {
		released.Store(true)
		err := <-ended
		return time.Since(start), err
	}
}

func holdNothing() (time.Duration, error) { return 0, nil }

// mountedDirectory opens a directory of the device's filesystem. It returns nil if the kernel does not have that mounted.
func mountedDirectory(v *store.Entry, d loop.Device) (*os.File, error) {
	if claimed, err := d.Claimed(); err != nil || !claimed {
		return nil, err
	}
	fd, err := openFilesystem(v, d)
	if err != nil {
		return nil, fmt.Errorf("open the filesystem on %s: %w", d.Path(), err)
	}
	return os.NewFile(uintptr(fd), d.Path()), nil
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
	return mounts.OpenDetached(d.Path(), v.Filesystem)
}
