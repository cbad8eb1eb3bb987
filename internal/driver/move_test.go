//go:build linux

package driver_test

import (
	"bytes"
	"fmt"
	"math"
	"os"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func TestAMoveUnderAWriterKeepsEveryWriteAndOneLiveCopy(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"ext4", "block", "directory"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			mode := driver.ModeLoop
			if kind == "directory" {
				mode, kind = driver.ModeDirectory, ""
			}
			v := start(t, mode).claim("data", kind, 32*mib)
			l := startTape(t, v.dataAt(v.up()), 1024)
			x := v.sendTo(start(t, mode), "data-moved")
			x.reach(control.Follow, control.CaughtUp)
			must.Do(t, v.expand(48*mib))
			x.reach(control.HandOver, control.CaughtUp)
			if x.to.stageAtOnce() == nil || len(x.to.volumeIDs()) > 0 {
				t.Fatal("the copy can be used while the source is mounted")
			}
			wantCode(t, second(x.send(control.Finish)), codes.FailedPrecondition, "not given up")
			x.reach(control.HandOver, control.CaughtUp)

			arrived := make(chan error)
			go func() { arrived <- x.to.stage() }()
			written := l.stop()
			v.down()
			must.Do(t, <-arrived)
			if last := l.last(t, v.dataAt(x.to.mount())); last != written {
				t.Errorf("the copy has %d of %d writes", last, written)
			}
			wantCode(t, v.stage(), codes.FailedPrecondition, "has moved away")
			if state := must.Get(x.receive(control.Abandon))(t); state.Phase != control.Live || state.Size != 48*mib {
				t.Errorf("after a late cancel the copy is %+v", state)
			}
			x.want(control.Committed)(x.send(control.Abandon))
			x.want(control.Done)(x.send(control.Finish))
			wantCode(t, v.stage(), codes.NotFound, "")
		})
	}
}

func second[T any](_ T, err error) error { return err }

func TestAMoveGoesOnAfterEachEndIsKilledAndTheLinkIsCut(t *testing.T) {
	t.Parallel()
	testenv.RequireRoot(t)
	a, b := newRig(t, driver.ModeLoop), newRig(t, driver.ModeLoop)
	restart := func(r *rig) {
		r.stop()
		r.startProcess(nil)
	}
	restart(a)
	restart(b)
	v, data := a.claim("data", "ext4", 64*mib), random(24*mib)
	write(t, v.up()+"/file", data)
	l := startTape(t, v.target("pod")+"/tape", 64)
	x := v.sendTo(b, "data-moved")
	x.link = newLink(t)
	troubled := func(t control.Transfer) bool { return t.Trouble != "" }

	x.link.budget.Store(20 * mib)
	x.until(control.Follow, troubled)
	x.link.budget.Store(math.MaxInt64)
	if sent := x.reach(control.Follow, control.CaughtUp).SentBytes; sent > 40*mib {
		t.Errorf("%d bytes were sent, so it began again", sent)
	}
	for _, r := range []*rig{a, b} {
		restart(r)
		x.reach(control.HandOver, control.CaughtUp)
	}

	// With the link down, the source stays the one that counts.
	x.link.budget.Store(0)
	written := l.stop()
	v.down()
	x.until(control.HandOver, troubled)
	write(t, v.mount()+"/late", []byte("late"))
	v.down()
	restart(a)
	restart(b)
	x.link.budget.Store(math.MaxInt64)
	x.reach(control.HandOver, control.HandedOver)
	restart(a)
	restart(b)
	x.reach(control.HandOver, control.HandedOver)

	wantCode(t, v.stage(), codes.FailedPrecondition, "has moved away")
	path := x.to.mount()
	wantContents(t, path+"/file", data)
	wantContents(t, path+"/late", []byte("late"))
	if last := l.last(t, path+"/tape"); last != written {
		t.Errorf("the copy has %d of %d writes", last, written)
	}
}

// setSealed puts a volume as a crash between the sender's giving up and the receiver's hearing of it leaves it.
func (v *volume) setSealed() {
	v.stop()
	record := must.Get(os.ReadFile(v.file("record.json")))(v.t)
	record = bytes.Replace(record, []byte("{"), []byte(`{"role": "incoming", "asOf": "2020-01-01T00:00:00Z",`), 1)
	must.Do(v.t, os.WriteFile(v.file("record.json"), record, 0o600))
	v.start()
}

