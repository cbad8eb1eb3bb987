//go:build linux || darwin

package backup

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/kopia/kopia/repo/blob"
	"github.com/kopia/kopia/repo/content"
	"k8s.io/utils/lru"
)

const (
	// Kopia sets no time limits. These leave a slow link time for a pack of 20 MB.
	readTimeout  = 2 * time.Minute
	writeTimeout = 10 * time.Minute

	// A chunk is too small to be worth a request, and its neighbours in its pack are read next.
	windowSize = 1 << 20
	windows    = 32
)

// storage is a bucket or directory with time limits, named errors and read-ahead.
type storage struct {
	blob.Storage
	// recent holds a function that gives the bytes of each window, and lengths the length of each pack. Packs never change.
	mu              sync.Mutex
	recent, lengths *lru.Cache
}

func newStorage(base blob.Storage) *storage {
	return &storage{Storage: base, recent: lru.New(windows), lengths: lru.New(4096)}
}

// buffer is a blob.OutputBuffer.
type buffer struct{ bytes.Buffer }

func (b *buffer) Length() int { return b.Len() }

func (s *storage) GetBlob(ctx context.Context, id blob.ID, offset, length int64, into blob.OutputBuffer) error {
	if length <= 0 || length >= windowSize || !slices.Contains(content.PackBlobIDPrefixes, id[:1]) {
		return s.get(ctx, id, offset, length, into)
	}
	into.Reset()
	for end := offset + length; offset < end; {
		start := offset - offset%windowSize
		data, err := s.window(ctx, windowKey{id, start})
		if err != nil {
			return err
		}
		if offset >= start+int64(len(data)) {
			return blob.ErrInvalidRange
		}
		n, err := into.Write(data[offset-start : min(int64(len(data)), end-start)])
		if err != nil {
			return err
		}
		offset += int64(n)
	}
	return nil
}

func (s *storage) get(ctx context.Context, id blob.ID, offset, length int64, into blob.OutputBuffer) error {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	return storageFailure(s.Storage.GetBlob(ctx, id, offset, length, into))
}

type windowKey struct {
	pack  blob.ID
	start int64
}

func (s *storage) window(ctx context.Context, key windowKey) ([]byte, error) {
	s.mu.Lock()
	read, known := s.recent.Get(key)
	if !known {
		// Others may wait for it, so it must not end with the one who asked first.
		read = sync.OnceValues(func() ([]byte, error) { return s.readWindow(context.WithoutCancel(ctx), key) })
		s.recent.Add(key, read)
	}
	s.mu.Unlock()
	data, err := read.(func() ([]byte, error))()
	if err != nil {
		s.recent.Remove(key)
	}
	return data, err
}

func (s *storage) readWindow(ctx context.Context, key windowKey) ([]byte, error) {
	length, known := s.lengths.Get(key.pack)
	if !known {
		about, err := s.GetMetadata(ctx, key.pack)
		if err != nil {
			return nil, err
		}
		length = about.Length
		s.lengths.Add(key.pack, length)
	}
	size := min(windowSize, length.(int64)-key.start)
	if size <= 0 {
		return nil, blob.ErrInvalidRange
	}
	var data buffer
	data.Grow(int(size))
	err := s.get(ctx, key.pack, key.start, size, &data)
	return data.Bytes(), err
}

// forget drops what was read ahead, which frees its memory, and lets a repaired pack be seen.
func (s *storage) forget() {
	s.recent.Clear()
	s.lengths.Clear()
}

func (s *storage) GetMetadata(ctx context.Context, id blob.ID) (blob.Metadata, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	about, err := s.Storage.GetMetadata(ctx, id)
	return about, storageFailure(err)
}

func (s *storage) ListBlobs(ctx context.Context, prefix blob.ID, visit func(blob.Metadata) error) error {
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	var own error
	err := s.Storage.ListBlobs(ctx, prefix, func(about blob.Metadata) error {
		own = visit(about)
		return own
	})
	return cmp.Or(own, storageFailure(err))
}

func (s *storage) PutBlob(ctx context.Context, id blob.ID, data blob.Bytes, options blob.PutOptions) error {
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	return storageFailure(s.Storage.PutBlob(ctx, id, data, options))
}

func (s *storage) DeleteBlob(ctx context.Context, id blob.ID) error {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	return storageFailure(s.Storage.DeleteBlob(ctx, id))
}

// Kopia opens a storage by what its configuration file says. To keep the keys out of that file, it names only
// a storage that this process has opened already.
const lentType = "stowage"

type loan struct {
	Token string `json:"token"`
}

var lent sync.Map

func init() {
	blob.AddSupportedStorage(lentType, loan{}, func(_ context.Context, l *loan, _ bool) (blob.Storage, error) {
		s, ok := lent.LoadAndDelete(l.Token)
		if !ok {
			return nil, errors.New("the storage is not open")
		}
		return s.(*storage), nil
	})
}
