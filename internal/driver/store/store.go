//go:build linux || darwin

// Package store keeps volumes and snapshots in a directory, each with a versioned record.
//
// An entry is built under scratch/ or drafts/ and renamed into place, and is renamed to scratch/ to be deleted.
// So an entry that exists is complete, and whatever a crash leaves in scratch/ is nobody's data.
package store

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// Errors that callers tell apart.
var (
	ErrNotFound = errors.New("not found")
	ErrNoSpace  = errors.New("not enough space")
	ErrInUse    = errors.New("in use")
	ErrLocked   = errors.New("a driver is running on it")
	// ErrState means that the volume cannot do this as it is now, and trying again will not help.
	ErrState = errors.New("not possible")
	// ErrChanged means that a copy was dropped because its source was written meanwhile.
	ErrChanged = errors.New("written to while it was being copied")
)

const (
	lockFile   = "lock"
	scratchDir = "scratch"
)

var subdirectories = []string{string(Volume), string(Snapshot), scratchDir, draftsDir, groupsDir}

// View reads a store, also while a driver runs on it.
type View struct {
	Header
	// Root is absolute and has no symlinks.
	Root string
	// Pool is the name under which the store is served.
	Pool string
}

// Inspect opens an existing store for reading. The error is fs.ErrNotExist if there is none.
func Inspect(dir string) (*View, error) {
	root, err := canonical(dir)
	if err != nil {
		return nil, fmt.Errorf("open store: %w", err)
	}
	path := filepath.Join(root, headerFile)
	data, err := readFile(path)
	if err != nil {
		return nil, fmt.Errorf("open store: %w", err)
	}
	header, err := parseHeader(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return &View{Root: root, Header: header}, nil
}

// Place tells this store from the others of a machine, its copies too, whatever path each is reached by.
func (v *View) Place() (string, error) {
	var st unix.Stat_t
	if err := unix.Stat(v.Root, &st); err != nil {
		return "", fmt.Errorf("%s: %w", v.Root, err)
	}
	return fmt.Sprintf("%d:%d", st.Dev, st.Ino), nil
}

// Store is a store that this process alone may change.
type Store struct {
	View
	lock *os.File
	// space makes checking for room and taking it one step.
	space   sync.Mutex
	reserve Reserve
	held    atomic.Int64
}

// Options say how a store is served.
type Options struct {
	Pool, Node string
	// Mode is for a new store.
	Mode    Mode
	Reserve Reserve
}

// Open locks the store in dir, creating it if need be, clears what a crash left half done, and brings it to the present format.
func Open(dir string, o Options) (*Store, error) {
	// All that is in it is private. Workloads must be able to pass through to a node agent's directory.
	if err := os.MkdirAll(dir, 0o711); err != nil {
		return nil, fmt.Errorf("create store: %w", err)
	}
	root, err := canonical(dir)
	if err != nil {
		return nil, fmt.Errorf("open store: %w", err)
	}
	s := &Store{View: View{Root: root, Pool: o.Pool, Header: Header{Version: Version, Mode: o.Mode, Node: o.Node}}, reserve: o.Reserve}
	if err := s.open(); err != nil {
		if s.lock != nil {
			_ = s.Close()
		}
		return nil, fmt.Errorf("open store %s: %w", root, err)
	}
	return s, nil
}

func (s *Store) open() error {
	info, err := os.Stat(s.Root)
	if err != nil {
		return err
	}
	if info.Mode()&0o002 != 0 && info.Mode()&fs.ModeSticky == 0 {
		return errors.New("every user may write to it, and so could swap its volumes: run chmod o-w on it")
	}
	if err := s.takeLock(); err != nil {
		return err
	}
	if err := s.adopt(); err != nil {
		return err
	}
	for _, name := range subdirectories {
		if err := s.evenIfFull(func() error { return makePrivate(filepath.Join(s.Root, name)) }); err != nil {
			return err
		}
	}
	if err := errors.Join(Sync(s.Root), Sync(filepath.Dir(s.Root))); err != nil && !errors.Is(err, fs.ErrPermission) {
		return err
	}
	err = s.clearScratch()
	s.migrate()
	return err
}

func (s *Store) takeLock() (err error) {
	s.lock, err = os.OpenFile(filepath.Join(s.Root, lockFile), os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return err
	}
	err = unix.Flock(int(s.lock.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return ErrLocked
	}
	return os.NewSyscallError("lock", err)
}

// WhileStopped calls use with the store locked and otherwise as it is, or fails with ErrLocked.
func (v *View) WhileStopped(use func(*Store) error) error {
	s := &Store{View: *v}
	err := s.takeLock()
	if err == nil {
		err = use(s)
	}
	if s.lock != nil {
		err = errors.Join(err, s.Close())
	}
	return err
}

// adopt checks that the directory is a store, or makes it one.
func (s *Store) adopt() error {
	found, err := Inspect(s.Root)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		for _, name := range subdirectories {
			if _, err := os.Lstat(filepath.Join(s.Root, name)); err == nil {
				return fmt.Errorf("it has %s but no %s, so it may hold something else: choose an empty directory", name, headerFile)
			}
		}
	case err != nil:
		return err
	default:
		s.ID, s.Mode = found.ID, found.Mode
		if found.Header == s.Header {
			return nil
		}
	}
	s.ID = cmp.Or(s.ID, rand.Text())
	return writeJSON(s, filepath.Join(s.Root, headerFile), s.Header)
}

// Close gives up the lock.
func (s *Store) Close() error {
	// Closing alone would leave the lock with a child that has been forked but has not yet called exec.
	return errors.Join(unix.Flock(int(s.lock.Fd()), unix.LOCK_UN), s.lock.Close())
}

// Check reports whether the store is still where it was opened.
func (s *Store) Check() error {
	held, err := s.lock.Stat()
	if err != nil {
		return err
	}
	found, err := os.Stat(s.lock.Name())
	if err != nil {
		return fmt.Errorf("the store is gone: %w", err)
	}
	if !os.SameFile(held, found) {
		return fmt.Errorf("the store at %s was replaced", s.Root)
	}
	return nil
}

// makePrivate ensures a real directory that only this user can enter.
func makePrivate(path string) error {
	if err := os.Mkdir(path, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	var st unix.Stat_t
	if err := unix.Lstat(path, &st); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	if st.Mode&unix.S_IFMT != unix.S_IFDIR {
		return fmt.Errorf("%s is not a directory", path)
	}
	if int(st.Uid) != os.Geteuid() {
		return fmt.Errorf("%s belongs to user %d: run the driver as that user", path, st.Uid)
	}
	return os.Chmod(path, 0o700)
}

func canonical(dir string) (string, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(dir)
}
