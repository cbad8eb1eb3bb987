//go:build linux

package image

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/driver/backend"
	"github.com/stowage/stowage/internal/driver/copier"
	"github.com/stowage/stowage/internal/driver/store"
)

// way is how a copy is made.
type way int

const (
	// byPasses copies the data, and shares none of it.
	byPasses way = iota
	// byLink shares all of the data, in one call under a hold.
	byLink
	// byStretches shares the data a little at a time, and then copies what changed meanwhile.
	byStretches
	// byLinkAside copies the data from a reflink that lasts only as long as that takes.
	byLinkAside
)

// circumstances are what the way depends on.
type circumstances struct{ reflinks, reserved, tracked, fragmented bool }

// chooseWay keeps reserved volumes from sharing if it can. A write to a shared block needs new space, which another
// program may have taken whatever the pool has promised.
func chooseWay(c circumstances) way {
	switch {
	case !c.reflinks, c.reserved && c.tracked:
		return byPasses
	case c.reserved:
		return byLinkAside
	case c.fragmented && c.tracked:
		return byStretches
	}
	return byLink
}

func reserved(e *store.Entry) bool { return e.Kind == store.Volume && !e.Thin }

// Copy fills a draft with the contents of the job's source, as they are at one instant.
func (b *Backend) Copy(ctx context.Context, draft *store.Entry, job backend.Job) (err error) {
	t, err := b.openTransfer(ctx, draft, job)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, t.close()) }()
	instant, err := t.run(ctx)
	if errors.Is(err, copier.ErrOutrun) {
		return fmt.Errorf("%w: %w: slow or pause the writer", store.ErrChanged, err)
	} else if err != nil {
		return err
	}
	return t.end(instant)
}

// Begin implements backend.Backend.
func (b *Backend) Begin(ctx context.Context, draft *store.Entry, job backend.Job) (*backend.Copying, error) {
	t, err := b.openTransfer(ctx, draft, job)
	if err != nil {
		return nil, err
	}
	c, err := t.circumstances(ctx)
	contents := copier.Marked
	// One reflink under a hold would prove nothing of the other volumes, so even a tidy image is shared by stretches.
	c.fragmented = true
	switch {
	case err != nil:
	case chooseWay(c) == byStretches:
		err = t.shareStretches(ctx)
	default:
		contents, err = t.startCopying()
	}
	if err != nil {
		return nil, errors.Join(err, t.close())
	}
	return &backend.Copying{Disk: copier.New(t.from, t.to, contents, job), End: t.end, Close: t.close}, nil
}

// transfer is one attempt at a copy. size is the source's at the start.
type transfer struct {
	from *source
	to   *target
	job  backend.Job
	size int64
}

func (b *Backend) openTransfer(ctx context.Context, draft *store.Entry, job backend.Job) (t transfer, err error) {
	t.job = job
	if t.from, err = openSource(ctx, job); err != nil {
		return t, err
	}
	if t.size, err = t.from.size(); err == nil {
		t.to, err = b.openTarget(draft, t.size)
	}
	if err != nil {
		return t, errors.Join(err, t.from.Close())
	}
	return t, nil
}

func (t transfer) close() error { return errors.Join(t.to.Close(), t.from.Close()) }

func (t transfer) end(instant time.Time) error {
	size, err := t.to.size()
	if err != nil {
		return err
	}
	from, draft := t.from.entry, t.to.draft
	if err := t.to.Extend(max(size, from.Size)); err != nil {
		return err
	}
	draft.Created, draft.SectorSize = instant.UTC(), from.SectorSize
	if !draft.Block {
		draft.FilesystemSize, draft.Fresh = from.FilesystemSize, from.Fresh
	}
	return t.to.Sync()
}

func (t transfer) circumstances(ctx context.Context) (c circumstances, err error) {
	if err := t.from.Flush(ctx); err != nil {
		return c, err
	}
	c = circumstances{reserved: reserved(t.from.entry) || reserved(t.to.draft), tracked: t.from.watch.untracked() == ""}
	c.reflinks, err = t.from.canLink(ctx, t.to.File)
	if c.reflinks {
		c.fragmented, err = t.from.fragmented(t.size)
	}
	return c, err
}

func (t transfer) run(ctx context.Context) (instant time.Time, err error) {
	c, err := t.circumstances(ctx)
	if err != nil {
		return instant, err
	}
	switch chooseWay(c) {
	case byLink:
		if c.fragmented {
			t.warnUntracked("Writes are blocked while all of the volume is reflinked, which takes long because its file is fragmented.")
		}
		if err := t.startSharing(); err != nil {
			return instant, err
		}
		return t.from.linkAtOnce(ctx, t.to.File)
	case byStretches:
		if err := t.shareStretches(ctx); err != nil {
			return instant, err
		}
		return copier.New(t.from, t.to, copier.Marked, t.job).Finish(ctx)
	}
	contents, err := t.startCopying()
	if err != nil {
		return instant, err
	}
	if chooseWay(c) == byLinkAside {
		// Every block of the source may be overwritten before the reflink goes.
		if release, err := t.to.backend.store.Hold(t.size); err == nil {
			defer release()
			return t.linkAside(ctx, contents)
		}
	}
	return copier.New(t.from, t.to, contents, t.job).Finish(ctx)
}

func (t transfer) warnUntracked(consequence string) {
	t.job.Warn(copier.ReasonUntracked, fmt.Sprintf("Writes cannot be tracked (%s). %s", t.from.watch.untracked(), consequence))
}

// startSharing drops what an earlier attempt left, since sharing again is quicker than comparing.
func (t transfer) startSharing() error {
	if err := t.to.Truncate(0); err != nil {
		return err
	}
	return t.to.backend.store.Take(t.to.draft.Size, true, func() error { return nil })
}

func (t transfer) shareStretches(ctx context.Context) error {
	if err := t.startSharing(); err != nil {
		return err
	}
	return t.from.linkInStretches(ctx, t.to.File, t.size)
}

// startCopying takes the room that the data needs, and says what the draft holds.
func (t transfer) startCopying() (copier.Contents, error) {
	contents := copier.Empty
	left, err := t.to.size()
	if err != nil {
		return contents, err
	}
	if left > 0 {
		contents = copier.Unknown
		t.job.Warn(copier.ReasonCompared, "The copy compares all of the volume, because the driver was restarted.")
	}
	data, err := t.from.dataSize(t.size)
	if err == nil {
		err = t.to.expect(data)
	}
	if err == nil {
		err = t.to.Extend(t.size)
	}
	return contents, err
}

func (t transfer) linkAside(ctx context.Context, contents copier.Contents) (instant time.Time, err error) {
	t.warnUntracked("The volume shares its blocks until it is copied. " +
		"Room for its writes is held, but another program could fill the disk.")
	// A file with no name ends its sharing when the driver is killed, as the promise of room does.
	aside, err := os.OpenFile(t.to.draft.Dir, os.O_RDWR|unix.O_TMPFILE, 0o600)
	if err != nil {
		return instant, err
	}
	// Truncating ends the sharing now. After a mere close, xfs would do it in the background.
	defer func() { err = errors.Join(err, aside.Truncate(0), aside.Close()) }()
	if err := overwriteInPlace(aside); err != nil {
		return instant, err
	}
	bypassCache(aside)
	if instant, err = t.from.linkAtOnce(ctx, aside); err != nil {
		return instant, err
	}
	_, err = copier.New(plain{aside}, t.to, contents, t.job).Finish(ctx)
	return instant, err
}
