//go:build linux || darwin

package backup

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/kopia/kopia/repo"
	"github.com/kopia/kopia/repo/object"
	"golang.org/x/sync/semaphore"

	"github.com/stowage/stowage/internal/driver/copier"
)

// An image is one kopia object: an index of segments, each of which is an index of chunks. So a backup reads and writes
// only the indexes of the segments that changed, and all segments of zeros are the same object.
const (
	imageName   = "disk.img"
	segmentSize = 64 << 20
	leastChunk  = 32 << 10
	mostChunks  = 1 << 20
)

// chunkFor keeps chunks small, since a write of one page costs a whole chunk, but not so many that their index grows large.
func chunkFor(size int64) int64 {
	chunk := int64(leastChunk)
	for chunk < copier.PieceSize && size/chunk > mostChunks {
		chunk *= 2
	}
	return chunk
}

// index is kopia's list of the parts of an object.
type index struct {
	Stream  string                       `json:"stream"`
	Entries []object.IndirectObjectEntry `json:"entries"`
}

func pieces(length, each int64) int64 { return (length + each - 1) / each }

// putIndex joins parts of equal size, but for the last, into an object of this length.
func putIndex(ctx context.Context, w repo.RepositoryWriter, parts []object.ID, each, length int64) (object.ID, error) {
	x := index{Stream: "kopia:indirect"}
	for i, part := range parts {
		start := int64(i) * each
		x.Entries = append(x.Entries, object.IndirectObjectEntry{Start: start, Length: min(each, length-start), Object: part})
	}
	id, err := putJSON(ctx, w, indexObject, x)
	if err != nil {
		return id, err
	}
	return object.ParseID("I" + id.String())
}

// getIndex undoes putIndex.
func getIndex(ctx context.Context, from repo.Repository, id object.ID, each, length int64) ([]object.ID, error) {
	inner, _ := id.IndexObjectID()
	x, err := getJSON[index](ctx, from, inner)
	if err != nil {
		return nil, err
	}
	var parts []object.ID
	for i, e := range x.Entries {
		if e.Start == int64(i)*each && e.Length == min(each, length-e.Start) {
			parts = append(parts, e.Object)
		}
	}
	if len(parts) != len(x.Entries) || int64(len(parts)) != pieces(length, each) {
		return nil, readFailure(fmt.Errorf("the index %s does not cover the image", id))
	}
	return parts, nil
}

// segmentsOf returns the segments of a backup's image, and the object that stands for a chunk of zeros.
func (r *Repository) segmentsOf(ctx context.Context, b Backup) (segments []object.ID, zero object.ID, _ error) {
	root, err := r.root(ctx, b)
	if err != nil {
		return nil, zero, err
	}
	l, err := readListing(ctx, r.kopia, root.ObjectID)
	if err != nil {
		return nil, zero, err
	}
	if zero, err = object.ParseID(l.Zero); err != nil || len(l.Entries) != 1 || l.Entries[0].Name != imageName {
		return nil, zero, readFailure(errors.New("it holds no image"))
	}
	segments, err = getIndex(ctx, r.kopia, l.Entries[0].ObjectID, segmentSize, b.Shape.Size)
	return segments, zero, err
}

// table is an image that is being backed up. It starts as zeros or as its parent, and takes whole chunks.
type table struct {
	ctx   context.Context
	w     repo.RepositoryWriter
	chunk int64
	flush flusher
	// slots bounds the pieces that are stored at once.
	slots *semaphore.Weighted

	// inherited are the segments of the parent, which was so long.
	inherited  []object.ID
	parentSize int64

	mu   sync.Mutex
	size int64
	// changed has the chunks of each segment that was written to. A chunk of zeros has no ID.
	changed map[int64][]object.ID
}

// newTable returns an empty one, with the chunks that suit a volume of this size.
func newTable(ctx context.Context, w repo.RepositoryWriter, size int64) *table {
	return &table{
		ctx: ctx, w: w, chunk: chunkFor(size), flush: flusher{w: w},
		slots: semaphore.NewWeighted(writers), changed: map[int64][]object.ID{},
	}
}

