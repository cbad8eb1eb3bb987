//go:build linux || darwin

// Package filecopy copies and measures trees of files that may be in use. There are two ways through a tree: a Mirror walks it
// in step with its copy, and all else reads it as Nodes.
package filecopy

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"
)

// MaxPasses is how many passes Settle makes before it gives up.
const MaxPasses = 12

// ErrBusy means that a tree changed during every pass.
var ErrBusy = errors.New("it never held still")

// Mirror makes one directory a copy of another that may be in use, a pass at a time.
//
// It keeps modes, times, hard links, extended attributes, holes and, as root, owners. Sockets and device nodes hold
// no data and are left out, but for overlayfs's whiteouts. Nothing outside the source is read, however it changes.
type Mirror struct {
	// From and To are directories. Nobody else may write to To, which may hold anything at first, such as an interrupted copy.
	From, To string
	// Progress, if set, is told of each further piece of the source's data that has been read or shared.
	Progress func(bytes int64)
	// Room, if set, is asked before the copy takes up about this many more bytes.
	Room func(bytes int64) error

	// copies is what the last pass left, by the copy's inode.
	copies map[inode]origin
}

// origin is the file that a copy was made of.
type origin struct {
	// stamp is a hash, since there is one for every file.
	stamp uint64
	// settled means that the copy is right for as long as the stamp is. Otherwise the next pass compares their contents.
	settled bool
}

// Outcome is what a pass found.
type Outcome struct {
	Began time.Time
	// Changed names a file that was new, changed or gone, relative to the source. If there is none, every file stood
	// still from when it was last copied until it was checked, so the copy is the source as it was when the pass began.
	Changed string
}

// Pass copies what has changed since the last pass. The first reads everything. The copy is not durable until Sync.
func (m *Mirror) Pass(ctx context.Context) (Outcome, error) {
	p := pass{Mirror: m, before: m.copies, after: map[inode]origin{}, links: map[inode]link{}}
	p.Began = time.Now()
	// A pass that fails leaves files half written.
	m.copies = nil
	if err := p.run(ctx); err != nil {
		return Outcome{}, err
	}
	m.copies = p.after
	return p.Outcome, nil
}

// Settle makes passes until one finds no change, makes the copy durable, and returns the instant that it shows.
// It fails with ErrBusy after MaxPasses, between which it has waited for under 5 seconds in all.
func (m *Mirror) Settle(ctx context.Context) (time.Time, error) {
	instant, err := Settle(ctx, m.Pass)
	if err != nil {
		return instant, err
	}
	return instant, m.Sync()
}

// Settle is the policy of Mirror.Settle, for any kind of pass.
func Settle(ctx context.Context, pass func(context.Context) (Outcome, error)) (time.Time, error) {
	for n := 1; ; n++ {
		outcome, err := pass(ctx)
		switch {
		case err != nil:
			return time.Time{}, err
		case outcome.Changed == "":
			return outcome.Began, nil
		case n == MaxPasses:
			return time.Time{}, fmt.Errorf("%w in %d passes, the last of which found %q changed", ErrBusy, n, outcome.Changed)
		case n%2 == 1:
			// Success takes two passes within one of the writer's pauses, so they run in pairs.
			continue
		}
		select {
		case <-ctx.Done():
			return time.Time{}, ctx.Err()
		case <-time.After(75 * time.Millisecond << (n / 2)):
		}
	}
}

// Sync makes the copy durable.
func (m *Mirror) Sync() error {
	top, err := openTop(m.To)
	if err != nil {
		return err
	}
	return errors.Join(os.NewSyscallError("sync", syncFilesystem(top)), top.Close())
}
