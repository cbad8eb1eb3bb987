package testcluster

import (
	"context"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"

	"github.com/stowage/stowage/internal/snapshotcrd"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// StandardSnapshotDefinitions reads the definitions of snapshots and of their groups from the external-snapshotter module.
func StandardSnapshotDefinitions(tb testing.TB) []*snapshotcrd.Definition {
	tb.Helper()
	list := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "github.com/kubernetes-csi/external-snapshotter/client/v8")
	list.Dir = testenv.Root(tb)
	module := os.DirFS(strings.TrimSpace(string(must.Get(list.Output())(tb))))
	return must.Get(snapshotcrd.Read(module, "config/crd/*"+snapshotv1.GroupName+"_*.yaml"))(tb)
}

// InstallDefinitions installs the standard snapshot API, as most clusters have it, and Stowage's own kinds.
func (c *Cluster) InstallDefinitions(tb testing.TB) {
	tb.Helper()
	own := slices.DeleteFunc(must.Get(snapshotcrd.Shipped())(tb), func(d *snapshotcrd.Definition) bool {
		return strings.HasSuffix(d.Spec.Group, snapshotv1.GroupName)
	})
	must.Do(tb, snapshotcrd.Apply(context.Background(), c.Config, append(StandardSnapshotDefinitions(tb), own...)))
}
