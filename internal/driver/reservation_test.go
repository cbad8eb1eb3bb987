//go:build linux

package driver_test

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/testkit/must"
)

// exhaust takes all the room on a filesystem, quickly.
func exhaust(t *testing.T, dir string) {
	t.Helper()
	f, err := os.Create(filepath.Join(dir, "hog"))
	must.Do(t, err)
	for at, step := int64(0), int64(64*mib); step >= 4096; {
		if unix.Fallocate(int(f.Fd()), 0, at, step) == nil {
			at += step
		} else {
			step /= 2
		}
	}
	must.Do(t, f.Close())
	fill(t, f.Name(), random(4096))
}

func TestAReservationHoldsOnAFullDisk(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		host, filesystem string
		disk, size       int64
	}{
		{"ext4", "ext4", 200 * mib, 48 * mib}, {"xfs", "ext4", 320 * mib, 48 * mib},
		{"btrfs", "ext4", 400 * mib, 48 * mib}, {"ext4", "xfs", 600 * mib, 300 * mib},
	} {
		t.Run(c.filesystem+" on "+c.host, func(t *testing.T) {
			t.Parallel()
			if _, err := exec.LookPath("mkfs.btrfs"); c.host == "btrfs" && err != nil {
				t.Skip("needs btrfs-progs, which the driver itself does not")
			}
			r := newRig(t, driver.ModeLoop).onDisk(c.host, c.disk, 512).start()
			v, block := r.claim("data", c.filesystem, c.size, "discard"), random(mib)
			holds := func(after string) {
				t.Helper()
				if got := allocated(t, v.file("disk.img")); got < c.size {
					t.Fatalf("after %s, %d of %d bytes are reserved", after, got, c.size)
				}
			}
			must.Do(t, v.create())
			holds("mkfs")
			if c.filesystem == "ext4" {
				// Lazy initialisation has nothing left to do, now or minutes after mounting.
				for line := range strings.Lines(command(t, "dumpe2fs", v.file("disk.img"))) {
					if strings.HasPrefix(line, "Group ") && strings.Contains(line, "(Blocks") && !strings.Contains(line, "ITABLE_ZEROED") {
						t.Errorf("the kernel has yet to zero %s", line)
					}
				}
			}
			dir := v.up()
			holds("mounting")
			write(t, dir+"/old", slices.Repeat(block, 8))
			must.Do(t, v.snapshot("snap"))
			must.Do(t, os.Remove(dir+"/old"))
			command(t, "sync", "-f", dir)
			if output, err := exec.Command("fstrim", dir).CombinedOutput(); !strings.Contains(string(output), "not supported") {
				t.Errorf("fstrim: %v: %s", err, output)
			}
			holds("fstrim")

			exhaust(t, filepath.Dir(r.options.Store))
			size := fill(t, dir+"/file", block)
			v.down()
			r.stop()
			r.start()
			must.Do(t, v.stage())
			must.Do(t, v.publish("next", false))
			wantContents(t, v.target("next")+"/file", slices.Repeat(block, int(size/mib)))
			if problems := v.problems(); len(problems) > 0 || size < c.size*2/3 {
				t.Errorf("wrote %d bytes; problems: %v", size, problems)
			}
			must.Do(t, errors.Join(v.unpublish("next"), v.unstage(), v.delete()))
		})
	}
}

func TestACopyNeverTakesTheRoomOfItsReservedSource(t *testing.T) {
	t.Parallel()
	const size = 64 * mib
	// begin fills a volume, leaves the pool so much room, and stops a clone of it half way.
	begin := func(t *testing.T, host string, room int64, adjust func(*exec.Cmd)) (v, clone *volume, g *gate, done <-chan error) {
		r := newRig(t, driver.ModeLoop).onDisk(host, 512*mib, 512)
		p := r.startProcess(adjust)
		v = r.claim("data", "block", size)
		write(t, v.up(), random(size))
		must.Do(t, r.claim("ballast", "block", (r.freeBytes()-room)/mib*mib).create())
		clone, g = r.claim("clone", "block", size).cloning(v.id), newGate(t, p)
		g.stopAtRead(v, after(midway))
		return v, clone, g, inBackground(clone.create)
	}
	for _, host := range []string{"xfs", "btrfs"} {
		t.Run("another program fills the disk, on "+host, func(t *testing.T) {
			t.Parallel()
			v, clone, g, done := begin(t, host, size+16*mib, nil)
			g.await(done)
			exhaust(t, v.path("host"))
			data := random(size)
			write(t, v.place(), data)
			must.Do(t, os.Remove(v.path("host", "hog")))
			command(t, "sync", "-f", v.path("host"))
			g.open()
			must.Do(t, <-done)
			wantContents(t, clone.up(), data)
		})
	}
	t.Run("without tracking or room for overwrites, it does not share", func(t *testing.T) {
		t.Parallel()
		v, _, g, done := begin(t, "xfs", size+16*mib, withoutBPF)
		g.await(done)
		if v.sharesBlocks() {
			t.Error("it shares blocks")
		}
		g.open()
		must.Do(t, <-done)
	})
}

