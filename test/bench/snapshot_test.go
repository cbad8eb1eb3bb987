//go:build linux

package bench

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"

	"github.com/stowage/stowage/internal/host/loop"
	"github.com/stowage/stowage/internal/host/writetrack"
	"github.com/stowage/stowage/internal/socket"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testdisk"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

var snapshotHosts = []string{"ext4", "xfs", "btrfs"}

func toolOutput(program string, args ...string) string {
	return strings.TrimSpace(string(must.Value(exec.Command(program, args...).Output())))
}

// snapshotSubject is a filled volume of the built driver.
type snapshotSubject struct {
	csi.ControllerClient
	b       *testing.B
	process *testenv.Process
	store   string
	// data is the device, or a file that holds size bytes.
	data string
	size int64
}

// hostDirectory is the temporary directory if that has the filesystem, and else a loop device on it with direct I/O.
func hostDirectory(b *testing.B, filesystem string) string {
	testenv.RequireRoot(b)
	dir := b.TempDir()
	if toolOutput("findmnt", "--noheadings", "--first-only", "--output=FSTYPE", "--target", dir) != filesystem {
		dir = testdisk.Mount(b, filesystem, 24<<30)
		toolOutput("losetup", "--direct-io=on", toolOutput("findmnt", "--noheadings", "--output=SOURCE", dir))
	}
	return dir
}

func newSnapshotSubject(b *testing.B, host, kind string, size int64, thin bool) snapshotSubject {
	s := newEmptySubject(b, host, kind, size, thin)
	fillWithNoise(b, s.data, size)
	return s
}

func newEmptySubject(b *testing.B, host, kind string, size int64, thin bool, driverFlags ...string) snapshotSubject {
	s := snapshotSubject{b: b, store: filepath.Join(hostDirectory(b, host), "store"), size: size}
	dir, ctx := b.TempDir(), context.Background()
	address := filepath.Join(dir, "s")
	s.process = testenv.Start(b, testenv.Binary(b), append([]string{
		"driver", "--mode=loop", "--node-name=b", "--reserve=0", "--store", s.store, "--csi-address", address,
	}, driverFlags...)...)
	conn := must.Value(socket.GRPC(address))
	must.Value(csi.NewIdentityClient(conn).Probe(ctx, &csi.ProbeRequest{}, grpc.WaitForReady(true)))
	s.ControllerClient = csi.NewControllerClient(conn)

	capability := &csi.VolumeCapability{
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
		AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{FsType: kind}},
	}
	staging, target := filepath.Join(dir, "staged"), filepath.Join(dir, "pod")
	s.data = filepath.Join(target, "data")
	if kind == "block" {
		capability.AccessType, s.data = &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}}, target
	}
	must.Value(s.CreateVolume(ctx, &csi.CreateVolumeRequest{
		Name: "data", CapacityRange: &csi.CapacityRange{RequiredBytes: size * 5 / 4},
		VolumeCapabilities: []*csi.VolumeCapability{capability}, Parameters: map[string]string{"thin": fmt.Sprint(thin)},
	}))
	node := csi.NewNodeClient(conn)
	must.Value(node.NodeStageVolume(ctx, &csi.NodeStageVolumeRequest{
		VolumeId: "data", StagingTargetPath: staging, VolumeCapability: capability,
	}))
	must.Value(node.NodePublishVolume(ctx, &csi.NodePublishVolumeRequest{
		VolumeId: "data", StagingTargetPath: staging, TargetPath: target, VolumeCapability: capability,
	}))
	b.Cleanup(func() {
		must.Value(node.NodeUnpublishVolume(ctx, &csi.NodeUnpublishVolumeRequest{VolumeId: "data", TargetPath: target}))
		must.Value(node.NodeUnstageVolume(ctx, &csi.NodeUnstageVolumeRequest{VolumeId: "data", StagingTargetPath: staging}))
		must.Do(b, conn.Close())
	})
	return s
}

