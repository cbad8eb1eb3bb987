//go:build linux

package e2e

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/stowage/stowage/internal/testkit/testenv"
)

func init() { onThreeNodes("a StatefulSet keeps its checksums", spreadStatefulSet) }

const spread = `
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: spread}
spec:
  replicas: 3
  podManagementPolicy: Parallel
  selector: &selector {matchLabels: {app: spread}}
  template:
    metadata: {labels: {app: spread}}
    spec:
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: kubernetes.io/hostname, labelSelector: *selector}]
      containers: [{name: c, image: none, volumeMounts: [{name: data, mountPath: /data}]}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 32Mi}}, storageClassName: stowage-wait}
`

// holding is what one pod's volume must hold, and where.
type holding struct {
	node, path string
	data       []byte
}

// spreadStatefulSet has a replica on each node. Each is snapshotted, restored,
// cloned and grown, and then one node is lost and comes back.
func spreadStatefulSet(t *testing.T, b *box) {
	printed := b.up(t, spread)
	replicas := mountedNow(t, b, "spread-", 3)
	want, replicaOn := map[string]holding{}, map[string]boxVolume{}
	var copies strings.Builder
	for _, v := range replicas {
		replicaOn[v.Node] = v
		contains(t, printed, v.Path)
		contains(t, v.Path, "/node/volumes/default/"+v.Pod+"/data")

		restored, cloned := "restored-"+v.Pod, "cloned-"+v.Pod
		want[restored] = holding{node: v.Node, data: b.fill(t, v.Pod)}
		source := b.takeSnapshot(t, v.Claim)
		want[cloned] = holding{node: v.Node, data: b.fill(t, v.Pod)}
		// These pods name no node, and must find their source's.
		copies.WriteString(claim(restored, waits+", "+source) + pod(restored, restored))
		copies.WriteString(claim(cloned, waits+", "+fromClaim(v.Claim)) + pod(cloned, cloned))
	}
	if len(replicaOn) != 3 {
		t.Fatalf("the replicas are %+v, want one on each node", replicas)
	}
	b.up(t, copies.String())
	for _, v := range replicas {
		want[v.Pod] = holding{v.Node, v.Path, b.fill(t, v.Pod)}
	}
	assertHoldings(t, b, want, "")

	growStopped(t, b, replicas)
	assertHoldings(t, b, want, "")

	const lost = "stowage-2"
	victim := replicaOn[lost]
	b.cutPower(t, lost)
	b.awaitField(t, "statefulset/spread", ".status.readyReplicas", "2")
	assertHoldings(t, b, want, lost)
	// The others go on serving, and what is asked of the lost node waits for it.
	b.run(t, claim("meanwhile", waits)+pod("meanwhile", "meanwhile")+snapshot("delayed", victim.Claim), "kubectl", "create", "-f", "-")
	b.mounted(t, "meanwhile", "data")
	if b.field(t, "vs/delayed", ".status.readyToUse") == "true" {
		t.Error("a snapshot was taken on a node that is down")
	}

	b.up(t, spread+snapshot("delayed", victim.Claim))
	mountedNow(t, b, "spread-", 3)
	if taints := b.field(t, "node/"+lost, ".spec.taints"); taints != "" {
		t.Errorf("the node came back with the taints %s", taints)
	}
	b.up(t, sizedClaim("delayed", "64Mi", waits+", "+fromSnapshot("delayed"))+pod("delayed", "delayed"))
	want["delayed"] = holding{node: lost, data: want[victim.Pod].data}
	assertHoldings(t, b, want, "")
}

// growStopped grows ext4 with no pod on it, which every host can do.
func growStopped(t *testing.T, b *box, replicas []boxVolume) {
	b.kubectl(t, "scale", "statefulset/spread", "--replicas=0")
	b.kubectl(t, "wait", "--for=delete", "pods", "--selector=app=spread", "--timeout="+testenv.Patience.String())
	for _, v := range replicas {
		b.requestSize(t, v.Claim, "64Mi")
	}
	for _, v := range replicas {
		b.awaitField(t, "pvc/"+v.Claim, ".status.allocatedResourceStatuses.storage", "NodeResizePending")
	}
	b.up(t, spread)
	for _, v := range replicas {
		b.awaitField(t, "pvc/"+v.Claim, ".status.capacity.storage", "64Mi")
		if size := filesystemBytes(t, v.Path); size <= 32*mebibyte || size > 128*mebibyte {
			t.Errorf("the filesystem of %s has %d bytes", v.Pod, size)
		}
	}
}

func assertHoldings(t *testing.T, b *box, want map[string]holding, lost string) {
	t.Helper()
	volumes := map[string]boxVolume{}
	for _, v := range b.status(t).Volumes {
		volumes[v.Pod] = v
	}
	for pod, h := range want {
		switch v := volumes[pod]; {
		case v.Node != h.node || (v.State == "Mounted") == (h.node == lost):
			t.Errorf("the volume of %s is %+v, want it on %s", pod, v, h.node)
		case h.node == lost:
		case h.path != "" && v.Path != h.path:
			t.Errorf("the path of %s changed from %s to %s", pod, h.path, v.Path)
		default:
			assertChecksum(t, filepath.Join(v.Path, "file"), h.data)
		}
	}
}
