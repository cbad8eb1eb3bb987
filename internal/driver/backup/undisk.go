//go:build linux || darwin

package backup

import (
	"cmp"
	"context"
	"fmt"
	"io"

	"github.com/kopia/kopia/repo/blob"
	"github.com/kopia/kopia/repo/object"
	"golang.org/x/sync/errgroup"

	"github.com/stowage/stowage/internal/driver/copier"
)

const (
	// readers is how many parts of a backup are fetched at once.
	readers = 8
	// batchChunks is how many chunks of an image are sorted by their packs at a time.
	batchChunks = 16 << 10
)

// placed is a chunk and its place in the image.
type placed struct {
	copier.Range
	id object.ID
}

// RestoreDisk writes a backup's image to a disk that reads as zeros, in pieces that suit direct I/O.
func (r *Repository) RestoreDisk(ctx context.Context, b Backup, to io.WriterAt, progress func(bytes int64)) error {
	return r.transfer(ctx, func(ctx context.Context) error {
		group, ctx := errgroup.WithContext(ctx)
		group.SetLimit(readers)
		err := r.byPack(ctx, b, func(chunks []placed) {
			group.Go(func() error { return r.restoreChunks(ctx, chunks, to, progress) })
		})
		return cmp.Or(group.Wait(), err)
	})
}

// byPack visits an image's chunks, but for those of zeros, in lots that lie in one pack. After many backups neighbours in the
// image lie in different packs, and reading ahead for each would fetch many times the image.
func (r *Repository) byPack(ctx context.Context, b Backup, visit func([]placed)) error {
	segments, zero, err := r.segmentsOf(ctx, b)
	if err != nil {
		return err
	}
	var lots [][]placed
	var blank object.ID
	lotOf, count := map[blob.ID]int{}, 0
	for n, segment := range segments {
		if segment != blank {
			chunks, err := r.chunksOf(ctx, b, int64(n)*segmentSize, segment, zero)
			if err != nil {
				return err
			}
			if len(chunks) == 0 {
				blank = segment
			}
			for _, chunk := range chunks {
				content, _, _ := chunk.id.ContentID()
				about, err := r.kopia.ContentInfo(ctx, content)
				if err != nil {
					return readFailure(err)
				}
				i, known := lotOf[about.PackBlobID]
				if !known {
					i, lots = len(lots), append(lots, nil)
					lotOf[about.PackBlobID] = i
				}
				lots[i] = append(lots[i], chunk)
			}
			count += len(chunks)
		}
		if count >= batchChunks || n == len(segments)-1 {
			for _, lot := range lots {
				visit(lot)
			}
			lots, count = nil, 0
			clear(lotOf)
		}
	}
	return nil
}

// chunksOf returns those of a segment that are not zeros.
func (r *Repository) chunksOf(ctx context.Context, b Backup, start int64, segment, zero object.ID) (chunks []placed, _ error) {
	ids, err := getIndex(ctx, r.kopia, segment, b.Chunk, min(segmentSize, b.Shape.Size-start))
	for i, id := range ids {
		if at := start + int64(i)*b.Chunk; id != zero {
			chunks = append(chunks, placed{copier.Range{Start: at, End: min(at+b.Chunk, b.Shape.Size)}, id})
		}
	}
	return chunks, cmp.Or(err, ctx.Err())
}

// restoreChunks takes them in the image's order, and writes neighbours together.
func (r *Repository) restoreChunks(ctx context.Context, chunks []placed, to io.WriterAt, progress func(int64)) error {
	return copier.WithBuffer(func(buffer *copier.Buffer) error {
		var held int64
		for i, chunk := range chunks {
			if err := r.readAll(ctx, chunk.id, buffer[held:held+chunk.Len()]); err != nil {
				return err
			}
			held += chunk.Len()
			if i+1 < len(chunks) && chunks[i+1].Start == chunk.End && held < copier.PieceSize {
				continue
			}
			if _, err := to.WriteAt(buffer[:held], chunk.End-held); err != nil {
				return err
			}
			progress(held)
			held = 0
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
