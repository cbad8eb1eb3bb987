//go:build linux || darwin

package driver

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/driver/peer"
	"github.com/stowage/stowage/internal/driver/store"
)

const (
	// errandLease is how long a transfer goes on when nobody asks after it.
	errandLease = 5 * time.Minute
	// errandWait is how long a call waits for the phase to change.
	errandWait = 500 * time.Millisecond
	// retryPause is the time from a failed attempt to the next.
	retryPause = 2 * time.Second
)

// errand is the driver's lasting work for one copy: sending a volume, or importing a directory. Unlike a job it tries
// again after a failure, and what it is asked for may change while it runs.
type errand struct {
	// volume is the one that it keeps open.
	volume string
	pace   *peer.Pace
	stop   context.CancelFunc
	ended  chan struct{}
	// woken holds a token when something that it waits for may have happened, and moved one when its phase has changed.
	woken, moved chan struct{}

	mu     sync.Mutex
	wanted control.Outgoing
	lease  *time.Timer
	state  control.Transfer
	// refusal ended it for good.
	refusal error
}

func nudge(token chan struct{}) {
	select {
	case token <- struct{}{}:
	default:
	}
}

func (e *errand) asked() control.Outgoing {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.wanted
}

func (e *errand) update(change func(*control.Transfer)) {
	e.mu.Lock()
	defer e.mu.Unlock()
	before := e.state.Phase
	change(&e.state)
	if e.state.Phase != before {
		nudge(e.moved)
	}
}

// reach notes a phase, and that the trouble is over.
func (e *errand) reach(phase control.Phase) {
	e.update(func(t *control.Transfer) { t.Phase, t.Trouble, t.NoRoom = phase, "", false })
}

// Progress implements part of backend.Job.
func (e *errand) Progress(done, total int64) {
	e.update(func(t *control.Transfer) { t.DoneBytes, t.TotalBytes = done, max(done, total) })
}

// rest waits for a time, or until the errand is woken.
func (e *errand) rest(ctx context.Context, length time.Duration) error {
	select {
	case <-time.After(length):
	case <-e.woken:
	case <-ctx.Done():
	}
	return ctx.Err()
}

// follow makes passes until leave reports that it has made the last. It has caught up once a pass is short, or
// no shorter than the one before. It rests for restFactor times as long as a pass took.
func (e *errand) follow(ctx context.Context, restFactor time.Duration, pass func() error, leave func() (bool, error)) error {
	const short, leastRest = time.Second, 100 * time.Millisecond
	previous, caughtUp := time.Duration(math.MaxInt64), false
	for {
		start := time.Now()
		if err := pass(); err != nil {
			return err
		}
		took := time.Since(start)
		caughtUp = caughtUp || took < short || took > previous/4*3
		previous = took
		if caughtUp {
			e.reach(control.CaughtUp)
		}
		if left, err := leave(); left || err != nil {
			return err
		}
		if !caughtUp {
			continue
		}
		if err := e.rest(ctx, max(leastRest, restFactor*took)); err != nil {
			return err
		}
		if left, err := leave(); left || err != nil {
			return err
		}
	}
}

func (e *errand) run(ctx context.Context, attempt func(context.Context, *errand) error) {
	defer close(e.ended)
	for {
		err := attempt(ctx, e)
		if err == nil || ctx.Err() != nil {
			return
		}
		if _, final := status.FromError(err); final || errors.Is(err, store.ErrNotFound) {
			e.mu.Lock()
			defer e.mu.Unlock()
			e.refusal = err
			return
		}
		e.update(func(t *control.Transfer) {
			if t.Trouble != err.Error() {
				slog.Warn("a transfer will be tried again", "volume", e.volume, "error", err)
			}
			if t.Phase == control.CaughtUp {
				t.Phase = control.Copying
			}
			t.Trouble, t.NoRoom = err.Error(), store.IsFull(err)
		})
		if e.rest(ctx, retryPause) != nil {
			return
		}
	}
}

// errands are known by the ID of their copy.
type errands struct {
	mu      sync.Mutex
	byCopy  map[string]*errand
	workers sync.WaitGroup
}

// ask starts an errand or renews its lease, and returns where it stands.
func (es *errands) ask(
	life context.Context, wanted control.Outgoing, attempt func(context.Context, *errand) error,
) (control.Transfer, error) {
	e := es.ensure(life, wanted, attempt)
	if e.volume != wanted.Volume {
		return control.Transfer{}, status.Errorf(codes.AlreadyExists, "copy %s is of volume %s", wanted.Copy, e.volume)
	}
	e.mu.Lock()
	if e.wanted != wanted {
		nudge(e.woken)
	}
	e.wanted = wanted
	e.lease.Reset(errandLease)
	e.pace.Limit(wanted.BytesPerSecond)
	e.mu.Unlock()

	select {
	case <-e.moved:
	case <-e.ended:
	case <-time.After(errandWait):
	}
	e.mu.Lock()
	state, refusal := e.state, e.refusal
	e.mu.Unlock()
	if refusal != nil {
		es.end(func(other *errand) bool { return other == e })
	}
	state.SentBytes = e.pace.Sent()
	return state, refusal
}

func (es *errands) ensure(life context.Context, wanted control.Outgoing, attempt func(context.Context, *errand) error) *errand {
	es.mu.Lock()
	defer es.mu.Unlock()
	if e := es.byCopy[wanted.Copy]; e != nil {
		return e
	}
	ctx, stop := context.WithCancel(life)
	e := &errand{
		volume: wanted.Volume, wanted: wanted, pace: peer.NewPace(), state: control.Transfer{Phase: control.Copying},
		stop: stop, ended: make(chan struct{}), woken: make(chan struct{}, 1), moved: make(chan struct{}, 1),
	}
	e.pace.Limit(wanted.BytesPerSecond)
	e.lease = time.AfterFunc(errandLease, func() { es.end(func(other *errand) bool { return other == e }) })
	es.byCopy[wanted.Copy] = e
	es.workers.Go(func() { e.run(ctx, attempt) })
	return e
}

func (es *errands) matching(match func(*errand) bool) []*errand {
	es.mu.Lock()
	defer es.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Values(es.byCopy)), func(e *errand) bool { return !match(e) })
}

// end stops the errands that match, and waits for them. The caller may hold their volume's lock.
func (es *errands) end(match func(*errand) bool) {
	for _, e := range es.matching(match) {
		e.stop()
		<-e.ended
		es.mu.Lock()
		maps.DeleteFunc(es.byCopy, func(_ string, other *errand) bool { return other == e })
		es.mu.Unlock()
	}
}

func forCopy(id string) func(*errand) bool {
	return func(e *errand) bool { return e.asked().Copy == id }
}
func forVolume(id string) func(*errand) bool { return func(e *errand) bool { return e.volume == id } }

// wake tells those that wait to hand a volume over that it may be free.
func (es *errands) wake(volume string) {
	for _, e := range es.matching(forVolume(volume)) {
		if e.asked().Step == control.HandOver {
			nudge(e.woken)
		}
	}
}
