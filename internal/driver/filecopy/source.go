//go:build linux || darwin

package filecopy

import (
	"errors"
	"fmt"
	"hash/maphash"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// A tree is walked by descriptors, one name at a time, never through a symlink and never upwards.
// So nothing that its owner renames or replaces meanwhile can lead out of it.

// maxDepth bounds the descriptors that a walk holds. A path of PATH_MAX bytes goes no deeper.
const maxDepth = 2048

var (
	errTooDeep = fmt.Errorf("directories are nested more than %d deep", maxDepth)
	errMounted = errors.New("something is mounted on it")
	// errMoved means that a name no longer leads to the file that it led to a moment ago.
	errMoved = errors.New("moved")
)

// inode identifies a file. The device is needed because btrfs numbers each subvolume's files from the same start.
type inode struct {
	device int64
	number uint64
}

func inodeOf(st *unix.Stat_t) inode { return inode{int64(st.Dev), st.Ino} }

// stamp changes whenever a file does, unless both changes fall in one tick of the filesystem's clock.
type stamp struct {
	inode
	size, modified, changed int64
	mode                    int
	owner, group            uint32
}

func stampOf(st *unix.Stat_t) stamp {
	return stamp{inodeOf(st), st.Size, st.Mtim.Nano(), st.Ctim.Nano(), modeOf(st), st.Uid, st.Gid}
}

var seed = maphash.MakeSeed()

func (s stamp) hash() uint64 { return maphash.Comparable(seed, s) }

// settled reports whether what is read from a file after now will stay true for as long as its stamp does.
//
// Clocks tick as seldom as every two seconds, and a direct write is stamped before its data lands.
// A reflink waits for such writes, so only the tick counts then, and a time with a fraction shows that it is short.
func (s stamp) settled(now time.Time, reflinked bool) bool {
	margin := 3 * time.Second
	if reflinked && s.changed%int64(10*time.Millisecond) != 0 {
		margin = 50 * time.Millisecond
	}
	return now.Sub(time.Unix(0, s.changed)).Abs() > margin
}

// modeOf hides that systems differ in the type of a mode.
func modeOf(st *unix.Stat_t) int { return int(st.Mode) }

func typeOf(st *unix.Stat_t) uint32 { return uint32(modeOf(st)) & unix.S_IFMT }

// allocated leaves out space that is reserved past the end of a file.
func allocated(st *unix.Stat_t) int64 { return min(st.Blocks*512, (st.Size+4095)&^4095) }

func openTop(path string) (*os.File, error) {
	return os.OpenFile(path, os.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
}

func statAt(dir *os.File, name string) (*unix.Stat_t, error) {
	var st unix.Stat_t
	err := unix.Fstatat(int(dir.Fd()), name, &st, unix.AT_SYMLINK_NOFOLLOW)
	return &st, failure("stat", dir, name, err)
}

// openSource opens for reading the file or directory that was seen under this name, or fails with errMoved.
func openSource(dir *os.File, name string, seen *unix.Stat_t) (*os.File, error) {
	fd, err := openToRead(int(dir.Fd()), name, seen)
	switch {
	case errors.Is(err, unix.ENOENT), errors.Is(err, unix.ELOOP), errors.Is(err, unix.EWOULDBLOCK):
		err = errMoved
	case errors.Is(err, unix.EXDEV):
		err = errMounted
	}
	if err != nil {
		return nil, failure("open", dir, name, err)
	}
	return os.NewFile(uintptr(fd), filepath.Join(dir.Name(), name)), nil
}

func checkSame(fd int, seen *unix.Stat_t) error {
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil {
		return err
	}
	if inodeOf(&st) != inodeOf(seen) || typeOf(&st) != typeOf(seen) {
		return errMoved
	}
	return nil
}

// moved reports an error that comes of the tree's changing under a walk.
func moved(err error) bool { return errors.Is(err, errMoved) || errors.Is(err, fs.ErrNotExist) }

// failure quotes the name, which the volume's owner chose.
func failure(op string, dir *os.File, name string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s %q: %w", op, filepath.Join(dir.Name(), name), err)
}
