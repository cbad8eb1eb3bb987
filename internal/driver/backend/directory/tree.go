//go:build linux || darwin

package directory

import (
	"errors"
	"path/filepath"

	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/host/remove"
)

// Tree implements backend.Trees.
func (*Backend) Tree(v *store.Entry) string { return v.Tree() }

// ReadTree implements backend.Trees, with a snapshot if the volume is a subvolume.
func (b *Backend) ReadTree(v *store.Entry, read func(path string, still bool) error) (err error) {
	dir, err := b.store.Scratch()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, remove.Tree(dir)) }()
	still := filepath.Join(dir, "data")
	made, err := b.subvolumes.snapshot(still, v.Tree())
	switch {
	case err != nil:
		return err
	case made:
		return read(still, true)
	}
	return read(v.Tree(), false)
}
