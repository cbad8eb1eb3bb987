package remove

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/host/btrfs"
)

// removeFrom has the kernel refuse to cross a mount. Comparing devices would miss a bind mount of the
// same filesystem, and the table of mounts one that is made meanwhile.
func removeFrom(parent *os.Root, name, path string) error {
	directory, err := parent.Open(".")
	if err != nil {
		return err
	}
	defer func() { _ = directory.Close() }()
	return removeAt(directory, name, path)
}

func removeAt(parent *os.File, name, path string) error {
	err := unix.Unlinkat(int(parent.Fd()), name, 0)
	if errors.Is(err, unix.EISDIR) {
		return removeDirectory(parent, name, path)
	}
	return failure(path, err)
}

func removeDirectory(parent *os.File, name, path string) error {
	fd, err := openToEmpty(int(parent.Fd()), name)
	if err != nil {
		return failure(path, err)
	}
	directory := os.NewFile(uintptr(fd), path)
	defer func() { _ = directory.Close() }()
	if btrfs.IsSubvolume(directory) {
		// Destroying harms no mount's data, but would detach the mount.
		if RefuseMounts(path) == nil && btrfs.Destroy(parent, name, directory) == nil {
			return nil
		}
		// It goes file by file, which needs no privilege. If this fails and matters, the removal says so.
		_ = btrfs.MakeWritable(directory)
	}
	names, err := directory.Readdirnames(-1)
	if err != nil {
		return err
	}
	for _, name := range names {
		if err := removeAt(directory, name, filepath.Join(path, name)); err != nil {
			return err
		}
	}
	// Unlike rmdir, this takes the qgroup along on every kernel.
	if btrfs.IsSubvolume(directory) && btrfs.Destroy(parent, name, directory) == nil {
		return nil
	}
	return failure(path, unix.Unlinkat(int(parent.Fd()), name, unix.AT_REMOVEDIR))
}

// openToEmpty opens a directory of the same mount, and gives its owner the rights to empty it:
// Go's module cache, for one, is full of read-only directories.
func openToEmpty(parent int, name string) (int, error) {
	handle, err := unix.Openat2(parent, name, &unix.OpenHow{
		Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_XDEV | unix.RESOLVE_NO_SYMLINKS,
	})
	if err != nil {
		return 0, err
	}
	defer func() { _ = unix.Close(handle) }()
	var stat unix.Stat_t
	if unix.Fstat(handle, &stat) == nil && stat.Mode&unix.S_IRWXU != unix.S_IRWXU {
		// fchmod takes no such handle. If this fails and matters, the removal says so.
		_ = unix.Chmod(fmt.Sprintf("/proc/self/fd/%d", handle), unix.S_IRWXU)
	}
	return unix.Openat(handle, ".", unix.O_RDONLY|unix.O_CLOEXEC, 0)
}

func failure(path string, err error) error {
	switch {
	case err == nil || errors.Is(err, unix.ENOENT):
		return nil
	case errors.Is(err, unix.EXDEV) || errors.Is(err, unix.EBUSY):
		return fmt.Errorf("%q %w", path, ErrMounted)
	}
	return &fs.PathError{Op: "remove", Path: path, Err: err}
}
