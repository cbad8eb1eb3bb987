//go:build linux

package driver_test

import (
	"context"
	"encoding/binary"
	"errors"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

const slots, slotSize = 64, 64 << 10

// ledger writes rising numbers round a file's slots, without syncing. At any
// instant, the slots hold the latest numbers, with none missing.
type ledger struct {
	written atomic.Uint64
	stop    func()
}

func startLedger(t *testing.T, path string, flag int) *ledger {
	t.Helper()
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|flag, 0o600)
	must.Do(t, err)
	l := &ledger{}
	ctx, cancel := context.WithCancel(t.Context())
	var group errgroup.Group
	group.Go(func() error {
		for n := uint64(1); ctx.Err() == nil; n++ {
			if _, err := f.WriteAt(binary.BigEndian.AppendUint64(nil, n), int64(n%slots)*slotSize); err != nil {
				return err
			}
			l.written.Store(n)
		}
		return nil
	})
	l.stop = sync.OnceFunc(func() {
		cancel()
		must.Do(t, errors.Join(group.Wait(), f.Close()))
	})
	t.Cleanup(l.stop)
	l.advance(t)
	return l
}

// advance waits for a whole round, and returns the latest number.
func (l *ledger) advance(t *testing.T) uint64 {
	t.Helper()
	goal := l.written.Load() + slots
	testenv.Eventually(t, "the writer goes on", func() error {
		if l.written.Load() < goal {
			return errors.New("it is blocked")
		}
		return nil
	})
	return goal
}

func wantLedger(t *testing.T, path string, atLeast uint64) {
	t.Helper()
	data, err := os.ReadFile(path)
	must.Do(t, err)
	oldest, newest := ^uint64(0), uint64(0)
	for slot := range slots {
		n := binary.BigEndian.Uint64(data[slot*slotSize:])
		oldest, newest = min(oldest, n), max(newest, n)
	}
	if newest-oldest != slots-1 || newest < atLeast {
		t.Fatalf("the copy holds writes %d to %d, which is no instant at or after write %d", oldest, newest, atLeast)
	}
}

func TestCopiesUnderAWriterAreOfOneInstant(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		host, filesystem string
		size             int64
	}{{"ext4", "ext4", 32 * mib}, {"xfs", "ext4", 32 * mib}, {"ext4", "xfs", 300 * mib}} {
		t.Run(c.filesystem+" on "+c.host, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, driver.ModeLoop).onDisk(c.host, 2048*mib, 512).start()
			v := r.claim("data", c.filesystem, c.size)
			writer := startLedger(t, v.up()+"/ledger", 0)
			beforeSnapshot := writer.advance(t)
			must.Do(t, v.snapshot("snap"))
			beforeClone := writer.advance(t)
			clone := r.claim("clone", "", c.size).cloning(v.id)
			must.Do(t, clone.create())
			writer.advance(t)
			writer.stop()

			// The source is still mounted, and has the same UUID.
			wantLedger(t, clone.up()+"/ledger", beforeClone)
			v.down()
			must.Do(t, v.delete())
			restored := r.claim("restored", "", c.size+100*mib).restoring("snap")
			wantLedger(t, restored.up()+"/ledger", beforeSnapshot)
			if was, is := filesystemSize(t, clone.target("pod")), filesystemSize(t, restored.target("pod")); is < was+80*mib {
				t.Errorf("restored to a larger size, the filesystem went from %d to %d bytes", was, is)
			}
			if held := allocated(t, r.options.Store+"/snapshots/snap/disk.img"); held > c.size/2 {
				t.Errorf("the snapshot of a nearly empty volume takes %d bytes", held)
			}
			if problems := restored.problems(); len(problems) > 0 {
				t.Errorf("problems: %v", problems)
			}
		})
	}
}

func TestOnlyThinVolumesShareBlocks(t *testing.T) {
	t.Parallel()
	r := newRig(t, driver.ModeLoop).onDisk("xfs", 512*mib, 512).start()
	shares := func(v *volume) bool {
		return strings.Contains(command(t, "filefrag", "-v", v.file("disk.img")), "shared")
	}
	data := random(4 * mib)
	thin, reserved := r.claim("thin", "block", 8*mib).thin(), r.claim("reserved", "block", 8*mib)
	for _, v := range []*volume{thin, reserved} {
		write(t, v.up(), data)
		must.Do(t, v.snapshot(v.id))
	}
	thinCopy := r.claim("thin-copy", "block", 16*mib).thin().restoring("reserved")
	reservedCopy := r.claim("reserved-copy", "block", 16*mib).restoring("thin")
	wantContents(t, thinCopy.up(), data)
	wantContents(t, reservedCopy.up(), data)
	for v, want := range map[*volume]bool{thin: true, thinCopy: true, reserved: false, reservedCopy: false} {
		if shares(v) != want {
			t.Errorf("volume %s shares blocks: %t", v.id, !want)
		}
	}

	writer := startLedger(t, reserved.target("pod"), os.O_SYNC)
	before := writer.advance(t)
	wantLedger(t, r.claim("busy-copy", "block", 8*mib).cloning(reserved.id).up(), before)
}

func TestAFailedSnapshotThawsAndLeavesNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t, driver.ModeLoop).onDisk("ext4", 112*mib, 512).start()
	v := r.claim("data", "ext4", 48*mib)
	write(t, v.up()+"/file", random(32*mib))
	wantCode(t, v.snapshot("snap"), codes.ResourceExhausted, "room for")
	if drafts, err := os.ReadDir(r.options.Store + "/drafts"); frozen(t, v.staging()) || len(drafts) > 0 {
		t.Errorf("it is frozen, or drafts are left: %v, %v", drafts, err)
	}
}

func TestACopyIsIndependentOfItsSource(t *testing.T) {
	inEachMode(t, func(t *testing.T, r *rig) {
		v, first := r.claim("data", "", 32*mib), random(mib)
		write(t, v.up()+"/file", first)
		must.Do(t, v.snapshot("snap"))
		write(t, v.target("pod")+"/file", random(mib))

		restored := r.claim("restored", "", 16*mib).restoring("snap")
		restored.request.CapacityRange.LimitBytes = 16 * mib
		wantCode(t, restored.create(), codes.OutOfRange, "limit")
		restored.request.CapacityRange = nil
		must.Do(t, restored.create())
		_, err := r.DeleteSnapshot(t.Context(), &csi.DeleteSnapshotRequest{SnapshotId: "snap"})
		must.Do(t, err)
		wantContents(t, restored.up()+"/file", first)
		wantCode(t, r.claim("self", "", 32*mib).cloning("self").create(), codes.NotFound, "self")
	})
}
