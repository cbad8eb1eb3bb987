package copier

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
)

// Finish catches up, makes the last pass under a hold, and makes the destination durable. It returns the instant that the
// destination shows. It may be called again, to bring the destination to a later instant.
func (c *Copy) Finish(ctx context.Context) (time.Time, error) {
	return Group{Copies: []*Copy{c}}.Finish(ctx)
}

// Group is copies, of different sources, that end at one instant.
type Group struct {
	Copies []*Copy
	// Reserve, if set, comes before each hold. It waits for whatever a source's Hold would, so that no source is
	// held while another keeps the group waiting.
	Reserve func(context.Context) (done func(), err error)
}

// Finish is Copy.Finish for all of the copies.
func (g Group) Finish(ctx context.Context) (time.Time, error) {
	for {
		steps, err := g.catchUp(ctx)
		if err != nil {
			return time.Time{}, err
		}
		instant, err := g.hold(ctx, steps)
		if err != nil {
			return time.Time{}, err
		}
		if instant.IsZero() {
			continue
		}
		return instant, g.each(ctx, func(_ context.Context, _ int, c *Copy) error {
			c.reporter.Progress(c.done, c.done)
			c.state, c.done, c.total = state{}, 0, 0
			return c.destination.Sync()
		})
	}
}

// each works on all of the copies at once. The first failure cancels the others.
func (g Group) each(ctx context.Context, work func(ctx context.Context, i int, c *Copy) error) error {
	if len(g.Copies) == 1 {
		return work(ctx, 0, g.Copies[0])
	}
	all, ctx := errgroup.WithContext(ctx)
	for i, c := range g.Copies {
		all.Go(func() error { return work(ctx, i, c) })
	}
	return all.Wait()
}

// catchUp goes round again after a long wait for the slowest copy, since the others have fallen behind meanwhile.
func (g Group) catchUp(ctx context.Context) ([]step, error) {
	steps := make([]step, len(g.Copies))
	for round := 1; ; round++ {
		start := time.Now()
		err := g.each(ctx, func(ctx context.Context, i int, c *Copy) (err error) {
			if round > 1 {
				c.state.previous = 0
			}
			if steps[i], err = c.catchUp(ctx); err == nil && steps[i] == giveUp {
				return c.outrun()
			}
			return err
		})
		if err != nil || len(g.Copies) == 1 || round == maxRounds || time.Since(start) <= shortHold {
			return steps, err
		}
	}
}

func (c *Copy) outrun() error {
	if c.untracked != "" {
		return fmt.Errorf("%w without tracking its writes (%s)", ErrOutrun, c.untracked)
	}
	return ErrOutrun
}

// hold takes the steps that need the sources still. It returns no instant if the copies must go on.
func (g Group) hold(ctx context.Context, steps []step) (instant time.Time, err error) {
	limit := shortHold
	for i, c := range g.Copies {
		limit = max(limit, c.announce(steps[i]))
	}
	release, err := g.holdAll(ctx)
	if err != nil {
		return instant, err
	}
	defer func() { err = errors.Join(err, release()) }()

	spoilt := make([]bool, len(g.Copies))
	err = g.each(ctx, func(ctx context.Context, i int, c *Copy) error {
		if steps[i] != holdThroughout {
			return nil
		}
		whole, err := c.wholePass(ctx)
		spoilt[i] = !whole
		return err
	})
	if err != nil || slices.Contains(spoilt, true) {
		return instant, err
	}
	instant, err = g.lastPasses(ctx, limit)
	if slices.ContainsFunc(g.Copies, func(c *Copy) bool { return c.contents != Marked }) {
		// A doubt is not the writer's doing.
		for i, c := range g.Copies {
			c.state.heldLong = steps[i] == holdThroughout
		}
	}
	return instant, err
}

// announce counts a hold and warns of a long one. It returns for how long the last passes may go on.
func (c *Copy) announce(next step) time.Duration {
	switch next {
	case holdShort:
		c.state.shortHolds++
		// What piles up during a hold that fails says nothing of whether the passes gain.
		c.state.previous = 0
		return shortHold
	case holdLong:
		c.reporter.Warn(ReasonLongFreeze, fmt.Sprintf("The copy cannot catch up, so writes are blocked for up to %v.", longHold))
	default:
		if c.untracked == "" {
			c.untracked = fmt.Sprintf("tracking was in doubt %d times", c.state.doubts)
		}
		c.reporter.Warn(ReasonUntracked, fmt.Sprintf("Writes cannot be tracked (%s). A filesystem stays frozen until all of it is copied, "+
			"and a block volume is copied only if nothing writes to it meanwhile.", c.untracked))
	}
	c.state.heldLong = true
	return longHold
}

// holdAll holds every source, or none.
func (g Group) holdAll(ctx context.Context) (release func() error, err error) {
	done := func() {}
	if g.Reserve != nil {
		if done, err = g.Reserve(ctx); err != nil {
			return nil, err
		}
	}
	releases := make([]func() error, len(g.Copies))
	release = func() error {
		defer done()
		var all sync.WaitGroup
		failures := make([]error, len(releases))
		for i, release := range releases {
			if release != nil {
				all.Go(func() { failures[i] = release() })
			}
		}
		all.Wait()
		return errors.Join(failures...)
	}
	err = g.each(ctx, func(ctx context.Context, i int, c *Copy) (err error) {
		releases[i], err = c.source.Hold(ctx)
		return err
	})
	if err != nil {
		return nil, errors.Join(err, release())
	}
	return release, nil
}

// lastPasses copies until a round finds every source still, the time is up, or there is a doubt.
//
// A source that is still has matched its destination since the round before. So between those two rounds, all did at once.
func (g Group) lastPasses(ctx context.Context, limit time.Duration) (time.Time, error) {
	limited, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for {
		now, whole := time.Now(), true
		for _, c := range g.Copies {
			still, err := c.collect()
			if err != nil || c.contents != Marked {
				return time.Time{}, err
			}
			whole = whole && still && len(c.pending) == 0
		}
		if whole {
			return now, nil
		}
		err := g.each(limited, func(ctx context.Context, _ int, c *Copy) error { return c.pass(ctx, false, false) })
		if errors.Is(err, context.DeadlineExceeded) {
			return time.Time{}, ctx.Err()
		} else if err != nil {
			return time.Time{}, err
		}
	}
}

// wholePass trusts no mark, only that the source was still. It reports whether it was.
func (c *Copy) wholePass(ctx context.Context) (bool, error) {
	if _, err := c.source.Changes(); err != nil {
		return false, err
	}
	still, err := c.collect()
	if c.contents == Marked {
		c.contents = Unknown
	}
	if err != nil || !still {
		return false, err
	}
	if err := c.pass(ctx, false, false); err != nil {
		return false, err
	}
	return c.collect()
}
