//go:build linux

package driver_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// These tests look at the filesystem through btrfs's own program.

func newBtrfsRig(t *testing.T) *rig {
	t.Helper()
	testenv.RequireRoot(t)
	return newRig(t, driver.ModeDirectory).onDisk("btrfs", 1024*mib, 512)
}

func (r *rig) btrfs(args ...string) string {
	r.t.Helper()
	return command(r.t, "btrfs", append(args, r.path("host"))...)
}

func (r *rig) wantSubvolumes(count int) {
	r.t.Helper()
	if list := r.btrfs("subvolume", "list"); strings.Count(list, " path ") != count {
		r.t.Fatalf("want %d subvolumes, but there are:\n%s", count, list)
	}
}

// wantLimit fills a directory, and empties it again.
func (r *rig) wantLimit(dir string, room int64) {
	r.t.Helper()
	r.btrfs("quota", "rescan", "-W")
	f, block := must.Get(os.CreateTemp(dir, ""))(r.t), random(mib/4)
	var written int64
	var err error
	for err == nil && written <= room {
		if _, err = f.Write(block); err == nil {
			written += int64(len(block))
			err = f.Sync()
		}
	}
	must.Do(r.t, errors.Join(f.Close(), os.Remove(f.Name())))
	if !errors.Is(err, unix.EDQUOT) || written < room-2*mib {
		r.t.Fatalf("with room for %d bytes, %d were written: %v", room, written, err)
	}
	r.btrfs("filesystem", "sync")
}

func TestASubvolumesSizeIsEnforcedAndItsCopiesShareItsBlocks(t *testing.T) {
	t.Parallel()
	r := newBtrfsRig(t).start()
	v, data := r.claim("data", "", 16*mib), random(8*mib)
	r.wantLimit(v.up(), 16*mib)
	write(t, v.target("pod")+"/file", data)
	must.Do(t, v.expand(24*mib))
	r.wantLimit(v.target("pod"), 16*mib)
	if used := v.usedBytes(); used < 8*mib || used > 9*mib {
		t.Errorf("%d bytes are used", used)
	}

	// No copy by files would get past this.
	release := keepUnsettled(t, v.target("pod")+"/busy")
	must.Do(t, v.snapshot("snap"))
	clone := r.claim("clone", "", 24*mib).cloning(v.id)
	must.Do(t, clone.create())
	release()
	write(t, v.target("pod")+"/file", random(mib))
	for copied, room := range map[*volume]int64{clone: 16 * mib, r.claim("restored", "", 32*mib).restoring("snap"): 24 * mib} {
		wantContents(t, copied.up()+"/file", data)
		if extents := command(t, "filefrag", "-v", copied.target("pod")+"/file"); !strings.Contains(extents, "shared") {
			t.Errorf("%s shares nothing:\n%s", copied.id, extents)
		}
		r.wantLimit(copied.target("pod"), room)
	}
}

func TestAFullSubvolumeCanBeSnapshottedAndGrown(t *testing.T) {
	t.Parallel()
	r := newBtrfsRig(t).start()
	v := r.claim("data", "", 8*mib)
	f := must.Get(os.Create(v.up() + "/file"))(t)
	var err error
	for err == nil {
		_, err = f.Write(random(4096))
	}
	if must.Do(t, f.Close()); !errors.Is(err, unix.EDQUOT) {
		t.Fatal(err)
	}
	must.Do(t, v.snapshot("snap"))
	must.Do(t, v.expand(16*mib))
	write(t, v.target("pod")+"/more", random(4*mib))
	must.Do(t, r.claim("restored", "", 8*mib).restoring("snap").create())
}

func TestNoSubvolumeOrQgroupOutlivesItsEntry(t *testing.T) {
	t.Parallel()
	r := newBtrfsRig(t).start()
	v, data := r.claim("data", "", 16*mib), random(4*mib)
	write(t, v.up()+"/file", data)
	must.Do(t, v.snapshot("snap"))
	write(t, v.target("pod")+"/file", random(mib))
	must.Do(t, v.expand(24*mib))
	v.down()
	testenv.Eventually(t, "roll back", func() error {
		request := control.Rollback{ID: "undo", Volume: v.id, Snapshot: "snap", Step: control.Swap}
		if state := must.Get(control.RollBack.Call(t.Context(), r.conn, request))(t); state.Phase != control.Done {
			return fmt.Errorf("%+v", state)
		}
		return nil
	})
	r.wantSubvolumes(2)
	wantContents(t, v.up()+"/file", data)
	r.wantLimit(v.target("pod"), 20*mib)

	// These are what a driver leaves that is killed while it makes a volume, and twice while it takes a snapshot.
	r.stop()
	draft := filepath.Join(r.options.Store, "drafts", "snapshot-again")
	for _, path := range []string{filepath.Join(r.options.Store, "scratch", "new-1", "data"), draft + "/data", draft + "/data.new"} {
		must.Do(t, os.MkdirAll(filepath.Dir(path), 0o700))
		command(t, "btrfs", "subvolume", "snapshot", v.file("data"), path)
	}
	command(t, "cp", filepath.Join(r.options.Store, "snapshots", "snap", "record.json"), draft)
	command(t, "sed", "-i", `s/"snap"/"again"/`, draft+"/record.json")
	r.start()
	must.Do(t, v.snapshot("again"))
	r.wantSubvolumes(3)

	// A pod needs no privilege for these.
	inner := v.target("pod") + "/inner"
	command(t, "btrfs", "subvolume", "create", inner)
	command(t, "btrfs", "subvolume", "create", inner+"/innermost")
	write(t, inner+"/file", data)
	command(t, "btrfs", "property", "set", inner, "ro", "true")
	v.down()
	must.Do(t, v.delete())
	for _, id := range []string{"snap", "again"} {
		must.Get(r.DeleteSnapshot(t.Context(), &csi.DeleteSnapshotRequest{SnapshotId: id}))(t)
	}
	r.wantSubvolumes(0)
	testenv.Eventually(t, "only the top's qgroup is left", func() error {
		r.btrfs("filesystem", "sync")
		if list := r.btrfs("qgroup", "show"); strings.Count(list, "\n0/") != 1 {
			return errors.New(list)
		}
		return nil
	})
}

