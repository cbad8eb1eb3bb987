package copier

import (
	"bytes"
	"context"
	"errors"
	"iter"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stowage/stowage/internal/testkit/must"
)

// memory is a destination that counts what it is sent.
type memory struct {
	mu      sync.Mutex
	data    []byte
	written int
}

func (m *memory) WriteAt(data []byte, offset int64) (int, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.written += len(data)
	return copy(m.data[offset:], data), nil
}

func (m *memory) Zero(r Range) error {
	clear(m.data[r.Start:r.End])
	return nil
}

func (m *memory) Matches(data []byte, offset int64) (bool, error) {
	return bytes.HasPrefix(m.data[offset:], data), nil
}

func (m *memory) Extend(size int64) error {
	m.data = append(m.data, make([]byte, int(size)-len(m.data))...)
	return nil
}

func (m *memory) Sync() error { return nil }

// staged is a source whose writer and whose faults a test scripts. It hears the warnings too.
type staged struct {
	data    []byte
	random  *rand.ChaCha8
	changes Changes
	// between runs before each call of Changes, and delay before each read.
	between func()
	delay   time.Duration

	held          bool
	holds, brakes int
	warnings      []string
}

func newStaged(size int64) *staged {
	s := &staged{data: make([]byte, size), random: rand.NewChaCha8([32]byte{}), between: func() {}}
	s.write(Range{0, size})
	return s
}

func (s *staged) write(r Range) {
	_, _ = s.random.Read(s.data[r.Start:r.End])
	s.changes.Ranges = append(s.changes.Ranges, r)
}

func (s *staged) ReadAt(data []byte, offset int64) (int, error) {
	time.Sleep(s.delay)
	return copy(data, s.data[offset:]), nil
}

func (s *staged) Allocated(within Range) iter.Seq2[Range, error] {
	return func(yield func(Range, error) bool) { yield(within, nil) }
}

func (s *staged) Changes() (Changes, error) {
	s.between()
	c := s.changes
	c.Size, c.Still, s.changes = int64(len(s.data)), len(c.Ranges) == 0 && c.Doubt == "", Changes{}
	return c, nil
}

func (s *staged) Busy() bool                  { return false }
func (s *staged) Flush(context.Context) error { return nil }
func (s *staged) Progress(int64, int64)       {}
func (s *staged) Warn(reason, _ string)       { s.warnings = append(s.warnings, reason) }

func (s *staged) Brake(context.Context) error {
	s.brakes++
	return nil
}

func (s *staged) Hold(context.Context) (func() error, error) {
	s.held = true
	s.holds++
	return func() error {
		s.held = false
		return nil
	}, nil
}

func wantExact(t *testing.T, c *Copy, from *staged, to *memory) {
	t.Helper()
	must.Get(c.Finish(t.Context()))(t)
	if !bytes.Equal(from.data, to.data) || from.held {
		t.Fatalf("the copy differs, or the source is still held (%t)", from.held)
	}
}

func TestFollowingHoldsNothingAndLaterInstantsCostWhatChanged(t *testing.T) {
	from, to := newStaged(4*PieceSize), &memory{}
	clear(from.data[:PieceSize+grain])
	c := New(from, to, Empty, from)
	must.Do(t, c.Follow(t.Context()))
	if from.holds > 0 || to.written != 3*PieceSize-grain {
		t.Fatalf("it held %d times, and wrote %d bytes", from.holds, to.written)
	}
	for i := range int64(3) {
		to.written = 0
		from.write(Range{i * PieceSize, i*PieceSize + 4096})
		wantExact(t, c, from, to)
		if to.written != 4096 {
			t.Errorf("4096 bytes changed, and it wrote %d", to.written)
		}
	}
}

func TestADestinationOfUnknownContentsIsSentOnlyWhatDiffers(t *testing.T) {
	from := newStaged(4 * PieceSize)
	to := &memory{data: slices.Clone(from.data)}
	to.data[PieceSize]++
	clear(from.data[3*PieceSize:])
	wantExact(t, New(from, to, Unknown, from), from, to)
	if to.written != PieceSize {
		t.Errorf("it wrote %d bytes", to.written)
	}
}

func TestWritesThatSlipThroughAHoldAreCopied(t *testing.T) {
	from, to := newStaged(PieceSize), &memory{}
	slips := int64(5)
	from.between = func() {
		if from.held && slips > 0 {
			slips--
			from.write(Range{slips * 4096, (slips + 1) * 4096})
		}
	}
	wantExact(t, New(from, to, Empty, from), from, to)
	if slips > 0 {
		t.Errorf("it ended with %d writes to come", slips)
	}
}

func TestAWriterThatCannotBeCaughtIsSlowedAndThenHeldWithAWarning(t *testing.T) {
	from, to := newStaged(4*PieceSize), &memory{}
	from.delay = shortHold + caughtUp
	from.between = func() {
		if !from.held {
			from.write(Range{0, 4 * PieceSize})
		}
	}
	wantExact(t, New(from, to, Empty, from), from, to)
	if !slices.Equal(from.warnings, []string{ReasonWriterSlowed, ReasonLongFreeze}) || from.brakes == 0 || from.holds != 1 {
		t.Errorf("warned %v, braked %d times and held %d", from.warnings, from.brakes, from.holds)
	}
}

func TestEndlessDoubtsEndInOneHoldThatTrustsNoMark(t *testing.T) {
	for _, holdWorks := range []bool{true, false} {
		from, to := newStaged(PieceSize), &memory{}
		from.between = func() {
			if !from.held || !holdWorks {
				from.data[0]++
				from.changes.Doubt = "a mark was lost"
			}
		}
		c := New(from, to, Empty, from)
		if holdWorks {
			wantExact(t, c, from, to)
		} else if _, err := c.Finish(t.Context()); !errors.Is(err, ErrOutrun) || from.held {
			t.Errorf("it ended with %v, and holds the source: %t", err, from.held)
		}
		if want := append(slices.Repeat([]string{ReasonCompared}, maxDoubts+1), ReasonUntracked); !slices.Equal(from.warnings, want) {
			t.Errorf("warned %v, want %v", from.warnings, want)
		}
	}
}

func TestMergedRangesCoverTheSameBytesInOrder(t *testing.T) {
	got := Merge([]Range{{30, 40}, {0, 10}, {32, 35}, {10, 12}, {38, 50}, {13, 14}})
	if want := []Range{{0, 12}, {13, 14}, {30, 50}}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
