//go:build linux || darwin

package backup

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"iter"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/kopia/kopia/repo"
	"github.com/kopia/kopia/repo/object"
	"github.com/kopia/kopia/snapshot"
	"golang.org/x/sync/errgroup"

	"github.com/stowage/stowage/internal/driver/backend"
	"github.com/stowage/stowage/internal/driver/copier"
	"github.com/stowage/stowage/internal/driver/peer"
)

// maxSpool is how much of the last pass waits in memory for the thaw. Beyond it, the writer waits for the repository.
const maxSpool = 64 << 20

// SaveDisk backs up a disk that may be written, as it is at the end. If parent is not nil, the source's mark is that
// backup's instant, and only what changed since is read. After an error the mark is lost.
func (r *Repository) SaveDisk(ctx context.Context, b *Backup, from backend.DiskSource, parent *Backup, report copier.Reporter) error {
	return r.write(ctx, func(ctx context.Context, w repo.RepositoryWriter) (err error) {
		t := &table{ctx: ctx, w: w, chunk: chunkFor(from.Record().Size), flush: flusher{w: w}, changed: map[int64][]object.ID{}}
		contents := copier.Empty
		if parent != nil && parent.Chunk == t.chunk {
			contents, t.size, t.parentSize = copier.Marked, parent.Shape.Size, parent.Shape.Size
			if t.inherited, err = r.segmentsOf(ctx, *parent); err != nil {
				return err
			}
		}
		u := &upload{Source: from, table: t}
		instant, err := copier.New(u, u, contents, report).Finish(ctx)
		if err != nil {
			return err
		}
		b.Time, b.Chunk, b.Shape = instant.UTC(), t.chunk, peer.ShapeOf(from.Record())
		b.Shape.Size, b.Bytes = t.size, 0
		for part, err := range from.Allocated(copier.Range{End: t.size}) {
			if err != nil {
				return err
			}
			b.Bytes += part.Len()
		}
		root, err := t.directory(b.Time)
		if err != nil {
			return err
		}
		return r.publish(ctx, w, b, root, parent)
	})
}

// directory returns one that holds the image.
func (t *table) directory(instant time.Time) (*snapshot.DirEntry, error) {
	image, zero, err := t.seal()
	if err != nil {
		return nil, err
	}
	l := listing{Zero: zero.String()}
	l.add(&snapshot.DirEntry{
		Name: imageName, Type: snapshot.EntryTypeFile, Permissions: 0o600, FileSize: t.size, ModTime: timestamp(instant), ObjectID: image,
	}, extra{})
	root := &snapshot.DirEntry{Name: ".", Permissions: 0o700, ModTime: timestamp(instant)}
	return root, l.save(t.ctx, t.w, root)
}

// upload is both ends of a copy to a table. As a source it widens every range to whole chunks.
type upload struct {
	copier.Source
	*table

	spoolMu sync.Mutex
	// spool holds the chunks that were read under a hold, by offset. It is nil at other times.
	spool map[int64][]byte
}

func (u *upload) widen(r copier.Range, limit int64) copier.Range {
	return copier.Range{Start: r.Start - r.Start%u.chunk, End: min(limit, pieces(r.End, u.chunk)*u.chunk)}
}

func (u *upload) Changes() (copier.Changes, error) {
	changes, err := u.Source.Changes()
	if changes.Size > u.size && u.size%u.chunk != 0 {
		// The short chunk at the old end has become longer.
		changes.Ranges = append(changes.Ranges, copier.Range{Start: u.size - 1, End: u.size})
	}
	for i, r := range changes.Ranges {
		changes.Ranges[i] = u.widen(r, changes.Size)
	}
	return changes, err
}

func (u *upload) Allocated(within copier.Range) iter.Seq2[copier.Range, error] {
	return func(yield func(copier.Range, error) bool) {
		done := within.Start
		for part, err := range u.Source.Allocated(within) {
			part = u.widen(part, within.End)
			part.Start = max(part.Start, done)
			if (err != nil || part.Len() > 0) && !yield(part, err) {
				return
			}
			done = max(done, part.End)
		}
	}
}

// Hold keeps what is read meanwhile in memory, so that a frozen application does not wait for the network.
func (u *upload) Hold(ctx context.Context) (func() error, error) {
	release, err := u.Source.Hold(ctx)
	if err != nil {
		return nil, err
	}
	u.spool = map[int64][]byte{}
	return func() error {
		spool := u.spool
		u.spool = nil
		if err := release(); err != nil {
			return err
		}
		for _, offset := range slices.Sorted(maps.Keys(spool)) {
			if err := u.store(spool[offset], offset); err != nil {
				return err
			}
		}
		return nil
	}, nil
}

