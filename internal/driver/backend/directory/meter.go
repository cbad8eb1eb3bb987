//go:build linux || darwin

package directory

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/stowage/stowage/internal/driver/filecopy"
)

const (
	// A tree of up to fewFiles is walked whenever it is asked about.
	fewFiles = 1000
	// A larger one then rests for restFactor times as long as the walk took, but no longer than maxRest.
	restFactor = 100
	maxRest    = time.Hour
)

// meter measures trees at a small cost, and keeps no caller waiting for a large one.
type meter struct {
	// patience is the longest that a caller waits.
	patience time.Duration
	// turn lets one long walk run at a time.
	turn     sync.Mutex
	mu       sync.Mutex
	readings map[string]*reading
}

// reading is the last that is known of a tree.
type reading struct {
	size filecopy.Size
	err  error
	due  time.Time
	slow bool
	// stop is set while a walk runs in the background.
	stop context.CancelFunc
}

func newMeter() *meter { return &meter{patience: time.Second, readings: map[string]*reading{}} }

// size returns the latest measurement. Until a large tree's first walk has ended, that is of a part of it.
func (m *meter) size(tree string) (filecopy.Size, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	r := m.readings[tree]
	if r == nil {
		r = &reading{}
		m.readings[tree] = r
	}
	if !r.slow && !time.Now().Before(r.due) {
		ctx, cancel := context.WithTimeout(context.Background(), m.patience)
		defer cancel()
		m.walk(ctx, tree, r)
	}
	if r.slow && r.stop == nil && !time.Now().Before(r.due) {
		ctx, cancel := context.WithCancel(context.Background())
		r.stop = cancel
		go func() {
			defer cancel()
			m.turn.Lock()
			defer m.turn.Unlock()
			m.mu.Lock()
			defer m.mu.Unlock()
			m.walk(ctx, tree, r)
			r.stop = nil
		}()
	}
	return r.size, r.err
}

// walk is called with mu held, and lets go of it meanwhile.
func (m *meter) walk(ctx context.Context, tree string, r *reading) {
	m.mu.Unlock()
	began := time.Now()
	size, err := filecopy.Measure(ctx, tree)
	took := time.Since(began)
	m.mu.Lock()

	if errors.Is(err, context.DeadlineExceeded) {
		r.slow = true
		if size.Bytes >= r.size.Bytes {
			r.size = size
		}
		return
	}
	r.size, r.err, r.slow, r.due = size, err, took > m.patience/2, time.Now()
	if size.Files > fewFiles {
		r.due = r.due.Add(min(restFactor*took, maxRest))
	}
}

// forget is for a tree that is about to be deleted or replaced.
func (m *meter) forget(tree string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if r := m.readings[tree]; r != nil && r.stop != nil {
		r.stop()
	}
	delete(m.readings, tree)
}
