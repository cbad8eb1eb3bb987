//go:build linux

package image

import (
	"fmt"
	"os"
	"slices"
	"sync"

	"github.com/stowage/stowage/internal/driver/copier"
	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/host/loop"
	"github.com/stowage/stowage/internal/host/writetrack"
)

// watch gathers the writes to an image, through whichever devices it has one after another.
// It is started, and told of devices, under the volume's lock.
type watch struct {
	path string

	mu       sync.Mutex
	device   loop.Device
	attached bool
	// tracker is nil with no device, and once tracking has been refused. Then counted shows only whether there were writes.
	tracker *writetrack.Tracker
	counted loop.Writes
	busyAt  uint64
	// changes are those since the mark.
	changes copier.Changes
}

// watches are those of every pool, since a copy belongs to its destination's back end and a device to its source's.
var watches struct {
	sync.Mutex
	all []*watch
}

func watchesOf(v *store.Entry) []*watch {
	watches.Lock()
	defer watches.Unlock()
	return slices.DeleteFunc(slices.Clone(watches.all), func(w *watch) bool { return w.path != v.Image() })
}

func startWatch(v *store.Entry) (*watch, error) {
	d, ok, err := attached(v)
	if err != nil {
		return nil, err
	}
	w := &watch{path: v.Image()}
	if ok {
		w.follow(d)
	}
	watches.Lock()
	defer watches.Unlock()
	watches.all = append(watches.all, w)
	return w, nil
}

func (w *watch) stop() {
	watches.Lock()
	watches.all = slices.DeleteFunc(watches.all, func(other *watch) bool { return other == w })
	watches.Unlock()
	w.mu.Lock()
	defer w.mu.Unlock()
	w.leave()
}

// attach is the only way that an image gets a device, so that its copies see the first write.
func attach(v *store.Entry, f *os.File) (loop.Device, error) {
	d, err := loop.Attach(f, v.SectorSize)
	if err != nil {
		return d, err
	}
	for _, w := range watchesOf(v) {
		w.mu.Lock()
		w.follow(d)
		w.mu.Unlock()
	}
	return d, nil
}

// detach is the only way that an image loses its device, so that its copies can check their marks while it still has counts.
func detach(v *store.Entry, d loop.Device) error {
	watching := watchesOf(v)
	counts := make([]uint64, len(watching))
	for i, w := range watching {
		w.mu.Lock()
		defer w.mu.Unlock()
		counts[i] = w.count()
		w.gather()
	}
	if err := d.Detach(); err != nil {
		return err
	}
	for i, w := range watching {
		if w.count() != counts[i] {
			w.changes.Doubt = "its device was written while it was being detached"
		}
		w.leave()
	}
	return nil
}

func (w *watch) count() uint64 {
	if w.tracker == nil {
		return 0
	}
	return w.tracker.Count()
}

func (w *watch) follow(d loop.Device) {
	if w.attached {
		w.leave()
		w.changes.Doubt = "its device was replaced"
	}
	w.device, w.attached, w.changes.Still = d, true, false
	if w.changes.Untracked == "" {
		var err error
		if w.tracker, err = writetrack.Start(d); err != nil {
			w.changes.Untracked = err.Error()
		}
	}
}

func (w *watch) leave() {
	if w.tracker != nil {
		// Closing a descriptor frees it whatever the result.
		_ = w.tracker.Close()
	}
	w.tracker, w.attached, w.busyAt, w.changes.Still = nil, false, 0, false
}

// gather adds what the device has seen to the changes. A device that cannot be read is a doubt like any other.
func (w *watch) gather() {
	var audit writetrack.Audit
	var err error
	switch {
	case !w.attached:
		return
	case w.tracker != nil:
		audit, err = w.tracker.Take(func(start, end int64) {
			w.changes.Ranges = append(w.changes.Ranges, copier.Range{Start: start, End: end})
		})
	default:
		before := w.counted
		if err = w.device.CountWrites(); err == nil {
			w.counted, err = w.device.Writes()
		}
		audit.Still = err == nil && w.counted == before && before.InFlight == 0
	}
	w.changes.Still = w.changes.Still && audit.Still
	if err != nil {
		w.changes.Doubt = fmt.Sprintf("its writes could not be counted: %v", err)
	} else if audit.Missed != 0 {
		w.changes.Doubt = fmt.Sprintf("the kernel's count of its writes differs from the tracked ones by %d sectors", audit.Missed)
	}
}

// take returns the changes, and moves the mark.
func (w *watch) take() copier.Changes {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.gather()
	taken := w.changes
	w.changes = copier.Changes{Still: true, Untracked: taken.Untracked}
	return taken
}

// present returns the volume's device, whose lock the caller holds. It is the watched one unless someone has used losetup.
func (w *watch) present(v *store.Entry) (loop.Device, bool, error) {
	d, ok, err := attached(v)
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case err != nil:
	case ok && (!w.attached || d.Name() != w.device.Name()):
		w.follow(d)
		w.changes.Doubt = "it has a device that was not watched from the start"
	case !ok && w.attached:
		w.leave()
		w.changes.Doubt = "another program detached its device"
	}
	return d, ok, err
}

// untracked says why writes cannot be tracked, if they cannot.
func (w *watch) untracked() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.changes.Untracked
}

func (w *watch) busy() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	before := w.busyAt
	w.busyAt = w.count()
	return w.busyAt != before
}

// pause stalls the device's I/O for a moment, if there is a device.
func (w *watch) pause() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.attached {
		return nil
	}
	return w.device.Pause(func() bool { return false })
}
