//go:build linux

// Package image keeps each volume as a file on a loop device, which enforces its size.
//
// A filesystem is made only in a draft, before the volume exists. Nothing formats a volume
// afterwards, whatever its contents look like.
package image

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/driver/backend"
	"github.com/stowage/stowage/internal/driver/store"
)

const (
	// filesystemSector suits direct I/O on disks of either sector size, so a store can move between them.
	filesystemSector = 4096
	// noCopyOnWrite is FS_NOCOW_FL.
	noCopyOnWrite = 0x00800000
)

// Backend serves the image volumes of one store.
type Backend struct{ store *store.Store }

// New returns the backend of a store.
func New(s *store.Store) *Backend { return &Backend{store: s} }

// Traits implements backend.Backend. Images come in whole mebibytes if the limit allows, and else in pages.
func (*Backend) Traits() backend.Traits {
	return backend.Traits{Devices: true, Reserves: true, Units: []int64{1 << 20, 4096}}
}

// Create makes an empty volume in a draft.
func (b *Backend) Create(ctx context.Context, v *store.Entry) error {
	return withNewImage(v.Image(), func(f *os.File) error {
		if err := b.extend(f, v.Size, v.Thin); err != nil {
			return err
		}
		if v.Block {
			v.SectorSize = directSector(f)
			return nil
		}
		v.SectorSize, v.FilesystemSize, v.Fresh = filesystemSector, v.Size, true
		if err := format(ctx, v); err != nil {
			return err
		}
		// mkfs zeroes by punching holes.
		return reserve(f, v)
	})
}

// Grow makes the volume's file at least size bytes long. The caller records the size afterwards.
func (b *Backend) Grow(v *store.Entry, size int64) error {
	return withImage(v.Image(), os.O_RDWR, func(f *os.File) error { return b.extend(f, size, v.Thin) })
}

// settleSize brings the file and the record to the larger of their sizes. A crash during growth parts them.
func (b *Backend) settleSize(v *store.Entry) error {
	info, err := os.Lstat(v.Image())
	switch {
	case err != nil:
		return err
	case info.Mode().IsRegular() && info.Size() > v.Size:
		v.Size = info.Size()
		return b.store.Save(v)
	}
	return b.Grow(v, v.Size)
}

// extend lengthens a file durably, and never shortens it. If there is no room, nothing changes.
func (b *Backend) extend(f *os.File, size int64, thin bool) error {
	info, err := f.Stat()
	if err != nil || info.Size() >= size {
		return err
	}
	if thin {
		err = b.store.Take(size, true, func() error { return f.Truncate(size) })
	} else {
		// A crash may have left an earlier attempt's space allocated past the end.
		if err := f.Truncate(info.Size()); err != nil {
			return err
		}
		more := size - info.Size()
		err = b.store.Take(more, false, func() error {
			if err := unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_KEEP_SIZE, info.Size(), more); err != nil {
				// Truncating gives back whatever was allocated past the end.
				return errors.Join(reserveError(err), f.Truncate(info.Size()))
			}
			return f.Truncate(size)
		})
	}
	if err != nil {
		return err
	}
	return f.Sync()
}

// reserve allocates the holes of a volume that is not thin. It is safe while the volume is in use.
func reserve(f *os.File, v *store.Entry) error {
	if v.Thin {
		return nil
	}
	fd := int(f.Fd())
	// Asking for the whole file at once fails on a nearly full xfs, even when no block is missing.
	return holes(fd, v.Size, func(start, length int64) error {
		return reserveError(unix.Fallocate(fd, unix.FALLOC_FL_KEEP_SIZE, start, length))
	})
}

func reserveError(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, unix.EOPNOTSUPP):
		return fmt.Errorf("%w: the store's filesystem cannot reserve space, so it holds only thin volumes", store.ErrState)
	}
	return fmt.Errorf("reserve space: %w", err)
}

// directSector returns the smallest sector size that allows direct I/O on the file.
func directSector(f *os.File) uint32 {
	var st unix.Statx_t
	if unix.Statx(int(f.Fd()), "", unix.AT_EMPTY_PATH, unix.STATX_DIOALIGN, &st) == nil && st.Dio_offset_align > 512 {
		return 4096
	}
	return 512
}

func withImage(path string, flag int, use func(*os.File) error) error {
	f, err := store.OpenFile(path, flag)
	if err != nil {
		return err
	}
	return errors.Join(use(f), f.Close())
}

// withNewImage creates a file, has it filled, and makes it durable.
func withNewImage(path string, fill func(*os.File) error) error {
	return withImage(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, func(f *os.File) error {
		if err := overwriteInPlace(f); err != nil {
			return err
		}
		if err := fill(f); err != nil {
			return err
		}
		return f.Sync()
	})
}

// overwriteInPlace stops btrfs from putting every write in new space, which no reservation survives.
// It works only on an empty file.
func overwriteInPlace(f *os.File) error {
	var st unix.Statfs_t
	if err := unix.Fstatfs(int(f.Fd()), &st); err != nil || uint32(st.Type) != unix.BTRFS_SUPER_MAGIC {
		return os.NewSyscallError("statfs", err)
	}
	return os.NewSyscallError("turn off copy-on-write", unix.IoctlSetPointerInt(int(f.Fd()), unix.FS_IOC_SETFLAGS, noCopyOnWrite))
}