// noise returns random bytes that are aligned for direct I/O.
func noise(b *testing.B, size int) []byte {
	data := must.Value(unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE))
	b.Cleanup(func() { must.Do(b, unix.Munmap(data)) })
	must.Value(rand.Read(data))
	return data
}

func fillWithNoise(b *testing.B, path string, size int64) {
	f, data := must.Value(os.OpenFile(path, os.O_WRONLY|os.O_CREATE|unix.O_DIRECT, 0o600)), noise(b, 8<<20)
	for at := int64(0); at < size; at += int64(len(data)) {
		must.Value(f.WriteAt(data, at))
	}
	must.Do(b, errors.Join(f.Sync(), f.Close()))
}

func (s snapshotSubject) image() string { return filepath.Join(s.store, "volumes", "data", "disk.img") }

func (s snapshotSubject) snapshot(name string) {
	must.Value(s.CreateSnapshot(s.b.Context(), &csi.CreateSnapshotRequest{Name: name, SourceVolumeId: "data"}))
}

// warnings returns the reasons of the driver's warnings so far.
func (s snapshotSubject) warnings() string {
	var reasons []string
	for _, match := range regexp.MustCompile(`reason\W+(Copy\w+)`).FindAllStringSubmatch(s.process.Output(), -1) {
		reasons = append(reasons, match[1])
	}
	if len(reasons) == 0 {
		return "none"
	}
	return strings.Join(reasons, " ")
}

// writeLoad is some threads that each write at random, one request after another.
type writeLoad struct {
	threads, request, flag int
	fsync                  bool
}

var fsyncLoad = writeLoad{threads: 1, request: 4096, fsync: true}

// writeRun is what a load saw while something was done.
type writeRun struct {
	took, longest time.Duration
	rate          float64
}

func (l writeLoad) during(b *testing.B, path string, size int64, do func()) writeRun {
	f, data := must.Value(os.OpenFile(path, os.O_WRONLY|l.flag, 0)), noise(b, l.request)
	defer func() { must.Do(b, f.Close()) }()
	ctx, stop := context.WithCancel(b.Context())
	var group sync.WaitGroup
	defer group.Wait()
	defer stop()
	var mu sync.Mutex
	var run writeRun
	start := time.Now()
	for range l.threads {
		group.Go(func() {
			for last := start; ctx.Err() == nil; {
				must.Value(f.WriteAt(data, mathrand.Int64N(size/int64(l.request))*int64(l.request)))
				if l.fsync {
					must.Value(0, f.Sync())
				}
				now := time.Now()
				mu.Lock()
				run.longest, last = max(run.longest, now.Sub(last)), now
				run.rate++
				mu.Unlock()
			}
		})
	}
	do()
	run.took = time.Since(start)
	stop()
	group.Wait()
	run.rate /= time.Since(start).Seconds()
	return run
}

func (s snapshotSubject) under(l writeLoad, do func()) writeRun {
	return l.during(s.b, s.data, s.size, do)
}

func waiting(length time.Duration) func() { return func() { time.Sleep(length) } }

func inMilliseconds(d time.Duration) string { return fmt.Sprintf("%d ms", d.Milliseconds()) }
func inSeconds(d time.Duration) string      { return fmt.Sprintf("%.2f s", d.Seconds()) }

var stallHeader = []string{"CASE", "STALL ALONE", "STALL IN SNAPSHOT", "WRITES/S ALONE", "RATE IN SNAPSHOT", "SNAPSHOT", "WARNINGS"}

func (s snapshotSubject) stallRow(name string, l writeLoad) []string {
	alone := s.under(l, waiting(3*time.Second))
	beside := s.under(l, func() { s.snapshot("snap") })
	return []string{
		name, inMilliseconds(alone.longest), inMilliseconds(beside.longest),
		fmt.Sprintf("%.0f", alone.rate), ratio(beside.rate, alone.rate), inSeconds(beside.took), s.warnings(),
	}
}

