//go:build linux || darwin

package driver

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/stowage/stowage/internal/driver/backend"
	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/driver/copier"
	"github.com/stowage/stowage/internal/driver/filecopy"
	"github.com/stowage/stowage/internal/driver/peer"
	"github.com/stowage/stowage/internal/driver/store"
)

// At most one copy of a volume can be staged. The sender seals the copy, and then records that its own has moved away,
// both under the volume's lock. Only after that does it tell the receiver, which lets nothing stage the copy before.

func (s *service) send(ctx context.Context, o control.Outgoing) (control.Transfer, error) {
	if err := checkCopyID(o.Copy); err != nil {
		return control.Transfer{}, err
	}
	switch o.Step {
	case control.Follow, control.HandOver, control.Refresh:
		switch {
		case o.To.Address == "" || o.To.Key == "":
			return control.Transfer{}, missing("the receiver's address and key")
		case o.Step == control.Refresh && o.Interval <= 0:
			return control.Transfer{}, missing("an interval")
		}
		// A receiver that has restarted has lost the session, and waiting to find that out may take long.
		s.errands.end(func(e *errand) bool { return e.asked().Copy == o.Copy && e.asked().To != o.To })
		return s.errands.ask(s.life, o, s.attemptSend)
	case control.Abandon, control.TakeBack, control.Finish, control.Retire:
		s.errands.end(forCopy(o.Copy))
		return s.concludeSend(ctx, o)
	}
	return control.Transfer{}, invalid("unknown step %.40q", o.Step)
}

func (s *service) concludeSend(ctx context.Context, o control.Outgoing) (control.Transfer, error) {
	state := control.Transfer{Phase: control.Abandoned}
	if o.Step == control.Finish || o.Step == control.Retire {
		state.Phase = control.Done
	}
	err := s.withEntry(ctx, store.Volume, o.Volume, func(v *store.Entry) error {
		givenUp := v.Role == store.MovedAway && v.MovedTo == o.Copy
		switch {
		case o.Step == control.Finish && givenUp:
			return s.delete(v)
		case o.Step == control.Finish:
			return fmt.Errorf("%w: volume %s was not given up for %s", store.ErrState, v.ID, o.Copy)
		case o.Step == control.Abandon && givenUp:
			state.Phase = control.Committed
			return nil
		case o.Step == control.TakeBack && givenUp:
			v.Role, v.MovedTo = store.Live, ""
		case o.Step == control.Retire && v.Role == store.Live:
			v.Role, v.MovedTo = store.Stale, o.Copy
		default:
			return nil
		}
		return s.pools.of(v).Save(v)
	})
	if errors.Is(err, store.ErrNotFound) {
		err = nil
	}
	return state, err
}

// sending is one attempt to send a volume. It is the backend.Job of its source.
type sending struct {
	*errand
	reporter
	client *peer.Client
	// held is the volume, while the attempt has its lock for the last pass.
	held *store.Entry
}

func (s *service) attemptSend(ctx context.Context, e *errand) error {
	o := e.asked()
	v, err := s.pools.get(store.Volume, o.Volume)
	if err != nil {
		return err
	}
	a := &sending{
		errand: e, reporter: reporter{s, control.Notice{Volume: v.ID, Claim: v.Claim}},
		client: peer.NewClient(ctx, s.identity, o.To, o.Copy, e.pace),
	}
	defer a.client.Close()
	if v.Role != store.MovedAway || v.MovedTo != o.Copy {
		if err := a.sendData(ctx, v); err != nil {
			return err
		}
	}
	e.reach(control.Committed)
	if e.asked().Withhold {
		return nil
	}
	if err := a.client.Commit(); err != nil {
		return err
	}
	e.reach(control.HandedOver)
	return nil
}

// sendData returns nil only once the volume is given up.
func (a *sending) sendData(ctx context.Context, v *store.Entry) error {
	if v.Inline {
		return invalid("volume %s is an inline volume of a pod", v.ID)
	}
	switch b := a.s.backendOf(v).(type) {
	case backend.Disks:
		return a.sendDisk(ctx, b)
	case backend.Trees:
		if a.asked().Step != control.Refresh {
			return a.sendTree(ctx, b)
		}
	}
	return invalid("volume %s cannot be copied at one instant while it is written, so it can have no standby: use the image back end", v.ID)
}

