//go:build linux

package driver_test

import (
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

var groupRounds = flag.Int("group-rounds", 3, "how many group snapshots to take of each pair of busy volumes")

func (r *rig) groups() csi.GroupControllerClient { return csi.NewGroupControllerClient(r.conn) }

// group returns the IDs of the members, in order of their volumes' IDs.
func (r *rig) group(name string, volumes ...string) (members []string, _ error) {
	response, err := r.groups().CreateVolumeGroupSnapshot(r.t.Context(),
		&csi.CreateVolumeGroupSnapshotRequest{Name: name, SourceVolumeIds: volumes})
	for _, member := range response.GetGroupSnapshot().GetSnapshots() {
		members = append(members, member.GetSnapshotId())
	}
	return members, err
}

func (r *rig) deleteGroup(id string, members ...string) error {
	_, err := r.groups().DeleteVolumeGroupSnapshot(r.t.Context(),
		&csi.DeleteVolumeGroupSnapshotRequest{GroupSnapshotId: id, SnapshotIds: members})
	return err
}

// wantNo checks that these directories are empty in every pool.
func (r *rig) wantNo(directories ...string) {
	r.t.Helper()
	for _, name := range directories {
		if left := must.Get(filepath.Glob(r.path("*", name, "*")))(r.t); len(left) > 0 {
			r.t.Errorf("%v is left", left)
		}
	}
}

// counter writes each number to a database's data, and then to its log. Each write is durable before the next begins.
type counter struct {
	data, log *volume
	reached   atomic.Uint64
	stop      func()
}

func counterOf(v *volume) string {
	if v.capability().GetBlock() != nil {
		return v.target("pod")
	}
	return filepath.Join(v.target("pod"), "counter")
}

func startCounter(data, log *volume) *counter {
	t, c := data.t, &counter{data: data, log: log}
	var files []*os.File
	for _, v := range []*volume{data, log} {
		v.up()
		files = append(files, must.Get(os.OpenFile(counterOf(v), os.O_WRONLY|os.O_CREATE, 0o600))(t))
	}
	ctx, cancel := context.WithCancel(context.Background())
	done := inBackground(func() error {
		for n := uint64(1); ctx.Err() == nil; n++ {
			for _, f := range files {
				_, err := f.WriteAt(binary.BigEndian.AppendUint64(nil, n), 0)
				if err := errors.Join(err, f.Sync()); err != nil {
					return err
				}
			}
			c.reached.Store(n)
		}
		return nil
	})
	c.stop = sync.OnceFunc(func() {
		cancel()
		must.Do(t, errors.Join(<-done, files[0].Close(), files[1].Close()))
	})
	t.Cleanup(c.stop)
	c.advance()
	return c
}

// advance waits for some more numbers, and returns one that both volumes have.
func (c *counter) advance() uint64 {
	goal := c.reached.Load() + 3
	testenv.Eventually(c.data.t, "the writer goes on", func() error {
		if c.reached.Load() < goal {
			return errors.New("it is blocked, or has failed")
		}
		return nil
	})
	return goal
}

// inOrder restores a snapshot of each volume, and fails unless the two show one moment since a number.
func (c *counter) inOrder(snapshots []string, since uint64) error {
	var got [2]uint64
	for i, v := range []*volume{c.data, c.log} {
		restored := v.claim("restored-"+snapshots[i], "", 16*mib).restoring(snapshots[i])
		restored.request.VolumeCapabilities, restored.request.Parameters = v.request.VolumeCapabilities, v.request.Parameters
		restored.up()
		f := must.Get(os.Open(counterOf(restored)))(v.t)
		must.Do(v.t, errors.Join(binary.Read(f, binary.BigEndian, &got[i]), f.Close()))
		restored.down()
		must.Do(v.t, restored.delete())
	}
	if data, log := got[0], got[1]; log < since || data != log && data != log+1 {
		return fmt.Errorf("the data is at %d and the log at %d, and both had reached %d", data, log, since)
	}
	return nil
}

func TestAGroupShowsItsVolumesAtOneInstant(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		data, log string
		reflinks  bool
		adjust    func(*exec.Cmd)
	}{
		"filesystems":             {data: "ext4", log: "ext4"},
		"devices":                 {data: "block", log: "block"},
		"one of each, reflinked":  {data: "ext4", log: "block", reflinks: true},
		"filesystems without BPF": {data: "ext4", log: "ext4", adjust: withoutBPF},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, driver.ModeLoop)
			data, log := r.claim("data", c.data, 16*mib), r.claim("log", c.log, 16*mib)
			if c.reflinks {
				r.onDisk("xfs", 512*mib, 512)
				data, log = data.thin(), log.thin()
			} else {
				r.options.Pools = map[string]string{"second": r.path("second")}
				log.with("pool", "second")
			}
			r.startProcess(c.adjust)
			writer := startCounter(data, log)
			for i := range *groupRounds {
				name, since := fmt.Sprint("group", i), writer.advance()
				members := must.Get(r.group(name, "log", "data"))(t)
				if err := writer.inOrder(members, since); err != nil {
					t.Errorf("%s: %v", name, err)
				}
				must.Do(t, r.deleteGroup(name, members...))
			}
		})
	}
}

