//go:build linux

package bench

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"

	"github.com/stowage/stowage/internal/socket"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// localDriver is the built driver in loop mode, on a store in the temporary directory.
type localDriver struct {
	b    *testing.B
	dir  string
	conn *grpc.ClientConn
}

func startLocalDriver(b *testing.B) localDriver {
	testenv.RequireRoot(b)
	return startLocalDriverIn(b, b.TempDir())
}

func startLocalDriverIn(b *testing.B, dir string) localDriver {
	d := localDriver{b: b, dir: dir}
	address := "unix://" + filepath.Join(d.dir, "csi.sock")
	testenv.Start(b, testenv.Binary(b), "driver", "--mode=loop", "--node-name=bench", "--reserve=0",
		"--store", filepath.Join(d.dir, "store"), "--csi-address", address)
	d.conn = must.Value(socket.GRPC(address))
	b.Cleanup(func() { must.Do(d.b, d.conn.Close()) })
	must.Value(csi.NewIdentityClient(d.conn).Probe(b.Context(), &csi.ProbeRequest{}, grpc.WaitForReady(true)))
	return d
}

// mount creates and stages a reserved volume.
func (d localDriver) mount(filesystem string, size int64) (path string, remove func()) {
	return d.stage(filesystem, mountCapability(filesystem), size, nil)
}

// directory creates and publishes a directory volume, whose ID is "directory".
func (d localDriver) directory(size int64) (path string, remove func()) {
	const id = "directory"
	ctx, node, capability := d.b.Context(), csi.NewNodeClient(d.conn), mountCapability("")
	staging, unstage := d.stage(id, capability, size, map[string]string{"backend": "directory"})
	path = staging + "-published"
	must.Value(node.NodePublishVolume(ctx, &csi.NodePublishVolumeRequest{
		VolumeId: id, StagingTargetPath: staging, TargetPath: path, VolumeCapability: capability,
	}))
	return path, func() {
		must.Value(node.NodeUnpublishVolume(ctx, &csi.NodeUnpublishVolumeRequest{VolumeId: id, TargetPath: path}))
		unstage()
	}
}

func mountCapability(filesystem string) *csi.VolumeCapability {
	return &csi.VolumeCapability{
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
		AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{FsType: filesystem}},
	}
}

func (d localDriver) stage(name string, c *csi.VolumeCapability, size int64, parameters map[string]string) (path string, remove func()) {
	ctx, controller, node := d.b.Context(), csi.NewControllerClient(d.conn), csi.NewNodeClient(d.conn)
	path = filepath.Join(d.dir, name)
	id := must.Value(controller.CreateVolume(ctx, &csi.CreateVolumeRequest{
		Name: name, CapacityRange: &csi.CapacityRange{RequiredBytes: size}, VolumeCapabilities: []*csi.VolumeCapability{c},
		Parameters: parameters,
	})).Volume.VolumeId
	must.Value(node.NodeStageVolume(ctx, &csi.NodeStageVolumeRequest{VolumeId: id, StagingTargetPath: path, VolumeCapability: c}))
	return path, func() {
		must.Value(node.NodeUnstageVolume(ctx, &csi.NodeUnstageVolumeRequest{VolumeId: id, StagingTargetPath: path}))
		must.Value(controller.DeleteVolume(ctx, &csi.DeleteVolumeRequest{VolumeId: id}))
	}
}

// fioRate runs one job on the file in dir, and returns its bytes a second.
func fioRate(dir, job string) float64 {
	cmd := exec.Command("fio", strings.Fields("--name=job --filename=fio.data --size=1g --output-format=json "+job)...)
	cmd.Dir = dir
	type direction struct {
		Rate float64 `json:"bw_bytes"`
	}
	var result struct {
		Jobs []struct{ Read, Write direction }
	}
	if err := json.Unmarshal(must.Value(cmd.Output()), &result); err != nil {
		panic(err)
	}
	return result.Jobs[0].Read.Rate + result.Jobs[0].Write.Rate
}