// WritePiece implements copier.PieceWriter.
func (u *upload) WritePiece(data []byte, offset int64) error {
	if u.spool == nil {
		return u.store(data, offset)
	}
	for chunk := range slices.Chunk(data, int(u.chunk)) {
		if !u.keep(chunk, offset) {
			if err := u.store(chunk, offset); err != nil {
				return err
			}
		}
		offset += u.chunk
	}
	return nil
}

func (u *upload) keep(chunk []byte, offset int64) bool {
	u.spoolMu.Lock()
	defer u.spoolMu.Unlock()
	if u.spool[offset] == nil && int64(len(u.spool))*u.chunk >= maxSpool {
		return false
	}
	u.spool[offset] = bytes.Clone(chunk)
	return true
}

func (u *upload) Zero(r copier.Range) error {
	u.spoolMu.Lock()
	maps.DeleteFunc(u.spool, func(offset int64, _ []byte) bool { return r.Start <= offset && offset < r.End })
	u.spoolMu.Unlock()
	return u.clear(r)
}

func (u *upload) WriteAt(data []byte, offset int64) (int, error) {
	return len(data), u.WritePiece(data, offset)
}

// Matches leaves it to the repository, which stores no chunk twice.
func (*upload) Matches([]byte, int64) (bool, error) { return false, nil }

func (u *upload) Extend(size int64) error {
	u.size = max(u.size, size)
	return nil
}

// Sync has nothing to do, since nothing counts until the backup is published.
func (*upload) Sync() error { return nil }

// readers is how many parts of a backup are fetched at once.
const readers = 8

// RestoreDisk writes a backup's image to a disk that reads as zeros, in pieces that suit direct I/O.
func (r *Repository) RestoreDisk(ctx context.Context, b Backup, to io.WriterAt, progress func(bytes int64)) error {
	defer r.storage.forget()
	segments, err := r.segmentsOf(ctx, b)
	if err != nil {
		return err
	}
	zero, err := r.zeroOf(ctx, b)
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(readers)
	var blank object.ID
	for n, segment := range segments {
		if segment == blank {
			continue
		}
		offset := int64(n) * segmentSize
		chunks, err := getIndex(ctx, r.kopia, segment, b.Chunk, min(segmentSize, b.Shape.Size-offset))
		if err != nil {
			return cmp.Or(group.Wait(), err)
		}
		filled := false
		for piece := range slices.Chunk(chunks, int(copier.PieceSize/b.Chunk)) {
			span := copier.Range{Start: offset, End: min(offset+copier.PieceSize, b.Shape.Size)}
			offset = span.End
			if slices.ContainsFunc(piece, func(id object.ID) bool { return id != zero }) {
				filled = true
				group.Go(func() error { return r.restorePiece(ctx, to, span, piece, zero, b.Chunk, progress) })
			}
		}
		if !filled {
			blank = segment
		}
	}
	return group.Wait()
}

func (r *Repository) zeroOf(ctx context.Context, b Backup) (object.ID, error) {
	root, err := r.root(ctx, b)
	if err != nil {
		return object.EmptyID, err
	}
	l, err := readListing(ctx, r.kopia, root.ObjectID)
	if err != nil {
		return object.EmptyID, err
	}
	zero, err := object.ParseID(l.Zero)
	return zero, readFailure(err)
}

func (r *Repository) restorePiece(
	ctx context.Context, to io.WriterAt, span copier.Range, chunks []object.ID, zero object.ID, size int64, progress func(int64),
) error {
	return copier.WithBuffer(func(buffer *copier.Buffer) error {
		var run int64
		for i, id := range append(slices.Clip(chunks), zero) {
			at := min(int64(i)*size, span.Len())
			if id != zero {
				if err := r.readAll(ctx, id, buffer[at:min(at+size, span.Len())]); err != nil {
					return err
				}
				continue
			}
			if run < at {
				if _, err := to.WriteAt(buffer[run:at], span.Start+run); err != nil {
					return err
				}
				progress(at - run)
			}
			run = at + size
		}
		return nil
	})
}

// readAll reads an object of exactly this length.
func (r *Repository) readAll(ctx context.Context, id object.ID, into []byte) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	reader, err := r.kopia.OpenObject(ctx, id)
	if err != nil {
		return readFailure(err)
	}
	defer func() { _ = reader.Close() }()
	if reader.Length() != int64(len(into)) {
		return readFailure(fmt.Errorf("the object %s has %d bytes, not %d", id, reader.Length(), len(into)))
	}
	_, err = io.ReadFull(reader, into)
	return readFailure(err)
}