func BenchmarkSnapshotStall(b *testing.B) {
	var rows [][]string
	for _, mebibytes := range []int64{400, 4096} {
		for _, host := range snapshotHosts {
			for _, kind := range []string{"ext4", "block"} {
				name := fmt.Sprintf("%dMi/%s/%s", mebibytes, host, kind)
				b.Run(name, func(b *testing.B) {
					rows = append(rows, newSnapshotSubject(b, host, kind, mebibytes<<20, false).stallRow(name, fsyncLoad))
				})
			}
		}
	}
	report(b, "A writer's longest stall during a snapshot",
		"One thread writes 4 KiB at random and calls fsync, in a reserved volume: for 3 s alone, and then during CreateSnapshot. "+
			"A case is the data, the host's filesystem and the volume's.", stallHeader, rows)
}

func BenchmarkSnapshotFastWriter(b *testing.B) {
	var rows [][]string
	for _, c := range []struct {
		name, kind string
		load       writeLoad
	}{
		{"direct/block", "block", writeLoad{threads: 16, request: 64 << 10, flag: unix.O_DIRECT}},
		{"direct/ext4", "ext4", writeLoad{threads: 16, request: 64 << 10, flag: unix.O_DIRECT}},
		{"cached/ext4", "ext4", writeLoad{threads: 1, request: 1 << 20}},
	} {
		b.Run(c.name, func(b *testing.B) {
			rows = append(rows, newSnapshotSubject(b, "ext4", c.kind, 400<<20, false).stallRow(c.name, c.load))
		})
	}
	report(b, "A snapshot under a writer that is faster than the copy",
		"400 MiB on ext4, overwritten at random with no fsync: by 16 threads with direct 64 KiB writes, or one with cached 1 MiB writes.",
		stallHeader, rows)
}

func BenchmarkSnapshotSharing(b *testing.B) {
	var rows [][]string
	for _, host := range []string{"xfs", "btrfs"} {
		b.Run(host, func(b *testing.B) {
			s := newSnapshotSubject(b, host, "block", 1<<30, true)
			alone := s.under(fsyncLoad, waiting(2*time.Second))
			first := s.under(fsyncLoad, func() { s.snapshot("first") })
			shared := s.under(fsyncLoad, waiting(2*time.Second))
			s.under(writeLoad{threads: 16, request: 4096, flag: unix.O_DIRECT}, waiting(time.Second))
			must.Value(exec.Command("sync", s.data).Output())
			extents := strings.Fields(strings.TrimPrefix(toolOutput("filefrag", s.image()), s.image()+":"))[0]
			second := s.under(fsyncLoad, func() { s.snapshot("second") })
			// btrfs reflinks only between files that agree on copy-on-write, which an image has turned off.
			must.Do(b, os.WriteFile(s.store+".copy", nil, 0o600))
			if host == "btrfs" {
				toolOutput("chattr", "+C", s.store+".copy")
			}
			whole := s.under(fsyncLoad, func() { toolOutput("cp", "--reflink=always", s.image(), s.store+".copy") })
			rows = append(rows, []string{
				host, inMilliseconds(alone.longest), inMilliseconds(first.longest), ratio(shared.rate, alone.rate),
				extents, inMilliseconds(second.longest), inSeconds(second.took), inMilliseconds(whole.longest), s.warnings(),
			})
		})
	}
	report(b, "Snapshots of a thin volume, which share its blocks",
		"The longest stall of a 4 KiB fsync writer on a 1 GiB block volume: alone, in a first snapshot, and, once random writes have "+
			"fragmented the image, in a second snapshot and in cp --reflink=always. Its rate while sharing is that after the first.",
		[]string{"HOST", "ALONE", "FIRST", "RATE WHILE SHARING", "EXTENTS", "SECOND", "WHICH TOOK", "ONE REFLINK", "WARNINGS"}, rows)
}

