//go:build linux || darwin

package driver

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/stowage/stowage/internal/driver/backup"
	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/driver/store"
)

// copyPlan says what a job makes, of what, and where.
type copyPlan struct {
	purpose control.Purpose
	name    string
	from    *store.Entry
	pool    *pool
	kind    store.Kind
	record  store.Record
	// made reports that the job has nothing left to do. Another may have ended since its caller looked.
	made func() (bool, error)
	// finish takes the whole draft.
	finish func(draft *store.Entry) error
}

// startCopy returns the job that follows a plan, which may be running already.
func (s *service) startCopy(p copyPlan) *job {
	j := &job{
		Job:   control.Job{Name: p.name, Purpose: p.purpose, Source: p.from.ID, Claim: p.from.Claim},
		from:  p.from.Key(),
		about: control.Notice{Volume: p.from.ID, Claim: p.from.Claim, Job: p.name},
	}
	if p.from.Kind == store.Snapshot {
		j.about.Volume, j.about.Claim = store.IDFor(p.record.Name), p.record.Claim
	}
	return s.jobs.start(s.life, j, func(ctx context.Context) error {
		unlock, err := s.draftLocks.Take(ctx, j.draftName())
		if err != nil {
			return err
		}
		defer unlock()
		if made, err := p.made(); made || err != nil {
			return err
		}
		err = s.fillDraft(ctx, j, p)
		// A driver that is stopping keeps the draft for the next.
		if err != nil && s.life.Err() == nil {
			return errors.Join(fmt.Errorf("copy %s %s: %w", p.from.Kind, p.from.ID, err), p.pool.DropDraft(j.draftName()))
		}
		return err
	})
}

func (s *service) fillDraft(ctx context.Context, j *job, p copyPlan) error {
	draft, resumed, err := p.pool.BeginDraft(j.draftName(), p.kind, p.record)
	if err != nil {
		return err
	}
	a := attempt{reporter{s, j.about}, j, resumed}
	if _, _, isBackup := control.ParseBackupHandle(p.from.ID); isBackup {
		err = s.withBackup(ctx, p.from.ID, func(open *backup.Repository, b backup.Backup) error {
			return s.restoreBackup(ctx, draft, open, b, a)
		})
	} else {
		err = s.backendOf(draft).Copy(ctx, draft, a)
	}
	if err != nil {
		return err
	}
	return p.finish(draft)
}

// copyEntry makes a new volume or snapshot from another, and waits for it.
func (s *service) copyEntry(ctx context.Context, in *pool, kind store.Kind, record store.Record, from *store.Entry) (*store.Entry, error) {
	id := store.IDFor(record.Name)
	j := s.startCopy(copyPlan{
		purpose: purposeOf(kind), name: record.Name, from: from, pool: in, kind: kind, record: record,
		made: func() (bool, error) {
			e, err := s.pools.existing(kind, id)
			return e != nil, err
		},
		finish: in.Commit,
	})
	if err := s.jobs.wait(ctx, j); err != nil {
		return nil, err
	}
	return s.pools.get(kind, id)
}

func purposeOf(kind store.Kind) control.Purpose {
	if kind == store.Snapshot {
		return control.ForSnapshot
	}
	return control.ForVolume
}

// dropDraft removes a draft from whichever pool, once no job has it.
func (s *service) dropDraft(ctx context.Context, name string) error {
	unlock, err := s.draftLocks.Take(ctx, name)
	if err != nil {
		return err
	}
	defer unlock()
	return s.pools.dropDraft(name)
}

// attempt is a job as its back end sees it.
type attempt struct {
	reporter
	job     *job
	resumed bool
}

func (a attempt) Source(ctx context.Context) (*store.Entry, func(), error) {
	return a.s.lockSource(ctx, a.job.from, refuseCopy)
}

func (a attempt) Resumed() bool { return a.resumed }

func (a attempt) Progress(done, total int64) {
	a.job.total.Store(total)
	a.job.done.Store(done)
}

// reporter tells the owner of a volume how its copy goes.
type reporter struct {
	s     *service
	about control.Notice
}

func (r reporter) Froze(length time.Duration) { r.s.metrics.freezes.Observe(length.Seconds()) }

func (r reporter) Warn(reason, message string) {
	r.about.Reason, r.about.Message = reason, message
	r.s.warn(r.about)
}

type progressor interface{ Progress(done, total int64) }

// tally returns a function that adds to the progress, and may be called concurrently.
func tally(report progressor, total int64) func(bytes int64) {
	var done atomic.Int64
	report.Progress(0, total)
	return func(bytes int64) {
		sum := done.Add(bytes)
		report.Progress(sum, max(sum, total))
	}
}