func TestSeparateSnapshotsOfTwoVolumesAreOutOfOrder(t *testing.T) {
	t.Parallel()
	r := start(t, driver.ModeLoop)
	writer := startCounter(r.claim("data", "ext4", 16*mib), r.claim("log", "ext4", 16*mib))
	must.Do(t, writer.data.snapshot("first"))
	writer.advance()
	must.Do(t, writer.log.snapshot("second"))
	if writer.inOrder([]string{"first", "second"}, 1) == nil {
		t.Error("the log is not ahead of the data")
	}
}

func TestAGroupWithADirectoryIsInOrderOrRefused(t *testing.T) {
	t.Parallel()
	r := start(t, driver.ModeLoop)
	writer := startCounter(r.claim("data", "ext4", 16*mib), r.claim("log", "", 16*mib).with("backend", "directory"))
	members, err := r.group("busy", "data", "log")
	if status.Code(err) == codes.OK {
		// A loaded machine can stall the writer for long enough.
		must.Do(t, writer.inOrder(members, 1))
	} else {
		wantCode(t, err, codes.FailedPrecondition, "pause the writer")
		r.wantNo("snapshots", "drafts", "groups")
	}
	writer.stop()
	must.Do(t, writer.inOrder(must.Get(r.group("paused", "data", "log"))(t), writer.reached.Load()))
}

func TestAGroupIsMadeOnceAndDeletedOnlyAsAWhole(t *testing.T) {
	t.Parallel()
	r := start(t, driver.ModeDirectory)
	for _, name := range []string{"data", "log"} {
		must.Do(t, r.claim(name, "", mib).create())
	}
	_, err := r.group("group", "data", "elsewhere")
	wantCode(t, err, codes.FailedPrecondition, `volume "elsewhere" is not on node node-a`)

	// A snapshot that happens to have a member's name is not the group's to delete.
	must.Do(t, r.claim("data", "", mib).snapshot("other-1"))
	_, err = r.group("other", "data", "log")
	wantCode(t, err, codes.AlreadyExists, "other-1")
	must.Do(t, r.claim("restored", "", mib).restoring("other-1").create())
	must.Get(r.DeleteSnapshot(t.Context(), &csi.DeleteSnapshotRequest{SnapshotId: "other-1"}))(t)

	members := must.Get(r.group("group", "data", "log"))(t)
	must.Do(t, r.claim("log", "", mib).delete())
	r.stop()
	r.start()
	if again := must.Get(r.group("group", "log", "data"))(t); fmt.Sprint(again) != fmt.Sprint(members) {
		t.Errorf("the members were %v, and are %v", members, again)
	}
	_, err = r.group("group", "data")
	wantCode(t, err, codes.AlreadyExists, "other volumes")
	_, err = r.DeleteSnapshot(t.Context(), &csi.DeleteSnapshotRequest{SnapshotId: members[0]})
	wantCode(t, err, codes.InvalidArgument, "part of the group")
	wantCode(t, r.deleteGroup("group", members[0]), codes.InvalidArgument, members[1])
	for range 2 {
		must.Do(t, r.deleteGroup("group", members...))
	}
	r.wantNo("snapshots", "drafts", "groups")
}

func TestAGroupIsThawedAndWholeOrNothingAfterAKill(t *testing.T) {
	t.Parallel()
	r := newRig(t, driver.ModeLoop)
	r.options.Pools = map[string]string{"second": r.path("second")}
	p := r.startProcess(nil)
	data, log, payload := r.claim("data", "ext4", 16*mib), r.claim("log", "ext4", 16*mib), random(mib)
	data.up()
	log.up()
	write(t, log.target("pod")+"/file", payload)
	must.Do(t, r.claim("other", "ext4", 16*mib).with("pool", "second").create())
	killAt := func(place func(*gate), meanwhile func(), call func() error) {
		t.Helper()
		g := newGate(t, p)
		place(g)
		done := inBackground(call)
		g.await(done)
		meanwhile()
		p.Kill()
		<-done
		g.open()
	}
	take := func() error {
		_, err := r.group("group", "data", "log", "other")
		return err
	}

	killAt(func(g *gate) { g.stopAtRead(data, data.marked) }, func() {
		for _, v := range []*volume{data, log} {
			if !frozen(t, v.staging()) {
				t.Errorf("the last pass runs while %s is not frozen", v.id)
			}
			must.Do(t, syscall.Kill(v.guardian(), syscall.SIGKILL))
		}
	}, take)
	guard := testenv.Start(t, testenv.Binary(t), "driver", "guard", "--store", r.options.Store)
	data.awaitThaw()
	log.awaitThaw()
	must.Do(t, guard.Stop())
	p = r.startProcess(nil)
	r.wantNo("snapshots", "groups")

	// The driver syncs this directory after each member that enters or leaves it.
	snapshots := filepath.Join(r.options.Store, "snapshots")
	afterFirstMember := func(g *gate) { g.stopAt(snapshots, unix.FAN_OPEN_PERM|unix.FAN_ONDIR, after(1)) }
	wantMembers := func(want int) func() {
		return func() {
			if got := must.Get(filepath.Glob(r.path("*", "snapshots", "*")))(t); len(got) != want {
				t.Errorf("the kill finds %v, want %d members", got, want)
			}
		}
	}
	killAt(afterFirstMember, wantMembers(1), take)
	p = r.startProcess(nil)
	r.wantNo("snapshots", "groups")

	must.Do(t, take())
	wantContents(t, r.claim("restored", "", 16*mib).restoring("group-1").up()+"/file", payload)
	killAt(afterFirstMember, wantMembers(2), func() error { return r.deleteGroup("group") })
	r.startProcess(nil)
	r.wantNo("snapshots", "groups", "drafts")
}
