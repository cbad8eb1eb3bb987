//go:build linux

package e2e

import (
	"flag"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"google.golang.org/grpc"

	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/socket"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/tests3"
)

var everyKill = flag.Bool("every-kill", false, "kill the controllers during backup, restore and maintenance, which takes up to 9 minutes")

// pidsOf waits until that many processes run whose names begin with one of the prefixes.
func (b *box) pidsOf(t *testing.T, count int, prefixes ...string) (pids []int) {
	testenv.Eventually(t, fmt.Sprint(count, " of ", prefixes), func() error {
		pids = nil
		for _, process := range b.status(t).Processes {
			if process.PID > 0 && slices.ContainsFunc(prefixes, func(p string) bool { return strings.HasPrefix(process.Name, p) }) {
				pids = append(pids, process.PID)
			}
		}
		if len(pids) != count {
			return fmt.Errorf("there are %v", pids)
		}
		return nil
	})
	return pids
}

// copying returns a check of whether one of the three drivers is in the middle of a copy.
func (b *box) copying(t *testing.T) func() bool {
	var drivers []*grpc.ClientConn
	for _, pid := range b.pidsOf(t, 3, "driver") {
		for _, arg := range must.Get(must.Get(procfs.NewProc(pid))(t).CmdLine())(t) {
			if address, ok := strings.CutPrefix(arg, "--csi-address="); ok {
				conn := must.Get(socket.GRPC(address))(t)
				t.Cleanup(func() { must.Do(t, conn.Close()) })
				drivers = append(drivers, conn)
			}
		}
	}
	return func() bool {
		return slices.ContainsFunc(drivers, func(conn *grpc.ClientConn) bool {
			jobs := must.Get(control.ListJobs.Call(t.Context(), conn, struct{}{}))(t)
			return len(jobs) > 0 && jobs[0].DoneBytes > 0 && jobs[0].DoneBytes < jobs[0].TotalBytes
		})
	}
}

// The drivers live on, so this waits for the maintenance that they begin by themselves, after 5 to 7.5 minutes.
func TestBackupsSurviveKillsOfEveryController(t *testing.T) {
	if !*everyKill {
		t.Skip("needs -every-kill")
	}
	t.Parallel()
	b, server := newBox(t, root), tests3.Start(t)
	b.withKeys(t, "up", "--nodes=3", "--backup-repository", server.URL("shared"))
	killDuring := func(t *testing.T, what, manifest string, underWay func() bool) {
		pids := b.pidsOf(t, 4, "controller", "csi-controller")
		if manifest != "" {
			b.run(t, manifest, "kubectl", "create", "-f", "-")
		}
		for deadline := time.Now().Add(8 * time.Minute); !underWay(); time.Sleep(20 * time.Millisecond) {
			if time.Now().After(deadline) {
				t.Fatalf("no %s was seen", what)
			}
		}
		for _, pid := range pids {
			must.Do(t, syscall.Kill(pid, syscall.SIGKILL))
		}
		t.Logf("all controllers were killed during %s", what)
	}

	nodes, data := b.status(t).Nodes, map[string][]byte{}
	var backups string
	for _, node := range nodes {
		name := node.Name
		b.up(t, sizedClaim(name, "128Mi", waits)+podOn(name, name, name))
		data[name] = noise(name, 80*mebibyte)
		b.write(t, filepath.Join(b.mounted(t, name, "data").Path, "file"), string(data[name]))
		backups += fmt.Sprintf("---\n{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshot, metadata: {name: %s}, "+
			"spec: {volumeSnapshotClassName: stowage-backup, source: {persistentVolumeClaimName: %[1]s}}}\n", name)
	}
	// restores puts each backup on the next node.
	restores := func(suffix string) (manifest string) {
		for i, node := range nodes {
			name := node.Name + suffix
			manifest += sizedClaim(name, "128Mi", waits+", "+fromSnapshot(node.Name)) + podOn(nodes[(i+1)%3].Name, name, name)
		}
		return manifest
	}
	check := func(t *testing.T, suffix string) {
		for name, want := range data {
			b.assertData(t, name+suffix, want)
		}
	}

	killDuring(t, "a backup", backups, b.copying(t))
	for name := range data {
		b.awaitField(t, "vs/"+name, ".status.readyToUse", "true")
	}
	killDuring(t, "a restore", restores("-early"), b.copying(t))
	check(t, "-early")
	t.Run("maintenance", func(t *testing.T) {
		maintaining := func() bool { return server.Objects("shared/zturn-maintenance").Len() > 0 }
		killDuring(t, "maintenance", "", maintaining)
		testenv.Eventually(t, "the end of maintenance", func() error {
			if maintaining() || server.Objects("shared/kopia.maintenance").Len() == 0 {
				return fmt.Errorf("the repository has %v", server.Objects("shared/"))
			}
			return nil
		})
		b.run(t, restores("-late"), "kubectl", "create", "-f", "-")
		check(t, "-late")
	})
}
