//go:build linux

package bench

import (
	"crypto/rand"
	"flag"
	"fmt"
	"io"
	mathrand "math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/tests3"
)

var (
	backupMiB   = flag.Int64("backup-mib", 4096, "MiB of large files in the backup benchmark")
	backupFiles = flag.Int("backup-files", 200_000, "small files in the backup benchmark")
)

// backupData is a set of equal files of random bytes.
type backupData struct {
	name  string
	files int
	size  int64
}

func (d backupData) path(dir string, n int) string {
	return filepath.Join(dir, fmt.Sprint(n/1000), fmt.Sprint(n))
}

func (d backupData) make(b *testing.B, dir string) {
	for n := range d.files {
		must.Do(b, os.MkdirAll(filepath.Dir(d.path(dir, n)), 0o700))
		f := must.Value(os.Create(d.path(dir, n)))
		must.Value(io.CopyN(f, rand.Reader, d.size))
		must.Do(b, f.Close())
	}
}

// change overwrites one in a hundred of the data's blocks of 4 KiB, at random.
func (d backupData) change(b *testing.B, dir string) {
	random, block := mathrand.New(mathrand.NewPCG(1, 2)), make([]byte, 4096)
	for range int64(d.files) * d.size / 4096 / 100 {
		f := must.Value(os.OpenFile(d.path(dir, random.IntN(d.files)), os.O_WRONLY, 0))
		must.Value(rand.Read(block))
		must.Value(f.WriteAt(block, random.Int64N(d.size/4096)*4096))
		must.Do(b, f.Close())
	}
}

// archiver is a program that backs the volume up, and restores it to the same disk.
type archiver struct {
	name            string
	backUp, restore func()
	peak            func() int64
	took            []time.Duration
}

// filePeer runs a program whose steps are given as arguments.
func filePeer(b *testing.B, program string, environment []string, prepare, backUp []string, restore func(to string) []string) *archiver {
	if _, err := exec.LookPath(program); err != nil {
		b.Skipf("needs %s", program)
	}
	var peak int64
	home := b.TempDir()
	run := func(args []string) {
		cmd := exec.Command(program, args...)
		cmd.Env = slices.Concat(tests3.Environment(), environment, []string{"HOME=" + home})
		if output, err := cmd.CombinedOutput(); err != nil {
			b.Fatalf("%s: %v\n%s", cmd, err, output)
		}
		peak = max(peak, cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss<<10)
	}
	run(prepare)
	return &archiver{
		name: program, backUp: func() { run(backUp) }, peak: func() int64 { return peak },
		restore: func() {
			run(restore(filepath.Join(home, "restored")))
			unix.Sync()
		},
	}
}

func (s snapshotSubject) backUp(name string) {
	must.Value(s.CreateSnapshot(s.b.Context(), &csi.CreateSnapshotRequest{
		Name: name, SourceVolumeId: "data", Parameters: map[string]string{control.RepositoryParameter: "bench"},
	}))
}

func (s snapshotSubject) archiver() *archiver {
	made := 0
	last := func() string { return fmt.Sprint("backup", made) }
	return &archiver{
		name: "Stowage", peak: func() int64 { return peakRSS(s.process.Pid()) },
		backUp: func() {
			made++
			s.backUp(last())
		},
		restore: func() {
			must.Value(s.CreateVolume(s.b.Context(), &csi.CreateVolumeRequest{
				Name: "restored", VolumeCapabilities: []*csi.VolumeCapability{mountCapability("")},
				VolumeContentSource: &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{
					Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: control.BackupHandle("bench", last())},
				}},
			}))
		},
	}
}

func BenchmarkBackup(b *testing.B) {
	for _, d := range []backupData{{"large", 16, *backupMiB << 20 / 16}, {"small", *backupFiles, 8 << 10}} {
		b.Run(d.name, func(b *testing.B) { compareBackups(b, d) })
	}
}

func compareBackups(b *testing.B, d backupData) {
	server := tests3.Start(b)
	// ext4 has an inode for every 16 KiB.
	s := newEmptySubject(b, "ext4", "ext4", max(512<<20, int64(d.files)*max(d.size, 16<<10)), false,
		"--backup-repository=bench="+server.URL("stowage"), "--backup-secret=bench="+tests3.Secret(b, tests3.Settings()))
	dir := s.data
	d.make(b, dir)
	// As the peers' repositories are, this one is made beforehand, by a backup of an empty volume.
	must.Value(s.CreateVolume(b.Context(), &csi.CreateVolumeRequest{
		Name: "empty", VolumeCapabilities: []*csi.VolumeCapability{mountCapability("")},
		CapacityRange: &csi.CapacityRange{RequiredBytes: 1},
	}))
	must.Value(s.CreateSnapshot(b.Context(), &csi.CreateSnapshotRequest{
		Name: "empty", SourceVolumeId: "empty", Parameters: map[string]string{control.RepositoryParameter: "bench"},
	}))
	all := []*archiver{
		s.archiver(),
		filePeer(b, "kopia", []string{"KOPIA_PASSWORD=" + tests3.Password, "KOPIA_CHECK_FOR_UPDATES=false"},
			[]string{
				"repository", "create", "s3", "--bucket", tests3.Bucket, "--prefix=kopia/",
				"--endpoint", server.Endpoint, "--disable-tls",
			},
			[]string{"snapshot", "create", "--no-auto-maintenance", dir},
			func(to string) []string { return []string{"restore", dir, to, "--snapshot-time=latest"} }),
		filePeer(b, "restic",
			[]string{
				"RESTIC_PASSWORD=" + tests3.Password,
				"RESTIC_REPOSITORY=s3:http://" + server.Endpoint + "/" + tests3.Bucket + "/restic",
			},
			[]string{"init"}, []string{"backup", dir},
			func(to string) []string { return []string{"restore", "latest", "--target", to} }),
	}
	each := func(step func(*archiver) func()) {
		for _, a := range all {
			unix.Sync()
			start := time.Now()
			step(a)()
			a.took = append(a.took, time.Since(start))
		}
	}
	each(func(a *archiver) func() { return a.backUp })
	d.change(b, dir)
	each(func(a *archiver) func() { return a.backUp })
	each(func(a *archiver) func() { return a.restore })

	var rows [][]string
	for i, step := range []string{"first backup", "after 1% changed", "restore"} {
		ours, kopia, restic := all[0].took[i], all[1].took[i], all[2].took[i]
		rows = append(rows, []string{step, inSeconds(ours), inSeconds(kopia), inSeconds(restic), ratio(ours, min(kopia, restic))})
	}
	memory := []string{"peak memory"}
	for _, a := range all {
		memory = append(memory, fmt.Sprintf("%d MiB", a.peak()>>20))
	}
	stall := fsyncLoad.during(b, d.path(dir, 0), d.size, func() { s.backUp("under-a-writer") })
	rows = append(rows, append(memory, ""), []string{"writer's longest stall", inMilliseconds(stall.longest), "", "", ""})
	report(b, fmt.Sprintf("Backups of %d files of %d KiB", d.files, d.size>>10),
		"random data in one ext4 image volume, to SeaweedFS on loopback; one run each, "+
			"with each program's defaults and the page cache as it is",
		[]string{"STEP", "STOWAGE", "KOPIA", "RESTIC", "OF THE FASTER"}, rows)
}