func TestASubvolumeInsideAVolumeIsCopiedAndCounted(t *testing.T) {
	t.Parallel()
	r := newBtrfsRig(t).start()
	v, data := r.claim("data", "", 4*mib), random(8*mib)
	command(t, "btrfs", "subvolume", "create", v.up()+"/inner")
	write(t, v.target("pod")+"/inner/file", data)
	v.wantProblems("SizeExceeded")
	clone := r.claim("clone", "", 16*mib).cloning(v.id)
	wantContents(t, clone.up()+"/inner/file", data)
	r.btrfs("filesystem", "sync")
	r.wantLimit(clone.target("pod"), 8*mib)
}

func TestQuotasStayOffBesideOtherSubvolumesUntilTheOperatorWantsThem(t *testing.T) {
	t.Parallel()
	r := newBtrfsRig(t)
	command(t, "btrfs", "subvolume", "create", r.path("host", "home"))
	v := r.start().claim("data", "", 8*mib)
	write(t, v.up()+"/file", random(12*mib))
	v.wantProblems("SizeExceeded")
	must.Do(t, v.snapshot("snap"))
	r.wantSubvolumes(3)

	must.Do(t, os.Remove(v.target("pod")+"/file"))
	r.btrfs("filesystem", "sync")
	r.btrfs("quota", "enable")
	r.stop()
	r.start()
	r.wantLimit(v.target("pod"), 8*mib)
}

func TestAPoolThatIsItselfASubvolumeGetsQuotas(t *testing.T) {
	t.Parallel()
	r := newBtrfsRig(t)
	command(t, "btrfs", "subvolume", "create", r.options.Store)
	r.wantLimit(r.start().claim("data", "", 8*mib).up(), 8*mib)
}

func TestAPlainDirectoryOnBtrfsIsMeasuredAndClonedToASubvolume(t *testing.T) {
	t.Parallel()
	r := newBtrfsRig(t).start()
	v, data := r.claim("data", "", 4*mib), random(8*mib)
	must.Do(t, v.create())
	// This is how a store of format 1 holds it.
	must.Do(t, errors.Join(os.Remove(v.file("data")), os.Mkdir(v.file("data"), 0o777)))
	write(t, v.up()+"/file", data)
	must.Do(t, v.expand(6*mib))
	v.wantProblems("SizeExceeded")
	// A limit on the subvolume around it would stop this.
	write(t, r.path("host", "beside"), data)

	clone := r.claim("clone", "", 16*mib).cloning(v.id)
	wantContents(t, clone.up()+"/file", data)
	r.wantLimit(clone.target("pod"), 8*mib)
}

func TestASubvolumeIsCopiedToAPoolOnAnotherFilesystem(t *testing.T) {
	t.Parallel()
	r := newBtrfsRig(t)
	r.options.Pools = map[string]string{}
	for _, filesystem := range []string{"btrfs", "ext4"} {
		r.options.Pools[filesystem] = filepath.Join(r.newDisk(filesystem, filesystem, 256*mib, 512), "store")
	}
	v, data := r.start().claim("data", "", 8*mib), random(mib)
	write(t, v.up()+"/file", data)
	for pool := range r.options.Pools {
		clone := r.claim("in-"+pool, "", 8*mib).cloning(v.id)
		clone.request.Parameters = map[string]string{"pool": pool}
		wantContents(t, clone.up()+"/file", data)
	}
	r.wantSubvolumes(1)
}

func TestAnOrdinaryUserGetsPlainDirectoriesOnBtrfs(t *testing.T) {
	t.Parallel()
	r := newBtrfsRig(t)
	for _, dir := range []string{r.dir, r.path("mnt"), r.path("host")} {
		must.Do(t, os.Chown(dir, nobody, nobody))
	}
	r.startProcess(asNobody)
	v, data := r.claim("data", "", mib), random(2*mib)
	write(t, v.up()+"/file", data)
	v.wantProblems("SizeExceeded")
	wantContents(t, r.claim("clone", "", mib).cloning(v.id).up()+"/file", data)
	r.wantSubvolumes(0)
	v.down()
	must.Do(t, v.delete())
}

func TestQuotasThatTheKernelGaveUpOnAreCountedAgain(t *testing.T) {
	t.Parallel()
	r := newBtrfsRig(t).start()
	v := r.claim("data", "", 16*mib)
	write(t, v.up()+"/file", random(8*mib))
	r.btrfs("quota", "rescan", "-W")
	must.Do(t, v.snapshot("snap"))
	r.stop()
	// The kernel cannot tell what a new parent of shared blocks holds.
	r.btrfs("qgroup", "create", "1/1")
	r.btrfs("qgroup", "assign", "--no-rescan", "0/"+command(t, "btrfs", "inspect-internal", "rootid", v.file("data")), "1/1")
	consistent := func() error {
		if list := r.btrfs("qgroup", "show", "--sync"); strings.Contains(list, "WARNING") {
			return errors.New(list)
		}
		return nil
	}
	if consistent() == nil {
		t.Fatal("the counts are still consistent")
	}
	r.start()
	testenv.Eventually(t, "a rescan", consistent)
	r.wantLimit(v.target("pod"), 8*mib)
}
