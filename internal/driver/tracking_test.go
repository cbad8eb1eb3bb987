//go:build linux

package driver_test

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

const refuseBPFVariable = "STOWAGE_TEST_REFUSE_BPF"

// withoutBPF has the kernel refuse eBPF to a driver, as a container's seccomp profile would.
func withoutBPF(cmd *exec.Cmd) { cmd.Env = append(os.Environ(), refuseBPFVariable+"=1") }

func init() {
	if os.Getenv(refuseBPFVariable) == "" {
		return
	}
	const give = unix.BPF_RET
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}, {Code: unix.BPF_JMP | unix.BPF_JEQ, K: unix.SYS_BPF, Jf: 1},
		{Code: give, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)}, {Code: give, K: unix.SECCOMP_RET_ALLOW},
	}
	program := &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	const mode, flags = unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, mode, flags, uintptr(unsafe.Pointer(program))); errno != 0 {
		panic(errno)
	}
}

// wantWarning takes the driver's notices until one has this reason, and checks what it says.
func (r *rig) wantWarning(reason, mentions string) {
	r.t.Helper()
	for {
		notices := must.Get(control.TakeNotices.Call(r.t.Context(), r.conn, struct{}{}))(r.t)
		if len(notices) == 0 {
			r.t.Fatalf("no %s warning mentions %q", reason, mentions)
		}
		for _, n := range notices {
			if n.Reason == reason && strings.Contains(n.Message, mentions) {
				return
			}
		}
	}
}

// place is where a scribe writes in a volume that is up.
func (v *volume) place() string {
	if v.capability().GetBlock() != nil {
		return v.target("pod")
	}
	return v.target("pod") + "/pages"
}

func (v *volume) upAt() string {
	v.t.Helper()
	v.up()
	return v.place()
}

func (v *volume) sharesBlocks() bool {
	return strings.Contains(command(v.t, "filefrag", "-v", v.file("disk.img")), "shared")
}

// midway is a read that comes when part of a volume that holds 16 MiB is copied, and part is not.
const midway = 10

// pastFirstPass is true once the driver's one job has found more to copy than it first did.
func (v *volume) pastFirstPass() func() bool {
	var first int64
	return func() bool {
		jobs, err := control.ListJobs.Call(v.t.Context(), v.conn, struct{}{})
		if err != nil || len(jobs) == 0 {
			return false
		}
		first = cmp.Or(first, jobs[0].TotalBytes)
		return jobs[0].TotalBytes > first
	}
}

func TestACopyIsExactThoughItsDriverIsKilledAtEachStep(t *testing.T) {
	t.Parallel()
	for _, host := range []string{"ext4", "xfs", "btrfs"} {
		// xfs is the filesystem that grows while mounted under any set of capabilities.
		for kind, size := range map[string]int64{"block": 16 * mib, "xfs": 300 * mib} {
			t.Run(kind+" on "+host, func(t *testing.T) {
				t.Parallel()
				r := newRig(t, driver.ModeLoop).onDisk(host, 2048*mib, 512)
				p := r.startProcess(nil)
				v := r.claim("data", kind, size, "discard").thin()
				writer := newScribe(t, v.upAt(), 16*mib)
				clone := r.claim("clone", kind, size).cloning(v.id)
				draft := filepath.Join(r.options.Store, "drafts", "volume-clone")

				steps := []func(*gate){
					func(g *gate) { g.stopAtRead(v, after(1)) },
					func(g *gate) { g.stopAtRead(v, after(midway)) },
					func(g *gate) { g.stopAtRead(v, v.pastFirstPass()) },
					// The record is saved at the start, and again when the draft is whole.
					func(g *gate) { g.stopAt(draft, unix.FAN_OPEN_PERM|unix.FAN_ONDIR, after(2)) },
				}
				if kind != "block" {
					steps = append(steps, func(g *gate) { g.stopAtRead(v, v.marked) })
				}
				for _, stop := range steps {
					g := newGate(t, p)
					stop(g)
					done := inBackground(clone.create)
					g.await(done)
					p.Kill()
					wantCode(t, <-done, codes.Unavailable, "")
					g.open()
					writer.advance()
					p = r.startProcess(nil)
				}

				// The last attempt goes on through growth and a new mount.
				g := newGate(t, p)
				g.stopAtRead(v, after(midway))
				done := inBackground(clone.create)
				g.await(done)
				must.Do(t, errors.Join(v.expand(size+80*mib), v.expandOnNode(), v.publish("second", false)))
				writer.pages.Store(24 * mib / page)
				beforeClone := writer.advance()
				g.open()
				must.Do(t, <-done)
				r.wantWarning("CopyCompared", "restarted")

				beforeSnapshot := writer.advance()
				must.Do(t, v.snapshot("snap"))
				writer.advance()
				writer.stop()
				writer.wantInstant(clone.upAt(), beforeClone)
				writer.wantInstant(r.claim("restored", kind, size+80*mib).thin().restoring("snap").upAt(), beforeSnapshot)
				if got := allocated(t, clone.file("disk.img")); got < size+80*mib {
					t.Errorf("the clone of a volume that grew to %d bytes has %d reserved", size+80*mib, got)
				}
			})
		}
	}
}

