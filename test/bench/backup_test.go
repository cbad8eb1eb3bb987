//go:build linux

package bench

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"io"
	mathrand "math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/tests3"
)

var (
	backupMiB   = flag.Int64("backup-mib", 4096, "MiB of large files in the backup benchmark")
	backupFiles = flag.Int("backup-files", 200_000, "small files in the backup benchmark")
	backupStep  = flag.Duration("backup-step", 5*time.Minute, "longest time for one step of another program in the backup benchmark")
)

// backupData is a set of files of equal size.
type backupData struct {
	name  string
	files int
	size  int64
}

// filesIn gives the path of each file by its number.
func filesIn(dir string) func(n int) string {
	return func(n int) string { return filepath.Join(dir, fmt.Sprint(n/1000), fmt.Sprint(n)) }
}

func (d backupData) make(b *testing.B, path func(n int) string) {
	for n := range d.files {
		must.Do(b, os.MkdirAll(filepath.Dir(path(n)), 0o700))
		f := must.Value(os.Create(path(n)))
		must.Value(io.CopyN(f, rand.Reader, d.size))
		must.Do(b, f.Close())
	}
}

// change overwrites one in a hundred of the blocks of 4 KiB, at random.
func (d backupData) change(b *testing.B, path func(n int) string) {
	random, block := mathrand.New(mathrand.NewPCG(1, 2)), noise(b, 4096)
	for range int64(d.files) * d.size / 4096 / 100 {
		f := must.Value(os.OpenFile(path(random.IntN(d.files)), os.O_WRONLY, 0))
		must.Value(rand.Read(block))
		must.Value(f.WriteAt(block, random.Int64N(d.size/4096)*4096))
		must.Do(b, f.Close())
	}
}

// archiver is a program that backs a directory up, and restores it to the same disk.
type archiver interface {
	backUp()
	restore()
	// peak is the most memory that it has held.
	peak() int64
}

// backupRun is what one archiver took for each of backupSteps.
type backupRun struct {
	took []time.Duration
	peak int64
}

var backupSteps = []string{"first backup", "after 1% changed", "restore"}

func (d backupData) measure(b *testing.B, dir string, a archiver) (run backupRun) {
	for i, step := range []func(){a.backUp, a.backUp, a.restore} {
		if i == 1 {
			d.change(b, filesIn(dir))
		}
		unix.Sync()
		start := time.Now()
		step()
		run.took, run.peak = append(run.took, time.Since(start)), a.peak()
		fmt.Printf("%s: %s: %s, %s so far\n", b.Name(), backupSteps[i], inSeconds(run.took[i]), inMebibytes(run.peak))
	}
	return run
}

func inMebibytes(bytes int64) string { return fmt.Sprintf("%d MiB", bytes>>20) }

// filePeer is a program whose steps are given as arguments.
type filePeer struct {
	b                       *testing.B
	program                 string
	environment             []string
	backUpArgs, restoreArgs []string
	most                    int64
}

func (p *filePeer) run(args ...string) {
	ctx, cancel := context.WithTimeout(p.b.Context(), *backupStep)
	defer cancel()
	cmd := exec.CommandContext(ctx, p.program, args...)
	cmd.Env = slices.Concat(tests3.Environment(), p.environment)
	running := testenv.StartCommand(p.b, cmd)
	// The figure that wait returns is at least this process's own.
	for {
		select {
		case <-running.Done():
			must.Do(p.b, cmp.Or(ctx.Err(), running.Wait()))
			return
		case <-time.After(50 * time.Millisecond):
		}
		if process, err := procfs.NewProc(running.Pid()); err == nil {
			status, _ := process.NewStatus()
			p.most = max(p.most, int64(status.VmHWM))
		}
	}
}

func (p *filePeer) backUp()     { p.run(p.backUpArgs...) }
func (p *filePeer) peak() int64 { return p.most }

func (p *filePeer) restore() {
	p.run(p.restoreArgs...)
	unix.Sync()
}