func TestAVolumeThatWasGivenUpIsCommittedAgainOrTakenBack(t *testing.T) {
	t.Parallel()
	v := start(t, driver.ModeDirectory).claim("data", "", 16*mib)
	write(t, v.up()+"/file", []byte("data"))
	v.down()
	x := v.sendTo(start(t, driver.ModeDirectory), "data-moved")
	x.reach(control.HandOver, control.HandedOver)
	x.to.setSealed()
	wantCode(t, x.to.stage(), codes.Unavailable, "being moved here")
	x.reach(control.HandOver, control.HandedOver)
	x.want(control.Live)(x.receive(control.Accept))

	x.to.setSealed()
	x.want(control.Abandoned)(x.receive(control.Abandon))
	x.want(control.Abandoned)(x.send(control.TakeBack))
	wantContents(t, v.mount()+"/file", []byte("data"))
	wantCode(t, x.to.stage(), codes.NotFound, "")
}

func TestAWithheldCopyGoesLiveOnlyWhenItIsPromoted(t *testing.T) {
	t.Parallel()
	v := start(t, driver.ModeDirectory).claim("data", "", 16*mib)
	write(t, v.up()+"/file", []byte("data"))
	x := v.sendTo(start(t, driver.ModeDirectory), "data-moved")
	x.outgoing.Withhold = true
	x.reach(control.HandOver, control.CaughtUp)
	wantCode(t, second(x.receive(control.Promote)), codes.FailedPrecondition, "not sealed")
	v.down()
	x.reach(control.HandOver, control.Committed)
	x.want(control.Abandoned)(x.send(control.TakeBack))
	x.want(control.Copying)(x.receive(control.Accept))
	write(t, v.mount()+"/file", []byte("later"))
	v.down()

	x.reach(control.HandOver, control.Committed)
	v.stop()
	x.to.stop()
	x.to.start()
	wantCode(t, x.to.stage(), codes.Unavailable, "being moved here")
	x.want(control.Live)(x.receive(control.Promote))
	wantContents(t, x.to.mount()+"/file", []byte("later"))
}

func TestAVolumeGoesOnlyBetweenTheNamedKeys(t *testing.T) {
	t.Parallel()
	v := start(t, driver.ModeDirectory).claim("data", "", 16*mib)
	write(t, v.up()+"/file", []byte("secret"))
	b, stranger := start(t, driver.ModeDirectory), start(t, driver.ModeDirectory)
	refused := func(x *transfer, mentions string) {
		t.Helper()
		testenv.Eventually(t, "a refusal", func() error {
			if state := must.Get(x.send(control.Follow))(t); state.Trouble == "" || !strings.Contains(state.Trouble, mentions) {
				return fmt.Errorf("it stands at %+v", state)
			}
			return nil
		})
		x.want(control.Waiting)(x.receive(control.Accept))
	}

	// Another driver answers at the address, and would gladly take it.
	x := v.sendTo(stranger, "one")
	x.incoming.From, x.outgoing.To = v.peer().Key, control.Peer{Address: stranger.peer().Address, Key: b.peer().Key}
	must.Get(x.receive(control.Accept))(t)
	refused(x, "does not have the expected key")

	// The receiver expects this copy from another, and then also knows the sender from a different copy.
	x = v.sendTo(b, "two")
	x.incoming.From, x.outgoing.To = stranger.peer().Key, b.peer()
	must.Get(x.receive(control.Accept))(t)
	refused(x, "reach the receiver")
	v.sendTo(b, "three").reach(control.Follow, control.CaughtUp)
	refused(x, "does not accept this copy")

	// A live volume is never overwritten.
	taken := b.claim("taken", "", 16*mib)
	write(t, taken.up()+"/file", []byte("theirs"))
	v.sendTo(b, "taken").until(control.Follow, func(t control.Transfer) bool { return strings.Contains(t.Trouble, "not a copy") })
	wantContents(t, taken.target("pod")+"/file", []byte("theirs"))
}

func TestAMoveToAFullPoolSaysSoAndACancelLeavesNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t, driver.ModeLoop)
	r.withPool("small", 128*mib)
	v, data := r.start().claim("data", "ext4", 48*mib), random(4*mib)
	write(t, v.up()+"/file", data)
	ballast := r.claim("ballast", "block", 48*mib).with("pool", "small")
	must.Do(t, ballast.create())
	x := v.sendTo(r, "data-moved")
	x.incoming.Pool = "small"
	x.until(control.Follow, func(t control.Transfer) bool { return t.NoRoom })

	must.Do(t, ballast.delete())
	free := r.capacity(ballast.request.Parameters)
	x.reach(control.HandOver, control.CaughtUp)
	x.want(control.Abandoned)(x.receive(control.Abandon))
	x.want(control.Abandoned)(x.send(control.Abandon))
	if left := r.capacity(ballast.request.Parameters); left < free-mib {
		t.Errorf("%d bytes of the pool are still taken", free-left)
	}
	v.down()
	wantContents(t, v.mount()+"/file", data)
}

