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
	"github.com/stowage/stowage/internal/host/loop"
)

const (
	// noticeable is the length of a freeze that its owner hears of afterwards.
	noticeable = time.Second
	// breath is what a braked writer gets between two pauses.
	breath = 2 * time.Millisecond
)

// source is a volume or snapshot that a job reads. It takes the entry's lock only to flush and to hold.
type source struct {
	plain
	job   backend.Job
	watch *watch
	// entry is the record as it was under the last lock, which in the end is that of the copy's instant.
	entry   *store.Entry
	flushed bool
}

func openSource(ctx context.Context, job backend.Job) (*source, error) {
	from, unlock, err := job.Source(ctx)
	if err != nil {
		return nil, err
	}
	defer unlock()
	w, err := startWatch(from)
	if err != nil {
		return nil, err
	}
	f, err := store.OpenFile(from.Image(), os.O_RDONLY)
	if err != nil {
		w.stop()
		return nil, err
	}
	bypassCache(f)
	return &source{plain: plain{f}, job: job, watch: w, entry: from}, nil
}

func (s *source) Close() error {
	s.watch.stop()
	return s.File.Close()
}

func (s *source) Changes() (changes copier.Changes, err error) {
	changes = s.watch.take()
	changes.Size, err = s.size()
	return changes, err
}

func (s *source) Busy() bool { return s.watch.busy() }

// lock returns the source's device, or nil if it has none.
func (s *source) lock(ctx context.Context) (_ *loop.Device, unlock func(), _ error) {
	from, unlock, err := s.job.Source(ctx)
	if err != nil {
		return nil, nil, err
	}
	s.entry = from
	d, ok, err := s.watch.present(from)
	switch {
	case err != nil:
		unlock()
		return nil, nil, err
	case !ok:
		return nil, unlock, nil
	}
	return &d, unlock, nil
}

// Flush keeps a freeze short, which would otherwise write out the filesystem's cache while its writers wait.
// A raw device's cache is no part of the instant, and is flushed once, so that the copy has what was written before it began.
func (s *source) Flush(ctx context.Context) error {
	if s.entry.Block && s.flushed {
		return nil
	}
	d, unlock, err := s.lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	s.flushed = true
	if d == nil {
		return nil
	}
	if s.entry.Block {
		return d.Flush()
	}
	dir, err := mountedDirectory(s.entry, *d)
	if dir == nil {
		return err
	}
	return errors.Join(os.NewSyscallError("syncfs", unix.Syncfs(int(dir.Fd()))), dir.Close())
}

func (s *source) Brake(ctx context.Context) error {
	for ctx.Err() == nil {
		if err := s.watch.pause(); err != nil {
			return err
		}
		time.Sleep(breath)
	}
	return nil
}

func (s *source) Hold(ctx context.Context) (release func() error, _ error) {
	d, unlock, err := s.lock(ctx)
	if err != nil {
		return nil, err
	}
	let := holdNothing
	switch {
	case d == nil:
	case !s.entry.Block:
		if let, err = holdFilesystem(s.entry, *d); err != nil {
			unlock()
			return nil, err
		}
	// Without tracking, one write that slips through spoils the copy, so pausing would stall the writer for nothing.
	case s.watch.untracked() == "":
		let = holdDevice(*d)
	}
	return func() error {
		defer unlock()
		length, err := let()
		if length > 0 {
			s.job.Froze(length)
		}
		if length > noticeable {
			length = length.Round(100 * time.Millisecond)
			s.job.Warn(copier.ReasonLongFreeze, fmt.Sprintf("A copy blocked the volume's writes for %v.", length))
		}
		return err
	}, nil
}
