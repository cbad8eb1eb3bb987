package filecopy

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Reflink makes dst share the blocks of src, as they are at one instant.
// It reports false if the filesystem cannot do that.
func Reflink(dst, src *os.File) (bool, error) {
	err := unix.IoctlFileClone(int(dst.Fd()), int(src.Fd()))
	for _, unsupported := range []error{unix.EOPNOTSUPP, unix.ENOTTY, unix.EXDEV, unix.EINVAL} {
		if errors.Is(err, unsupported) {
			return false, nil
		}
	}
	return err == nil, os.NewSyscallError("reflink", err)
}

// stopReadahead keeps reserved but unwritten space out of the page cache, where it would pass for data.
func stopReadahead(f *os.File) { _ = unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_RANDOM) }

const errNoAttribute = unix.ENODATA

// openToRead looks before it opens, because merely opening a device node can start a device.
func openToRead(dir int, name string, seen *unix.Stat_t) (int, error) {
	handle, err := unix.Openat2(dir, name, &unix.OpenHow{
		Flags: unix.O_PATH | unix.O_NOFOLLOW | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_XDEV | unix.RESOLVE_NO_SYMLINKS,
	})
	if err != nil {
		return 0, err
	}
	defer func() { _ = unix.Close(handle) }()
	if err := checkSame(handle, seen); err != nil {
		return 0, err
	}
	// Another process's lease on the file must not block us.
	const flags = unix.O_RDONLY | unix.O_NONBLOCK | unix.O_CLOEXEC
	fd, err := unix.Open(descriptorPath(handle), flags|unix.O_NOATIME, 0)
	if errors.Is(err, unix.EPERM) {
		return unix.Open(descriptorPath(handle), flags, 0)
	}
	return fd, err
}

func descriptorPath(fd int) string { return fmt.Sprintf("/proc/self/fd/%d", fd) }

// attributesAt is for files that cannot be opened.
func attributesAt(dir *os.File, file string) attributes {
	path := descriptorPath(int(dir.Fd())) + "/" + file
	return attributes{
		list:   func(names []byte) (int, error) { return unix.Llistxattr(path, names) },
		get:    func(name string, value []byte) (int, error) { return unix.Lgetxattr(path, name, value) },
		set:    func(name string, value []byte) error { return unix.Lsetxattr(path, name, value, 0) },
		remove: func(name string) error { return unix.Lremovexattr(path, name) },
	}
}

func makeNode(dir *os.File, name string, kind uint32) error {
	return unix.Mknodat(int(dir.Fd()), name, kind|0o600, 0)
}

func punch(f *os.File, offset, length int64) error {
	return unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, length)
}

// writeBack cleans a file's dirty pages, without the cost of making them durable.
func writeBack(f *os.File) error {
	return os.NewSyscallError("write back", unix.SyncFileRange(int(f.Fd()), 0, 0, unix.SYNC_FILE_RANGE_WRITE_AND_WAIT))
}

func syncFilesystem(f *os.File) error { return unix.Syncfs(int(f.Fd())) }
