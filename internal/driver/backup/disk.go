//go:build linux || darwin

package backup

import (
	"bytes"
	"context"
	"iter"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/kopia/kopia/repo"
	"github.com/kopia/kopia/snapshot"

	"github.com/stowage/stowage/internal/driver/backend"
	"github.com/stowage/stowage/internal/driver/copier"
	"github.com/stowage/stowage/internal/driver/peer"
)

// maxSpool is how much of the last pass waits in memory for the thaw. Beyond it, the writer waits for the repository.
const maxSpool = 32 << 20

// SaveDisk backs up a disk that may be written, as it is at the end. If parent is not nil, the source's mark is that
// backup's instant, and only what changed since is read. After an error the mark is lost.
func (r *Repository) SaveDisk(ctx context.Context, b *Backup, from backend.DiskSource, parent *Backup, report copier.Reporter) error {
	return r.write(ctx, func(ctx context.Context, w repo.RepositoryWriter) (err error) {
		t := newTable(ctx, w, from.Record().Size)
		contents := copier.Empty
		if parent != nil && parent.Chunk == t.chunk {
			contents, t.size, t.parentSize = copier.Marked, parent.Shape.Size, parent.Shape.Size
			if t.inherited, _, err = r.segmentsOf(ctx, *parent); err != nil {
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
