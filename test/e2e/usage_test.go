//go:build linux

package e2e

import (
	"bufio"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func init() {
	onThreeNodes("df shows volumes as they fill and grow", fillAndGrow)
	onThreeNodes("a limit below the least size is refused", refuseLimit)
}

// These repeat the documented JSON, so that a change to it fails here.
type (
	dfFill  struct{ Total, Used, Available int64 }
	dfClaim struct {
		Name          string
		Size          int64
		Nodes, Pods   []string
		Bytes, Inodes dfFill
		LastSnapshot  time.Time
	}
	dfPool struct {
		Node, Name           string
		Size, Promised, Free int64
	}
	dfReport struct {
		Claims      []dfClaim
		Snapshots   []struct{ Name, Claim string }
		SilentNodes []struct{ Node, Reason string }
		Pools       []dfPool
	}
)

func (b *box) df(t *testing.T, args ...string) (report dfReport) {
	t.Helper()
	args = append([]string{"df", "-o", "json", "--node-timeout=" + testenv.Patience.String()}, args...)
	must.Do(t, json.Unmarshal([]byte(b.stowage(t, args...)), &report))
	return report
}

// foreignVolume is of no driver of ours, so the controller learns its use from the node's statistics.
const foreignVolume = `
---
{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: outsider}, provisioner: example.com/none, allowVolumeExpansion: true}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: outsider}
spec:
  {storageClassName: outsider, accessModes: [ReadWriteOnce], capacity: {storage: 32Mi}, local: {path: %q},
   nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [stowage]}]}]}}}
`

func fillAndGrow(t *testing.T, b *box) {
	b.up(t, class("growing-xfs", xfs)+fmt.Sprintf(foreignVolume, t.TempDir())+
		growing("logs", "300Mi", "growing-xfs", "400Mi")+podOn("stowage-2", "logs", "logs")+
		growing("crumbs", "16Mi", "stowage-wait", "1Gi")+podOn("stowage-3", "crumbs", "crumbs")+
		growing("outsider", "32Mi", "outsider", "1Gi, stowage.local/grow-at: 0.00001%")+podOn("stowage", "outsider", "outsider"))
	data := b.fill(t, "logs")
	b.takeSnapshot(t, "crumbs")
	dir := b.mounted(t, "logs", "data").Path
	claimOf := func(name string) dfClaim {
		report := b.df(t, "-l", "test=growing")
		if len(report.Claims) != 3 || len(report.Snapshots) != 1 || len(report.SilentNodes) > 0 {
			t.Fatalf("df shows %+v", report)
		}
		return report.Claims[slices.IndexFunc(report.Claims, func(c dfClaim) bool { return c.Name == name })]
	}
	if c := claimOf("logs"); c.Size != 300*mebibyte || c.Bytes.Total != filesystemBytes(t, dir) || c.Bytes.Used < mebibyte ||
		fmt.Sprint(c.Nodes, c.Pods) != "[stowage-2] [logs]" || !c.LastSnapshot.IsZero() {
		t.Errorf("df shows %+v", c)
	}

	watch := b.command("stowage", "df", "-l", "test=growing", "--watch", "--interval=200ms")
	lines := bufio.NewScanner(must.Get(watch.StdoutPipe())(t))
	must.Do(t, watch.Start())
	defer time.AfterFunc(3*testenv.Patience, func() { _ = watch.Process.Kill() }).Stop()
	defer func() { _ = watch.Process.Kill() }()
	watchShows := func(words string) {
		for lines.Scan() {
			if strings.HasPrefix(strings.Join(strings.Fields(lines.Text()), " "), words) {
				return
			}
		}
		t.Fatalf("df --watch never showed %q", words)
	}
	watchShows("logs 300Mi")
	fillTo := func(name string, percent int64) {
		used := claimOf("logs").Bytes
		b.run(t, "", "fallocate", "-l", fmt.Sprint(used.Total*percent/100-used.Used), filepath.Join(dir, name))
	}
	fillTo("first", 85)
	watchShows("logs 375Mi")
	must.Do(t, watch.Process.Signal(syscall.SIGINT))
	for lines.Scan() {
		continue
	}
	must.Do(t, watch.Wait())
	b.awaitEvent(t, "pvc/logs", "AutoGrow", "from 300Mi to 375Mi")
	fillTo("second", 95)
	b.awaitEvent(t, "pvc/logs", "AutoGrowAtLimit", "limit of 400Mi")
	b.assertData(t, "logs", data)

	crumbs, before := b.mounted(t, "crumbs", "data").Path, claimOf("crumbs")
	for i := range before.Inodes.Available * 9 / 10 {
		must.Do(t, os.WriteFile(filepath.Join(crumbs, fmt.Sprint(i)), nil, 0o600))
	}
	b.awaitEvent(t, "pvc/crumbs", "AutoGrow", "of the inodes")
	if before.LastSnapshot.IsZero() {
		t.Errorf("df shows %+v, with no snapshot", before)
	}

	testenv.Eventually(t, "the pool to show the volume", func() error {
		pools := b.df(t, "--nodes", "-l", "kubernetes.io/hostname=stowage-2").Pools
		if len(pools) != 1 || pools[0].Node != "stowage-2" || pools[0].Promised < 400*mebibyte || pools[0].Free >= pools[0].Size {
			return fmt.Errorf("df shows %+v", pools)
		}
		return nil
	})
	b.awaitEvent(t, "pvc/outsider", "AutoGrow", "from 32Mi to 40Mi")
	b.kubectl(t, "delete", "pod/logs", "pod/crumbs", "pod/outsider", "vs/crumbs", "pvc/logs", "pvc/crumbs", "pvc/outsider", "pv/outsider")
}

func refuseLimit(t *testing.T, b *box) {
	capped := strings.Replace(sizedClaim("capped", "10M", ""), "resources: {", "resources: {limits: {storage: 10M}, ", 1)
	b.run(t, capped, "kubectl", "apply", "-f", "-")
	b.awaitEvent(t, "pvc/capped", "ProvisioningFailed", "the limit of 10M is below the minimum of 16 MiB")
	b.kubectl(t, "delete", "pvc", "capped")
}
