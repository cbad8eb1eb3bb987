//go:build linux

package setup

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/stowage/stowage/internal/host/mounts"
	"github.com/stowage/stowage/internal/host/remove"
	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// current is the link through which every file is reached. Programs that reload their configuration
// watch for it by this name, which is the kubelet's.
const current = "..data"

// Refresh writes a volume's files into a directory of their own, and switches to it with one rename,
// so a reader sees the old set or the new one.
func (h *Host) Refresh(want *podvolumes.Want) error {
	target := h.Target(want.Mount)
	_, mounted, err := mounts.At(target)
	if err != nil {
		return err
	}
	if h.root && !mounted {
		return errors.New(target + " was unmounted behind the agent's back, and its files are not written to the disk")
	}
	root, err := os.OpenRoot(target)
	if err != nil {
		return err
	}
	defer func() { _ = root.Close() }()

	version := ".." + want.Content
	if shown, _ := root.Readlink(current); shown != version {
		const next = current + "_tmp"
		if err := errors.Join(remove.Tree(filepath.Join(target, version)), remove.TreeIn(target, next)); err != nil {
			return err
		}
		if err := h.writeFiles(root, version, want); err != nil {
			return err
		}
		if err := root.Symlink(version, next); err != nil {
			return err
		}
		if err := root.Rename(next, current); err != nil {
			return err
		}
	}

	keep := map[string]bool{current: true, version: true}
	for name := range want.Files {
		first, _, _ := strings.Cut(name, "/")
		keep[first] = true
		if err := root.Symlink(filepath.Join(current, first), first); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	entries, err := os.ReadDir(target)
	for _, entry := range entries {
		if !keep[entry.Name()] {
			err = errors.Join(err, remove.Tree(filepath.Join(target, entry.Name())))
		}
	}
	return err
}

func (h *Host) writeFiles(root *os.Root, version string, want *podvolumes.Want) error {
	if err := makeDirectories(root, version, 0o755); err != nil {
		return err
	}
	for name, file := range want.Files {
		path := filepath.Join(version, name)
		if err := makeDirectories(root, filepath.Dir(path), 0o755); err != nil {
			return err
		}
		if err := root.WriteFile(path, file.Data, 0o600); err != nil {
			return err
		}
		if h.root && (file.Owner != nil || want.FSGroup != nil) {
			if err := root.Lchown(path, idOrUnchanged(file.Owner), idOrUnchanged(want.FSGroup)); err != nil {
				return err
			}
		}
		if err := root.Chmod(path, file.Mode); err != nil {
			return err
		}
	}
	return nil
}

func idOrUnchanged(id *int64) int {
	if id == nil {
		return -1
	}
	return int(*id)
}