func TestAHoleInAReservationIsFilledAgain(t *testing.T) {
	t.Parallel()
	v, data := start(t, driver.ModeLoop).claim("data", "block", 16*mib), random(mib)
	write(t, v.up(), data)
	command(t, "fallocate", "--punch-hole", "--offset", "4MiB", "--length", "8MiB", v.file("disk.img"))
	if got := v.problems(); !slices.Equal(got, []string{"ReservationShort"}) {
		t.Errorf("problems: %v", got)
	}
	v.stop()
	v.start()
	if got := v.problems(); len(got) > 0 {
		t.Errorf("problems: %v", got)
	}
	wantContents(t, v.target("pod"), data)
}

func TestCapacityIsHonest(t *testing.T) {
	t.Parallel()
	r := newRig(t, driver.ModeLoop).onDisk("ext4", 200*mib, 512).start()
	room := func(node string) int64 {
		topology := &csi.Topology{Segments: map[string]string{driver.TopologyKey: node}}
		response, err := r.GetCapacity(t.Context(), &csi.GetCapacityRequest{AccessibleTopology: topology})
		must.Do(t, err)
		return response.GetMaximumVolumeSize().GetValue()
	}
	all := room(nodeName)
	if all < 100*mib || room("elsewhere") != 0 {
		t.Fatalf("room here: %d, elsewhere: %d", all, room("elsewhere"))
	}
	wantCode(t, r.claim("large", "", all+mib).create(), codes.ResourceExhausted, "room for")
	wantCode(t, r.claim("huge", "", 1<<50).thin().create(), codes.ResourceExhausted, "room for")

	v := r.claim("data", "", 64*mib)
	must.Do(t, v.create())
	left := room(nodeName)
	if left > all-64*mib {
		t.Errorf("room went from %d to %d", all, left)
	}
	wantCode(t, v.expand(all+mib), codes.OutOfRange, "room for")
	if room(nodeName) != left {
		t.Error("failed growth kept some space")
	}
	must.Do(t, r.claim("rest", "", left).create())
	must.Do(t, v.delete())
	if got := room(nodeName); got < 63*mib {
		t.Errorf("deleting 64 MiB left room for %d", got)
	}
}

func TestAThinVolumeTakesOnlyWhatItHolds(t *testing.T) {
	t.Parallel()
	v := start(t, driver.ModeLoop).claim("data", "ext4", 1024*mib).thin()
	dir := v.up()
	write(t, dir+"/file", random(16*mib))
	full := allocated(t, v.file("disk.img"))
	must.Do(t, os.Remove(dir+"/file"))
	command(t, "sync", "-f", dir)
	command(t, "fstrim", dir)
	if trimmed := allocated(t, v.file("disk.img")); full > 100*mib || trimmed > full-15*mib {
		t.Errorf("it took %d bytes, and %d after fstrim", full, trimmed)
	}
}

func TestAStoreMovesBetweenDisksOfEitherSectorSize(t *testing.T) {
	t.Parallel()
	r := newRig(t, driver.ModeLoop).onDisk("ext4", 128*mib, 512).start()
	files, raw, data := r.claim("files", "ext4", 16*mib), r.claim("raw", "block", 4*mib), random(mib)
	want := func(v *volume, sectorAndDirect string) {
		t.Helper()
		device := r.devices()[0]
		if got := sysfs(t, device, "queue/logical_block_size") + " " + sysfs(t, device, "loop/dio"); got != sectorAndDirect {
			t.Errorf("volume %s has sector size and direct I/O %s, want %s", v.id, got, sectorAndDirect)
		}
		v.down()
	}
	write(t, files.up()+"/file", data)
	want(files, "4096 1")
	write(t, raw.up(), data)
	want(raw, "512 1")

	r.stop()
	disk := r.newDisk("large-sectors", "ext4", 128*mib, 4096)
	command(t, "cp", "-a", "--sparse=always", r.options.Store, disk)
	r.options.Store = filepath.Join(disk, "store")
	r.start()
	wantContents(t, files.up()+"/file", data)
	want(files, "4096 1")
	wantContents(t, raw.up(), data)
	want(raw, "512 0")
	if got := slices.Concat(files.problems(), raw.problems()); len(got) > 0 {
		t.Errorf("after a copy that made holes: %v", got)
	}
}
