//go:build linux || darwin

package store

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/api/resource"
)

const (
	// headroom is the least reserve: the host filesystem needs it for its own bookkeeping.
	headroom = 32 << 20
	// The spare file holds room for records, so that volumes still mount when the disk is full.
	spareFile  = "spare"
	spareBytes = 1 << 20
)

// Reserve is the part of a filesystem that is never promised to volumes. The zero value is the least that is safe for the store itself.
type Reserve struct {
	Bytes   int64
	Percent float64
}

func (r Reserve) of(total int64) int64 {
	return max(headroom, r.Bytes, int64(r.Percent/100*float64(total)))
}

// Bytes writes a size for people, rounded down to a mebibyte once it has many.
func Bytes(size int64) string {
	if size >= 10<<20 {
		size -= size % (1 << 20)
	}
	return resource.NewQuantity(size, resource.BinarySI).String()
}

// Space is the room on the store's filesystem, in bytes.
type Space struct {
	// Free is what can still be reserved.
	Free  int64
	Total int64
	// Reserve is what is kept back from Free, and Available what the filesystem itself reports.
	Reserve, Available int64
}

// Largest returns the size of the largest volume that may be created.
func (s Space) Largest(thin bool) int64 {
	if thin && s.Free > 0 {
		return s.Total
	}
	return s.Free
}

// Space measures the store's filesystem.
func (s *Store) Space() (Space, error) {
	usage, err := UsageAt(s.Root)
	space := Space{Total: usage.Bytes.Total, Available: usage.Bytes.Available, Reserve: s.reserve.of(usage.Bytes.Total)}
	space.Free = max(0, space.Available-space.Reserve-s.held.Load())
	return space, err
}

// Take runs allocate if there is room for size more bytes. No other Take runs meanwhile.
func (s *Store) Take(size int64, thin bool, allocate func() error) error {
	s.space.Lock()
	defer s.space.Unlock()
	space, err := s.Space()
	if err != nil {
		return err
	}
	if largest := space.Largest(thin); size > largest {
		return fmt.Errorf("%w: %s is needed, and pool %s has room for %s beside its reserve of %s",
			ErrNoSpace, Bytes(size), s.Pool, Bytes(largest), Bytes(space.Reserve))
	}
	return allocate()
}

// HasRoom fails unless there is room for size more bytes.
func (s *Store) HasRoom(size int64) error { return s.Take(size, false, func() error { return nil }) }

// IsFull reports an error that comes of a lack of space.
func IsFull(err error) bool {
	return errors.Is(err, ErrNoSpace) || errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT)
}

// Hold keeps size free bytes from being promised to anything else until release is called. Other programs can still take them.
func (s *Store) Hold(size int64) (release func(), _ error) {
	err := s.Take(size, false, func() error {
		s.held.Add(size)
		return nil
	})
	if err != nil {
		return nil, err
	}
	return sync.OnceFunc(func() { s.held.Add(-size) }), nil
}

// KeepSpare sets room aside for records, unless that is done or the disk is too full.
func (s *Store) KeepSpare() error {
	path := filepath.Join(s.Root, spareFile)
	if info, err := os.Lstat(path); err == nil && info.Size() == spareBytes {
		return nil
	}
	// The reserve is for just such things.
	if space, err := s.Space(); err != nil || space.Available < headroom {
		return err
	}
	f, err := OpenFile(path, os.O_WRONLY|os.O_CREATE)
	if err != nil {
		return err
	}
	_, err = f.Write(make([]byte, spareBytes))
	return errors.Join(err, f.Close())
}

// evenIfFull runs a small write, and once more with the spare room if the disk is full.
func (s *Store) evenIfFull(write func() error) error {
	err := write()
	if !errors.Is(err, unix.ENOSPC) || os.Truncate(filepath.Join(s.Root, spareFile), 0) != nil {
		return err
	}
	return write()
}
