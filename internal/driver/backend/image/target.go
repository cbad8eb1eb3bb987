//go:build linux

package image

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/driver/copier"
	"github.com/stowage/stowage/internal/driver/store"
)

// roomStep is how much a sparse copy writes between two looks at the pool's free space.
const roomStep = 8 << 20

// target is a draft's image, as the destination of a copy.
type target struct {
	plain
	backend *Backend
	draft   *store.Entry

	// A sparse draft holds the room that it is still expected to need, up to goal bytes on disk.
	mu        sync.Mutex
	goal      int64
	unchecked int64
	release   func()
}

// openTarget keeps what an earlier attempt left, up to size bytes.
func (b *Backend) openTarget(draft *store.Entry, size int64) (*target, error) {
	f, err := store.OpenFile(draft.Image(), os.O_RDWR|os.O_CREATE)
	if err != nil {
		return nil, err
	}
	t := &target{plain: plain{f}, backend: b, draft: draft, release: func() {}}
	left, err := t.size()
	if err == nil && left == 0 {
		err = overwriteInPlace(f)
	} else if err == nil && left > size {
		err = f.Truncate(size)
	}
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	bypassCache(f)
	return t, nil
}

func (t *target) Close() error {
	t.release()
	return t.File.Close()
}

// expect holds room for a copy of so much data, or fails before any is written.
func (t *target) expect(data int64) error {
	t.goal = data
	return t.checkRoom(roomStep)
}

func (t *target) checkRoom(writing int64) error {
	if reserved(t.draft) {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.unchecked += writing; t.unchecked < roomStep {
		return nil
	}
	var st unix.Stat_t
	if err := unix.Fstat(int(t.Fd()), &st); err != nil {
		return os.NewSyscallError("stat", err)
	}
	t.release()
	release, err := t.backend.store.Hold(max(block, t.goal-st.Blocks*512))
	if err == nil {
		t.release, t.unchecked = release, 0
	}
	return err
}

func (t *target) WriteAt(data []byte, offset int64) (int, error) {
	if err := t.checkRoom(int64(len(data))); err != nil {
		return 0, err
	}
	return t.File.WriteAt(data, offset)
}

// Zero frees the space of a sparse draft, and keeps that of a reserved one.
func (t *target) Zero(r copier.Range) error {
	mode := uint32(unix.FALLOC_FL_PUNCH_HOLE)
	if reserved(t.draft) {
		mode = unix.FALLOC_FL_ZERO_RANGE
	}
	// Only what holds data needs it, and xfs wants free space to zero a range that is reserved already.
	for part, err := range t.Allocated(r) {
		if err == nil {
			err = unix.Fallocate(int(t.Fd()), mode|unix.FALLOC_FL_KEEP_SIZE, part.Start, part.Len())
		}
		if errors.Is(err, unix.EOPNOTSUPP) {
			err = t.writeZeros(part)
		}
		if err != nil {
			return fmt.Errorf("zero part of %s: %w", t.Name(), err)
		}
	}
	return nil
}

func (t *target) writeZeros(r copier.Range) error {
	return copier.WithBuffer(func(buffer *copier.Buffer) (err error) {
		clear(buffer[:])
		for ; r.Len() > 0 && err == nil; r.Start += copier.PieceSize {
			_, err = t.WriteAt(buffer[:min(r.Len(), copier.PieceSize)], r.Start)
		}
		return err
	})
}

func (t *target) Matches(data []byte, offset int64) (same bool, err error) {
	err = copier.WithBuffer(func(buffer *copier.Buffer) error {
		_, err := t.ReadAt(buffer[:len(data)], offset)
		same = err == nil && bytes.Equal(buffer[:len(data)], data)
		return err
	})
	return same, err
}

func (t *target) Extend(size int64) error {
	t.draft.Size = max(t.draft.Size, size)
	return t.backend.extend(t.File, t.draft.Size, !reserved(t.draft))
}