func BenchmarkVolumeIO(b *testing.B) {
	if _, err := exec.LookPath("fio"); err != nil {
		b.Skip("needs fio")
	}
	const (
		rounds = 5
		direct = "--direct=1 --ioengine=libaio "
		timed  = " --time_based --runtime=1"
	)
	d := startLocalDriver(b)
	volume, remove := d.mount("ext4", 2<<30)
	defer remove()
	places := []string{d.dir, volume}
	for _, dir := range places {
		fioRate(dir, direct+"--rw=write --bs=1m --iodepth=8 --end_fsync=1")
	}
	var rows [][]string
	for _, w := range []struct {
		name, job, unit string
		per             float64
	}{
		{"sequential read, 1 MiB, depth 8", direct + "--rw=read --bs=1m --iodepth=8" + timed, "MiB/s", 1 << 20},
		{"sequential write, 1 MiB, depth 8", direct + "--rw=write --bs=1m --iodepth=8 --end_fsync=1" + timed, "MiB/s", 1 << 20},
		{"sequential read, buffered", "--rw=read --bs=1m", "MiB/s", 1 << 20},
		{"sequential write, buffered", "--rw=write --bs=1m --end_fsync=1", "MiB/s", 1 << 20},
		{"random read, 4 KiB, depth 32", direct + "--rw=randread --bs=4k --iodepth=32" + timed, "IOPS", 4096},
		{"random write, 4 KiB, depth 32", direct + "--rw=randwrite --bs=4k --iodepth=32" + timed, "IOPS", 4096},
		{"4 KiB write and fsync", "--rw=write --bs=4k --fsync=1" + timed, "IOPS", 4096},
	} {
		var rates [2][]float64
		var ratios []float64
		for round := range rounds {
			for _, i := range []int{round % 2, 1 - round%2} {
				rates[i] = append(rates[i], fioRate(places[i], w.job)/w.per)
			}
			ratios = append(ratios, rates[1][round]/rates[0][round])
		}
		rows = append(rows, []string{
			w.name, fmt.Sprintf("%.0f %s", median(rates[0]), w.unit), fmt.Sprintf("%.0f %s", median(rates[1]), w.unit),
			ratio(median(ratios), 1), ratio(slices.Min(ratios), 1) + " to " + ratio(slices.Max(ratios), 1),
		})
	}
	report(b, "I/O in a volume, beside the filesystem that holds it",
		fmt.Sprintf("fio on a written 1 GiB file, in a reserved ext4 volume and in a plain directory beside the store. "+
			"Medians of %d pairs of runs, taking turns to go first. Buffered jobs start with the file out of the page cache "+
			"and pass over it once; the others run for 1 s. Jobs with a depth use O_DIRECT.", rounds),
		[]string{"WORKLOAD", "HOST", "VOLUME", "RATIO", "RANGE"}, rows)
}

func BenchmarkVolumeCreation(b *testing.B) {
	const rounds = 5
	d := startLocalDriver(b)
	file, dir := filepath.Join(d.dir, "plain.img"), filepath.Join(d.dir, "plain")
	must.Do(d.b, os.Mkdir(dir, 0o700))
	var rows [][]string
	for _, filesystem := range []string{"ext4", "xfs"} {
		for _, gibibytes := range []int64{1, 20} {
			var ours, tools []time.Duration
			for range rounds {
				start := time.Now()
				_, remove := d.mount(filesystem, gibibytes<<30)
				ours = append(ours, time.Since(start))
				remove()

				start = time.Now()
				must.Value(exec.Command("fallocate", "--length", fmt.Sprint(gibibytes<<30), file).Output())
				must.Value(exec.Command("mkfs."+filesystem, "-q", file).Output())
				must.Value(exec.Command("mount", "-o", "loop", file, dir).Output())
				tools = append(tools, time.Since(start))
				must.Do(d.b, unix.Unmount(dir, 0))
				must.Do(d.b, os.Remove(file))
			}
			rows = append(rows, []string{
				fmt.Sprintf("%s, %d GiB", filesystem, gibibytes),
				median(tools).Round(time.Millisecond).String(), median(ours).Round(time.Millisecond).String(),
				ratio(median(ours), median(tools)),
			})
		}
	}
	report(b, "From nothing to a mounted volume",
		fmt.Sprintf("CreateVolume and NodeStageVolume over gRPC, beside fallocate, mkfs and mount -o loop with their defaults, "+
			"which keep no record and no reservation. Medians of %d.", rounds),
		[]string{"VOLUME", "TOOLS", "DRIVER", "RATIO"}, rows)
}
