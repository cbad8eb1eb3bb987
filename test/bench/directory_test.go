//go:build linux

package bench

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testdisk"
)

func BenchmarkDirectorySnapshot(b *testing.B) {
	const rounds, directories, filesEach, largeSize = 3, 100, 100, 128 << 20
	var rows [][]string
	for _, filesystem := range []string{"ext4", "xfs", "btrfs"} {
		d := startLocalDriverIn(b, testdisk.Mount(b, filesystem, 3<<30))
		volume, remove := d.directory(1 << 30)
		data := make([]byte, largeSize)
		must.Value(rand.Read(data))
		must.Do(b, os.WriteFile(filepath.Join(volume, "large"), data, 0o600))
		for i := range directories * filesEach {
			dir := filepath.Join(volume, fmt.Sprint(i/filesEach))
			must.Do(b, errors.Join(os.MkdirAll(dir, 0o700), os.WriteFile(filepath.Join(dir, fmt.Sprint(i)), data[:4096], 0o600)))
		}
		unix.Sync()

		var ours, tools []time.Duration
		for round := range rounds {
			name, start := fmt.Sprint("copy", round), time.Now()
			must.Value(exec.Command("cp", "-a", volume, filepath.Join(d.dir, name)).Output())
			must.Value(exec.Command("sync", "--file-system", d.dir).Output())
			tools = append(tools, time.Since(start))

			start = time.Now()
			request := &csi.CreateSnapshotRequest{Name: name, SourceVolumeId: "directory"}
			must.Value(csi.NewControllerClient(d.conn).CreateSnapshot(b.Context(), request))
			ours = append(ours, time.Since(start))
		}
		remove()
		rows = append(rows, []string{
			filesystem, median(tools).Round(time.Millisecond).String(), median(ours).Round(time.Millisecond).String(),
			ratio(median(ours), median(tools)),
		})
	}
	report(b, "A snapshot of an idle directory volume",
		fmt.Sprintf("%d files of 4 KiB and one of %d MiB, in a pool on a loop device. CreateSnapshot beside cp -a and sync, "+
			"which check nothing. Medians of %d.", directories*filesEach, largeSize>>20, rounds),
		[]string{"POOL", "CP", "DRIVER", "RATIO"}, rows)
}