// homeIn keeps a program's settings and caches in a directory.
func homeIn(dir string) []string {
	return []string{"HOME=" + dir, "XDG_CACHE_HOME=", "XDG_CONFIG_HOME="}
}

func newKopia(b *testing.B, program, dir string) archiver {
	server, home := tests3.Start(b), b.TempDir()
	p := &filePeer{
		b: b, program: program,
		environment: append(homeIn(home), "KOPIA_PASSWORD="+tests3.Password, "KOPIA_CHECK_FOR_UPDATES=false"),
		backUpArgs:  []string{"snapshot", "create", "--no-auto-maintenance", dir},
		restoreArgs: []string{"restore", dir, home + "/restored", "--snapshot-time=latest"},
	}
	p.run("repository", "create", "s3", "--bucket", tests3.Bucket, "--prefix=kopia/", "--endpoint", server.Endpoint, "--disable-tls")
	return p
}

func newRestic(b *testing.B, program, dir string) archiver {
	server, home := tests3.Start(b), b.TempDir()
	repository := "s3:http://" + server.Endpoint + "/" + tests3.Bucket + "/restic"
	p := &filePeer{
		b: b, program: program, environment: append(homeIn(home), "RESTIC_PASSWORD="+tests3.Password, "RESTIC_REPOSITORY="+repository),
		backUpArgs: []string{"backup", dir}, restoreArgs: []string{"restore", "latest", "--target", home + "/restored"},
	}
	p.run("init")
	return p
}

// backupSubject is an empty thin volume whose driver has a repository.
type backupSubject struct {
	snapshotSubject
	url  string
	made int
}

func newBackupSubject(b *testing.B, kind string, size int64) *backupSubject {
	url := tests3.Start(b).URL("stowage")
	s := &backupSubject{url: url, snapshotSubject: newEmptySubject(b, "ext4", kind, size, true,
		"--backup-repository=bench="+url, "--backup-secret=bench="+tests3.Secret(b, tests3.Settings()))}
	// As the peers' repositories are, this one is made beforehand, by a backup of another volume.
	must.Value(s.CreateVolume(b.Context(), &csi.CreateVolumeRequest{
		Name: "empty", VolumeCapabilities: []*csi.VolumeCapability{mountCapability("")},
		CapacityRange: &csi.CapacityRange{RequiredBytes: 1},
	}))
	s.backUpVolume("empty")
	return s
}

func (s *backupSubject) last() string { return fmt.Sprint("backup", s.made) }
func (s *backupSubject) backUp()      { s.backUpVolume("data") }
func (s *backupSubject) peak() int64  { return peakRSS(s.process.Pid()) }

func (s *backupSubject) backUpVolume(id string) {
	s.made++
	request := &csi.CreateSnapshotRequest{
		Name: s.last(), SourceVolumeId: id, Parameters: map[string]string{control.RepositoryParameter: "bench"},
	}
	if !must.Value(s.CreateSnapshot(s.b.Context(), request)).GetSnapshot().GetReadyToUse() {
		s.b.Fatal("the backup is not ready")
	}
}

func (s *backupSubject) restore() {
	must.Value(s.CreateVolume(s.b.Context(), &csi.CreateVolumeRequest{
		Name: "restored", VolumeCapabilities: []*csi.VolumeCapability{mountCapability("")}, Parameters: map[string]string{"thin": "true"},
		VolumeContentSource: &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{
			Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: control.BackupHandle("bench", s.last())},
		}},
	}))
}

func BenchmarkBackup(b *testing.B) {
	for _, d := range []backupData{{"large", 16, *backupMiB << 20 / 16}, {"small", *backupFiles, 8 << 10}} {
		b.Run(d.name, func(b *testing.B) { compareBackups(b, d) })
	}
}

