//go:build linux

package writetrack

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"unsafe"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/host/loop"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

const kib, mib, gib = 1 << 10, 1 << 20, 1 << 30

func TestMain(m *testing.M) { testenv.Main(m) }

type disk struct {
	loop.Device
	file, node *os.File
	buffer     []byte
}

func newDisk(t *testing.T, size int64) disk {
	testenv.RequireRoot(t)
	file := must.Get(os.Create(filepath.Join(t.TempDir(), "disk.img")))(t)
	must.Do(t, file.Truncate(size))
	d := disk{Device: must.Get(loop.Attach(file, 512))(t), file: file}
	d.node = must.Get(os.OpenFile(d.Path(), os.O_RDWR|unix.O_DIRECT, 0))(t)
	d.buffer = must.Get(unix.Mmap(-1, 0, 8*mib, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE))(t)
	t.Cleanup(func() { must.Do(t, errors.Join(d.node.Close(), d.Detach(), file.Close(), unix.Munmap(d.buffer))) })
	return d
}

func (d disk) track(t *testing.T) *Tracker {
	tracker := must.Get(Start(d.Device))(t)
	t.Cleanup(func() { must.Do(t, tracker.Close()) })
	return tracker
}

func (d disk) write(start, length int64) error {
	_, err := d.node.WriteAt(d.buffer[:length], start)
	return err
}

func (d disk) request(request uintptr, start, length int64) error {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, d.node.Fd(), request, uintptr(unsafe.Pointer(&[2]int64{start, length}))); errno != 0 {
		return errno
	}
	return nil
}

func want(t *testing.T, tracker *Tracker, missed int64, ranges ...[2]int64) {
	t.Helper()
	var found, joined [][2]int64
	audit := must.Get(tracker.Take(func(start, end int64) { found = append(found, [2]int64{start, end}) }))(t)
	slices.SortFunc(found, func(a, b [2]int64) int { return slices.Compare(a[:], b[:]) })
	for _, r := range found {
		if n := len(joined) - 1; n >= 0 && r[0] <= joined[n][1] {
			joined[n][1] = max(joined[n][1], r[1])
		} else {
			joined = append(joined, r)
		}
	}
	if audit != (Audit{Missed: missed, Still: missed == 0 && len(ranges) == 0}) || !slices.Equal(joined, ranges) {
		t.Fatalf("marked %v with %+v, want %v and %d missed", joined, audit, ranges, missed)
	}
}

func TestEveryKindOfWriteIsMarkedAndNothingElse(t *testing.T) {
	d, other := newDisk(t, 16*gib), newDisk(t, mib)
	must.Do(t, d.write(0, 4*kib))
	tracker := d.track(t)

	must.Do(t, errors.Join(other.write(0, 4*kib), d.node.Sync()))
	must.Get(d.node.ReadAt(d.buffer, 0))(t)
	want(t, tracker, 0)

	random := rand.New(rand.NewPCG(1, 2))
	for i := range 300 {
		start, length := 512*random.Int64N(15*gib/512), 512*(1+random.Int64N(1<<random.IntN(14)))
		switch i % 3 {
		case 0:
			must.Do(t, d.write(start, length))
		case 1:
			must.Do(t, d.request(unix.BLKDISCARD, start, length))
		case 2:
			must.Do(t, d.request(unix.BLKZEROOUT, start, length))
		}
		want(t, tracker, 0, [2]int64{start &^ (4*kib - 1), (start + length + 4*kib - 1) &^ (4*kib - 1)})
	}

	// The longest request that is marked finely, and the longest there is.
	must.Do(t, d.request(unix.BLKDISCARD, 252*kib+512, 16*mib))
	want(t, tracker, 0, [2]int64{252 * kib, 16*mib + 256*kib})
	must.Do(t, d.request(unix.BLKDISCARD, 63*mib+4*kib, 12*gib-63*mib-4*kib))
	want(t, tracker, 0, [2]int64{63 * mib, 12 * gib})
}

func TestWritesAreMarkedHoweverFarTheDeviceGrows(t *testing.T) {
	d := newDisk(t, mib)
	tracker := d.track(t)
	must.Do(t, errors.Join(d.file.Truncate(gib), d.Resize(), d.write(gib-4*kib, 4*kib)))
	want(t, tracker, 0, [2]int64{gib - 4*kib, gib})
	must.Do(t, errors.Join(d.file.Truncate(100*gib), d.Resize(), d.write(64*gib-4*kib, 8*kib)))
	want(t, tracker, 0, [2]int64{0, 4 * kib}, [2]int64{64*gib - 4*kib, 64*gib + 4*kib})
}

func TestCountsThatPartAreReportedOnce(t *testing.T) {
	d := newDisk(t, mib)
	tracker := d.track(t)
	before := slices.Clone(tracker.memory)
	must.Do(t, d.write(0, 8*kib))
	copy(tracker.memory, before)
	want(t, tracker, 16)
	want(t, tracker, 0)

	must.Do(t, os.WriteFile("/sys/block/"+d.Name()+"/queue/iostats", []byte("0"), 0))
	must.Do(t, d.write(0, 4*kib))
	want(t, tracker, -8, [2]int64{0, 4 * kib})
	must.Do(t, d.write(0, 4*kib))
	want(t, tracker, 0, [2]int64{0, 4 * kib})
	want(t, tracker, 0)
}

func TestMarksKeepAMirrorExactWithRequestsInFlight(t *testing.T) {
	const size = 4 * mib
	d := newDisk(t, size)
	ctx, stop := context.WithCancel(t.Context())
	var writers errgroup.Group
	defer func() {
		stop()
		must.Do(t, writers.Wait())
	}()
	for i := range 8 {
		block, random := d.buffer[i*4*kib:][:4*kib], rand.New(rand.NewPCG(uint64(i), 0))
		writers.Go(func() (err error) {
			for ctx.Err() == nil && err == nil {
				binary.LittleEndian.PutUint64(block, random.Uint64())
				_, err = d.node.WriteAt(block, 4*kib*random.Int64N(size/(4*kib)))
			}
			return err
		})
	}
	tracker, mirror := d.track(t), d.buffer[size:]
	file := must.Get(os.OpenFile(d.file.Name(), os.O_RDONLY|unix.O_DIRECT, 0))(t)
	defer func() { must.Do(t, file.Close()) }()
	read := func(start, end int64) { must.Get(file.ReadAt(mirror[start:end], start))(t) }
	read(0, size)
	for pass, audit := 0, (Audit{}); !audit.Still; pass++ {
		if pass == 10 {
			stop()
			must.Do(t, writers.Wait())
		}
		audit = must.Get(tracker.Take(read))(t)
		if audit.Missed != 0 {
			t.Logf("the counts parted by %d sectors", audit.Missed)
			read(0, size)
		}
		audit.Still = audit.Still && pass >= 10
	}
	if !bytes.Equal(mirror, must.Get(os.ReadFile(file.Name()))(t)) {
		t.Error("the mirror differs from the file")
	}
}
