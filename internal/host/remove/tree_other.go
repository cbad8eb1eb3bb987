//go:build !linux

package remove

import (
	"errors"
	"io/fs"
	"os"
)

// removeFrom can only look for mounts beforehand. On Windows a mounted folder is a link, which
// RemoveAll does not follow.
func removeFrom(parent *os.Root, name, path string) error {
	if err := RefuseMounts(path); err != nil {
		return err
	}
	if err := parent.RemoveAll(name); !errors.Is(err, fs.ErrPermission) {
		return err
	}
	// WalkDir would follow a link at the top.
	if info, err := parent.Lstat(name); err == nil && info.IsDir() {
		// If this fails and matters, RemoveAll says so.
		_ = fs.WalkDir(parent.FS(), name, func(name string, entry fs.DirEntry, err error) error {
			if err != nil || !entry.IsDir() {
				return err
			}
			return parent.Chmod(name, 0o700)
		})
	}
	return parent.RemoveAll(name)
}
