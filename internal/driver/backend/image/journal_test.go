//go:build linux

package image

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"testing"

	"github.com/stowage/stowage/internal/driver/backend"
	"github.com/stowage/stowage/internal/driver/copier"
	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/testkit/must"
)

func TestARefreshTakesEffectWholeOrNotAtAll(t *testing.T) {
	const size = 2 * copier.PieceSize
	st := must.Get(store.Open(t.TempDir(), store.Options{Mode: store.Loop}))(t)
	defer func() { must.Do(t, st.Close()) }()
	b, v := New(st), &store.Entry{Kind: store.Volume, Dir: t.TempDir(), Record: store.Record{Size: size, Thin: true}}
	random, applied := rand.New(rand.NewPCG(5, 6)), make([]byte, size)
	holds := func(disk backend.DiskTarget, want []byte, when string) {
		t.Helper()
		must.Do(t, copier.WithBuffer(func(buffer *copier.Buffer) error {
			for at := 0; at < size; at += copier.PieceSize {
				if _, err := disk.ReadAt(buffer[:], int64(at)); err != nil || !bytes.Equal(buffer[:], want[at:][:copier.PieceSize]) {
					return errors.Join(err, fmt.Errorf("%s, the copy is wrong from %d", when, at))
				}
			}
			return nil
		}))
	}
	for round := range 30 {
		disk := must.Get(b.WriteDisk(v, true))(t)
		holds(disk, applied, fmt.Sprint("before round ", round))
		pending := bytes.Clone(applied)
		for i := range 8 {
			start := random.Int64N(size/block) * block
			r := copier.Range{Start: start, End: min(size, start+(1+random.Int64N(64))*block)}
			must.Do(t, copier.WithBuffer(func(buffer *copier.Buffer) error {
				data := buffer[:r.Len()]
				copy(data, bytes.Repeat([]byte{byte((1 + round) * ((i + 1) % 3))}, len(data)))
				copy(pending[r.Start:], data)
				if data[0] == 0 {
					return disk.Zero(r)
				}
				_, err := disk.WriteAt(data, r.Start)
				return err
			}))
		}
		holds(disk, pending, fmt.Sprint("in round ", round))
		switch j := disk.(*journal); round % 3 {
		case 0:
			must.Do(t, disk.Apply())
			applied = pending
		case 1:
			// The copy's file fails once the refresh is recorded, as if the driver had died there.
			must.Do(t, j.base.File.Close())
			if disk.Apply() == nil {
				t.Fatal("a refresh was applied to a closed file")
			}
			j.base.File, applied = must.Get(os.Open(os.DevNull))(t), pending
		}
		must.Do(t, disk.Close())
	}
}