func TestACopyFollowsItsSourceFromDeviceToDevice(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name, kind     string
		startsUnstaged bool
		endsUnstaged   bool
	}{{"restaged", "block", false, false}, {"staged", "ext4", true, false}, {"staged and unstaged", "block", true, true}} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, driver.ModeLoop).onDisk("ext4", 256*mib, 512)
			p := r.startProcess(nil)
			v := r.claim("data", c.kind, 32*mib)
			writer := newScribe(t, v.upAt(), 16*mib)
			down := func() {
				writer.stop()
				v.down()
			}
			if c.startsUnstaged {
				down()
			}
			g := newGate(t, p)
			g.stopAtRead(v, after(midway))
			done := inBackground(func() error { return v.snapshot("snap") })
			g.await(done)
			if !c.startsUnstaged {
				writer.advance()
				down()
			}
			writer.start(v.upAt())
			before := writer.advance()
			if c.endsUnstaged {
				down()
			}
			g.open()
			must.Do(t, <-done)
			writer.stop()
			writer.wantInstant(r.claim("restored", c.kind, 32*mib).restoring("snap").upAt(), before)
			if strings.Contains(p.Output(), "its device") {
				t.Errorf("the copy lost track of the device:\n%s", p.Output())
			}
		})
	}
}

func TestADeviceWithoutDirectIOIsCopiedWithItsCachedWrites(t *testing.T) {
	t.Parallel()
	r := newRig(t, driver.ModeLoop).onDisk("ext4", 256*mib, 512).start()
	v := r.claim("data", "block", 16*mib)
	v.up()
	command(t, "losetup", "--direct-io=off", "/dev/"+r.devices()[0])
	writer := newScribe(t, v.place(), 8*mib)

	// The last close of a device would flush it.
	cached, data := must.Get(os.OpenFile(v.place(), os.O_RDWR, 0))(t), random(mib)
	defer func() { must.Do(t, cached.Close()) }()
	before := writer.advance()
	must.Get(cached.WriteAt(data, 12*mib))(t)
	must.Do(t, v.snapshot("snap"))
	writer.stop()

	restored := r.claim("restored", "block", 16*mib).restoring("snap").upAt()
	writer.wantInstant(restored, before)
	if !bytes.Equal(must.Get(os.ReadFile(restored))(t)[12*mib:13*mib], data) {
		t.Error("the snapshot lacks a write that was in the device's cache")
	}
}

// marksOf maps the memory in which a driver's one tracker keeps its marks and its count.
func marksOf(t *testing.T, p *testenv.Process) []byte {
	t.Helper()
	for _, file := range must.Get(filepath.Glob(fmt.Sprintf("/proc/%d/fdinfo/*", p.Pid())))(t) {
		text, _ := os.ReadFile(file)
		match := regexp.MustCompile(`prog_id:\s*(\d+)`).FindSubmatch(text)
		if match == nil {
			continue
		}
		program := must.Get(ebpf.NewProgramFromID(ebpf.ProgramID(must.Get(strconv.Atoi(string(match[1])))(t))))(t)
		ids, _ := must.Get(program.Info())(t).MapIDs()
		marks := must.Get(ebpf.NewMapFromID(ids[0]))(t)
		memory := must.Get(unix.Mmap(marks.FD(), 0, int(marks.ValueSize()), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))(t)
		must.Do(t, errors.Join(program.Close(), marks.Close()))
		t.Cleanup(func() { must.Do(t, unix.Munmap(memory)) })
		return memory
	}
	t.Fatal("the driver tracks nothing")
	return nil
}

func TestALostMarkCostsAComparisonAndNoData(t *testing.T) {
	t.Parallel()
	r := newRig(t, driver.ModeLoop).onDisk("ext4", 256*mib, 512)
	p := r.startProcess(nil)
	v := r.claim("data", "block", 16*mib)
	write(t, v.up(), random(16*mib))
	g := newGate(t, p)
	g.stopAtRead(v, after(midway))
	done := inBackground(func() error { return v.snapshot("snap") })
	g.await(done)

	marks, data := marksOf(t, p), slices.Concat(random(8*mib), make([]byte, 8*mib))
	before := slices.Clone(marks)
	write(t, v.place(), data)
	copy(marks, before)
	g.open()
	must.Do(t, <-done)
	r.wantWarning("CopyCompared", "32768 sectors")
	wantContents(t, r.claim("restored", "block", 16*mib).restoring("snap").up(), data)
	if held := allocated(t, r.options.Store+"/snapshots/snap/disk.img"); held > 9*mib {
		t.Errorf("a snapshot of 8 MiB of data and 8 MiB of zeros takes %d bytes", held)
	}
}