func (a *sending) open(r store.Record) (empty bool, err error) {
	empty, err = a.client.Open(peer.ShapeOf(r))
	if err == nil {
		a.update(func(t *control.Transfer) { t.Trouble, t.NoRoom = "", false })
	}
	return empty, err
}

func (a *sending) sendDisk(ctx context.Context, b backend.Disks) (err error) {
	source, err := b.ReadDisk(ctx, a)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, source.Close()) }()
	empty, err := a.open(source.Record())
	if err != nil {
		return err
	}
	contents := copier.Unknown
	if empty {
		contents = copier.Empty
	}
	if a.asked().Step == control.Refresh {
		return a.refresh(ctx, source, copier.New(hurried{source, a.client}, a.client, contents, a))
	}
	c := copier.New(source, a.client, contents, a)
	return a.follow(ctx, 1, func() error { return c.Follow(ctx) }, func() (bool, error) {
		return a.handOver(ctx, func() error {
			_, err := c.Finish(ctx)
			return err
		})
	})
}

func (a *sending) sendTree(ctx context.Context, b backend.Trees) error {
	v, unlock, err := a.Source(ctx)
	if err != nil {
		return err
	}
	unlock()
	size, err := filecopy.Measure(ctx, b.Tree(v))
	if err != nil {
		return err
	}
	outbox := filecopy.Outbox{From: b.Tree(v), Send: a.client.Apply, Progress: tally(a, size.Bytes)}
	if outbox.Empty, err = a.open(v.Record); err != nil {
		return err
	}
	pass := func() error { return outbox.Pass(ctx) }
	return a.follow(ctx, treeRest, pass, func() (bool, error) { return a.handOver(ctx, pass) })
}

// treeRest keeps passes over files, each of which looks at all of them, to a fifth of the time.
const treeRest = 4

// handOver makes the last pass and gives up the volume, if that is asked for and no pod has it.
func (a *sending) handOver(ctx context.Context, lastPass func() error) (done bool, _ error) {
	o := a.asked()
	if o.Step != control.HandOver {
		return false, nil
	}
	v, unlock, err := a.Source(ctx)
	if err != nil {
		return false, err
	}
	defer unlock()
	if err := a.s.vacate(v, ""); errors.Is(err, store.ErrInUse) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	a.held = v
	a.client.Waiting.Store(true)
	if err := lastPass(); err != nil {
		return false, err
	}
	if err := a.seal(v.Record, time.Now()); err != nil {
		return false, err
	}
	v.Role, v.MovedTo = store.MovedAway, o.Copy
	return true, a.s.pools.of(v).Save(v)
}

func (a *sending) seal(r store.Record, instant time.Time) error {
	shape := peer.ShapeOf(r)
	shape.AsOf = instant.UTC()
	return a.client.Seal(shape)
}

// refresh brings a standby up to date at each interval, for as long as it can.
func (a *sending) refresh(ctx context.Context, source backend.DiskSource, c *copier.Copy) error {
	for {
		instant, err := c.Finish(ctx)
		if err == nil {
			err = a.seal(source.Record(), instant)
		}
		if err != nil {
			return err
		}
		a.update(func(t *control.Transfer) { t.AsOf = instant.UTC() })
		a.reach(control.Standing)
		for time.Since(instant) < a.asked().Interval {
			if err := a.rest(ctx, a.asked().Interval-time.Since(instant)); err != nil {
				return err
			}
		}
	}
}

// hurried is a source that tells its destination when the application is frozen.
type hurried struct {
	copier.Source
	client *peer.Client
}

func (h hurried) Hold(ctx context.Context) (func() error, error) {
	release, err := h.Source.Hold(ctx)
	if err != nil {
		return nil, err
	}
	h.client.Held.Store(true)
	return func() error {
		h.client.Held.Store(false)
		return release()
	}, nil
}

// Source implements part of backend.Job. Nothing is sent of a volume that has ceased to be live.
func (a *sending) Source(ctx context.Context) (*store.Entry, func(), error) {
	if a.held != nil {
		return a.held, func() {}, nil
	}
	return a.s.lockSource(ctx, store.Source{Kind: store.Volume, ID: a.volume}, requireLive)
}

// Resumed implements part of backend.Job.
func (*sending) Resumed() bool { return false }
