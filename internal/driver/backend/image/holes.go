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

// holes visits the unallocated ranges of a file's first size bytes.
func holes(fd int, size int64, visit func(start, length int64) error) error {
	m := new(fiemap)
	for at := int64(0); at < size; {
		m.start, m.length, m.flags, m.count = uint64(at), uint64(size-at), 0, uint32(len(m.extents))
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), getExtentMap, uintptr(unsafe.Pointer(m)))
		// A filesystem that keeps no map, such as tmpfs, may have holes anywhere.
		if errors.Is(errno, unix.EOPNOTSUPP) || errno == 0 && m.mapped == 0 {
			return visit(at, size-at)
		} else if errno != 0 {
			return os.NewSyscallError("map extents", errno)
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
