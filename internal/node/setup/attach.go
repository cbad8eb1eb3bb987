//go:build linux

package setup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/stowage/stowage/internal/host/mounts"
	"github.com/stowage/stowage/internal/host/remove"
)

// attach shows an open file or directory at target: by a bind mount, or without root by a link.
func (h *Host) attach(source *os.File, target string, options mounts.Options) error {
	if !h.root {
		return link(source.Name(), target)
	}
	if _, mounted, err := mounts.At(target); mounted || err != nil {
		return err
	}
	info, err := source.Stat()
	if err != nil {
		return err
	}
	// What an earlier try left may be of the other type.
	if err := vacate(target); err != nil {
		return err
	}
	prepare := mounts.PrepareFile
	if info.IsDir() {
		prepare = mounts.PrepareDirectory
	}
	if err := prepare(target); err != nil {
		return err
	}
	return mounts.BindFile(source, target, options)
}

func link(source, target string) error {
	if err := os.Symlink(source, target); !errors.Is(err, fs.ErrExist) {
		return err
	}
	if existing, _ := os.Readlink(target); existing != source {
		return fmt.Errorf("%s exists, and is not a link to %s", target, source)
	}
	return nil
}

// detach undoes attach.
func detach(target string) error {
	if err := mounts.UnmountAll(target); err != nil {
		return err
	}
	return vacate(target)
}

// vacate removes a bare mount point, or the link that stands in for a mount without root.
func vacate(target string) error {
	info, err := os.Lstat(target)
	if err == nil && info.Mode().Type() == fs.ModeSymlink {
		return os.Remove(target)
	}
	return remove.MountPoint(target)
}

// openPath leads to an open file, whatever has become of its name.
func openPath(file *os.File) string { return fmt.Sprintf("/proc/self/fd/%d", file.Fd()) }
