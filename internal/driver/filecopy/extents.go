//go:build linux || darwin

package filecopy

import (
	"errors"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

const chunk = 256 << 10

var (
	zeros   [chunk]byte
	buffers = sync.Pool{New: func() any { return new([chunk]byte) }}
)

// extents visits the ranges of a file that hold data.
func extents(f *os.File, visit func(start, end int64) error) error {
	for end := int64(0); ; {
		start, err := f.Seek(end, unix.SEEK_DATA)
		if err == nil {
			end, err = f.Seek(start, unix.SEEK_HOLE)
		}
		if errors.Is(err, unix.ENXIO) {
			return nil
		} else if err != nil {
			return err
		}
		if err := visit(start, end); err != nil {
			return err
		}
	}
}
