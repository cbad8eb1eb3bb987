//go:build linux

package backup

import (
	"bytes"
	"context"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/kopia/kopia/fs"
	"github.com/kopia/kopia/repo"
	"github.com/kopia/kopia/repo/blob"
	"github.com/kopia/kopia/snapshot"
	"github.com/kopia/kopia/snapshot/snapshotfs"

	"github.com/stowage/stowage/internal/driver/peer"
	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/testkit/must"
)

// saveScattered backs up an image whose chunks are dealt at random to so many packs, as that many backups would leave them.
func saveScattered(t *testing.T, r *Repository, image []byte, packs int) Backup {
	size, random := int64(len(image)), rand.New(rand.NewPCG(1, 2))
	b := Backup{ID: "image", Namespace: "shop", Claim: "data", Chunk: leastChunk}
	b.Shape = peer.Shape{Backend: store.ImageBackend, Size: size, Block: true}
	offsets := make([][]int64, packs)
	for at := int64(0); at < size; at += b.Chunk {
		n := random.IntN(packs)
		offsets[n] = append(offsets[n], at)
	}
	must.Do(t, r.write(t.Context(), func(ctx context.Context, w repo.RepositoryWriter) error {
		table := newTable(ctx, w, size)
		table.size = size
		for _, pack := range offsets {
			for _, at := range pack {
				must.Do(t, table.store(image[at:min(at+b.Chunk, size)], at))
			}
			must.Do(t, w.Flush(ctx))
		}
		return r.publish(ctx, w, &b, must.Get(table.directory(b.Time))(t), nil)
	}))
	return b
}

// metered counts the bytes that are read from a storage.
type metered struct {
	blob.Storage
	read *atomic.Int64
}

func (m metered) GetBlob(ctx context.Context, id blob.ID, offset, length int64, into blob.OutputBuffer) error {
	m.read.Add(length)
	return m.Storage.GetBlob(ctx, id, offset, length, into)
}

func TestAnImageThatManyBackupsWroteIsFetchedAboutOnce(t *testing.T) {
	t.Parallel()
	r, image, read := opened(t, t.TempDir(), nil), noise(20<<20+512, 1), new(atomic.Int64)
	r.storage.Storage = metered{r.storage.Storage, read}
	clear(image[1<<20 : 3<<20])
	b := saveScattered(t, r, image, 2*windows)
	read.Store(0)

	file := must.Get(os.Create(filepath.Join(t.TempDir(), imageName)))(t)
	must.Do(t, r.RestoreDisk(t.Context(), b, file, func(int64) {}))
	must.Do(t, file.Close())
	if !bytes.Equal(must.Get(os.ReadFile(file.Name()))(t), image) {
		t.Error("the restored image differs")
	}
	if read.Load() > 2*b.Shape.Size {
		t.Errorf("it fetched %d bytes for an image of %d", read.Load(), b.Shape.Size)
	}
}

// This is how the kopia program finds and reads a file, with none of our own reading code.
func TestKopiasOwnReaderGetsTheDataOut(t *testing.T) {
	t.Parallel()
	r, dir, data := opened(t, t.TempDir(), nil), t.TempDir(), noise(3<<20+512, 1)
	clear(data[1<<20 : 2<<20])
	must.Do(t, os.Mkdir(dir+"/sub", 0o700))
	must.Do(t, os.WriteFile(dir+"/sub/file", data, 0o600))
	saveTree(t, r, "tree", dir, nil)
	saveScattered(t, r, data, 2)

	for source, path := range map[string][]string{"shop@stowage:/data": {imageName}, "-@stowage:/data": {"sub", "file"}} {
		found := must.Get(snapshot.ListSnapshots(t.Context(), r.kopia, must.Get(snapshot.ParseSourceInfo(source, "", ""))(t)))(t)
		if len(found) != 1 {
			t.Fatalf("%s has %d snapshots", source, len(found))
		}
		entry := must.Get(snapshotfs.GetNestedEntry(t.Context(), must.Get(snapshotfs.SnapshotRoot(r.kopia, found[0]))(t), path))(t)
		reader := must.Get(entry.(fs.File).Open(t.Context()))(t)
		var got bytes.Buffer
		must.Get(got.ReadFrom(reader))(t)
		must.Do(t, reader.Close())
		if !bytes.Equal(got.Bytes(), data) {
			t.Errorf("%s gives other data", source)
		}
	}
}
