//go:build linux || darwin

package driver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/stowage/stowage/internal/driver/backup"
	"github.com/stowage/stowage/internal/driver/filecopy"
	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/host/remove"
)

// Extract puts the files of a backup in a directory, which must be empty. It reports true if it left the volume's image there
// instead, as disk.img: a block volume has no files, and only root can mount a filesystem.
func Extract(ctx context.Context, open *backup.Repository, b backup.Backup, dir string, progress func(int64)) (image bool, _ error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return false, err
	}
	dir, err := filepath.EvalSymlinks(dir)
	if err != nil {
		return false, err
	}
	if held, err := os.ReadDir(dir); err != nil || len(held) > 0 {
		return false, cmp.Or(err, fmt.Errorf("%s is not empty", dir))
	}
	switch {
	case b.Shape.Backend == store.DirectoryBackend:
		inbox := &filecopy.Inbox{To: dir, Room: func(int64) error { return nil }}
		if err := open.RestoreTree(ctx, b, inbox.Apply, progress); err != nil {
			return false, err
		}
		return false, inbox.Sync()
	case b.Shape.Block || imageSupport() != nil:
		return true, extractImage(ctx, open, b, filepath.Join(dir, "disk.img"), progress)
	}
	return false, extractFilesystem(ctx, open, b, dir, progress)
}

func extractImage(ctx context.Context, open *backup.Repository, b backup.Backup, path string, progress func(int64)) error {
	f, err := store.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL)
	if err != nil {
		return err
	}
	err = errors.Join(f.Truncate(b.Shape.Size), open.RestoreDisk(ctx, b, f, progress), f.Sync(), f.Close())
	if err != nil {
		// Part of an image would pass for a whole one.
		return errors.Join(err, os.Remove(path))
	}
	return nil
}

// extractFilesystem restores the image into a store of its own beside dir, mounts it there, and copies its files out.
func extractFilesystem(ctx context.Context, open *backup.Repository, b backup.Backup, dir string, progress func(int64)) (err error) {
	dir, err = filepath.Abs(dir)
	if err != nil {
		return err
	}
	work, err := os.MkdirTemp(filepath.Dir(dir), ".stowage-extract-")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, remove.Tree(work)) }()
	st, err := store.Open(work, store.Options{Pool: DefaultPool, Mode: ModeLoop})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, st.Close()) }()
	record := store.Record{Name: "extracted"}
	b.Shape.Put(&record)
	record.Thin, record.FilesystemSize = true, record.Size
	v, err := st.Create(store.Volume, record, func(draft *store.Entry) error { return extractImage(ctx, open, b, draft.Image(), progress) })
	if err != nil {
		return err
	}
	images, mount := newBackends(st, false)[store.ImageBackend], importMount(v)
	if err := images.Stage(v, mount, []string{"nodev", "nosuid", "noexec"}); err != nil {
		return err
	}
	mirror := filecopy.Mirror{From: mount, To: dir}
	_, err = mirror.Pass(ctx)
	return errors.Join(err, mirror.Sync(), images.Unstage(v, mount))
}
