//go:build linux

package image

import (
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// fiemap is the kernel's struct fiemap with room for its answer. Unlike SEEK_HOLE,
// it tells space that is reserved but unwritten from space that is missing.
type fiemap struct {
	start, length           uint64
	flags, mapped, count, _ uint32
	extents                 [256]struct {
		logical, _, length uint64
		_                  [32]byte
	}
}

const getExtentMap = 0xc020660b // FS_IOC_FIEMAP

// read maps as many of the extents between two offsets as there is room for.
func (m *fiemap) read(fd int, start, end int64) error {
	m.start, m.length, m.flags, m.mapped, m.count = uint64(start), uint64(end-start), 0, 0, uint32(len(m.extents))
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), getExtentMap, uintptr(unsafe.Pointer(m)))
	// A filesystem that keeps no map, such as tmpfs, may have holes anywhere.
	if errno != 0 && !errors.Is(errno, unix.EOPNOTSUPP) {
		return os.NewSyscallError("map extents", errno)
	}
	return nil
}

// holes visits the unallocated ranges of a file's first size bytes.
func holes(fd int, size int64, visit func(start, length int64) error) error {
	m := new(fiemap)
	for at := int64(0); at < size; {
		if err := m.read(fd, at, size); err != nil {
			return err
		}
		if m.mapped == 0 {
			return visit(at, size-at)
		}
		for _, extent := range m.extents[:m.mapped] {
			if start := int64(extent.logical); start > at {
				if err := visit(at, start-at); err != nil {
					return err
				}
			}
			at = int64(extent.logical + extent.length)
		}
	}
	return nil
}

// stretchEnd returns where a stretch of a file that begins at start has had a few hundred extents.
func stretchEnd(f *os.File, start, size int64) (int64, error) {
	m := new(fiemap)
	if err := m.read(int(f.Fd()), start, size); err != nil || m.mapped < m.count {
		return size, err
	}
	last := m.extents[m.mapped-1]
	return min(size, int64(last.logical+last.length)), nil
}
