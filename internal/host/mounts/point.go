//go:build linux

package mounts

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// ErrOccupied means that a path cannot be mounted on, because something else is there.
var ErrOccupied = errors.New("holds something else")

// PrepareDirectory makes path a directory to mount on.
func PrepareDirectory(path string) error {
	return prepare(path, fs.ModeDir, os.Mkdir(path, 0o750))
}

// PrepareFile makes path a file to bind a device to.
func PrepareFile(path string) error {
	return prepare(path, 0, unix.Mknod(path, unix.S_IFREG|0o600, 0))
}

func prepare(path string, want fs.FileMode, made error) error {
	if !errors.Is(made, fs.ErrExist) {
		if made != nil {
			return fmt.Errorf("create mount point %q: %w", path, made)
		}
		return nil
	}
	info, err := os.Lstat(path)
	if err != nil {
		return err
	}
	_, mounted, err := At(path)
	if err != nil {
		return err
	}
	if mounted || info.Mode().Type() != want {
		return fmt.Errorf("%q %w", path, ErrOccupied)
	}
	return nil
}
