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
	"time"

	"github.com/kopia/kopia/repo/blob"
	"github.com/kopia/kopia/repo/content"
	"github.com/kopia/kopia/repo/format"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/utils/lru"
)

const (
	// Kopia sets no time limits. These leave a slow link time for a pack.
	readTimeout  = 2 * time.Minute
	writeTimeout = 10 * time.Minute
	// longestSilence outlasts kopia's retries of a request that is refused, so that a refusal keeps its own message.
	longestSilence = 20 * time.Second

	// A chunk is too small to be worth a request, and its neighbours in its pack are read next.
	windowSize = 1 << 20
	windows    = 24
)

// storage is a bucket or directory with time limits, named errors and read-ahead.
type storage struct {
	blob.Storage
	// recent holds the last windows, and lengths the length of each pack. Packs never change.
	mu              sync.Mutex
	recent, lengths *lru.Cache
	// silence is how long it may go without an answer.
	silence time.Duration
}

func newStorage(base blob.Storage) *storage {
	return &storage{Storage: base, recent: lru.New(windows), lengths: lru.New(4096), silence: longestSilence}
}

// whileUp ends work if the storage stops answering. Left alone, kopia retries each request for a minute, and some for ever.
func (s *storage) whileUp(ctx context.Context, work func(context.Context) error) error {
	silent := fmt.Errorf("%w (it has not answered for %v)", ErrUnreachable, s.silence)
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	go func() {
		_ = wait.PollUntilContextCancel(ctx, s.silence/5, false, func(ctx context.Context) (bool, error) {
			defer time.AfterFunc(s.silence, func() { stop(silent) }).Stop()
			// Even a refusal is an answer.
			_, _ = s.Storage.GetMetadata(ctx, format.KopiaRepositoryBlobID)
			return false, nil
		})
	}()
	err := work(ctx)
	if err != nil && errors.Is(context.Cause(ctx), ErrUnreachable) {
		return silent
	}
	return err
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

// window is a part of a pack. Its other fields are set once ready is closed.
type window struct {
	ready chan struct{}
	data  []byte
	err   error
}

func (s *storage) window(ctx context.Context, key windowKey) ([]byte, error) {
	s.mu.Lock()
	found, _ := s.recent.Get(key)
	w, known := found.(*window)
	if !known {
		w = &window{ready: make(chan struct{})}
		s.recent.Add(key, w)
		// Others may wait for it, so it must not end with the one who asked first.
		go func() {
			defer close(w.ready)
			if w.data, w.err = s.readWindow(context.WithoutCancel(ctx), key); w.err != nil {
				s.recent.Remove(key)
			}
		}()
	}
	s.mu.Unlock()
	select {
	case <-w.ready:
		return w.data, w.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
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
