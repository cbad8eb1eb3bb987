//go:build linux

package driver_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// transfer makes the calls that the controllers make to take one volume to a copy.
type transfer struct {
	t        *testing.T
	from, to *volume
	incoming control.Incoming
	outgoing control.Outgoing
	// link, if set, stands between the two.
	link *link
}

func (v *volume) sendTo(r *rig, copyID string) *transfer {
	to := r.claim(copyID, "", 0)
	to.request.VolumeCapabilities = v.request.VolumeCapabilities
	return &transfer{
		t: v.t, from: v, to: to,
		incoming: control.Incoming{Copy: copyID, Claim: "shop/orders"},
		outgoing: control.Outgoing{Volume: v.id, Copy: copyID, Interval: 50 * time.Millisecond},
	}
}

func (r *rig) peer() control.Peer {
	return must.Get(control.Identify.Call(r.t.Context(), r.conn, struct{}{}))(r.t)
}

func (x *transfer) receive(step control.Step) (control.Transfer, error) {
	x.incoming.Step = step
	return control.Receive.Call(x.t.Context(), x.to.conn, x.incoming)
}

func (x *transfer) send(step control.Step) (control.Transfer, error) {
	x.outgoing.Step = step
	return control.Send.Call(x.t.Context(), x.from.conn, x.outgoing)
}

// until repeats a step at both ends, with their present keys, until the sender's state is as wanted.
func (x *transfer) until(step control.Step, wanted func(control.Transfer) bool) (state control.Transfer) {
	x.t.Helper()
	testenv.Eventually(x.t, string(step), func() error {
		x.incoming.From, x.outgoing.To = x.from.peer().Key, x.to.peer()
		if x.link != nil {
			x.outgoing.To.Address = x.link.leadTo(x.outgoing.To.Address)
		}
		must.Get(x.receive(control.Accept))(x.t)
		state = must.Get(x.send(step))(x.t)
		if !wanted(state) {
			return fmt.Errorf("it stands at %+v", state)
		}
		return nil
	})
	return state
}

func (x *transfer) reach(step control.Step, phase control.Phase) control.Transfer {
	x.t.Helper()
	return x.until(step, func(t control.Transfer) bool { return t.Phase == phase })
}

func (x *transfer) want(phase control.Phase) func(control.Transfer, error) {
	return func(state control.Transfer, err error) {
		x.t.Helper()
		if err != nil || state.Phase != phase {
			x.t.Fatalf("got %+v, %v, want %s", state, err, phase)
		}
	}
}

// mount is up for a volume that a transfer made.
func (v *volume) mount() string {
	v.t.Helper()
	must.Do(v.t, v.stage())
	must.Do(v.t, v.publish("pod", false))
	return v.target("pod")
}

// stageAtOnce does not wait for a volume to arrive.
func (v *volume) stageAtOnce() error {
	ctx, cancel := context.WithTimeout(v.t.Context(), 200*time.Millisecond)
	defer cancel()
	_, err := v.NodeStageVolume(ctx, &csi.NodeStageVolumeRequest{
		VolumeId: v.id, StagingTargetPath: v.staging(), VolumeCapability: v.capability(),
	})
	return err
}

// link passes TCP on, and can be cut.
type link struct {
	net.Listener
	far atomic.Pointer[string]
	// budget is how many more bytes reach the far end.
	budget atomic.Int64
}

func newLink(t *testing.T) *link {
	l := &link{Listener: must.Get(net.Listen("tcp", "127.0.0.1:0"))(t)}
	l.budget.Store(math.MaxInt64)
	t.Cleanup(func() { must.Do(t, l.Close()) })
	go func() {
		for near, err := l.Accept(); err == nil; near, err = l.Accept() {
			go l.carry(near)
		}
	}()
	return l
}

func (l *link) leadTo(far string) (near string) {
	l.far.Store(&far)
	return l.Addr().String()
}

func (l *link) carry(near net.Conn) {
	defer func() { _ = near.Close() }()
	far, err := net.Dial("tcp", *l.far.Load())
	if err != nil {
		return
	}
	defer func() { _ = far.Close() }()
	go func() {
		_, _ = io.Copy(near, far)
		_ = near.Close()
	}()
	for buffer := make([]byte, 64<<10); ; {
		n, err := near.Read(buffer)
		if err != nil || l.budget.Add(-int64(n)) < 0 {
			return
		}
		if _, err := far.Write(buffer[:n]); err != nil {
			return
		}
	}
}

// tape writes numbered pages to a file or device, each acknowledged before the next.
type tape struct {
	pages int
	stop  func() (written int)
}

func tapePage(n int) []byte {
	return bytes.Repeat(binary.BigEndian.AppendUint64(nil, uint64(n)), 512)
}

// place strides through all pages, of which there is a power of two.
func place(n, pages int) int64 { return int64(n*389%pages) * 4096 }

func startTape(t *testing.T, path string, pages int) tape {
	f := must.Get(os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_SYNC, 0o600))(t)
	l, count := tape{pages: pages}, make(chan int)
	must.Get(f.WriteAt(make([]byte, pages*4096), 0))(t)
	var stopped atomic.Bool
	go func() {
		n := 0
		for ; !stopped.Load(); time.Sleep(time.Millisecond) {
			n++
			if _, err := f.WriteAt(tapePage(n), place(n, pages)); err != nil {
				t.Error(err)
				break
			}
		}
		_ = f.Close()
		count <- n
	}()
	l.stop = sync.OnceValue(func() int {
		stopped.Store(true)
		return <-count
	})
	t.Cleanup(func() { l.stop() })
	return l
}

// last returns the number of the last write that a copy holds. It fails unless the copy holds all before that too.
func (l tape) last(t *testing.T, path string) (last int) {
	t.Helper()
	f := must.Get(os.Open(path))(t)
	got, want := make([]byte, l.pages*4096), make([]byte, l.pages*4096)
	_, err := f.ReadAt(got, 0)
	must.Do(t, errors.Join(err, f.Close()))
	for page := range slices.Chunk(got, 4096) {
		last = max(last, int(binary.BigEndian.Uint64(page)))
	}
	for n := max(1, last-l.pages); n <= last; n++ {
		copy(want[place(n, l.pages):], tapePage(n))
	}
	if !bytes.Equal(got, want) {
		t.Fatalf("%s is not as it was after write %d", path, last)
	}
	return last
}

func (v *volume) dataAt(pod string) string {
	if v.capability().GetBlock() != nil {
		return pod
	}
	return pod + "/tape"
}
