//go:build linux

package loop

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// A view is a loop device that shows a block device and refuses writes. A read-only bind of the device's node
// would not refuse them, and the device's own read-only flag would stop its other users too.
//
// A view is known by a name, which is a path that need not exist. Its note lies beside that.

func viewLabel(name string) string {
	sum := sha256.Sum256([]byte(filepath.Base(name)))
	return fmt.Sprintf("%s-view-%x", label, sum[:16])
}

// OpenView makes a view of the block device at path, in place of any of that name. Whoever may read the device may read the view.
func OpenView(name, path string) (view Device, err error) {
	if err := CloseView(name); err != nil {
		return Device{}, err
	}
	err = withOpen(path, unix.O_RDONLY, func(fd int) error {
		var stat unix.Stat_t
		sectorSize, err := unix.IoctlGetUint32(fd, unix.BLKSSZGET)
		if err := errors.Join(err, unix.Fstat(fd, &stat)); err != nil {
			return err
		}
		view, err = add(name)
		if err != nil {
			return err
		}
		config := unix.LoopConfig{Fd: uint32(fd), Size: sectorSize}
		config.Info.Flags = unix.LO_FLAGS_READ_ONLY | unix.LO_FLAGS_DIRECT_IO
		copy(config.Info.File_name[:], viewLabel(name))
		if err := view.makeNode(); err != nil {
			return err
		}
		return view.with(unix.O_RDWR, func(loop int) error {
			if err := unix.IoctlLoopConfigure(loop, &config); err != nil {
				return err
			}
			return errors.Join(unix.Fchown(loop, int(stat.Uid), int(stat.Gid)), unix.Fchmod(loop, stat.Mode&0o444))
		})
	})
	if err != nil {
		return Device{}, fmt.Errorf("make a read-only loop device: %w", errors.Join(err, CloseView(name)))
	}
	return view, nil
}

// CloseView removes the view of that name, if there is one.
func CloseView(name string) error {
	note, err := os.Readlink(notePath(name))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	boot, err := bootID()
	if err != nil {
		return err
	}
	index, ok := parseNote(note, boot)
	view := Device{index: index, file: name}
	if !ok {
		return view.forget()
	}
	status, err := view.status()
	switch {
	case gone(err):
		return view.remove()
	case err != nil:
		return err
	case string(bytes.TrimRight(status.File_name[:], "\x00")) != viewLabel(name):
		// Another program took it while it was free.
		return view.forget()
	}
	// Where /dev is only a copy, the node outlives the device, and must not open the next one to the view's readers.
	if err := errors.Join(os.Chown(view.Path(), 0, 0), os.Chmod(view.Path(), 0o600)); err != nil {
		return err
	}
	return view.Detach()
}

// CloseViews removes every view whose name lies in a directory.
func CloseViews(directory string) error {
	entries, err := os.ReadDir(directory)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		if name, ok := strings.CutSuffix(entry.Name(), notePath("")); ok {
			err = errors.Join(err, CloseView(filepath.Join(directory, name)))
		}
	}
	return err
}
