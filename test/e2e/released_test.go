//go:build linux

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// lines is what seq prints.
func lines(count int) string {
	var text strings.Builder
	for i := range count {
		fmt.Fprintln(&text, i+1)
	}
	return text.String()
}

// testdata/write-sandbox.sh says what the fixture holds.
func TestAReleasedSandboxOpensWholeAndGrows(t *testing.T) {
	t.Parallel()
	b := newBox(t, root)
	fixture, err := filepath.Abs("testdata/sandbox-v1.tar.gz")
	must.Do(t, err)
	must.Do(t, os.MkdirAll(b.dir, 0o700))
	b.run(t, "", "tar", "--extract", "--gzip", "--file", fixture, "--directory", b.dir)
	file := func(pod string) string { return filepath.Join(b.mounted(t, pod, "data").Path, "file") }

	b.stowage(t, "up")
	b.assertNodes(t, true)
	b.assertHolds(t, file("app"), lines(10000))

	// The central controller's open order is finished on the node, and its other records are gone.
	b.awaitField(t, "pvc/ordered", ".status.phase", "Bound")
	contains(t, b.field(t, "pvc/ordered", ".metadata.annotations"), `"volume.kubernetes.io/selected-node":"stowage"`)
	records := b.kubectl(t, "get", "configmaps,csistoragecapacities", "--namespace=kube-system", "--show-labels")
	if strings.Contains(records, "stowage-orders-stowage.local ") || strings.Contains(records, "managed-by=external-provisioner\n") {
		t.Errorf("records that nobody serves are left:\n%s", records)
	}

	copies := sizedClaim("restored", "64Mi", fromSnapshot("old")) + pod("restored", "restored") +
		sizedClaim("cloned", "64Mi", fromClaim("data")) + pod("cloned", "cloned")
	b.run(t, copies+claim("new", waits)+podOn("stowage-2", "new", "new"), "stowage", "up", "--nodes=2", "-f", "-")
	b.assertHolds(t, file("restored"), lines(5000))
	b.assertHolds(t, file("cloned"), lines(10000))
	data := b.fill(t, "new")

	b.stowage(t, "down")
	b.assertNothingLeft(t)
	b.stowage(t, "up")
	b.assertNodes(t, true, true)
	b.assertHolds(t, file("app"), lines(10000))
	b.assertData(t, "new", data)

	// The confined node can also delete what the central controller made.
	volume, content := b.field(t, "pvc/data", ".spec.volumeName"), b.field(t, "vs/old", ".status.boundVolumeSnapshotContentName")
	handles := []string{b.field(t, "pv/"+volume, ".spec.csi.volumeHandle"), b.field(t, "vsc/"+content, ".status.snapshotHandle")}
	for _, handle := range handles {
		if len(storeFiles(t, b, handle)) == 0 {
			t.Fatalf("the store has nothing named %s", handle)
		}
	}
	patience := "--timeout=" + testenv.Patience.String()
	b.kubectl(t, "delete", "pod/app", "vs/old", "pvc/data", patience)
	b.kubectl(t, "wait", "--for=delete", "pv/"+volume, "vsc/"+content, patience)
	for _, handle := range handles {
		if left := storeFiles(t, b, handle); len(left) > 0 {
			t.Errorf("the store still has %v", left)
		}
	}
	b.assertHolds(t, file("restored"), lines(5000))
}
