//go:build linux

package image

import (
	"context"
	"errors"
	"iter"
	"os"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/driver/copier"
)

// block is what direct I/O is aligned to, and what every image's size is a multiple of.
const block = 4096

// plain is an image that nothing writes to, as the source of a copy.
type plain struct{ *os.File }

// bypassCache keeps a copy from crowding out useful pages, and from reading stale ones of a file that a device writes directly.
// Where the filesystem has no direct I/O, the device has none either.
func bypassCache(f *os.File) {
	if flags, err := unix.FcntlInt(f.Fd(), unix.F_GETFL, 0); err == nil {
		_, _ = unix.FcntlInt(f.Fd(), unix.F_SETFL, flags|unix.O_DIRECT)
	}
}

func (p plain) size() (int64, error) {
	info, err := p.Stat()
	if err != nil {
		return 0, err
	}
	return info.Size(), nil
}

// Allocated leaves out holes, and space that is reserved but unwritten.
func (p plain) Allocated(within copier.Range) iter.Seq2[copier.Range, error] {
	return func(yield func(copier.Range, error) bool) {
		for at := within.Start; at < within.End; {
			start, err := p.Seek(at, unix.SEEK_DATA)
			if errors.Is(err, unix.ENXIO) || err == nil && start >= within.End {
				return
			}
			if err == nil {
				at, err = p.Seek(start, unix.SEEK_HOLE)
			}
			// The data may have been discarded between the two calls.
			at = min(within.End, (max(at, start+1)+block-1)&^(block-1))
			if !yield(copier.Range{Start: start &^ (block - 1), End: at}, err) || err != nil {
				return
			}
		}
	}
}

// dataSize returns the most that a copy would write now.
func (p plain) dataSize(size int64) (total int64, _ error) {
	for part, err := range p.Allocated(copier.Range{End: size}) {
		if err != nil {
			return 0, err
		}
		total += part.Len()
	}
	return total, nil
}

func (p plain) Changes() (copier.Changes, error) {
	size, err := p.size()
	return copier.Changes{Size: size, Still: true}, err
}

func (plain) Busy() bool                  { return false }
func (plain) Flush(context.Context) error { return nil }
func (plain) Brake(context.Context) error { return nil }

func (plain) Hold(context.Context) (func() error, error) { return func() error { return nil }, nil }
