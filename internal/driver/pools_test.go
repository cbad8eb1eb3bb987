//go:build linux

package driver_test

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func (r *rig) capacity(parameters map[string]string) int64 {
	r.t.Helper()
	return must.Get(r.GetCapacity(r.t.Context(), &csi.GetCapacityRequest{Parameters: parameters}))(r.t).GetAvailableCapacity()
}

func (r *rig) volumeIDs() (ids []string) {
	r.t.Helper()
	for _, e := range must.Get(r.ListVolumes(r.t.Context(), &csi.ListVolumesRequest{}))(r.t).GetEntries() {
		ids = append(ids, e.GetVolume().GetVolumeId())
	}
	return ids
}

// withPool gives the driver one more pool, on a disk of its own, and returns where that is mounted.
func (r *rig) withPool(name string, size int64) (disk string) {
	disk = r.newDisk(name, "ext4", size, 512)
	r.options.Pools = map[string]string{name: filepath.Join(disk, "store")}
	return disk
}

// hide makes a disk look as it does when it is not mounted.
func hide(t *testing.T, disk string) (show func()) {
	t.Helper()
	must.Do(t, unix.Mount("bare", disk, "tmpfs", 0, "mode=755"))
	return func() { must.Do(t, unix.Unmount(disk, 0)) }
}

func TestEachPoolHasItsOwnDiskAndCapacity(t *testing.T) {
	t.Parallel()
	r := newRig(t, driver.ModeLoop).onDisk("ext4", 256*mib, 512)
	r.withPool("fast", 128*mib)
	r.start()
	fast := map[string]string{"pool": "fast"}
	before, fastBefore := r.capacity(nil), r.capacity(fast)

	v, data := r.claim("data", "ext4", 32*mib).with("pool", "fast"), random(mib)
	write(t, v.up()+"/file", data)
	if taken := fastBefore - r.capacity(fast); taken < 32*mib || r.capacity(nil) != before {
		t.Errorf("the volume took %d bytes of its pool, and %d of the other", taken, before-r.capacity(nil))
	}
	wantCode(t, r.claim("large", "ext4", 96*mib).with("pool", "fast").create(), codes.ResourceExhausted, "pool fast has room for")
	wantCode(t, r.claim("data", "ext4", 32*mib).create(), codes.AlreadyExists, "pool")
	wantCode(t, r.claim("other", "ext4", 32*mib).with("pool", "slow").create(), codes.ResourceExhausted, "only default, fast")
	if room := r.capacity(map[string]string{"pool": "slow"}); room != 0 {
		t.Errorf("a pool that the node lacks has room for %d bytes", room)
	}

	must.Do(t, v.snapshot("snap"))
	restored := r.claim("restored", "ext4", 32*mib).restoring("snap")
	wantContents(t, restored.up()+"/file", data)
	must.Get(os.Stat(restored.file("disk.img")))(t)
	if ids := r.volumeIDs(); !slices.Equal(ids, []string{"data", "restored"}) {
		t.Errorf("listed %v", ids)
	}
	v.down()
}

func TestTheClassChoosesTheBackEnd(t *testing.T) {
	t.Parallel()
	for _, mode := range []driver.Mode{driver.ModeLoop, driver.ModeDirectory} {
		testenv.RequireRoot(t)
		r := start(t, mode)
		for backend, file := range map[string]string{"image": "disk.img", "directory": "data"} {
			v, data := r.claim(backend, "", 16*mib).with("backend", backend), random(mib)
			write(t, v.up()+"/file", data)
			// A copy whose class names no back end keeps that of its source.
			clone := r.claim(backend+"-clone", "", 16*mib).cloning(v.id)
			wantContents(t, clone.up()+"/file", data)
			must.Get(os.Stat(v.file(file)))(t)
			must.Get(os.Stat(clone.file(file)))(t)
		}
		crossed := r.claim("crossed", "", 16*mib).with("backend", "image").cloning("directory")
		wantCode(t, crossed.create(), codes.InvalidArgument, "of the directory back end")
		wantCode(t, r.claim("raw", "block", mib).with("backend", "directory").create(), codes.InvalidArgument, "need the image back end")
		wantCode(t, r.claim("odd", "", mib).with("backend", "lvm").create(), codes.InvalidArgument, `"backend" is "lvm"`)
		wantCode(t, r.claim("odd", "", mib).with("keepDeleted", "soon").create(), codes.InvalidArgument, "keepDeleted")
	}
}

