//go:build linux

package e2e

import (
	"flag"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stowage/stowage/internal/testkit/must"
)

var fillAtFullSpeed = flag.Bool("fill", false, "write 20 MB/s for three minutes into a volume of 1Gi that grows by itself")

// growing is a claim with the label test=growing, and a policy whose other settings follow its ceiling.
func growing(name, size, class, limit string) string {
	return strings.Replace(sizedClaim(name, size, "storageClassName: "+class), "metadata: {",
		"metadata: {labels: {test: growing}, annotations: {stowage.local/grow-limit: "+limit+"}, ", 1)
}

const xfs = "csi.storage.k8s.io/fstype: xfs"

func TestAVolumeThatFillsAt20MBPerSecondNeverRunsOut(t *testing.T) {
	if !*fillAtFullSpeed {
		t.Skip("takes three minutes and 5 GiB of disk; run with -fill")
	}
	b := newBox(t, root)
	b.up(t, class("growing-xfs", xfs)+growing("logs", "1Gi", "growing-xfs", "100Gi")+pod("logs", "logs"))
	dir := b.mounted(t, "logs", "data").Path
	file := must.Get(os.Create(filepath.Join(dir, "log")))(t)
	defer func() { must.Do(t, file.Close()) }()

	const perSecond, seconds = 20, 180
	megabyte, start := noise("log", 1e6), time.Now()
	var fullest float64
	for i := range perSecond * seconds {
		time.Sleep(time.Until(start.Add(time.Duration(i) * time.Second / perSecond)))
		must.Get(file.Write(megabyte))(t)
		var stat syscall.Statfs_t
		must.Do(t, syscall.Statfs(dir, &stat))
		fullest = max(fullest, 100-100*float64(stat.Bavail)/float64(stat.Blocks))
	}
	must.Do(t, file.Sync())
	t.Logf("wrote %d MB in %s; the volume was at most %.1f%% full, and is now %s:\n%s", perSecond*seconds, time.Since(start), fullest,
		b.field(t, "pvc/logs", ".status.capacity.storage"), b.kubectl(t, "get", "events", "--field-selector=reason=AutoGrow"))
}
