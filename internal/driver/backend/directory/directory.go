//go:build linux || darwin

// Package directory keeps each volume as a plain directory. It needs no privileges, and enforces no sizes.
package directory

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"syscall"

	"github.com/stowage/stowage/internal/driver/backend"
	"github.com/stowage/stowage/internal/driver/filecopy"
	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/host/remove"
)

// Backend serves a store in directory mode.
type Backend struct {
	store   *store.Store
	symlink bool
}

// New returns a backend that publishes with bind mounts if it may mount and symlink is false,
// and else with symlinks.
func New(s *store.Store, symlink bool) *Backend {
	return &Backend{store: s, symlink: symlink || !canBind()}
}

// Traits implements backend.Backend.
func (*Backend) Traits() backend.Traits { return backend.Traits{Units: []int64{1}} }

// Create makes an empty volume.
func (b *Backend) Create(_ context.Context, v *store.Entry) error {
	return b.store.Take(v.Size, true, func() error {
		// Pods run as any user. The directories above keep the host's other users out.
		return errors.Join(os.Mkdir(v.Tree(), 0o700), os.Chmod(v.Tree(), 0o777), store.Sync(v.Tree()))
	})
}

// Copy fills to with the files of from. A directory cannot be frozen, so a copy counts
// only if nothing changed while it was made.
func (b *Backend) Copy(ctx context.Context, to *store.Entry, job backend.Job) error {
	from, unlock, err := job.Source(ctx)
	if err != nil {
		return err
	}
	unlock()
	if err := errors.Join(b.intact(from), remove.Tree(to.Tree())); err != nil {
		return err
	}
	if err := b.Create(ctx, to); err != nil {
		return err
	}
	return withRoot(from.Tree(), func(src *os.Root) error {
		before, err := takeCensus(src)
		if err != nil {
			return err
		}
		copyErr := withRoot(to.Tree(), func(dst *os.Root) error { return filecopy.Tree(ctx, dst, src) })
		after, err := takeCensus(src)
		if err == nil && after != before {
			return fmt.Errorf("%w, and a directory cannot be frozen: pause the writer", store.ErrChanged)
		}
		return errors.Join(copyErr, err)
	})
}

// Grow only checks that the new size is believable.
func (b *Backend) Grow(_ *store.Entry, size int64) error {
	return b.store.Take(size, true, func() error { return nil })
}

// GrowFilesystem has nothing to do.
func (*Backend) GrowFilesystem(*store.Entry) error { return nil }

// Stage checks that the volume can be published.
func (b *Backend) Stage(v *store.Entry, _ string, options []string) error {
	return errors.Join(checkOptions(options), b.intact(v))
}

// Unstage has nothing to do.
func (*Backend) Unstage(*store.Entry, string) error { return nil }

// Release has nothing to do.
func (*Backend) Release(*store.Entry) error { return nil }

// Thaw has nothing to do.
func (*Backend) Thaw(*store.Entry) error { return nil }

// Maintain has nothing to do.
func (*Backend) Maintain(*store.Entry) error { return nil }

// Publish makes the volume appear at target.
func (b *Backend) Publish(v *store.Entry, _, target string, options []string) error {
	if err := b.intact(v); err != nil {
		return err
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

// Usage adds up the volume's files.
func (b *Backend) Usage(v *store.Entry, _ string) (store.Usage, error) {
	host, err := store.UsageAt(v.Dir)
	if err != nil {
		return store.Usage{}, err
	}
	var c census
	err = withRoot(v.Tree(), func(root *os.Root) (err error) {
		c, err = takeCensus(root)
		return err
	})
	return store.Usage{
		Bytes:  store.Amount{Total: v.Size, Used: c.bytes, Available: max(0, min(v.Size-c.bytes, host.Bytes.Available))},
		Inodes: store.Amount{Total: c.files + host.Inodes.Available, Used: c.files, Available: host.Inodes.Available},
	}, err
}

// Problems returns what is wrong with the volume.
func (b *Backend) Problems(v *store.Entry) ([]store.Problem, error) { return b.store.CheckData(v), nil }

func (b *Backend) intact(e *store.Entry) error {
	if problems := b.store.CheckData(e); len(problems) > 0 {
		return errors.New(problems[0].Message)
	}
	return nil
}

func withRoot(dir string, use func(*os.Root) error) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	return errors.Join(use(root), root.Close())
}
