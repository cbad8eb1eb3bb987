//go:build linux

package setup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// place is a path that must not lead out of a directory, by ".." or by a link.
type place struct {
	top, name string
}

// open returns a handle that names the file without reading it, so a FIFO or a device comes to no harm.
func (p place) open() (*os.File, error) {
	top, err := os.OpenFile(p.top, unix.O_PATH, 0)
	if err != nil {
		return nil, err
	}
	if p.name == "." {
		return top, nil
	}
	defer func() { _ = top.Close() }()
	path := filepath.Join(p.top, p.name)
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_MAGICLINKS}
	switch fd, err := unix.Openat2(int(top.Fd()), p.name, &how); {
	case errors.Is(err, unix.EXDEV):
		return nil, fmt.Errorf("%s has a link that is absolute or leads out of %s", path, p.top)
	case err != nil:
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	default:
		return os.NewFile(uintptr(fd), path), nil
	}
}

// makeDirectories creates those that are missing below the top, with exactly this mode.
func (p place) makeDirectories(mode fs.FileMode) error {
	root, err := os.OpenRoot(p.top)
	if err != nil {
		return err
	}
	defer func() { _ = root.Close() }()
	return makeDirectories(root, p.name, mode)
}

func makeDirectories(root *os.Root, name string, mode fs.FileMode) error {
	if name == "." {
		return nil
	}
	if err := makeDirectories(root, filepath.Dir(name), mode); err != nil {
		return err
	}
	if err := root.Mkdir(name, mode.Perm()); errors.Is(err, fs.ErrExist) {
		return nil
	} else if err != nil {
		return err
	}
	directory, err := root.OpenFile(name, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	return errors.Join(directory.Chmod(mode), directory.Close())
}

func (h *Host) publishSubPath(m podvolumes.Mount, sub podvolumes.SubPath) error {
	inside := place{h.Target(m), sub.Path}
	source, err := inside.open()
	if errors.Is(err, fs.ErrNotExist) && !m.Kind.HoldsFiles() {
		var volume fs.FileInfo
		volume, err = os.Stat(inside.top)
		if err != nil {
			return err
		}
		if err := inside.makeDirectories(volume.Mode() & (fs.ModePerm | fs.ModeSetgid | fs.ModeSticky)); err != nil {
			return err
		}
		source, err = inside.open()
	}
	if err != nil {
		return err
	}
	defer func() { _ = source.Close() }()
	return h.attach(source, h.SubPathTarget(m, sub), sealed(nil, sub.ReadOnly || m.ReadOnly))
}
