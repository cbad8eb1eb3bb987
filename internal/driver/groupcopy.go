//go:build linux || darwin

package driver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/driver/copier"
	"github.com/stowage/stowage/internal/driver/filecopy"
	"github.com/stowage/stowage/internal/driver/store"
)

// groupCopy is the job that takes a group snapshot.
type groupCopy struct {
	s   *service
	id  string
	job *job
	// members are in order of their volumes' IDs, so two groups cannot each wait for a lock that the other has.
	members []*member
	// reserved is set while the group has the locks of all of its volumes.
	reserved atomic.Bool
}

// member is one volume's part of a group's job, as its back end sees it.
type member struct {
	reporter
	group       *groupCopy
	volume      *store.Entry
	record      store.Record
	draft       *store.Entry
	resumed     bool
	done, total int64
}

func (m *member) draftName() string {
	return store.DraftName(string(control.ForGroup), store.IDFor(m.record.Name))
}

func (m *member) pool() *pool { return m.s.pools.of(m.volume) }

func (m *member) Source(ctx context.Context) (*store.Entry, func(), error) {
	if !m.group.reserved.Load() {
		return m.s.lockSource(ctx, m.volume.Key(), refuseCopy)
	}
	v, err := m.s.pools.get(store.Volume, m.volume.ID)
	return v, func() {}, err
}

func (m *member) Resumed() bool { return m.resumed }

func (m *member) Progress(done, total int64) {
	m.group.job.total.Add(total - m.total)
	m.group.job.done.Add(done - m.done)
	m.done, m.total = done, total
}

// takeGroup copies volumes, whose IDs are in order, as they are at one instant.
func (s *service) takeGroup(ctx context.Context, name string, volumes []string) error {
	j := &job{Job: control.Job{Name: name, Purpose: control.ForGroup, Source: strings.Join(volumes, ",")}}
	g := &groupCopy{s: s, id: store.IDFor(name), job: j}
	for i, id := range volumes {
		v, err := s.pools.get(store.Volume, id)
		if errors.Is(err, store.ErrNotFound) {
			return status.Errorf(codes.FailedPrecondition,
				"volume %.120q is not on node %s: all volumes of a group snapshot must be on one node", id, s.node)
		} else if err != nil {
			return err
		}
		m := &member{
			reporter: reporter{s, control.Notice{Volume: v.ID, Claim: v.Claim, Job: name}},
			group:    g, volume: v, record: snapshotRecord(fmt.Sprintf("%s-%d", g.id, i), v),
		}
		m.record.Group = g.id
		g.members, j.members = append(g.members, m), append(j.members, v.Key())
	}
	return s.jobs.wait(ctx, s.jobs.start(s.life, j, g.run))
}

func (g *groupCopy) run(ctx context.Context) error {
	for _, m := range g.members {
		unlock, err := g.s.draftLocks.Take(ctx, m.draftName())
		if err != nil {
			return err
		}
		defer unlock()
	}
	if taken, err := g.s.groupTaken(g.id); taken || err != nil {
		return err
	}
	err := g.fill(ctx)
	if err == nil {
		err = g.commit()
	}
	// A driver that is stopping keeps the drafts for the next.
	if err != nil && g.s.life.Err() == nil {
		for _, m := range g.members {
			err = errors.Join(err, m.pool().DropDraft(m.draftName()))
		}
	}
	return err
}

func (g *groupCopy) fill(ctx context.Context) (err error) {
	disks := copier.Group{Reserve: g.reserve}
	var trees []*filecopy.Mirror
	var ends []func(time.Time) error
	for _, m := range g.members {
		if m.draft, m.resumed, err = m.pool().BeginDraft(m.draftName(), store.Snapshot, m.record); err != nil {
			return err
		}
		c, failure := g.s.backendOf(m.draft).Begin(ctx, m.draft, m)
		if failure != nil {
			return fmt.Errorf("copy volume %s: %w", m.volume.ID, failure)
		}
		defer func() { err = errors.Join(err, c.Close()) }()
		ends = append(ends, c.End)
		if c.Disk != nil {
			disks.Copies = append(disks.Copies, c.Disk)
		} else {
			trees = append(trees, c.Tree)
		}
	}
	instant, err := settleTogether(ctx, disks, trees)
	switch {
	case errors.Is(err, copier.ErrOutrun):
		return fmt.Errorf("%w: %w: slow or pause the writer", store.ErrChanged, err)
	case errors.Is(err, filecopy.ErrBusy):
		const advice = "pause the writer, or keep the data in an image volume"
		return fmt.Errorf("a directory volume of the group was %w, and cannot be frozen: %w: %s", store.ErrChanged, err, advice)
	case err != nil:
		return err
	}
	for _, end := range ends {
		if err := end(instant); err != nil {
			return err
		}
	}
	return nil
}

// settleTogether brings all copies to one instant. Nothing can hold a tree, so the disks are finished between two
// rounds of passes that find every tree unchanged.
func settleTogether(ctx context.Context, disks copier.Group, trees []*filecopy.Mirror) (time.Time, error) {
	round := func(ctx context.Context) (filecopy.Outcome, error) {
		all := filecopy.Outcome{Began: time.Now()}
		for _, tree := range trees {
			outcome, err := tree.Pass(ctx)
			if err != nil {
				return all, err
			}
			all.Changed = cmp.Or(all.Changed, outcome.Changed)
		}
		return all, nil
	}
	// A first pass has none before it that it could vouch for.
	if _, err := round(ctx); err != nil {
		return time.Time{}, err
	}
	return filecopy.Settle(ctx, func(ctx context.Context) (filecopy.Outcome, error) {
		before, err := round(ctx)
		if err != nil || before.Changed != "" || len(disks.Copies) == 0 {
			return before, err
		}
		instant, err := disks.Finish(ctx)
		if err != nil {
			return before, err
		}
		after, err := round(ctx)
		return filecopy.Outcome{Began: instant, Changed: after.Changed}, err
	})
}

// reserve takes every volume's lock before any is frozen. A mount that checks its filesystem can keep one for minutes.
func (g *groupCopy) reserve(ctx context.Context) (done func(), _ error) {
	var unlocks []func()
	done = func() {
		g.reserved.Store(false)
		for _, unlock := range slices.Backward(unlocks) {
			unlock()
		}
	}
	for _, m := range g.members {
		_, unlock, err := m.Source(ctx)
		if err != nil {
			done()
			return nil, err
		}
		unlocks = append(unlocks, unlock)
	}
	g.reserved.Store(true)
	return done, nil
}

// commit puts all of the members in place, or none.
func (g *groupCopy) commit() error {
	ctx, home := g.s.life, g.members[0].pool()
	unlock, err := g.s.groupLocks.Take(ctx, g.id)
	if err != nil {
		return err
	}
	defer unlock()
	if err := g.s.dropIfBroken(ctx, home, g.id); err != nil {
		return err
	}
	record := store.Group{ID: g.id}
	for _, m := range g.members {
		if other, err := g.s.pools.existing(store.Snapshot, m.draft.ID); err != nil {
			return err
		} else if other != nil {
			return status.Errorf(codes.AlreadyExists, "snapshot %s exists, and has the name of a member of the group", other.ID)
		}
		record.Snapshots = append(record.Snapshots, m.draft.ID)
	}
	err = home.SaveGroup(record)
	for _, m := range g.members {
		if err == nil {
			err = m.pool().Commit(m.draft)
		}
	}
	if err == nil {
		record.Whole = true
		err = home.SaveGroup(record)
	}
	if err != nil {
		return errors.Join(err, g.s.dissolve(ctx, record, home))
	}
	return nil
}
