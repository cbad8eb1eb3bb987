//go:build linux

package image

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/host/loop"
	"github.com/stowage/stowage/internal/host/mounts"
)

// attached returns the volume's device, if it has one. A device that someone else
// attached may be in use in ways that we cannot see, so it is an error.
func attached(v *store.Entry) (d loop.Device, ok bool, err error) {
	if unopened(v) {
		return loop.Device{}, false, nil
	}
	found, err := loop.Find(v.Image())
	if err != nil || len(found) == 0 {
		return loop.Device{}, false, err
	}
	for i, d := range found {
		if !d.Ours || i > 0 {
			return loop.Device{}, false, fmt.Errorf("%w: something else attached its file to %s", store.ErrInUse, d.Path())
		}
	}
	return found[0], true, nil
}

// unopened spares a search of every device. The kernel grants a write lease only on a file that
// nothing else has open, and a loop device keeps its file open. The lease would make our own
// opens fail for a moment, so this needs the volume's lock.
func unopened(v *store.Entry) bool {
	refusal := withImage(v.Image(), os.O_RDONLY, func(f *os.File) error {
		_, err := unix.FcntlInt(f.Fd(), unix.F_SETLEASE, unix.F_WRLCK)
		if err == nil {
			// Closing alone would leave the lease with a child that has yet to call exec.
			_, err = unix.FcntlInt(f.Fd(), unix.F_SETLEASE, unix.F_UNLCK)
		}
		return err
	})
	return refusal == nil
}

// ours returns the device that the driver gave the volume, whatever else has its file. One that a
// crash left with no file is removed.
func ours(v *store.Entry) (loop.Device, bool, error) {
	if d, ok, err := loop.Recall(v.Image()); ok || err != nil {
		return d, ok, inUseIfBusy(err)
	}
	return attached(v)
}

func staged(v *store.Entry) (loop.Device, error) {
	d, ok, err := ours(v)
	if err == nil && !ok {
		err = fmt.Errorf("%w: the volume is not staged", store.ErrState)
	}
	return d, err
}

// Release detaches the volume. It fails with store.ErrInUse if any device still has its file.
func (b *Backend) Release(v *store.Entry) error {
	d, ok, err := ours(v)
	if !ok {
		return err
	}
	if err := b.Thaw(v); err != nil {
		return err
	}
	if claimed, err := d.Claimed(); err != nil {
		return err
	} else if claimed {
		if found, err := mounts.Of(d.Number); err != nil {
			return err
		} else if len(found) > 0 {
			return fmt.Errorf("%w: mounted at %q", store.ErrInUse, found[0].Mountpoint)
		}
	}
	if err := detach(v, d); err != nil {
		return inUseIfBusy(err)
	}
	if d, ok, err = attached(v); ok {
		return fmt.Errorf("%w: its file is also on %s", store.ErrInUse, d.Path())
	}
	return err
}

func inUseIfBusy(err error) error {
	if errors.Is(err, loop.ErrBusy) {
		return fmt.Errorf("%w: %w", store.ErrInUse, err)
	}
	return err
}

// detachLeftover releases a device that a crash, or a mount in another namespace, kept from going.
func (b *Backend) detachLeftover(v *store.Entry) error {
	d, ok, err := ours(v)
	// A staged block volume is a device and nothing more.
	if ok && !v.Block {
		var mounted bool
		if mounted, err = d.Claimed(); err == nil && !mounted {
			err = b.Release(v)
		}
	}
	if errors.Is(err, store.ErrInUse) {
		return nil
	}
	return err
}
