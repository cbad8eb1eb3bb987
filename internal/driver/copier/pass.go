package copier

import (
	"context"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"
)

const (
	// PieceSize is the most that is read or written at once.
	PieceSize = 1 << 20
	// window bounds the bytes in flight, which a writer's request may find ahead of it in the disk's queue.
	// A small piece counts as leastWeight.
	window      = 4 * PieceSize
	leastWeight = window / 16
	// A pass that yields rests after each stint.
	stint = 20 * time.Millisecond
	// syncEvery bounds what the copy leaves in the disk's cache for the writer's next fsync to wait for.
	syncEvery = 32 << 20
)

// Buffer holds a piece, and is aligned for direct I/O.
type Buffer [PieceSize]byte

var buffers = sync.Pool{New: func() any {
	const page = 4096
	memory := make([]byte, PieceSize+page)
	return (*Buffer)(memory[-uintptr(unsafe.Pointer(&memory[0]))%page:])
}}

// WithBuffer lends a buffer.
func WithBuffer(use func(*Buffer) error) error {
	buffer := buffers.Get().(*Buffer)
	defer buffers.Put(buffer)
	return use(buffer)
}

// pass is one walk over what has to be copied.
type pass struct {
	*Copy
	ctx            context.Context
	pieces         *errgroup.Group
	room           *semaphore.Weighted
	yields, syncs  bool
	rested         time.Duration
	stintStart     time.Time
	unsynced, cost int64
}

// pass makes the destination's contents Marked, with nothing pending. If it fails, what was pending still is.
func (c *Copy) pass(ctx context.Context, yields, syncs bool) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	start := time.Now()
	p := &pass{Copy: c, room: semaphore.NewWeighted(window), yields: yields, syncs: syncs, stintStart: start}
	p.pieces, p.ctx = errgroup.WithContext(ctx)
	ranges := c.pending
	if c.contents != Marked {
		ranges = []Range{{0, c.size}}
	}
	err := p.walk(ranges)
	if failed := p.pieces.Wait(); failed != nil {
		err = failed
	}
	if err != nil {
		if c.contents == Empty {
			c.contents = Unknown
		}
		return err
	}
	// A short pass is mostly the delay of its first request.
	if p.cost >= window {
		c.rate = float64(time.Since(start)-p.rested) / float64(p.cost)
	}
	c.contents, c.pending = Marked, c.pending[:0]
	return nil
}

func (p *pass) walk(ranges []Range) error {
	p.total = p.done
	for _, r := range ranges {
		err := p.split(r, func(data Range) error {
			p.total += data.Len()
			return p.ctx.Err()
		}, func(Range) error { return nil })
		if err != nil {
			return err
		}
	}
	p.reporter.Progress(p.done, p.total)
	for _, r := range ranges {
		if err := p.split(r, p.data, p.hole); err != nil {
			return err
		}
	}
	return nil
}

// split visits the data and the holes of a range. Reading a short range is quicker than asking about it.
func (p *pass) split(r Range, data, hole func(Range) error) error {
	if r.Len() <= PieceSize {
		return data(r)
	}
	for part, err := range p.source.Allocated(r) {
		if err == nil && part.Start > r.Start {
			err = hole(Range{r.Start, part.Start})
		}
		if err == nil {
			err = data(part)
		}
		if err != nil {
			return err
		}
		r.Start = part.End
	}
	if r.Len() > 0 {
		return hole(r)
	}
	return nil
}

func (p *pass) hole(r Range) error {
	if p.contents == Empty {
		return nil
	}
	return p.begin(Range{}, func() error { return p.destination.Zero(r) })
}

func (p *pass) data(r Range) error {
	for ; r.Len() > 0; r.Start += PieceSize {
		piece := Range{r.Start, min(r.End, r.Start+PieceSize)}
		err := p.begin(piece, func() error {
			return WithBuffer(func(buffer *Buffer) error { return p.copyPiece(buffer[:piece.Len()], piece.Start) })
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// begin starts the work on a piece, once there is room for it.
func (p *pass) begin(piece Range, work func() error) error {
	if err := p.pace(); err != nil {
		return err
	}
	weight := max(piece.Len(), leastWeight)
	if err := p.room.Acquire(p.ctx, weight); err != nil {
		return err
	}
	p.pieces.Go(func() error {
		defer p.room.Release(weight)
		return work()
	})
	p.done += piece.Len()
	p.unsynced += piece.Len()
	p.cost += cost([]Range{piece})
	return nil
}

// pace reports progress, and gives a busy writer its turn at the disk.
func (p *pass) pace() error {
	if time.Since(p.stintStart) < stint {
		return nil
	}
	p.reporter.Progress(p.done, max(p.done, p.total))
	if p.syncs && p.unsynced >= syncEvery {
		p.unsynced = 0
		if err := p.destination.Sync(); err != nil {
			return err
		}
	}
	if p.yields && p.source.Busy() {
		rest := min(time.Since(p.stintStart), time.Second)
		p.rested += rest
		select {
		case <-time.After(rest):
		case <-p.ctx.Done():
		}
	}
	p.stintStart = time.Now()
	return nil
}

func (p *pass) copyPiece(data []byte, offset int64) error {
	if _, err := p.source.ReadAt(data, offset); err != nil {
		return err
	}
	if whole, ok := p.destination.(PieceWriter); ok {
		return whole.WritePiece(data, offset)
	}
	if p.contents == Unknown {
		if same, err := p.destination.Matches(data, offset); same || err != nil {
			return err
		}
	}
	for part, zero := range Runs(data) {
		var err error
		if !zero {
			_, err = p.destination.WriteAt(data[part.Start:part.End], offset+part.Start)
		} else if p.contents != Empty {
			err = p.destination.Zero(Range{offset + part.Start, offset + part.End})
		}
		if err != nil {
			return err
		}
	}
	return nil
}
