package directory

import (
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/host/btrfs"
	"github.com/stowage/stowage/internal/host/remove"
)

const (
	noLimit = btrfs.NoLimit
	// rescanInterval spaces out rescans, each of which reads all of a filesystem's extents.
	rescanInterval = 10 * time.Minute
)

// subvolumes keeps a pool's trees as btrfs subvolumes. On another filesystem, without the privilege,
// and for a tree that is a plain directory, each method does nothing.
type subvolumes struct {
	mu         sync.Mutex
	lastRescan time.Time
}

// onBtrfs calls use if path is a directory on btrfs, and this process may manage that.
func onBtrfs(path string, use func(dir *os.File, quotas btrfs.Quotas) error) error {
	dir, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
	if errors.Is(err, os.ErrPermission) {
		return nil
	} else if err != nil {
		return err
	}
	defer func() { _ = dir.Close() }()
	if !btrfs.Holds(dir) {
		return nil
	}
	quotas, err := btrfs.QuotasOf(dir)
	if errors.Is(err, os.ErrPermission) {
		return nil
	} else if err != nil {
		return err
	}
	return use(dir, quotas)
}

// create durably makes tree an empty subvolume.
func (s *subvolumes) create(tree string) (made bool, _ error) {
	err := onBtrfs(filepath.Dir(tree), func(parent *os.File, _ btrfs.Quotas) error {
		made = true
		if err := s.enableQuotas(parent); err != nil {
			return err
		}
		if err := btrfs.Create(parent, filepath.Base(tree)); err != nil {
			return err
		}
		return btrfs.Commit(parent)
	})
	return made, err
}

// enableQuotas leaves them off if the filesystem has other subvolumes. Quotas slow down the deletion of
// everyone's snapshots, and if the subvolumes are ours, the operator has turned quotas off.
func (s *subvolumes) enableQuotas(dir *os.File) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if quotas, err := btrfs.QuotasOf(dir); err != nil || quotas != btrfs.Off {
		return err
	}
	alone, err := btrfs.Alone(dir)
	if err != nil {
		return err
	}
	if !alone {
		slog.Warn("sizes are measured, not enforced: this btrfs has other subvolumes, so its quotas are left off",
			"directory", dir.Name(), "remedy", "btrfs quota enable")
		return nil
	}
	slog.Info("turning on quotas for the whole of this btrfs, to enforce sizes", "directory", dir.Name())
	return btrfs.EnableQuotas(dir)
}

// snapshot makes tree a snapshot of source, in place of whatever it was, if that would be a whole copy.
func (*subvolumes) snapshot(tree, source string) (made bool, _ error) {
	err := onBtrfs(source, func(from *os.File, _ btrfs.Quotas) error {
		if !btrfs.IsSubvolume(from) {
			return nil
		}
		// Any pod can make a subvolume inside its own, and a snapshot would leave that out.
		if nested, err := btrfs.HasChildren(from); nested || err != nil {
			return err
		}
		return onBtrfs(filepath.Dir(tree), func(parent *os.File, _ btrfs.Quotas) (err error) {
			made, err = replaceWithSnapshot(parent, tree, from)
			return err
		})
	})
	return made, err
}

// replaceWithSnapshot keeps an interrupted copy by files until it knows that it can do better.
func replaceWithSnapshot(parent *os.File, tree string, from *os.File) (bool, error) {
	fresh := tree + ".new"
	if err := remove.Tree(fresh); err != nil {
		return false, err
	}
	err := btrfs.Snapshot(parent, filepath.Base(fresh), from)
	// The second is for a subvolume with a swap file in use.
	if errors.Is(err, unix.EXDEV) || errors.Is(err, unix.ETXTBSY) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	if nested, err := btrfs.HasChildren(from); nested || err != nil {
		return false, errors.Join(err, remove.Tree(fresh))
	}
	if err := remove.Tree(tree); err != nil {
		return false, err
	}
	if err := os.Rename(fresh, tree); err != nil {
		return false, err
	}
	return true, parent.Sync()
}

// limit is not durable, and turning quotas off drops it, so it is called again before each mount and as maintenance.
func (*subvolumes) limit(tree string, size int64) error {
	return onBtrfs(tree, func(top *os.File, quotas btrfs.Quotas) error {
		if quotas == btrfs.Off || !btrfs.IsSubvolume(top) {
			return nil
		}
		if group, err := btrfs.QgroupOf(top); err != nil || group.Limit == size {
			return err
		}
		return btrfs.SetLimit(top, size)
	})
}

// used returns what the tree's qgroup counts, if that is all of the tree.
func (*subvolumes) used(tree string) (bytes int64, counted bool) {
	err := onBtrfs(tree, func(top *os.File, quotas btrfs.Quotas) error {
		if quotas != btrfs.Exact || !btrfs.IsSubvolume(top) {
			return nil
		}
		if nested, err := btrfs.HasChildren(top); nested || err != nil {
			return err
		}
		group, err := btrfs.QgroupOf(top)
		bytes, counted = group.Used, true
		return err
	})
	return bytes, counted && err == nil
}

// recount starts a rescan if the kernel has given up counting, as it does when a large snapshot is deleted.
func (s *subvolumes) recount(tree string) error {
	return onBtrfs(tree, func(top *os.File, quotas btrfs.Quotas) error {
		s.mu.Lock()
		defer s.mu.Unlock()
		if quotas != btrfs.Stale || !btrfs.IsSubvolume(top) || time.Since(s.lastRescan) < rescanInterval {
			return nil
		}
		s.lastRescan = time.Now()
		slog.Info("btrfs quotas are inconsistent, and are being counted again", "directory", tree)
		return btrfs.Rescan(top)
	})
}