func TestAMissingDiskIsNotTakenForANewStore(t *testing.T) {
	t.Parallel()
	r := newRig(t, driver.ModeLoop).onDisk("ext4", 128*mib, 512).start()
	v, data := r.claim("data", "ext4", 16*mib), random(mib)
	write(t, v.up()+"/file", data)
	v.down()

	disk := filepath.Dir(r.options.Store)
	show := hide(t, disk)
	wantCode(t, v.delete(), codes.FailedPrecondition, "the store is gone")
	r.stop()
	err := driver.Run(t.Context(), r.options)
	if !errors.Is(err, store.ErrWrongStore) || len(must.Get(os.ReadDir(disk))(t)) > 0 {
		t.Fatalf("with no disk, the driver ended with %v, or wrote to the bare directory", err)
	}
	other := must.Get(store.Open(r.options.Store, store.Options{Mode: store.Loop}))(t)
	must.Do(t, other.Close())
	err = driver.Run(t.Context(), r.options)
	if !errors.Is(err, store.ErrWrongStore) || !strings.Contains(err.Error(), "holds another store") {
		t.Fatalf("with another store in its place, the driver ended with %v", err)
	}

	// Both ways out that the error names work: the disk's return, and giving it up.
	show()
	r.start()
	wantContents(t, v.up()+"/file", data)
	v.down()
	r.stop()
	hide(t, disk)
	_, identity, _ := strings.Cut(err.Error(), "by deleting ")
	must.Do(t, os.Remove(identity))
	if ids := r.start().volumeIDs(); len(ids) > 0 {
		t.Errorf("the new store has %v", ids)
	}
}

func TestALostPoolStopsNoOtherAndDeletesNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t, driver.ModeLoop)
	disk := r.withPool("fast", 128*mib)
	pools := r.options.Pools
	v, data := r.start().claim("data", "ext4", 16*mib).with("pool", "fast"), random(mib)
	write(t, v.up()+"/file", data)
	v.down()

	for name, lose := range map[string]func() (undo func()){
		"unmounted": func() func() { return hide(t, disk) },
		"unnamed": func() func() {
			r.options.Pools = nil
			return func() { r.options.Pools = pools }
		},
	} {
		r.stop()
		undo := lose()
		r.start()
		wantCode(t, v.delete(), codes.FailedPrecondition, "pool fast")
		wantCode(t, v.create(), codes.Unavailable, "pool fast")
		if room := r.capacity(v.request.Parameters); room != 0 {
			t.Errorf("%s: the pool has room for %d bytes", name, room)
		}
		other := r.claim(name, "ext4", 16*mib)
		other.up()
		other.down()
		must.Do(t, other.delete())
		undo()
	}
	r.stop()
	r.start()
	wantContents(t, v.up()+"/file", data)
	v.down()
}

func TestTheDefaultReserveKeepsTheKubeletFromEvicting(t *testing.T) {
	t.Parallel()
	r := newRig(t, driver.ModeLoop).onDisk("ext4", 1024*mib, 512)
	must.Do(t, r.options.SetReserves(nil))
	r.start()
	must.Do(t, r.claim("all", "block", r.capacity(nil)).create())
	wantCode(t, r.claim("more", "block", 2*mib).create(), codes.ResourceExhausted, "reserve")
	disk := must.Get(store.UsageAt(r.options.Store))(t).Bytes
	if free := 100 * disk.Available / disk.Total; free < 19 || free > 21 {
		t.Errorf("%d%% of the disk is left", free)
	}

	r.stop()
	must.Do(t, r.options.SetReserves([]string{"50%", "default=100Mi"}))
	if room := r.start().capacity(nil); room < disk.Available-102*mib || room > disk.Available-100*mib {
		t.Errorf("with a reserve of 100Mi, %d of %d free bytes are offered", room, disk.Available)
	}
}
