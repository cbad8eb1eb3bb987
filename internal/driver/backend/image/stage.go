//go:build linux

package image

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/host/loop"
	"github.com/stowage/stowage/internal/host/mounts"
)

// Stage attaches the volume and, unless it is a block volume, mounts it at path.
func (b *Backend) Stage(v *store.Entry, path string, options []string) (err error) {
	parsed, err := mounts.Parse(options)
	if err != nil {
		return err
	}
	d, ok, err := attached(v)
	if err != nil {
		return err
	}
	if err := b.settleSize(v); err != nil {
		return err
	}
	if err := restoreReservation(v); err != nil {
		// Refusing to mount would keep the owner from the data. The volume's health shows the shortfall.
		slog.Warn("volume's space is not fully reserved", "volume", v.ID, "error", err)
	}
	if !ok {
		err := withImage(v.Image(), os.O_RDWR, func(f *os.File) (err error) {
			d, err = attach(v, f)
			return err
		})
		if err != nil {
			return err
		}
	}
	if err = configure(v, d); err == nil && !v.Block {
		err = b.mount(v, d, path, parsed)
	}
	if err != nil && !ok {
		return errors.Join(err, detach(v, d))
	}
	return err
}

// configure runs on a device that was found too, since a crash may have come just after attaching it.
func configure(v *store.Entry, d loop.Device) error {
	if !v.Thin {
		if err := d.RefuseDiscards(); err != nil {
			return err
		}
	}
	if !v.Block {
		if err := d.SetReadOnly(false); err != nil {
			return err
		}
	}
	return d.Resize()
}

func (b *Backend) mount(v *store.Entry, d loop.Device, path string, options mounts.Options) error {
	mounted, err := b.Shows(v, path)
	if err != nil {
		return err
	}
	if !mounted {
		if err := mounts.PrepareDirectory(path); err != nil {
			return err
		}
		claimed, err := d.Claimed()
		if err == nil && !claimed && !options.ReadOnly() {
			err = b.beforeMount(v, d)
		}
		if err == nil {
			err = mounts.Mount(d.Path(), path, v.Filesystem, options.With(ownOptions(v)...))
		}
		if err != nil {
			return err
		}
	}
	if options.ReadOnly() {
		return nil
	}
	if err = b.afterMount(v, d, path); err != nil && !mounted {
		return errors.Join(err, mounts.Unmount(path))
	}
	return err
}

// Unstage unmounts the volume from path, and detaches it.
func (b *Backend) Unstage(v *store.Entry, path string) error {
	if v.Block {
		return b.Release(v)
	}
	if err := b.Thaw(v); err != nil {
		return err
	}
	for {
		mounted, err := b.Shows(v, path)
		if err != nil {
			return err
		}
		if !mounted {
			break
		}
		if err := mounts.Unmount(path); err != nil {
			return err
		}
	}
	err := b.Release(v)
	if errors.Is(err, store.ErrInUse) {
		// Another mount namespace has a copy of the mount. Maintain detaches the device once that is gone.
		slog.Info("volume is unmounted here, but its device is still held", "volume", v.ID, "reason", err)
		return nil
	}
	return err
}

// Publish makes a staged volume appear at target.
func (b *Backend) Publish(v *store.Entry, staging, target string, options []string) error {
	parsed, err := mounts.Parse(options)
	if err != nil {
		return err
	}
	if v.Block {
		d, err := staged(v)
		if err != nil {
			return err
		}
		// A read-only mount of a device's node does not stop writes to the device.
		if err := errors.Join(d.SetReadOnly(parsed.ReadOnly()), mounts.PrepareFile(target)); err != nil {
			return err
		}
		return mounts.Bind(d.Path(), target, mounts.Options{})
	}
	if staging == "" {
		return b.Stage(v, target, options)
	}
	// Binding the bare directory would put the pod's data on the host's disk.
	if mounted, err := b.Shows(v, staging); err != nil {
		return err
	} else if !mounted {
		return fmt.Errorf("%w: the volume is not staged at %q", store.ErrState, staging)
	}
	if err := mounts.PrepareDirectory(target); err != nil {
		return err
	}
	return mounts.Bind(staging, target, parsed)
}

// Unpublish undoes Publish, at a target that shows the volume.
func (*Backend) Unpublish(_ *store.Entry, target string) error { return mounts.Unmount(target) }

// Shows reports whether the volume is what appears at path.
func (*Backend) Shows(v *store.Entry, path string) (bool, error) {
	number, mounted, err := mounts.At(path)
	if !mounted {
		return false, err
	}
	if v.Block {
		var st unix.Stat_t
		if err := unix.Lstat(path, &st); errors.Is(err, fs.ErrNotExist) {
			return false, nil
		} else if err != nil {
			return false, fmt.Errorf("%q: %w", path, err)
		}
		number = st.Rdev
	}
	return loop.Holds(number, v.Image())
}