func TestWithoutBPFACopyWarnsAndIsExactOrRefused(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ host, kind, warning string }{
		{"ext4", "ext4", "stays frozen"}, {"ext4", "block", "only if nothing writes"},
		{"xfs", "block", "shares its blocks"}, {"btrfs", "ext4", "shares its blocks"},
	} {
		t.Run(c.kind+" on "+c.host, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, driver.ModeLoop).onDisk(c.host, 512*mib, 512)
			p := r.startProcess(withoutBPF)
			v := r.claim("data", c.kind, 32*mib)
			writer := newScribe(t, v.upAt(), 16*mib)
			before := writer.advance()
			if c.host == "ext4" && c.kind == "block" {
				wantCode(t, v.snapshotMeeting(writer, p), codes.FailedPrecondition, "pause the writer")
				writer.stop()
				before = writer.finished()
			}
			must.Do(t, v.snapshot("snap"))
			r.wantWarning("CopyUntracked", c.warning)
			writer.stop()
			if v.sharesBlocks() {
				t.Error("a reserved volume still shares blocks")
			}
			writer.wantInstant(r.claim("restored", c.kind, 32*mib).restoring("snap").upAt(), before)
		})
	}
}

// snapshotMeeting takes a snapshot, and makes sure that the writer writes before it is over.
func (v *volume) snapshotMeeting(writer *scribe, p *testenv.Process) error {
	g := newGate(v.t, p)
	defer g.open()
	g.stopAtRead(v, after(midway))
	done := inBackground(func() error { return v.snapshot("snap") })
	select {
	case <-g.reached:
		writer.advance()
		g.open()
		return <-done
	case err := <-done:
		return err
	}
}

func TestAFragmentedThinVolumeIsSharedInStretches(t *testing.T) {
	t.Parallel()
	for _, host := range []string{"xfs", "btrfs"} {
		t.Run(host, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, driver.ModeLoop).onDisk(host, 512*mib, 512)
			p := r.startProcess(nil)
			v := r.claim("data", "block", 64*mib).thin()
			device, data := must.Get(os.OpenFile(v.up(), os.O_RDWR, 0))(t), random(page)
			for at := int64(16 * mib); at < 64*mib; at += 4 * page {
				must.Get(device.WriteAt(data, at))(t)
			}
			must.Do(t, errors.Join(device.Sync(), device.Close()))
			writer := newScribe(t, v.place(), 16*mib)

			// One reflink of it all would be over by now, and would keep the writer waiting.
			g := newGate(t, p)
			g.stopAtRead(v, after(6))
			done := inBackground(func() error { return v.snapshot("snap") })
			g.await(done)
			before := writer.advance()
			g.open()
			must.Do(t, <-done)
			writer.stop()
			if !v.sharesBlocks() {
				t.Error("it shares nothing with its snapshot")
			}
			restored := r.claim("restored", "block", 64*mib).thin().restoring("snap").upAt()
			writer.wantInstant(restored, before)
			if !bytes.Equal(must.Get(os.ReadFile(restored))(t)[16*mib:], must.Get(os.ReadFile(v.place()))(t)[16*mib:]) {
				t.Error("the part that was not written meanwhile differs")
			}
		})
	}
}

func (r *rig) freeBytes() int64 {
	r.t.Helper()
	return must.Get(r.GetCapacity(r.t.Context(), &csi.GetCapacityRequest{}))(r.t).GetAvailableCapacity()
}

func TestACopyHoldsItsRoomAndFreesItWhenCancelled(t *testing.T) {
	t.Parallel()
	r := newRig(t, driver.ModeLoop).onDisk("ext4", 256*mib, 512)
	p := r.startProcess(nil)
	v := r.claim("data", "block", 64*mib)
	write(t, v.up(), random(64*mib))
	room := r.freeBytes()
	g := newGate(t, p)
	g.stopAtRead(v, after(midway))
	done := inBackground(func() error { return v.snapshot("snap") })
	g.await(done)
	if left := r.freeBytes(); left > room-60*mib {
		t.Errorf("a copy of 64 MiB took the room from %d to %d bytes", room, left)
	}

	// Nothing shows that the call has arrived, so the copy is let through a read at a time until it ends.
	cancelled := inBackground(func() error {
		_, err := control.CancelJob.Call(t.Context(), r.conn, "snap")
		return err
	})
	testenv.Eventually(t, "the copy ends", func() error {
		if g.letOneThrough(); len(cancelled) == 0 {
			return errors.New("it goes on")
		}
		return nil
	})
	must.Do(t, <-cancelled)
	wantCode(t, <-done, codes.NotFound, "cancelled")
	if left := r.freeBytes(); left < room-mib {
		t.Errorf("the room went from %d to %d bytes", room, left)
	}
}
