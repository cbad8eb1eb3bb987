//go:build linux || darwin

// Package directory keeps each volume as a directory of the pool's own filesystem, and needs no privileges.
//
// On btrfs, given the privilege, that is a subvolume whose size is enforced. Elsewhere the size is only measured.
package directory

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"syscall"

	"github.com/stowage/stowage/internal/driver/backend"
	"github.com/stowage/stowage/internal/driver/store"
)

// Backend serves the directory volumes of one pool.
type Backend struct {
	store      *store.Store
	symlink    bool
	subvolumes subvolumes
	meter      *meter
}

// New returns a backend that publishes with bind mounts if it may mount and symlink is false,
// and else with symlinks.
func New(s *store.Store, symlink bool) *Backend {
	return &Backend{store: s, symlink: symlink || !canBind(), meter: newMeter()}
}

// Traits implements backend.Backend.
func (*Backend) Traits() backend.Traits { return backend.Traits{Units: []int64{1}} }

// Create makes an empty volume.
func (b *Backend) Create(_ context.Context, v *store.Entry) error {
	if err := b.believable(v.Size); err != nil {
		return err
	}
	if err := b.makeTree(v); err != nil {
		return err
	}
	return b.subvolumes.limit(v.Tree(), v.Size)
}

func (b *Backend) makeTree(v *store.Entry) error {
	made, err := b.subvolumes.create(v.Tree())
	if err == nil && !made {
		err = os.Mkdir(v.Tree(), 0o700)
	}
	if err != nil {
		return err
	}
	// Pods run as any user. The directories above keep the host's other users out.
	return errors.Join(os.Chmod(v.Tree(), 0o777), store.Sync(v.Tree()))
}

// believable refuses a size that the pool could never hold. Nothing is reserved.
func (b *Backend) believable(size int64) error {
	return b.store.Take(size, true, func() error { return nil })
}

// Grow raises the limit, where there is one.
func (b *Backend) Grow(v *store.Entry, size int64) error {
	if err := b.believable(size); err != nil {
		return err
	}
	return b.subvolumes.limit(v.Tree(), size)
}

// GrowFilesystem has nothing to do.
func (*Backend) GrowFilesystem(*store.Entry) error { return nil }

// Stage checks that the volume can be published.
func (b *Backend) Stage(v *store.Entry, _ string, options []string) error {
	return errors.Join(checkOptions(options), b.intact(v))
}

// Unstage has nothing to do.
func (*Backend) Unstage(*store.Entry, string) error { return nil }

// Release drops what is remembered of the volume.
func (b *Backend) Release(v *store.Entry) error {
	b.meter.forget(v.Tree())
	return nil
}

// Thaw has nothing to do.
func (*Backend) Thaw(*store.Entry) error { return nil }

// Maintain keeps a subvolume's size enforced.
func (b *Backend) Maintain(v *store.Entry) error {
	return errors.Join(b.subvolumes.limit(v.Tree(), v.Size), b.subvolumes.recount(v.Tree()))
}

// Publish makes the volume appear at target.
func (b *Backend) Publish(v *store.Entry, _, target string, options []string) error {
	if err := b.intact(v); err != nil {
		return err
	}
	if err := b.subvolumes.limit(v.Tree(), v.Size); err != nil {
		// Refusing would keep the owner from the data. Maintain tries again.
		slog.Warn("volume's size is not enforced", "volume", v.ID, "error", err)
	}
	if !b.symlink {
		return bind(v.Tree(), target, options)
	}
	// The caller may have made an empty directory to mount on.
	if err := syscall.Rmdir(target); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w: %q holds something else: %w", store.ErrState, target, err)
	}
	return os.Symlink(v.Tree(), target)
}

// Shows reports whether the volume is what appears at path.
func (*Backend) Shows(v *store.Entry, path string) (bool, error) {
	if link, err := os.Readlink(path); err == nil && link == v.Tree() {
		return true, nil
	}
	found, err := os.Stat(path)
	if err == nil {
		var tree fs.FileInfo
		if tree, err = os.Lstat(v.Tree()); err == nil {
			return os.SameFile(found, tree), nil
		}
	}
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return false, err
}

// Unpublish undoes Publish, at a target that shows the volume.
func (*Backend) Unpublish(_ *store.Entry, target string) error {
	if _, err := os.Readlink(target); err == nil {
		return os.Remove(target)
	}
	return unbind(target)
}

func (b *Backend) intact(e *store.Entry) error {
	if problems := b.store.CheckData(e); len(problems) > 0 {
		return errors.New(problems[0].Message)
	}
	return nil
}
