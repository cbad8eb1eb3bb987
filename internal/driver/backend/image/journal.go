//go:build linux

package image

import (
	"bytes"
	"errors"
	"io/fs"
	"iter"
	"math"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/google/renameio/v2"

	"github.com/stowage/stowage/internal/driver/copier"
	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/host/remove"
)

// journal keeps a copy whole while it is brought up to date. Writes go to a sparse file beside it, at the same offsets.
// Apply records which blocks those are, and only then writes them to the copy. So after a crash there is either no such
// record and the copy is untouched, or there is one and the work can be repeated.
type journal struct {
	base *target

	mu sync.Mutex
	// aside is nil until the first write.
	aside *target
	// written has a bit for each block, lowest first. It is also the format of the record, under a name that gives its version.
	written []byte
}

func (j *journal) dir() string    { return filepath.Join(j.base.draft.Dir, "refresh") }
func (j *journal) record() string { return filepath.Join(j.dir(), "blocks.v1") }

func (j *journal) openAside() (err error) {
	if err := os.MkdirAll(j.dir(), 0o700); err != nil {
		return err
	}
	j.aside, err = j.base.backend.openTarget(&store.Entry{Kind: store.Snapshot, Dir: j.dir()}, math.MaxInt64)
	return err
}

// mark notes that a range is in the file aside, and returns that.
func (j *journal) mark(r copier.Range) (*target, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.aside == nil {
		if err := j.openAside(); err != nil {
			return nil, err
		}
	}
	if r.End > j.aside.draft.Size {
		if err := j.aside.Extend(j.base.draft.Size); err != nil {
			return nil, err
		}
	}
	if more := int(r.End/block/8) + 1 - len(j.written); more > 0 {
		j.written = append(j.written, make([]byte, more)...)
	}
	for n := r.Start / block; n < r.End/block; n++ {
		j.written[n/8] |= 1 << (n % 8)
	}
	return j.aside, nil
}

// marked yields the parts of a range that are in the file aside, in pieces. The caller holds mu.
func (j *journal) marked(within copier.Range) iter.Seq[copier.Range] {
	has := func(at int64) bool { return j.written[at/block/8]&(1<<(at/block%8)) != 0 }
	end := min(within.End, int64(len(j.written))*8*block)
	return func(yield func(copier.Range) bool) {
		for at := within.Start; at < end; at += block {
			if !has(at) {
				continue
			}
			start := at
			for at+block < end && at+block-start < copier.PieceSize && has(at+block) {
				at += block
			}
			if !yield(copier.Range{Start: start, End: at + block}) {
				return
			}
		}
	}
}

func (j *journal) WriteAt(data []byte, offset int64) (int, error) {
	aside, err := j.mark(copier.Range{Start: offset, End: offset + int64(len(data))})
	if err != nil {
		return 0, err
	}
	return aside.WriteAt(data, offset)
}

func (j *journal) Zero(r copier.Range) error {
	for part, err := range j.base.Allocated(r) {
		if err == nil {
			_, err = j.mark(part)
		}
		if err != nil {
			return err
		}
	}
	j.mu.Lock()
	aside := j.aside
	j.mu.Unlock()
	if aside == nil {
		return nil
	}
	return aside.Zero(r)
}

func (j *journal) ReadAt(data []byte, offset int64) (int, error) {
	whole := copier.Range{Start: offset, End: offset + int64(len(data))}
	j.mu.Lock()
	aside, parts := j.aside, slices.Collect(j.marked(whole))
	j.mu.Unlock()
	if len(parts) != 1 || parts[0] != whole {
		if _, err := j.base.ReadAt(data, offset); err != nil {
			return 0, err
		}
	}
	for _, part := range parts {
		if _, err := aside.ReadAt(data[part.Start-offset:part.End-offset], part.Start); err != nil {
			return 0, err
		}
	}
	return len(data), nil
}

// Extend adds only zeros, which leave the copy whole.
func (j *journal) Extend(size int64) error { return j.base.Extend(size) }

func (j *journal) Sync() error {
	if j.aside == nil {
		return nil
	}
	return j.aside.Sync()
}

func (j *journal) Apply() error {
	if j.aside == nil {
		return nil
	}
	if err := errors.Join(j.aside.Sync(), store.Sync(j.dir()), store.Sync(j.base.draft.Dir)); err != nil {
		return err
	}
	if err := renameio.WriteFile(j.record(), j.written, 0o600, renameio.WithTempDir(j.dir())); err != nil {
		return err
	}
	if err := store.Sync(j.dir()); err != nil {
		return err
	}
	return j.replay()
}

// recover finishes an Apply that was interrupted, and drops the writes that none had taken.
func (j *journal) recover() (err error) {
	j.written, err = os.ReadFile(j.record())
	if errors.Is(err, fs.ErrNotExist) {
		return remove.Tree(j.dir())
	}
	if err == nil {
		err = j.openAside()
	}
	if err == nil {
		err = j.replay()
	}
	return errors.Join(err, j.closeAside())
}

func (j *journal) replay() error {
	err := copier.WithBuffer(func(buffer *copier.Buffer) error {
		for part := range j.marked(copier.Range{End: math.MaxInt64}) {
			data := buffer[:part.Len()]
			_, err := j.aside.ReadAt(data, part.Start)
			switch {
			case err != nil:
			case bytes.Count(data, []byte{0}) == len(data):
				err = j.base.Zero(part)
			default:
				_, err = j.base.WriteAt(data, part.Start)
			}
			if err != nil {
				return err
			}
		}
		return j.base.Sync()
	})
	if err != nil {
		return err
	}
	// The record must be gone for good before the data that it names.
	if err := os.Remove(j.record()); err != nil {
		return err
	}
	if err := errors.Join(store.Sync(j.dir()), j.closeAside()); err != nil {
		return err
	}
	return remove.Tree(j.dir())
}

func (j *journal) closeAside() error {
	aside := j.aside
	j.aside, j.written = nil, nil
	if aside == nil {
		return nil
	}
	return aside.Close()
}

func (j *journal) Close() error { return errors.Join(j.closeAside(), j.base.Close()) }
