//go:build linux

package e2e

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func init() { onThreeNodes("a StatefulSet's claim is rolled back", rollBackClaim) }

// single is a StatefulSet of one pod, NAME-0, whose claim is data-NAME-0.
func single(name, class string) string {
	return fmt.Sprintf(`
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: %[1]s}
spec:
  selector: {matchLabels: {app: %[1]s}}
  template:
    metadata: {labels: {app: %[1]s}}
    spec: {containers: [{name: c, image: none, volumeMounts: [{name: data, mountPath: /data}]}]}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 32Mi}}, storageClassName: %[2]s}
`, name, class)
}

// protect keeps the pod of a single StatefulSet from eviction, until the test calls what it returns.
func (b *box) protect(t *testing.T, name string) (undo func()) {
	t.Helper()
	b.awaitField(t, "statefulset/"+name, ".status.readyReplicas", "1")
	b.kubectl(t, "create", "poddisruptionbudget", name, "--selector=app="+name, "--min-available=1")
	b.awaitField(t, "pdb/"+name, ".status.currentHealthy", "1")
	return func() { b.kubectl(t, "delete", "pdb", name) }
}

// awaitNewPod returns once a pod's successor has its volume.
func (b *box) awaitNewPod(t *testing.T, pod, oldUID string) {
	t.Helper()
	testenv.Eventually(t, "another pod "+pod, func() error {
		uid, err := b.try("", "kubectl", "get", "pod", pod, "-o", `jsonpath={.metadata.uid} {.status.phase}`)
		if err != nil || strings.HasPrefix(uid, oldUID) || !strings.HasSuffix(uid, "Running") {
			return fmt.Errorf("it is %q", uid)
		}
		return nil
	})
}

func (b *box) restartPod(t *testing.T, pod string) {
	t.Helper()
	uid := b.field(t, "pod/"+pod, ".metadata.uid")
	b.kubectl(t, "delete", "pod", pod)
	b.awaitNewPod(t, pod, uid)
}

func (b *box) awaitEvent(t *testing.T, object string, want ...string) {
	t.Helper()
	testenv.Eventually(t, "an event of "+object, func() error {
		output := b.kubectl(t, "events", "--for", object)
		for _, part := range want {
			if !strings.Contains(output, part) {
				return fmt.Errorf("%q is not in:\n%s", part, output)
			}
		}
		return nil
	})
}

