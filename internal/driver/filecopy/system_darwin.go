package filecopy

import (
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Reflink reports false: macOS cannot clone into an open file.
func Reflink(_, _ *os.File) (bool, error) { return false, nil }

func stopReadahead(*os.File) {}

const errNoAttribute = unix.ENOATTR

func openToRead(dir int, name string, seen *unix.Stat_t) (int, error) {
	// A file swapped for a pipe must not block us.
	fd, err := unix.Openat(dir, name, unix.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	if err := checkSame(fd, seen); err != nil {
		return 0, errors.Join(err, unix.Close(fd))
	}
	return fd, nil
}

// attributesAt finds none: macOS could reach them only by a path, which a rename can redirect.
func attributesAt(*os.File, string) attributes { return attributes{} }

func makeNode(dir *os.File, name string, kind uint32) error {
	if kind != unix.S_IFIFO {
		return errors.ErrUnsupported
	}
	return unix.Mkfifo(filepath.Join(dir.Name(), name), 0o600)
}

func punch(*os.File, int64, int64) error { return errors.ErrUnsupported }

func writeBack(*os.File) error { return nil }

// syncFilesystem ends with Sync, which empties the disk's cache.
func syncFilesystem(f *os.File) error { return errors.Join(unix.Sync(), f.Sync()) }
