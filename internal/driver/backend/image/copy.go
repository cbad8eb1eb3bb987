//go:build linux

package image

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/driver/backend"
	"github.com/stowage/stowage/internal/driver/filecopy"
	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/host/remove"
)

// Copy fills the draft to with the contents of the job's source, as they are at one instant.
func (b *Backend) Copy(ctx context.Context, to *store.Entry, job backend.Job) error {
	from, unlock, err := job.Source(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	if err := errors.Join(remove.Tree(to.Image()), remove.Tree(to.Image()+".instant")); err != nil {
		return err
	}
	to.Size = max(to.Size, from.Size)
	to.SectorSize = from.SectorSize
	if !to.Block {
		to.FilesystemSize, to.Fresh = from.FilesystemSize, from.Fresh
	}
	return withImage(from.Image(), os.O_RDONLY, func(src *os.File) error {
		return withNewImage(to.Image(), func(dst *os.File) error {
			// A write to a shared block needs new space. So a reserved volume shares none for longer than a copy takes.
			if reserved(to) || reserved(from) {
				return b.copyApart(ctx, dst, src, to, from)
			}
			if err := b.store.Take(to.Size, true, func() error { return nil }); err != nil {
				return err
			}
			linked, err := b.capture(ctx, dst, dst, src, from, false)
			if err != nil {
				return err
			}
			if linked {
				return b.extend(dst, to.Size, true)
			}
			return dst.Truncate(to.Size)
		})
	})
}

func reserved(e *store.Entry) bool { return e.Kind == store.Volume && !e.Thin }

// copyApart leaves dst sharing nothing with src. A reflink still serves to keep the freeze short.
func (b *Backend) copyApart(ctx context.Context, dst, src *os.File, to, from *store.Entry) error {
	if err := b.extend(dst, to.Size, !reserved(to)); err != nil {
		return err
	}
	path := to.Image() + ".instant"
	err := withImage(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, func(instant *os.File) error {
		if err := overwriteInPlace(instant); err != nil {
			return err
		}
		linked, err := b.capture(ctx, instant, dst, src, from, reserved(to))
		if err != nil || !linked {
			return err
		}
		// Truncating ends the sharing now. After a mere unlink, xfs would do it in the background.
		return errors.Join(b.copyData(ctx, dst, instant, reserved(to)), instant.Truncate(0))
	})
	return errors.Join(err, os.Remove(path))
}

// capture holds the source still, and reflinks it to link or, where that cannot be done, copies it to dst.
func (b *Backend) capture(ctx context.Context, link, dst, src *os.File, from *store.Entry, allocated bool) (linked bool, err error) {
	d, inUse, err := attached(from)
	if err != nil {
		return false, err
	}
	if inUse {
		// A freeze of ours that is still in place would pass for someone else's, and never end.
		if err := b.Thaw(from); err != nil {
			return false, err
		}
		defer func() { err = errors.Join(err, b.Thaw(from)) }()
		if err := freeze(from, d); err != nil {
			return false, err
		}
	}
	if !allocated && reserved(from) {
		if err := b.roomFor(src); err != nil {
			return false, err
		}
	}
	if linked, err = filecopy.Reflink(link, src); linked || err != nil {
		return linked, err
	}
	if !inUse {
		return false, b.copyData(ctx, dst, src, allocated)
	}
	// Nothing can freeze a block volume, and someone else may thaw a filesystem.
	before, err := d.Writes()
	if err != nil {
		return false, err
	}
	if err := b.copyData(ctx, dst, src, allocated); err != nil {
		return false, err
	}
	after, err := d.Writes()
	if err == nil && (after != before || after.InFlight > 0) {
		err = fmt.Errorf("%w: pause the writer, or keep the store on a filesystem with reflinks", store.ErrChanged)
	}
	return false, err
}

func (b *Backend) copyData(ctx context.Context, dst, src *os.File, allocated bool) error {
	if !allocated {
		if err := b.roomFor(src); err != nil {
			return err
		}
	}
	// The loop device bypasses the page cache, so these pages would only crowd out useful ones.
	defer func() { _ = unix.Fadvise(int(src.Fd()), 0, 0, unix.FADV_DONTNEED) }()
	return filecopy.Sparse(ctx, dst, src)
}

func (b *Backend) roomFor(src *os.File) error {
	size, err := filecopy.DataSize(src)
	if err != nil {
		return err
	}
	return b.store.Take(size, false, func() error { return nil })
}