func compareBackups(b *testing.B, d backupData) {
	kopia, restic := testenv.Kopia(b), testenv.CondaProgram(b, "restic", "restic=0.18.1")
	// ext4 has an inode for every 16 KiB.
	s := newBackupSubject(b, "ext4", max(512<<20, int64(d.files)*max(d.size, 16<<10)))
	d.make(b, filesIn(s.data))
	// Each peer's server and files are gone before the next begins.
	var runs [3]backupRun
	b.Run("kopia", func(b *testing.B) { runs[1] = d.measure(b, s.data, newKopia(b, kopia, s.data)) })
	b.Run("restic", func(b *testing.B) { runs[2] = d.measure(b, s.data, newRestic(b, restic, s.data)) })
	var alone, beside writeRun
	b.Run("stowage", func(b *testing.B) {
		runs[0] = d.measure(b, s.data, s)
		alone = fsyncLoad.during(b, filesIn(s.data)(0), d.size, waiting(2*time.Second))
		// What the writer is given to back up meanwhile.
		d.change(b, filesIn(s.data))
		unix.Sync()
		beside = fsyncLoad.during(b, filesIn(s.data)(0), d.size, s.backUp)
		fmt.Printf("%s: the writer's longest stall: %s\n", b.Name(), inMilliseconds(beside.longest))
	})
	if slices.ContainsFunc(runs[:], func(run backupRun) bool { return run.took == nil }) {
		return
	}
	var rows [][]string
	for i, step := range backupSteps {
		ours, kopia, restic := runs[0].took[i], runs[1].took[i], runs[2].took[i]
		rows = append(rows, []string{step, inSeconds(ours), inSeconds(kopia), inSeconds(restic), ratio(ours, min(kopia, restic))})
	}
	rows = append(rows,
		[]string{"peak memory", inMebibytes(runs[0].peak), inMebibytes(runs[1].peak), inMebibytes(runs[2].peak), ""},
		[]string{"longest stall (alone: " + inMilliseconds(alone.longest) + ")", inMilliseconds(beside.longest), "", "", ""})
	report(b, fmt.Sprintf("Backups of %d files of %d KiB", d.files, d.size>>10),
		fmt.Sprintf("Random data in one thin ext4 volume, to SeaweedFS on loopback, beside kopia %s and restic %s. One run each, "+
			"with each program's defaults. The peers may find the files in the page cache.",
			strings.Fields(toolOutput(kopia, "--version"))[0], strings.Fields(toolOutput(restic, "version"))[1]),
		[]string{"STEP", "STOWAGE", "KOPIA", "RESTIC", "OF THE FASTER"}, rows)
}

func BenchmarkBackupMemory(b *testing.B) {
	const chunk = 64 << 10
	size := 10 * *backupMiB << 20
	s := newBackupSubject(b, "block", size)
	f, page := must.Value(os.OpenFile(s.data, os.O_WRONLY, 0)), make([]byte, 4096)
	for at := int64(0); at < size; at += chunk {
		must.Value(rand.Read(page))
		must.Value(f.WriteAt(page, at))
	}
	must.Do(b, errors.Join(f.Sync(), f.Close()))

	var rows [][]string
	note := func(step string, a archiver) {
		rows = append(rows, []string{step, inMebibytes(a.peak())})
		fmt.Printf("%s: %s: %s\n", b.Name(), step, inMebibytes(a.peak()))
	}
	s.backUp()
	note(backupSteps[0], s)
	backupData{files: 1, size: size}.change(b, func(int) string { return s.data })
	s.backUp()
	note(backupSteps[1], s)
	reader := &filePeer{b: b, program: testenv.Binary(b)}
	reader.run("backup", "verify", s.last(), "--repository", s.url)
	note("verify", reader)
	report(b, fmt.Sprintf("Memory for backups of %d MiB", size>>20),
		"A thin block volume with 4 KiB of random data in every 64 KiB, to SeaweedFS on loopback. So each chunk is unique, but the "+
			"volume and the repository stay small. Verify reads as a restore does, and writes nothing.",
		[]string{"STEP", "PEAK"}, rows)
}
