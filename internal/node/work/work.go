// Package work runs one goroutine for each key that has something to do.
//
// A pool of fixed size would let a few hung driver calls starve every other volume. Here a key that
// hangs costs one goroutine, and an idle key costs nothing.
package work

import (
	"context"
	"sync"
	"time"

	"github.com/stowage/stowage/internal/controller/kit/contain"
)

const (
	firstRetry = 25 * time.Millisecond
	lastRetry  = 10 * time.Second
)

// Runner calls a function for each key that is woken, never twice at once for one key.
type Runner[K comparable] struct {
	ctx  context.Context
	sync func(context.Context, K) error

	mu      sync.Mutex
	busy    map[K]chan struct{}
	running sync.WaitGroup
}

// New returns a runner that works until ctx ends. A key for which sync fails or panics is tried again
// with backoff, or sooner if it is woken. Reporting the error is left to sync.
func New[K comparable](ctx context.Context, sync func(context.Context, K) error) *Runner[K] {
	return &Runner[K]{ctx: ctx, sync: sync, busy: map[K]chan struct{}{}}
}

// Wake makes sure that a call for key begins after now. It does not block.
func (r *Runner[K]) Wake(key K) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if again, ok := r.busy[key]; ok {
		select {
		case again <- struct{}{}:
		default:
		}
	} else if r.ctx.Err() == nil {
		again = make(chan struct{}, 1)
		r.busy[key] = again
		r.running.Go(func() { r.run(key, again) })
	}
}

// Wait returns once the runner's context has ended and no call is under way.
func (r *Runner[K]) Wait() {
	<-r.ctx.Done()
	r.mu.Lock()
	clear(r.busy) // Holding the lock lets a Wake that saw a live context finish starting its goroutine.
	r.mu.Unlock()
	r.running.Wait()
}

func (r *Runner[K]) run(key K, again chan struct{}) {
	delay := firstRetry
	for r.ctx.Err() == nil {
		if contain.Panic(func() error { return r.sync(r.ctx, key) }) == nil {
			if r.finish(key, again) {
				return
			}
			delay = firstRetry
			continue
		}
		select {
		case <-r.ctx.Done():
		case <-again:
		case <-time.After(delay):
			delay = min(2*delay, lastRetry)
		}
	}
}

func (r *Runner[K]) finish(key K, again chan struct{}) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	select {
	case <-again:
		return false
	default:
		delete(r.busy, key)
		return true
	}
}