func TestTheBandwidthLimitHolds(t *testing.T) {
	t.Parallel()
	v := start(t, driver.ModeLoop).claim("data", "block", 16*mib)
	write(t, v.up(), random(8*mib))
	x := v.sendTo(start(t, driver.ModeLoop), "data-moved")
	x.outgoing.BytesPerSecond = 4 * mib
	began := time.Now()
	sent := x.reach(control.Follow, control.CaughtUp).SentBytes
	// A slow machine only makes the allowance larger.
	if allowed := int64(time.Since(began).Seconds()*4*mib) + mib; sent > allowed || sent < 8*mib || sent > 9*mib {
		t.Errorf("%d bytes were sent for 8 MiB of data, where the limit allows %d", sent, allowed)
	}
}

func TestAStandbyIsOfOneInstantWheneverItsSourceIsLost(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"ext4", "block"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			v := start(t, driver.ModeLoop).claim("data", kind, 32*mib)
			l := startTape(t, v.dataAt(v.up()), 1024)
			x := v.sendTo(start(t, driver.ModeLoop), "data-standby")
			x.link, x.incoming.Standby = newLink(t), true
			first := x.reach(control.Refresh, control.Standing).AsOf
			x.until(control.Refresh, func(t control.Transfer) bool { return t.AsOf.Sub(first) > 300*time.Millisecond })
			wantCode(t, x.to.stage(), codes.FailedPrecondition, "standby")

			// The link goes in the middle of a refresh.
			x.link.budget.Store(200 << 10)
			x.until(control.Refresh, func(t control.Transfer) bool { return t.Trouble != "" })
			x.to.stop()
			x.to.start()
			x.want(control.Live)(x.receive(control.Promote))
			if last, written := l.last(t, v.dataAt(x.to.mount())), l.stop(); last == 0 || last > written {
				t.Errorf("the standby has %d of %d writes", last, written)
			}

			x.want(control.Done)(x.send(control.Retire))
			v.down()
			wantCode(t, v.stage(), codes.FailedPrecondition, "stale")
			must.Get(os.Stat(v.file("disk.img")))(t)
		})
	}
}

func TestAMoveToAStandbySendsOnlyWhatChanged(t *testing.T) {
	t.Parallel()
	v, data := start(t, driver.ModeLoop).claim("data", "ext4", 64*mib), random(32*mib)
	write(t, v.up()+"/file", data)
	b := start(t, driver.ModeLoop)
	standby := v.sendTo(b, "data-standby")
	standby.incoming.Standby = true
	standby.reach(control.Refresh, control.Standing)
	standby.want(control.Abandoned)(standby.send(control.Abandon))
	write(t, v.target("pod")+"/late", []byte("late"))
	v.down()

	x := v.sendTo(b, "data-moved")
	x.incoming.Base = "data-standby"
	if sent := x.reach(control.HandOver, control.HandedOver).SentBytes; sent > 2*mib {
		t.Errorf("%d bytes were sent", sent)
	}
	wantContents(t, x.to.mount()+"/file", data)
	wantContents(t, x.to.target("pod")+"/late", []byte("late"))
	wantCode(t, standby.to.stage(), codes.NotFound, "")
}

func TestAVolumeWithAStandbyIsRolledBackAndDeleted(t *testing.T) {
	t.Parallel()
	v := changedSinceSnapshot(start(t, driver.ModeLoop))
	x := v.sendTo(start(t, driver.ModeLoop), "data-standby")
	x.incoming.Standby = true
	x.reach(control.Refresh, control.Standing)
	v.down()
	v.wantRollback("one", control.Swap, control.Done)
	rolledBack := time.Now()
	x.until(control.Refresh, func(t control.Transfer) bool { return t.AsOf.After(rolledBack) })
	must.Do(t, v.delete())
	wantCode(t, second(x.send(control.Refresh)), codes.NotFound, "")
	x.want(control.Live)(x.receive(control.Promote))
	wantContents(t, x.to.mount()+"/file", []byte("first"))
}