func BenchmarkSnapshotIdle(b *testing.B) {
	const rounds = 3
	var rows [][]string
	for _, host := range snapshotHosts {
		b.Run(host, func(b *testing.B) {
			s := newSnapshotSubject(b, host, "ext4", 1<<30, false)
			copied := s.store + ".copy"
			cp := func(reflink string) func() {
				return func() {
					toolOutput("cp", "--sparse=always", "--reflink="+reflink, s.image(), copied)
					toolOutput("sync", copied)
				}
			}
			timed := func(do func()) time.Duration {
				image := must.Value(os.Open(s.image()))
				fd := int(image.Fd())
				must.Do(b, errors.Join(unix.Fadvise(fd, 0, 0, unix.FADV_DONTNEED), unix.Syncfs(fd), image.Close()))
				start := time.Now()
				do()
				took := time.Since(start)
				must.Value(s.DeleteSnapshot(b.Context(), &csi.DeleteSnapshotRequest{SnapshotId: "snap"}))
				must.Do(b, os.RemoveAll(copied))
				return took
			}
			ways := []func(){cp("never"), func() { s.snapshot("snap") }}
			var times [2][]time.Duration
			for round := range rounds {
				for _, i := range []int{round % 2, 1 - round%2} {
					times[i] = append(times[i], timed(ways[i]))
				}
			}
			theirs, ours := median(times[0]), median(times[1])
			rows = append(rows, []string{host, inSeconds(theirs), inSeconds(ours), ratio(ours, theirs), inSeconds(timed(cp("auto")))})
		})
	}
	report(b, "A snapshot of an idle volume",
		fmt.Sprintf("A mounted, reserved ext4 volume that holds 1 GiB, beside cp --sparse=always --reflink=never of its image and sync. "+
			"Medians of %d, taking turns to go first, with the image out of the page cache. The last column lets cp reflink.", rounds),
		[]string{"HOST", "CP", "SNAPSHOT", "RATIO", "CP THAT MAY REFLINK"}, rows)
}

func BenchmarkSnapshotTracking(b *testing.B) {
	const pairs, length, size = 40, 100 * time.Millisecond, 256 << 20
	dir := hostDirectory(b, "ext4")
	image, other := filepath.Join(dir, "disk.img"), filepath.Join(dir, "other")
	fillWithNoise(b, image, size)
	fillWithNoise(b, other, size)
	file := must.Value(os.OpenFile(image, os.O_RDWR, 0))
	device := must.Value(loop.Attach(file, 4096))
	defer func() { must.Do(b, errors.Join(device.Detach(), file.Close())) }()

	var rows [][]string
	for _, c := range []struct {
		name, path string
		load       writeLoad
	}{
		{"4 KiB and fsync, tracked device", device.Path(), fsyncLoad},
		{"4 KiB direct, 16 threads, tracked device", device.Path(), writeLoad{threads: 16, request: 4096, flag: unix.O_DIRECT}},
		{"4 KiB direct, 16 threads, the host's disk", other, writeLoad{threads: 16, request: 4096, flag: unix.O_DIRECT}},
	} {
		var ratios, plain []float64
		for pair := range pairs {
			var rates [2]float64
			for _, tracked := range []int{pair % 2, 1 - pair%2} {
				// Both runs follow the loading of a tracker, so that neither alone pays for that.
				tracker := must.Value(writetrack.Start(device))
				if tracked == 0 {
					must.Do(b, tracker.Close())
				}
				rates[tracked] = c.load.during(b, c.path, size, waiting(length)).rate
				must.Do(b, tracker.Close())
			}
			ratios, plain = append(ratios, rates[1]/rates[0]), append(plain, rates[0])
		}
		slices.Sort(ratios)
		rows = append(rows, []string{
			c.name, fmt.Sprintf("%.0f", median(plain)), fmt.Sprintf("%.3f×", median(ratios)),
			ratio(ratios[pairs/4], 1) + " to " + ratio(ratios[pairs*3/4], 1),
		})
	}
	report(b, "What tracking costs a writer",
		fmt.Sprintf("The rate of random writes with a loop device tracked, over that without. %d pairs of runs of %v, taking turns.",
			pairs, length),
		[]string{"WRITER", "WRITES/S", "MEDIAN", "MIDDLE HALF"}, rows)
}
