// Package copier copies a disk while it is written, and ends with the disk as it was at one instant.
//
// It copies everything, then what changed meanwhile, and so on until little is left. Then it holds the source still for the
// rest. A hold only helps: the copy is whole when the source reports that nothing was written during a pass, and not before.
package copier

import (
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"time"
)

// ErrOutrun means that the source was written faster than it could be copied.
var ErrOutrun = errors.New("the volume is written faster than it can be copied")

// Source is a disk that may be written, and may grow. Its mark is the moment of the last call to Changes, or of its opening.
// ReadAt is called concurrently, with buffers that suit direct I/O.
type Source interface {
	io.ReaderAt
	// Allocated yields, in order, the parts of a range that may hold something other than zeros.
	Allocated(within Range) iter.Seq2[Range, error]
	// Changes returns what was written since the mark, and moves the mark.
	Changes() (Changes, error)
	// Busy reports whether anything was written since it was last called.
	Busy() bool
	// Flush brings the disk up to date with the caches above it, and blocks no writer.
	Flush(ctx context.Context) error
	// Brake slows the writer until ctx ends.
	Brake(ctx context.Context) error
	// Hold keeps the writer still, as far as it can, until release.
	Hold(ctx context.Context) (release func() error, err error)
}

// Changes are what happened to a source between two marks.
type Changes struct {
	Size   int64
	Ranges []Range
	// Still means that nothing was written, for certain.
	Still bool
	// Doubt, if not empty, says why Ranges may be incomplete this time. Untracked says why they will stay so.
	Doubt, Untracked string
}

// Destination receives a copy. WriteAt, Zero and Matches are called concurrently, for ranges that do not overlap.
type Destination interface {
	io.WriterAt
	Zero(r Range) error
	// Matches reports whether the destination already has this data at this offset.
	Matches(data []byte, offset int64) (bool, error)
	// Extend adds zeros to make it at least this long.
	Extend(size int64) error
	Sync() error
}

// PieceWriter is a Destination that takes each piece as it was read, zeros and all, and compares by itself.
type PieceWriter interface {
	WritePiece(data []byte, offset int64) error
}

// Contents are what a destination holds at the start.
type Contents int

const (
	// Empty reads as zeros.
	Empty Contents = iota
	// Unknown may hold anything, so everything is compared.
	Unknown
	// Marked differs from the source only where that was written since its mark.
	Marked
)

// Reporter hears how a copy goes, from one goroutine at a time.
type Reporter interface {
	Progress(done, total int64)
	Warn(reason, message string)
}

// The reasons of warnings.
const (
	// ReasonCompared means that a doubt made the copy compare everything.
	ReasonCompared = "CopyCompared"
	// ReasonUntracked means that writes cannot be tracked, so the copy takes a slower way.
	ReasonUntracked = "CopyUntracked"
	// ReasonWriterSlowed means that the writer is being slowed so that the copy can catch up.
	ReasonWriterSlowed = "CopySlowsWriter"
	// ReasonLongFreeze means that writes are, or were, blocked for longer than usual.
	ReasonLongFreeze = "CopyLongFreeze"
)

// Copy brings one destination up to date with one source. After an error, start another with Unknown contents.
type Copy struct {
	source      Source
	destination Destination
	reporter    Reporter

	contents Contents
	size     int64
	// pending are the ranges that are known to differ, if the contents are Marked.
	pending []Range
	state   state
	// untracked says why the source's changes are unknown, and rate is the time that a byte of cost last took.
	untracked   string
	rate        float64
	done, total int64
}

// New prepares a copy.
func New(source Source, destination Destination, contents Contents, reporter Reporter) *Copy {
	const guess = float64(time.Second) / (200 << 20)
	return &Copy{source: source, destination: destination, contents: contents, reporter: reporter, rate: guess}
}

// catchUp returns the first step that is not a live pass.
func (c *Copy) catchUp(ctx context.Context) (step, error) {
	for {
		if err := c.source.Flush(ctx); err != nil {
			return 0, err
		}
		if _, err := c.collect(); err != nil {
			return 0, err
		}
		c.state.whole, c.state.untracked = c.contents != Marked, c.untracked != ""
		c.state.estimate = time.Duration(c.rate * float64(cost(c.pending)))
		next, gear := decide(c.state)
		if next != passLive {
			return next, nil
		}
		if gear == braking && c.state.gear != braking {
			c.reporter.Warn(ReasonWriterSlowed, "The volume is written faster than it is copied, so its I/O is slowed for a while.")
		}
		c.state.passes++
		c.state.gear, c.state.previous = gear, c.state.estimate
		if c.state.whole {
			c.state.previous = 0
		}
		if err := c.livePass(ctx, gear); err != nil {
			return 0, err
		}
	}
}

func (c *Copy) livePass(ctx context.Context, g gear) error {
	if g != braking {
		return c.pass(ctx, g == yielding, true)
	}
	braking, stop := context.WithCancel(ctx)
	stopped := make(chan error, 1)
	go func() { stopped <- c.source.Brake(braking) }()
	err := c.pass(ctx, false, true)
	stop()
	return errors.Join(err, <-stopped)
}

// collect moves the source's mark, and notes what is now to be copied.
func (c *Copy) collect() (still bool, err error) {
	changes, err := c.source.Changes()
	if err != nil {
		return false, err
	}
	if changes.Size > c.size {
		if err := c.destination.Extend(changes.Size); err != nil {
			return false, err
		}
		c.size = changes.Size
	}
	c.pending = Merge(append(c.pending, changes.Ranges...))
	c.untracked = changes.Untracked
	if changes.Doubt != "" && c.contents == Marked {
		c.state.doubts++
		c.reporter.Warn(ReasonCompared, fmt.Sprintf("The copy compares all of the volume, because %s.", changes.Doubt))
	}
	if c.contents == Marked && (changes.Doubt != "" || changes.Untracked != "" && !changes.Still) {
		c.contents = Unknown
	}
	return changes.Still, nil
}
