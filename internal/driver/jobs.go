//go:build linux || darwin

package driver

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/driver/store"
)

// patience is how long the outcome of a failed job, or an idle draft, waits for its caller to come back.
const patience = time.Hour

// errCancelled ends a job for good, unlike the end of the driver.
var errCancelled = errors.New("the copy was cancelled")

// job is a copy that runs apart from the calls that wait for it. So one that takes longer than its caller's
// timeout still finishes.
type job struct {
	control.Job
	from store.Source
	// members are what the job of a group reads instead.
	members []store.Source
	// about is the volume whose owner hears of the job.
	about       control.Notice
	done, total atomic.Int64
	cancel      context.CancelCauseFunc
	// ended is closed once err and endedAt are set.
	ended   chan struct{}
	err     error
	endedAt time.Time
}

func (j *job) draftName() string { return store.DraftName(string(j.Purpose), store.IDFor(j.Name)) }

func (j *job) running() bool {
	select {
	case <-j.ended:
		return false
	default:
		return true
	}
}

// jobs holds those that run, and those that failed until a caller has heard why.
type jobs struct {
	mu      sync.Mutex
	byDraft map[string]*job
	// asked holds when each draft was last wanted.
	asked map[string]time.Time
	// begun gets a signal when a job starts.
	begun   chan struct{}
	workers sync.WaitGroup
}

func newJobs() *jobs {
	return &jobs{byDraft: map[string]*job{}, asked: map[string]time.Time{}, begun: make(chan struct{}, 1)}
}

// start runs work under life, unless there is a job for the same draft. It returns the job to wait for.
func (js *jobs) start(life context.Context, j *job, work func(context.Context) error) *job {
	js.mu.Lock()
	defer js.mu.Unlock()
	name := j.draftName()
	js.asked[name] = time.Now()
	if other := js.byDraft[name]; other != nil {
		return other
	}
	ctx, cancel := context.WithCancelCause(life)
	j.cancel, j.ended, j.Started = cancel, make(chan struct{}), time.Now().UTC()
	js.byDraft[name] = j
	select {
	case js.begun <- struct{}{}:
	default:
	}
	js.workers.Go(func() {
		defer cancel(nil)
		err := work(ctx)
		if err != nil && ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		js.mu.Lock()
		defer js.mu.Unlock()
		j.err, j.endedAt, js.asked[name] = err, time.Now(), time.Now()
		if err == nil {
			delete(js.byDraft, name)
		}
		close(j.ended)
	})
	return j
}

func (js *jobs) get(draft string) *job {
	js.mu.Lock()
	defer js.mu.Unlock()
	return js.byDraft[draft]
}

// wait returns a job's outcome, after which the same request starts afresh.
func (js *jobs) wait(ctx context.Context, j *job) error {
	select {
	case <-j.ended:
	case <-ctx.Done():
		return ctx.Err()
	}
	js.mu.Lock()
	defer js.mu.Unlock()
	if js.byDraft[j.draftName()] == j {
		delete(js.byDraft, j.draftName())
	}
	return j.err
}

// running returns the jobs that match and have not ended, oldest first.
func (js *jobs) running(match func(*job) bool) []*job {
	js.mu.Lock()
	defer js.mu.Unlock()
	found := slices.DeleteFunc(slices.Collect(maps.Values(js.byDraft)), func(j *job) bool { return !j.running() || !match(j) })
	slices.SortFunc(found, func(a, b *job) int { return a.Started.Compare(b.Started) })
	return found
}

// cancel ends the jobs that match, and waits until they have freed their space.
func (js *jobs) cancel(ctx context.Context, match func(*job) bool) (found bool, _ error) {
	for _, j := range js.running(match) {
		found = true
		j.cancel(errCancelled)
		select {
		case <-j.ended:
		case <-ctx.Done():
			return true, ctx.Err()
		}
	}
	return found, nil
}

// refuseRead fails while a job reads the entry, whose lock the caller holds.
func (js *jobs) refuseRead(e *store.Entry) error {
	for _, j := range js.running(func(j *job) bool { return j.from == e.Key() || slices.Contains(j.members, e.Key()) }) {
		return fmt.Errorf("%w: it is being copied for the %s %q", store.ErrInUse, j.Purpose, j.Name)
	}
	return nil
}

// want notes that a draft is still wanted.
func (js *jobs) want(draft string) {
	js.mu.Lock()
	defer js.mu.Unlock()
	js.asked[draft] = time.Now()
}

// abandoned returns the drafts that nobody has asked after for long, and forgets old outcomes.
// A draft that an earlier process left counts from when it is first seen.
func (js *jobs) abandoned(drafts []string, now time.Time) []string {
	js.mu.Lock()
	defer js.mu.Unlock()
	maps.DeleteFunc(js.byDraft, func(_ string, j *job) bool { return !j.running() && now.Sub(j.endedAt) > patience })
	var old []string
	for _, name := range drafts {
		asked, known := js.asked[name]
		if !known || js.byDraft[name] != nil {
			js.asked[name] = now
		} else if now.Sub(asked) > patience {
			old = append(old, name)
		}
	}
	maps.DeleteFunc(js.asked, func(_ string, asked time.Time) bool { return now.Sub(asked) > patience })
	return old
}
