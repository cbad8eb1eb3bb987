//go:build linux

package e2e

import (
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/prometheus/procfs"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func TestQuickStart(t *testing.T) {
	asEachUser(t, func(t *testing.T, b *box) {
		example, err := os.ReadFile(filepath.Join(testenv.Root(t), "examples", "quickstart.yaml"))
		must.Do(t, err)
		b.write(t, "quickstart.yaml", string(example))
		output := b.stowage(t, "up", "-f", "quickstart.yaml")

		volumes := b.status(t).Volumes
		if len(volumes) != 1 {
			t.Fatalf("the volumes are %+v, want one", volumes)
		}
		v := volumes[0]
		stable := filepath.Join(b.dir, "node", "volumes", "default", "app", "data")
		want := boxVolume{"default", "app", "data", "data", v.PersistentVolume, "64Mi", "stowage", "Mounted", stable}
		if v != want || !strings.HasPrefix(v.PersistentVolume, "pvc-") {
			t.Errorf("the volume is %+v, want %+v", v, want)
		}
		contains(t, output, "runs no containers", "64Mi", v.Path, "export KUBECONFIG='"+b.kubeconfig()+"'")
		contains(t, b.kubectl(t, "get", "nodes,pods", "--no-headers"), " Ready ", " Running ")
		assertPrivate(t, b)

		file := filepath.Join(v.Path, "hello")
		b.write(t, file, "still here")
		if b.user == root {
			big := filepath.Join(v.Path, "big")
			output, err := b.try("", "dd", "if=/dev/zero", "of="+big, "bs=1M", "count=65")
			if err == nil || !strings.Contains(output, "No space left on device") {
				t.Errorf("writing past the size gave %v\n%s", err, output)
			}
			must.Do(t, os.Remove(big))
		} else {
			contains(t, output, "sizes are not enforced")
		}

		// The built-in example is the same file, so this changes nothing.
		contains(t, b.stowage(t, "up", "--example"), v.Path)

		if b.user == root {
			open, err := os.Open(file)
			must.Do(t, err)
			b.refuse(t, "", []string{"down", "--purge"}, "busy", "its data is kept")
			must.Do(t, open.Close())
			b.assertHolds(t, file, "still here")
		}
		b.stowage(t, "down")
		b.assertNothingLeft(t)
		if status := b.status(t); status.Running || len(status.Volumes) > 0 {
			t.Errorf("after down, the status is %+v", status)
		}

		contains(t, b.stowage(t, "up"), v.Path)
		b.assertHolds(t, file, "still here")

		// A crash of the whole sandbox leaves its mounts behind for down.
		must.Do(t, syscall.Kill(b.status(t).Processes[0].PID, syscall.SIGKILL))
		b.write(t, filepath.Join(b.dir, "mine.txt"), "the user's")
		b.stowage(t, "down", "--purge")
		b.assertNothingLeft(t)
		if left, err := os.ReadDir(b.dir); err != nil || len(left) != 1 || left[0].Name() != "mine.txt" {
			t.Errorf("after the purge the directory holds %v (error %v), want only the user's file", left, err)
		}
	})
}

// assertPrivate checks that the sandbox is closed to other users and other hosts.
func assertPrivate(t *testing.T, b *box) {
	t.Helper()
	entries, err := os.ReadDir(b.dir)
	must.Do(t, err)
	for _, entry := range entries {
		info, err := entry.Info()
		must.Do(t, err)
		closed := fs.FileMode(0o077)
		if entry.Name() == "node" {
			closed = 0o066 // A workload's user may pass through to its own volumes.
		}
		if info.Mode().Perm()&closed != 0 {
			t.Errorf("%s has mode %s", entry.Name(), info.Mode())
		}
	}

	owner := map[string]string{}
	for _, process := range b.status(t).Processes {
		proc, err := procfs.NewProc(process.PID)
		must.Do(t, err)
		targets, err := proc.FileDescriptorTargets()
		must.Do(t, err)
		for _, target := range targets {
			owner[target] = process.Name
		}
	}
	proc, err := procfs.NewDefaultFS()
	must.Do(t, err)
	v4, err := proc.NetTCP() //nolint:staticcheck // The file is slow on a busy host, but right.
	must.Do(t, err)
	v6, _ := proc.NetTCP6() //nolint:staticcheck // The kernel may have no IPv6.
	const listening = 10
	ports := 0
	for _, socket := range append(v4, v6...) {
		if name := owner["socket:["+strconv.FormatUint(socket.Inode, 10)+"]"]; name != "" && socket.St == listening {
			ports++
			if !socket.LocalAddr.IsLoopback() {
				t.Errorf("%s listens on %s", name, socket.LocalAddr)
			}
		}
	}
	if ports == 0 {
		t.Error("found no listening port, not even the API server's")
	}
}