// chunks returns those of a segment, for a change. The caller holds mu.
func (t *table) chunks(segment int64) ([]object.ID, error) {
	if chunks := t.changed[segment]; chunks != nil {
		return chunks, nil
	}
	chunks := make([]object.ID, segmentSize/t.chunk)
	if segment < int64(len(t.inherited)) {
		old, err := getIndex(t.ctx, t.w, t.inherited[segment], t.chunk, min(segmentSize, t.parentSize-segment*segmentSize))
		if err != nil {
			return nil, err
		}
		copy(chunks, old)
	}
	t.changed[segment] = chunks
	return chunks, nil
}

func (t *table) set(offset int64, id object.ID) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	segment := offset / segmentSize
	if id == object.EmptyID && t.changed[segment] == nil && segment >= int64(len(t.inherited)) {
		return nil
	}
	chunks, err := t.chunks(segment)
	if err == nil {
		chunks[offset%segmentSize/t.chunk] = id
	}
	return err
}

var zeros [copier.PieceSize]byte

// store takes whole chunks, of which only the image's last may be short.
func (t *table) store(data []byte, offset int64) error {
	if err := t.slots.Acquire(t.ctx, 1); err != nil {
		return err
	}
	defer t.slots.Release(1)
	for chunk := range slices.Chunk(data, int(t.chunk)) {
		var id object.ID
		var err error
		if !bytes.Equal(chunk, zeros[:len(chunk)]) {
			id, err = put(t.ctx, t.w, dataObject, bytes.NewReader(chunk))
		}
		if err == nil {
			err = t.set(offset, id)
		}
		if err != nil {
			return err
		}
		offset += t.chunk
	}
	return t.flush.wrote(t.ctx, int64(len(data)))
}

func (t *table) clear(r copier.Range) error {
	for at := r.Start; at < r.End; at += t.chunk {
		if err := t.set(at, object.EmptyID); err != nil {
			return err
		}
	}
	return nil
}

// seal writes the indexes, and returns the image and the object that stands for a whole chunk of zeros.
func (t *table) seal() (image, zero object.ID, err error) {
	if zero, err = put(t.ctx, t.w, dataObject, bytes.NewReader(zeros[:t.chunk])); err != nil {
		return image, zero, err
	}
	segments := make([]object.ID, pieces(t.size, segmentSize))
	var blank object.ID
	for n := range int64(len(segments)) {
		length, inherited := min(segmentSize, t.size-n*segmentSize), n < int64(len(t.inherited))
		switch untouched := t.changed[n] == nil; {
		case untouched && inherited && length == min(segmentSize, t.parentSize-n*segmentSize):
			segments[n] = t.inherited[n]
		case untouched && !inherited && length == segmentSize && blank != object.EmptyID:
			segments[n] = blank
		default:
			if segments[n], err = t.sealSegment(n, length, zero); err != nil {
				return image, zero, err
			}
			if untouched && !inherited {
				blank = segments[n]
			}
		}
	}
	image, err = putIndex(t.ctx, t.w, segments, segmentSize, t.size)
	return image, zero, err
}

func (t *table) sealSegment(n, length int64, zero object.ID) (object.ID, error) {
	chunks, err := t.chunks(n)
	if err != nil {
		return object.EmptyID, err
	}
	delete(t.changed, n)
	chunks = chunks[:pieces(length, t.chunk)]
	if last := len(chunks) - 1; chunks[last] == object.EmptyID && length%t.chunk != 0 {
		if chunks[last], err = put(t.ctx, t.w, dataObject, bytes.NewReader(zeros[:length%t.chunk])); err != nil {
			return object.EmptyID, err
		}
	}
	for i := range chunks {
		chunks[i] = cmp.Or(chunks[i], zero)
	}
	return putIndex(t.ctx, t.w, chunks, t.chunk, length)
}
