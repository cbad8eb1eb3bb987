//go:build linux || darwin

package directory

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/stowage/stowage/internal/driver/backend"
	"github.com/stowage/stowage/internal/driver/filecopy"
	"github.com/stowage/stowage/internal/driver/store"
)

// Copy snapshots a subvolume, and copies any other directory by files. Neither blocks the source's writes.
func (b *Backend) Copy(ctx context.Context, draft *store.Entry, job backend.Job) error {
	from, err := b.checkedSource(ctx, draft, job)
	if err != nil {
		return err
	}
	instant := time.Now()
	made, err := b.subvolumes.snapshot(draft.Tree(), from.Tree())
	if err == nil && !made {
		instant, err = b.copyFiles(ctx, draft, from, job)
	}
	if err != nil {
		return err
	}
	return b.end(ctx, draft, job, instant)
}

// Begin copies a subvolume by files too, since btrfs cannot snapshot several at one instant.
func (b *Backend) Begin(ctx context.Context, draft *store.Entry, job backend.Job) (*backend.Copying, error) {
	from, err := b.checkedSource(ctx, draft, job)
	if err != nil {
		return nil, err
	}
	mirror, err := b.mirror(ctx, draft, from, job)
	if err != nil {
		return nil, err
	}
	end := func(instant time.Time) error {
		if err := mirror.Sync(); err != nil {
			return err
		}
		return b.end(ctx, draft, job, instant)
	}
	return &backend.Copying{Tree: mirror, End: end, Close: func() error { return nil }}, nil
}

func (b *Backend) checkedSource(ctx context.Context, draft *store.Entry, job backend.Job) (*store.Entry, error) {
	from, err := sourceOf(ctx, job)
	if err != nil {
		return nil, err
	}
	return from, errors.Join(b.intact(from), b.believable(draft.Size))
}

func (b *Backend) end(ctx context.Context, draft *store.Entry, job backend.Job, instant time.Time) error {
	from, err := sourceOf(ctx, job)
	if err != nil {
		return err
	}
	draft.Created, draft.Size = instant.UTC(), max(draft.Size, from.Size)
	return b.subvolumes.limit(draft.Tree(), draft.Size)
}

// sourceOf keeps no lock, since nothing that the lock guards moves a directory.
func sourceOf(ctx context.Context, job backend.Job) (*store.Entry, error) {
	from, unlock, err := job.Source(ctx)
	if err != nil {
		return nil, err
	}
	unlock()
	return from, nil
}

func (b *Backend) copyFiles(ctx context.Context, draft, from *store.Entry, job backend.Job) (time.Time, error) {
	mirror, err := b.mirror(ctx, draft, from, job)
	if err != nil {
		return time.Time{}, err
	}
	instant, err := mirror.Settle(ctx)
	if errors.Is(err, filecopy.ErrBusy) {
		const advice = "pause the writer, or keep the data in an image volume or on btrfs"
		return time.Time{}, fmt.Errorf("%w, and a directory cannot be frozen: %w: %s", store.ErrChanged, err, advice)
	}
	return instant, err
}

// mirror makes room for a copy by files.
func (b *Backend) mirror(ctx context.Context, draft, from *store.Entry, job backend.Job) (*filecopy.Mirror, error) {
	if _, err := os.Lstat(draft.Tree()); err != nil {
		if err := b.makeTree(draft); err != nil {
			return nil, err
		}
	}
	// A source that holds more than its size is copied whole all the same.
	if err := b.subvolumes.limit(draft.Tree(), noLimit); err != nil {
		return nil, err
	}
	source, err := filecopy.Measure(ctx, from.Tree())
	if err != nil {
		return nil, err
	}
	held, err := filecopy.Measure(ctx, draft.Tree())
	if err != nil {
		return nil, err
	}
	if !canReflink(draft, from) {
		if err := b.store.HasRoom(source.Bytes - held.Bytes); err != nil {
			return nil, err
		}
	}

	var done int64
	job.Progress(0, source.Bytes)
	return &filecopy.Mirror{From: from.Tree(), To: draft.Tree(), Room: b.store.HasRoom, Progress: func(bytes int64) {
		done += bytes
		job.Progress(done, max(done, source.Bytes))
	}}, nil
}

// canReflink tries it with a nameless file beside each tree.
func canReflink(draft, from *store.Entry) bool {
	var files [2]*os.File
	for i, e := range []*store.Entry{draft, from} {
		f, err := openNameless(e.Dir)
		if err != nil {
			return false
		}
		defer func() { _ = f.Close() }()
		files[i] = f
	}
	linked, _ := filecopy.Reflink(files[0], files[1])
	return linked
}
