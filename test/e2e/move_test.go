//go:build linux

package e2e

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testdisk"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// TestMoves has a sandbox of its own, since it kills servers, empties nodes and counts every volume.
func TestMoves(t *testing.T) {
	t.Parallel()
	testenv.SkipIfShort(t, "starts a cluster")
	testenv.RequireRoot(t)
	small := testdisk.Mount(t, "ext4", 96*mebibyte)
	b := newBox(t, root)
	b.pools = []string{small + "/*/*"}
	b.stowage(t, "up", "--nodes=3", "--pool=small="+small)

	for _, scenario := range []struct {
		name string
		run  func(*testing.T, *box)
	}{
		{"to a node and to a pool", moveAround},
		{"a budget holds, and a cancel changes nothing", cancelMove},
		{"a node is emptied", emptyNode},
		{"a claim of local-path is imported", importClaim},
		{"a standby outlives its node", loseNode},
		{"faults", func(t *testing.T, b *box) { moveUnderFaults(t, b, small) }},
	} {
		if !t.Run(scenario.name, func(t *testing.T) { scenario.run(t, b) }) {
			return
		}
	}
}

func moveAround(t *testing.T, b *box) {
	a := b.deploy(t, "shop", single("shop", "stowage-wait"))
	from, identity := a.node(t), b.field(t, "pvc/"+a.claim, ".metadata.uid}{.spec.volumeName")
	contains(t, a.move(t, "--dry-run"), "from node "+from+" to node", "Pod shop-0 is evicted")
	contains(t, b.kubectl(t, "get", "volumemoves"), "No resources")
	b.refuse(t, "", []string{"move", "pvc/" + a.claim, "--to-node=" + from}, "already")

	to := nodeAfter(from)
	contains(t, a.move(t, "--to-node="+to, "--bandwidth=2Mi"), "MiB/s", "s left", "has its new volume, on node "+to)
	a.assertRunsOn(t, to)
	if now := b.field(t, "pvc/"+a.claim, ".metadata.uid}{.spec.volumeName"); now != identity {
		t.Errorf("the claim's UID and volume were %s and are %s", identity, now)
	}

	a.move(t, "--to-pool=small")
	a.assertRunsOn(t, to)
	b.awaitCopies(t, 1)
	if found := must.Get(filepath.Glob(filepath.Dir(b.pools[0]) + "/" + to + "/volumes/*"))(t); len(found) != 1 {
		t.Errorf("the pool has %q, want the volume", found)
	}

	// The new node may write the claim's status only if the claim selects it.
	b.requestSize(t, a.claim, "40Mi")
	b.awaitField(t, "pv/"+b.field(t, "pvc/"+a.claim, ".spec.volumeName"), ".spec.capacity.storage", "40Mi")
}

func cancelMove(t *testing.T, b *box) {
	a := b.deploy(t, "bank", single("bank", "stowage-wait"))
	from, pod := a.node(t), b.field(t, "pod/"+a.pod, ".metadata.uid")

	unprotect := b.protect(t, a.name)
	outcome := a.moveInBackground(t)
	a.awaitNews(t, "disruption budget")
	contains(t, b.explain(a.claim), "disruption budget", "kubectl delete volumemove")

	// A budget that comes after the rehearsal stops the move with its PV replaced. A silent source makes time for one.
	thaw := b.suspend(t, from, "csi-controller")
	unprotect()
	b.awaitStage(t, "HandingOver")()
	unprotect = b.protect(t, a.name)
	thaw()
	a.awaitNews(t, "disruption budget")
	contains(t, b.field(t, "pv/"+b.field(t, "pvc/"+a.claim, ".spec.volumeName"), ".spec.csi.volumeHandle"), "move-")

	b.followFix(t, a.claim, "kubectl delete volumemove")
	if output, moved := outcome(); moved {
		t.Errorf("the command of a cancelled move succeeded:\n%s", output)
	}
	unprotect()
	a.assertRunsOn(t, from)
	b.awaitCopies(t, 1)
	if now := b.field(t, "pod/"+a.pod, ".metadata.uid"); now != pod {
		t.Error("the pod was restarted")
	}
	b.restartPod(t, a.pod)
	a.assertRunsOn(t, from)
}

// explain returns the report, whether or not it has a finding.
func (b *box) explain(claim string) string {
	output, _ := b.try("", "stowage", "explain", "pvc/"+claim)
	return output
}

// followFix runs the command with a given start that explain suggests.
func (b *box) followFix(t *testing.T, claim, start string) {
	t.Helper()
	report := b.explain(claim)
	command := regexp.MustCompile(start + ".*").FindString(report)
	if command == "" {
		t.Fatalf("%q is not in:\n%s", start, report)
	}
	b.run(t, "", "sh", "-c", command)
}