func rollBackClaim(t *testing.T, b *box) {
	const pod, name = "till-0", "data-till-0"
	const object = "volumerestore/" + name
	b.up(t, single("till", "stowage-wait"))
	node := b.mounted(t, pod, "data").Node
	saved := b.fill(t, pod)
	b.takeSnapshot(t, name)
	present := b.fill(t, pod)
	identity := func() string { return b.field(t, "pvc/"+name, ".metadata.uid} {.spec.volumeName") }
	before, podUID := identity(), b.field(t, "pod/"+pod, ".metadata.uid")
	command := []string{"restore", "pvc/" + name, "--from", "snapshot/" + name, "--restart-pods"}

	elsewhere := map[bool]string{true: "stowage-3", false: "stowage-2"}[node == "stowage-2"]
	b.up(t, claim("till-far", waits)+podOn(elsewhere, "till-far", "till-far"))
	b.takeSnapshot(t, "till-far")
	b.refuse(t, "", command[:4], "pod till-0 uses claim data-till-0", "--restart-pods")
	b.refuse(t, "", []string{"restore", "pvc/" + name, "--from=snapshot/absent"}, "snapshot absent does not exist")
	b.refuse(t, "", []string{"restore", "pvc/" + name, "--from=snapshot/till-far", "--restart-pods"},
		"keeps its present data", "is on node "+elsewhere)
	b.refuse(t, "", []string{"restore", "pvc/till-far", "--from=snapshot/till-far", "--restart-pods"},
		"nothing would recreate pod till-far")
	undo := b.protect(t, "till")
	b.refuse(t, "", command, "evict pod till-0", "disruption budget")
	undo()
	if b.field(t, "pod/"+pod, ".metadata.uid") != podUID {
		t.Fatal("a refused restore restarted the pod")
	}

	// orphan is the restore of a command that was killed before it evicted anything.
	orphan := func(seconds int) {
		b.kubectl(t, "delete", object, "--ignore-not-found")
		b.run(t, fmt.Sprintf(`---
{apiVersion: stowage.local/v1alpha1, kind: VolumeRestore, metadata: {name: %[1]s}, spec: {
  claim: {name: %[1]s, uid: %[2]q}, snapshot: {name: %[1]s, uid: %[3]q}, nodeName: %[4]s, waitForPodsSeconds: %[5]d}}`,
			name, b.field(t, "pvc/"+name, ".metadata.uid"), b.field(t, "vs/"+name, ".metadata.uid"), node, seconds),
			"kubectl", "create", "-f", "-")
	}
	t.Log("a restore that nobody finishes lets pods in again, to the present data")
	orphan(1)
	b.awaitField(t, object, ".status.phase", "Failed")
	b.awaitEvent(t, "pvc/"+name, "RestoreFailed", "did not stop within 1s")
	b.restartPod(t, pod)
	b.assertData(t, pod, present)

	t.Log("so does one that is deleted")
	orphan(600)
	b.awaitField(t, object, ".status.phase", "WaitingForPods")
	b.kubectl(t, "delete", object)
	b.restartPod(t, pod)
	b.assertData(t, pod, present)

	t.Log("the command finishes one, though the node's driver and controller were killed")
	orphan(600)
	b.awaitField(t, object, ".status.phase", "WaitingForPods")
	killed := 0
	for _, process := range b.status(t).Processes {
		if process.Node == node && (strings.Contains(process.Name, "driver") || strings.Contains(process.Name, "controller")) {
			must.Do(t, syscall.Kill(process.PID, syscall.SIGKILL))
			killed++
		}
	}
	if killed != 2 {
		t.Fatalf("killed %d of %+v, want 2", killed, b.status(t).Processes)
	}
	podUID = b.field(t, "pod/"+pod, ".metadata.uid")
	contains(t, b.stowage(t, command...), "Joining", "Evicted pod till-0", "now holds the data of snapshot")
	b.awaitNewPod(t, pod, podUID)
	b.assertData(t, pod, saved)

	t.Log("a restore happens once, and the next one again")
	present = b.fill(t, pod)
	b.restartPod(t, pod)
	b.assertData(t, pod, present)
	podUID = b.field(t, "pod/"+pod, ".metadata.uid")
	t.Log(b.stowage(t, command...))
	b.awaitNewPod(t, pod, podUID)
	b.assertData(t, pod, saved)

	t.Log("an interrupt abandons one")
	b.kubectl(t, "delete", object)
	present = b.fill(t, pod)
	b.kubectl(t, "scale", "statefulset/till", "--replicas=0")
	b.kubectl(t, "wait", "--for=delete", "pod/"+pod, "--timeout="+testenv.Patience.String())
	release := b.stall(t, b.field(t, "vsc/"+b.field(t, "vs/"+name, ".status.boundVolumeSnapshotContentName"), ".status.snapshotHandle"))
	cmd := b.command("stowage", command[:4]...)
	process := testenv.StartCommand(t, cmd)
	b.kubectl(t, "wait", "--for=create", object)
	b.awaitField(t, object, ".status.phase", "Copying")
	uid := b.field(t, object, ".metadata.uid")
	must.Do(t, cmd.Process.Signal(os.Interrupt))
	testenv.Eventually(t, "the command to end", func() error {
		if output := process.Output(); !strings.Contains(output, "the restore is abandoned") {
			return fmt.Errorf("it has printed %q", output)
		}
		return nil
	})
	b.awaitLog(t, "abandoning a restore", uid)
	release()
	b.kubectl(t, "wait", "--for=delete", object, "--timeout="+testenv.Patience.String())
	b.kubectl(t, "scale", "statefulset/till", "--replicas=1")
	b.assertData(t, pod, present)
	if after := identity(); after != before {
		t.Errorf("the claim and its volume were %s, and are %s", before, after)
	}
}
