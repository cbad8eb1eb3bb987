//go:build linux

package driver_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"hash/fnv"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"unsafe"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

const page = 4096

// stroke gives a run of pages one stamp. The stamp 0 stands for zeros.
type stroke struct {
	first, pages int
	stamp        uint64
}

// scribe writes, zeroes and discards seeded runs of known pages, one after another, and remembers each.
// So it can tell whether a copy shows one instant.
type scribe struct {
	t      *testing.T
	random *rand.Rand
	// pages is how many it may write to.
	pages atomic.Int64
	stop  func()

	mu      sync.Mutex
	strokes []stroke
}

// newScribe fills the first size bytes of a file or device, and goes on changing them.
func newScribe(t *testing.T, path string, size int64) *scribe {
	t.Helper()
	seed := fnv.New64a()
	_, _ = seed.Write([]byte(t.Name()))
	s := &scribe{t: t, random: rand.New(rand.NewPCG(seed.Sum64(), 0))}
	s.pages.Store(size / page)
	for first := 0; first < int(size/page); first += 256 {
		s.strokes = append(s.strokes, stroke{first, 256, 1})
	}
	data := make([]byte, size)
	stampPages(data, 0, 1)
	write(t, path, data)
	s.start(path)
	return s
}

func stampPages(data []byte, first int, stamp uint64) {
	for at := 0; at < len(data); at += 16 {
		binary.LittleEndian.PutUint64(data[at:], stamp)
		binary.LittleEndian.PutUint64(data[at+8:], min(stamp, 1)*uint64(first+at/page))
	}
}

func (s *scribe) start(path string) {
	s.t.Helper()
	f := must.Get(os.OpenFile(path, os.O_RDWR|unix.O_DIRECT|unix.O_DSYNC, 0))(s.t)
	device := must.Get(f.Stat())(s.t).Mode()&os.ModeDevice != 0
	buffer := must.Get(unix.Mmap(-1, 0, mib, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE))(s.t)
	ctx, cancel := context.WithCancel(context.Background())
	var group errgroup.Group
	group.Go(func() (err error) {
		for ctx.Err() == nil && err == nil {
			err = s.strike(f, device, buffer)
		}
		return err
	})
	s.stop = sync.OnceFunc(func() {
		cancel()
		must.Do(s.t, errors.Join(group.Wait(), f.Close(), unix.Munmap(buffer)))
	})
	s.t.Cleanup(s.stop)
	s.advance()
}

func (s *scribe) strike(f *os.File, device bool, buffer []byte) error {
	pages, kind := 1+s.random.IntN(1<<s.random.IntN(8)), s.random.IntN(10)
	next := stroke{first: s.random.IntN(int(s.pages.Load()) - pages + 1), pages: pages}
	s.mu.Lock()
	if kind > 1 {
		next.stamp = uint64(len(s.strokes))
	}
	s.strokes = append(s.strokes, next)
	s.mu.Unlock()

	start, length := int64(next.first)*page, int64(pages)*page
	switch {
	case kind > 1:
		stampPages(buffer[:length], next.first, next.stamp)
		_, err := f.WriteAt(buffer[:length], start)
		return err
	case kind == 0 && device:
		// A reserved volume refuses discards, and is zeroed instead.
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, f.Fd(), unix.BLKDISCARD, uintptr(unsafe.Pointer(&[2]int64{start, length})))
		if errno == 0 {
			return nil
		}
	case kind == 0:
		return unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, start, length)
	}
	return unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_ZERO_RANGE|unix.FALLOC_FL_KEEP_SIZE, start, length)
}

// finished returns how many strokes are certainly done.
func (s *scribe) finished() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.strokes) - 1
}

// advance waits for some more strokes, and returns how many are done.
func (s *scribe) advance() int {
	s.t.Helper()
	goal := s.finished() + 30
	testenv.Eventually(s.t, "the writer goes on", func() error {
		if s.finished() < goal {
			return errors.New("it is blocked, or has failed")
		}
		return nil
	})
	return goal
}

// wantInstant checks that a copy has every stroke up to some number that is at least this one, perhaps part of the next, and no other.
func (s *scribe) wantInstant(path string, atLeast int) {
	s.t.Helper()
	size := int(s.pages.Load()) * page
	data := must.Get(os.ReadFile(path))(s.t)
	data = append(data, make([]byte, max(0, size-len(data)))...)
	got, want, whole := make([]uint64, size/page), make([]uint64, size/page), make([]byte, page)
	wrong := 0
	for i := range got {
		got[i] = binary.LittleEndian.Uint64(data[i*page:])
		if stampPages(whole, i, got[i]); !bytes.Equal(whole, data[i*page:][:page]) {
			s.t.Fatalf("page %d of the copy is none that was written there", i)
		}
		if got[i] != 0 {
			wrong++
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	least := wrong
	for n, next := range s.strokes {
		unexplained := wrong
		for i := next.first; i < next.first+next.pages; i++ {
			if got[i] != want[i] && got[i] == next.stamp {
				wrong--
				unexplained--
			} else if got[i] == want[i] && got[i] != next.stamp {
				wrong++
			}
			want[i] = next.stamp
		}
		if n >= atLeast {
			least = min(least, unexplained)
		}
	}
	if least > 0 {
		s.t.Fatalf("the copy is of no instant after stroke %d of %d: at best %d pages differ", atLeast, len(s.strokes), least)
	}
}