func emptyNode(t *testing.T, b *box) {
	pair := strings.Replace(single("pair", "stowage-wait"), "mountPath: /data}]",
		"mountPath: /data}, {name: logs, mountPath: /logs}], volumeDevices: [{name: raw, devicePath: /dev/raw}]", 1) + `
    - metadata: {name: logs}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 32Mi}}, storageClassName: plain}
    - metadata: {name: raw}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 32Mi}}, storageClassName: stowage-wait, volumeMode: Block}
`
	a := b.deploy(t, "pair", class("plain", "backend: directory")+pair)
	from := a.node(t)
	b.write(t, filepath.Join(b.mounted(t, a.pod, "logs").Path, "log"), "in a directory")
	b.write(t, b.mounted(t, a.pod, "raw").Path, "on a device")
	b.up(t, claim("bare", waits)+podOn(from, "bare", "bare"))
	b.takeSnapshot(t, a.claim)

	b.kubectl(t, "cordon", from)
	output, err := b.try("", "stowage", "move", "--from-node="+from)
	contains(t, output, "share a pod, so they go together", "Moved 3 of 4 volumes",
		"Not moved: claim default/bare: nothing would recreate pod bare", "Snapshot default/"+a.claim+" stays on node "+from)
	if err == nil || err.Error() != "exit status 1" {
		t.Errorf("with a volume left, the command ended with %v, want exit status 1", err)
	}
	b.kubectl(t, "uncordon", from)
	to := b.field(t, "volumemove/"+a.claim, ".status.toNode")
	a.assertRunsOn(t, to)
	b.assertHolds(t, filepath.Join(b.mounted(t, a.pod, "logs").Path, "log"), "in a directory")
	contains(t, b.run(t, "", "head", "--bytes=11", b.mounted(t, a.pod, "raw").Path), "on a device")

	// The advice about the snapshot holds.
	b.up(t, claim("restored", fromSnapshot(a.claim)))
	b.awaitField(t, "pvc/restored", ".status.phase", "Bound")
	b.stowage(t, "move", "pvc/restored", "--to-node="+to)
	b.up(t, pod("restored", "restored"))
	assertChecksum(t, filepath.Join(b.mounted(t, "restored", "data").Path, "bulk"), a.bulk)
	b.kubectl(t, "delete", "pod/bare", "pod/restored", "pvc/bare", "pvc/restored", "vs/"+a.claim)
}

// localPath is a class and a volume as local-path-provisioner makes them, but reserved for a claim that is yet to come.
func localPath(claim, node, dir string) string {
	return `
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: local-path}
provisioner: rancher.io/local-path
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: pvc-old
  annotations: {local.path.provisioner/selected-node: ` + node + `, pv.kubernetes.io/provisioned-by: rancher.io/local-path}
spec:
  accessModes: [ReadWriteOnce]
  capacity: {storage: 32Mi}
  claimRef: {namespace: default, name: ` + claim + `}
  hostPath: {path: "` + dir + `", type: DirectoryOrCreate}
  persistentVolumeReclaimPolicy: Delete
  storageClassName: local-path
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [` + node + `]}]}]}}
`
}

func importClaim(t *testing.T, b *box) {
	const node = "stowage-2"
	dir := filepath.Join(b.home, "local-path-provisioner", "pvc-old_default_data-wiki-0")
	must.Do(t, os.MkdirAll(dir, 0o777))
	a := b.deploy(t, "wiki", localPath("data-wiki-0", node, dir)+single("wiki", "local-path"))
	b.kubectl(t, "annotate", "pvc", a.claim, "team=docs")
	private, large := filepath.Join(dir, "private"), noise("large", 40*mebibyte)
	b.write(t, private, string(large))
	must.Do(t, os.Chown(private, 1234, 5678))
	must.Do(t, os.Chmod(private, 0o640))
	pod := b.field(t, "pod/"+a.pod, ".metadata.uid")

	output, err := b.try("", "stowage", "move", "--from-class=local-path", "--to-class=stowage-wait")
	contains(t, output, "does not fit", "Moved 0 of 1")
	if now := b.field(t, "pod/"+a.pod, ".metadata.uid"); err == nil || now != pod {
		t.Fatalf("too much data ended the import with %v, and the pod %s is now %s", err, pod, now)
	}
	_, needed, _ := strings.Cut(output, "it needs ")
	needed, _, _ = strings.Cut(needed, "\n")

	args := []string{"--to-class=stowage-wait", "--size=" + strings.TrimSuffix(strings.ReplaceAll(needed, " ", ""), "B")}
	if *everyMoveFault {
		cancelImport(t, a, args)
	}

	pod = b.field(t, "pod/"+a.pod, ".metadata.uid")
	contains(t, a.move(t, args...), dir)
	b.awaitNewPod(t, a.pod, pod)
	a.assertRunsOn(t, node)
	imported := filepath.Join(b.mounted(t, a.pod, "data").Path, "private")
	assertChecksum(t, imported, large)
	contains(t, b.run(t, "", "stat", "--format=%u:%g %a", imported), "1234:5678 640")
	contains(t, b.field(t, "pvc/"+a.claim, ".metadata.labels.app} {.metadata.annotations.team"), "wiki docs")
	// Now and then the StatefulSet is quicker to make the claim, and the move says so.
	if class := b.field(t, "pvc/"+a.claim, ".spec.storageClassName"); class != "stowage-wait" {
		contains(t, b.field(t, "volumemove/"+a.claim, ".status.message"), "its old class")
	}
	b.awaitField(t, "pv/pvc-old", ".status.phase", "Released")
	contains(t, b.field(t, "pv/pvc-old", ".spec.persistentVolumeReclaimPolicy"), "Retain")
	assertChecksum(t, private, large)
	b.kubectl(t, "delete", "pv/pvc-old", "volumemove/"+a.claim)
}

// cancelImport comes after the claim's deletion, and so makes the claim again, on the old volume. A silent agent makes time for that.
func cancelImport(t *testing.T, a *app, args []string) {
	node, pod := a.node(t), a.field(t, "pod/"+a.pod, ".metadata.uid")
	resume := a.suspend(t, node, "node")
	outcome := a.moveInBackground(t, args...)
	a.awaitNews(t, "waiting for pod "+a.pod+" to stop")
	a.kubectl(t, "delete", "volumemove", a.claim, "--timeout="+testenv.Patience.String())
	outcome()
	resume()
	a.awaitNewPod(t, a.pod, pod)
	a.assertRunsOn(t, node)
	contains(t, a.field(t, "pvc/"+a.claim, ".spec.volumeName} {.spec.storageClassName"), "pvc-old local-path")
	a.awaitCopies(t, 0)
}
