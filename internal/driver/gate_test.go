//go:build linux

package driver_test

import (
	"bytes"
	"encoding/binary"
	"os"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// gate stops an unchanged driver at a chosen point of a copy, by having the kernel ask the test before it reads or opens a file.
type gate struct {
	t       *testing.T
	pid, fd int
	events  *os.File
	reached chan struct{}
	waiting chan int32
	// open lets the driver go on, and ends the gate.
	open func()
}

func newGate(t *testing.T, p *testenv.Process) *gate {
	t.Helper()
	fd := must.Get(unix.FanotifyInit(unix.FAN_CLASS_CONTENT|unix.FAN_CLOEXEC|unix.FAN_NONBLOCK, unix.O_RDONLY|unix.O_CLOEXEC))(t)
	g := &gate{t: t, pid: p.Pid(), fd: fd, events: os.NewFile(uintptr(fd), "fanotify"), reached: make(chan struct{})}
	g.waiting = make(chan int32, 64)
	g.open = sync.OnceFunc(func() { must.Do(t, g.events.Close()) })
	t.Cleanup(g.open)
	return g
}

// stopAtRead stops the driver at the first read of the volume's image for which now is true.
func (g *gate) stopAtRead(v *volume, now func() bool) {
	g.stopAt(v.file("disk.img"), unix.FAN_ACCESS_PERM, now)
}

// stopAt is called once, before the driver opens the file.
func (g *gate) stopAt(path string, mask uint64, now func() bool) {
	g.t.Helper()
	must.Do(g.t, unix.FanotifyMark(g.fd, unix.FAN_MARK_ADD, mask, unix.AT_FDCWD, path))
	go func() {
		stopped := false
		for buffer := make([]byte, unix.FAN_EVENT_METADATA_LEN); ; {
			var event unix.FanotifyEventMetadata
			if _, err := g.events.Read(buffer); err != nil || binary.Read(bytes.NewReader(buffer), binary.NativeEndian, &event) != nil {
				for len(g.waiting) > 0 {
					g.letOneThrough()
				}
				return
			}
			if int(event.Pid) != g.pid || !stopped && !now() {
				g.allow(event.Fd)
				continue
			}
			g.waiting <- event.Fd
			if !stopped {
				stopped = true
				close(g.reached)
			}
		}
	}()
}

// allow fails only if the gate is open or the driver is dead, and then nothing waits for it.
func (g *gate) allow(fd int32) {
	_ = binary.Write(g.events, binary.NativeEndian, unix.FanotifyResponse{Fd: fd, Response: unix.FAN_ALLOW})
	_ = unix.Close(int(fd))
}

func (g *gate) letOneThrough() {
	select {
	case fd := <-g.waiting:
		g.allow(fd)
	default:
	}
}

// await waits until the driver has stopped, in the call whose result comes on done.
func (g *gate) await(done <-chan error) {
	g.t.Helper()
	select {
	case <-g.reached:
	case err := <-done:
		g.t.Fatalf("the call ended before the gate, with %v", err)
	case <-time.After(testenv.Patience):
		g.t.Fatal("the driver never came to the gate")
	}
}

// after is true from its nth call on.
func after(n int) func() bool {
	return func() bool {
		n--
		return n <= 0
	}
}

func inBackground(call func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- call() }()
	return done
}
