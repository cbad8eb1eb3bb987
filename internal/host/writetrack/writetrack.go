//go:build linux

// Package writetrack learns which parts of a loop device are written, from an eBPF program that watches its requests.
//
// The program only watches: requests neither pass through this process nor wait for it, and the kernel unloads the
// program when the process ends. The kernel may skip a run of it, so its count is checked against the device's own.
package writetrack

import (
	"errors"
	"fmt"
	"math"
	"math/bits"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/host/loop"
)

// Tracker marks the writes of one device. It needs Linux 5.15 with BTF, and is not for concurrent use.
type Tracker struct {
	device       loop.Device
	link         link.Link
	memory       []byte
	words        []atomic.Uint64
	fine, coarse bitmap
	// unseen is how many of the sectors that the device has counted are known not to be in the program's count.
	unseen int64
	// taken is the program's count at the last Take.
	taken uint64
}

// Start marks every write that has yet to reach the file. The tracker does not keep the device open,
// and nothing may detach the device during Start or Take.
func Start(d loop.Device) (*Tracker, error) {
	t := &Tracker{device: d}
	err := t.load()
	if err == nil {
		err = t.calibrate()
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("track writes to %s: %w", d.Path(), err), t.Close())
	}
	return t, nil
}

func (t *Tracker) load() error {
	o, err := kernelOffsets()
	if err != nil {
		return err
	}
	sequence, err := t.device.Sequence()
	if err != nil {
		return err
	}
	size, err := t.device.Size()
	if err != nil {
		return err
	}
	t.fine, t.coarse = bitmaps(size)

	// The mapping and the link keep the map and the program alive.
	shared, err := ebpf.NewMap(&ebpf.MapSpec{
		Name: "stowage_marks", Type: ebpf.Array, KeySize: 4, ValueSize: 8 * sharedWords, MaxEntries: 1, Flags: unix.BPF_F_MMAPABLE,
	})
	if err != nil {
		return err
	}
	defer func() { _ = shared.Close() }()
	t.memory, err = unix.Mmap(shared.FD(), 0, 8*sharedWords, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return fmt.Errorf("map the marks: %w", err)
	}
	t.words = unsafe.Slice((*atomic.Uint64)(unsafe.Pointer(&t.memory[0])), sharedWords)

	loaded, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Name: "stowage_track", Type: ebpf.Tracing, AttachType: ebpf.AttachTraceRawTp, AttachTo: tracepoint,
		Instructions: program(o, sequence, shared.FD(), t.fine, t.coarse),
		// The kernel shows its structures only to programs whose licence is compatible with its own.
		License: "Dual MIT/GPL",
	})
	if err != nil {
		return err
	}
	defer func() { _ = loaded.Close() }()
	t.link, err = link.AttachTracing(link.TracingOptions{Program: loaded})
	return err
}

// sample is one comparison of the counts.
type sample struct {
	// lead is how far the device's count is ahead of the program's. The program counts a request before the device does, and
	// is read after it, so requests in flight make the lead smaller. Nothing but a request that went unseen makes it larger.
	lead  int64
	count uint64
	// idle means that the device had no write in flight, and was given none meanwhile.
	idle bool
}

func (t *Tracker) sample() (sample, error) {
	before := t.Count()
	w, err := t.device.Writes()
	after := t.Count()
	return sample{lead: int64(w.Sectors + w.Discarded - after), count: after, idle: before == after && w.InFlight == 0}, err
}

// drain returns once the requests that are in flight have completed. It shows samples to drained, which says when that is so.
// A device that is too busy for that is paused.
func (t *Tracker) drain(drained func(sample) bool) error {
	const polls, interval = 20, 100 * time.Microsecond
	var paused chan error
	for n := 0; ; n++ {
		over := len(paused) > 0
		s, err := t.sample()
		if err != nil || drained(s) || over {
			if paused != nil {
				err = errors.Join(err, <-paused)
			}
			return err
		}
		if n == polls {
			paused = make(chan error, 1)
			go func() { paused <- t.device.Pause(func() bool { return false }) }()
		}
		time.Sleep(interval)
	}
}

// calibrate learns the lead. One that is too small raises a false alarm later, and does no other harm.
func (t *Tracker) calibrate() error {
	if err := t.device.CountWrites(); err != nil {
		return err
	}
	t.unseen = math.MinInt64
	idle := 0
	return t.drain(func(s sample) bool {
		t.unseen = max(t.unseen, s.lead)
		if s.idle {
			idle++
		}
		// The device stops showing a request as in flight a moment before it counts it.
		return idle == 3
	})
}

// Count returns how many sectors have been marked. It works after the device has gone.
func (t *Tracker) Count() uint64 { return t.words[countWord].Load() }

// Audit is what the two counts say about the time since the last Take.
type Audit struct {
	// Missed is by how many sectors they have parted. Unless it is zero, any part of the device may have changed.
	// A writer can hide that for a while, but not from an audit that is Still.
	Missed int64
	// Still means that both agree that nothing was written, or is being written.
	Still bool
}

// Take clears the marks, and visits the byte ranges that they stood for, in no order. The writes that made them have reached the file.
func (t *Tracker) Take(visit func(start, end int64)) (Audit, error) {
	previous := t.taken
	t.taken = t.Count()
	fine, coarse := t.clear(t.fine), t.clear(t.coarse)
	var last sample
	err := t.drain(func(s sample) bool {
		last = s
		return s.lead >= t.unseen
	})
	if err != nil {
		return Audit{}, err
	}
	// Only a size that is read after the marks is sure to cover them.
	size, err := t.device.Size()
	if err != nil {
		return Audit{}, err
	}
	t.fine.ranges(fine, size, visit)
	t.coarse.ranges(coarse, size, visit)

	// A lead that stays short through a pause, with no new request, means that the device has stopped counting.
	if last.lead > t.unseen || last.lead < t.unseen && last.count == t.taken {
		missed := last.lead - t.unseen
		return Audit{Missed: missed}, t.calibrate()
	}
	return Audit{Still: last.idle && last.count == previous && len(fine)+len(coarse) == 0}, nil
}

// marks is one word of a bitmap.
type marks struct {
	word int
	bits uint64
}

func (t *Tracker) clear(b bitmap) (found []marks) {
	words := t.words[b.first:][:b.words]
	for i := range words {
		if words[i].Load() != 0 {
			found = append(found, marks{i, words[i].Swap(0)})
		}
	}
	return found
}

func (b bitmap) ranges(found []marks, size int64, visit func(start, end int64)) {
	for base := int64(0); base < size; base += b.span() {
		for _, m := range found {
			for rest := m.bits; rest != 0; {
				from := bits.TrailingZeros64(rest)
				to := from + bits.TrailingZeros64(^(rest >> from))
				rest &= ^uint64(0) << to
				if start := base + int64(64*m.word+from)*b.chunk(); start < size {
					visit(start, min(size, start+int64(to-from)*b.chunk()))
				}
			}
		}
	}
}

// Close unloads the program.
func (t *Tracker) Close() (err error) {
	if t.link != nil {
		err = t.link.Close()
	}
	if t.memory != nil {
		err = errors.Join(err, unix.Munmap(t.memory))
	}
	*t = Tracker{}
	return err
}
