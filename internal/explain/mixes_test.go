package explain

import (
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stowage/stowage/internal/explain/report"
)

// A dump is not one instant, and people edit and trim them. So any mix of these
// must give a report, however little sense it makes.
func TestAnyMixOfObjectsIsExplained(t *testing.T) {
	const (
		deleted = "deletionTimestamp: '2020-01-01T00:00:00Z', finalizers: [kubernetes.io/pvc-protection, " +
			"kubernetes.io/pv-protection, snapshot.storage.kubernetes.io/pvc-as-source-protection], "
		chosen = "annotations: {volume.kubernetes.io/selected-node: a, volume.kubernetes.io/storage-provisioner: csi.x}, "
		snap   = "{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshot, metadata: {name: s}, spec: {"
	)
	r := rand.New(rand.NewPCG(1, 2))
	pick := func(choices ...string) string { return choices[r.IntN(len(choices))] }
	vary := func(object string, statuses ...string) string {
		varied := dumped(object, pick("", "", "uid: u, ", completed, deleted, chosen), pick(append(statuses, "")...))
		return pick("", object, varied, dumped(object, completed, statuses[0]))
	}
	someClaim := func(name string) string {
		return vary(claim(name, pick("", "storageClassName: null", "storageClassName: ''",
			"accessModes: [ReadWriteOncePod]", "volumeMode: Block")+
			pick("", ", volumeName: a", ", selector: {matchExpressions: [{key: a, operator: Bad}]}", ", selector: {}",
				", dataSource: {kind: PersistentVolumeClaim, name: other}",
				", dataSource: {apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: s}")),
			"phase: Bound, capacity: {storage: 1Gi}", "phase: Pending", "phase: Lost",
			"phase: Bound, capacity: {storage: 1M}, allocatedResourceStatuses: {storage: NodeResizeInfeasible}")
	}
	for range 1500 {
		documents := []string{
			someClaim("data"), someClaim("other"),
			vary(volume("a", pick("volumeMode: Filesystem", "csi: {driver: csi.x, volumeHandle: h}",
				"nodeAffinity: {}", "persistentVolumeReclaimPolicy: Delete")+
				pick("", ", claimRef: {namespace: default, name: data}",
					", claimRef: {namespace: default, name: data, uid: u}", ", claimRef: {}")),
				"phase: Bound", "phase: Released", "phase: Failed"),
			vary(pod("web", pick("", "nodeName: a", "nodeName: b", "nodeSelector: {}", ephemeralVolume)),
				"phase: Pending", "phase: Running"),
			pick("", defaultClass, class("@", "csi.x", ""), class("@", "csi.x", late), class("@", byHand, late), class("@", "", late)),
			pick("", "{apiVersion: v1, kind: Node, metadata: {name: a, labels: {scene: x}}, "+
				"spec: {unschedulable: "+pick("true", "false")+"}}"),
			pick("", "{apiVersion: storage.k8s.io/v1, kind: CSIDriver, metadata: {name: csi.x}, spec: {storageCapacity: true}}"),
			pick("", "{apiVersion: storage.k8s.io/v1, kind: CSIStorageCapacity, metadata: {name: c}, storageClassName: x, capacity: 1M}"),
			pick("", "{apiVersion: storage.k8s.io/v1, kind: VolumeAttachment, metadata: {name: v}, "+
				"spec: {nodeName: a, source: {persistentVolumeName: a}}}"),
			vary(snap+pick("", "source: {persistentVolumeClaimName: other}", "source: {volumeSnapshotContentName: c}")+"}}",
				"readyToUse: true", "error: {}"),
			pick("", "{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshotContent, metadata: {name: c}}"),
		}
		source := strings.ReplaceAll(strings.Join(documents, "\n---\n"), ", , ", ", ")
		result, err := offline(source)
		if err != nil && strings.HasPrefix(err.Error(), "the input has no") {
			continue
		} else if err != nil {
			t.Fatalf("%v in\n%s", err, source)
		}
		for _, f := range result.Findings {
			if f.Message == "" || report.Titles[f.Cause] == "" || len(f.Fixes) == 0 {
				t.Fatalf("finding %+v is not whole, in\n%s", f, source)
			}
		}
	}
}
