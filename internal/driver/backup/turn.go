//go:build linux || darwin

package backup

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/kopia/kopia/repo/blob"
)

// turnPrefix begins the names of flags. Kopia gives no meaning to objects that begin with z.
const turnPrefix = "zturn-"

var errTaken = errors.New("another process has the turn")

// inTurn runs work unless another process is at the same. It raises a flag and then looks for others, so of two at least
// one gives way. A flag lapses unless it is renewed, by the storage's own clock, so a killed process leaves nothing to clear.
func (r *Repository) inTurn(ctx context.Context, purpose string, lapse time.Duration, work func(context.Context) error) (err error) {
	prefix := blob.ID(turnPrefix + purpose + "-")
	mine := prefix + blob.ID(strings.ToLower(rand.Text()))
	raise := func(ctx context.Context) error { return r.storage.PutBlob(ctx, mine, flag{}, blob.PutOptions{}) }
	if err := raise(ctx); err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, r.lower(ctx, mine)) }()
	if err := r.alone(ctx, prefix, mine, lapse); err != nil {
		return err
	}

	working, stop := context.WithCancel(ctx)
	var renewer sync.WaitGroup
	defer renewer.Wait()
	defer stop()
	renewer.Go(func() {
		defer stop()
		for {
			select {
			case <-working.Done():
				return
			case <-time.After(lapse / 4):
			}
			brief, cancel := context.WithTimeout(working, lapse/4)
			failed := raise(brief)
			cancel()
			if failed != nil {
				return
			}
		}
	})
	return work(working)
}

func (r *Repository) lower(ctx context.Context, id blob.ID) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
	defer cancel()
	return r.storage.DeleteBlob(ctx, id)
}

func (r *Repository) alone(ctx context.Context, prefix, mine blob.ID, lapse time.Duration) error {
	flags, err := blob.ListAllBlobs(ctx, r.storage, prefix)
	if err != nil {
		return err
	}
	i := slices.IndexFunc(flags, func(about blob.Metadata) bool { return about.BlobID == mine })
	if i < 0 {
		return fmt.Errorf("%w: it does not list an object that was just written", errStorage)
	}
	for _, other := range flags {
		switch {
		case other.BlobID == mine:
		case flags[i].Timestamp.Sub(other.Timestamp) < lapse:
			return errTaken
		default:
			if err := r.lower(ctx, other.BlobID); err != nil {
				return err
			}
		}
	}
	return nil
}

// flag is the body of a flag, as a blob.Bytes.
type flag struct{}

const flagText = "A Stowage driver is at work. This lapses by itself.\n"

func (flag) Length() int                        { return len(flagText) }
func (flag) WriteTo(w io.Writer) (int64, error) { return strings.NewReader(flagText).WriteTo(w) }
func (flag) Reader() io.ReadSeekCloser          { return flagReader{strings.NewReader(flagText)} }

type flagReader struct{ *strings.Reader }

func (flagReader) Close() error { return nil }
