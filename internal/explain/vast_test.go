package explain

import (
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/runtime/serializer"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/kube"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// Nothing bounds the quantities that a cluster returns. Comparing or adding
// 1e999999999 and 1.5Gi writes out every digit.
func TestAVastQuantityFromAClusterIsHarmlessInAnyField(t *testing.T) {
	const (
		asks     = "resources: {requests: {storage: SIZE}}"
		offers   = "capacity: {storage: SIZE}"
		snapshot = "{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshot"
	)
	pending := func(name, spec string) string { return dumped(claim(name, asks+", "+spec), "", "phase: Pending") }
	parts := strings.Split(strings.ReplaceAll(strings.Join([]string{
		class("@", byHand, ""), class("late", "csi.x", late), class("now", "csi.x", ""),
		pending("static", ""), pending("data", "storageClassName: late"), dumped(pod("web", ""), "", "phase: Pending"),
		pending("clone", "storageClassName: now, dataSource: {kind: PersistentVolumeClaim, name: grows}"),
		pending("restored", "storageClassName: now, dataSource: {apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: s}"),
		dumped(volume("a", offers+", volumeMode: Block"), "", "phase: Available"), dumped(volume("b", offers), "", "phase: Available"),
		dumped(claim("grows", "volumeName: c, resources: {requests: {storage: 1SIZE}}"), completed,
			"phase: Bound, allocatedResourceStatuses: {storage: ControllerResizeInfeasible}, "+
				"allocatedResources: {storage: 1SIZE}, "+offers),
		dumped(volume("c", offers+", csi: {driver: csi.x, volumeHandle: h}, claimRef: {name: grows, uid: u}"), "", "phase: Bound"),
		snapshot + ", metadata: {name: s}, status: {readyToUse: true, boundVolumeSnapshotContentName: c, restoreSize: SIZE}}",
		snapshot + "Content, metadata: {name: c}, spec: {driver: csi.x, volumeSnapshotRef: {name: s}}, status: {snapshotHandle: h}}",
		"{apiVersion: v1, kind: Node, metadata: {name: a, labels: {scene: x}}}",
		"{apiVersion: storage.k8s.io/v1, kind: CSIDriver, metadata: {name: csi.x}, spec: {storageCapacity: true}}",
		"{apiVersion: storage.k8s.io/v1, kind: CSIStorageCapacity, storageClassName: late, nodeTopology: {}, capacity: SIZE}",
		"{apiVersion: storage.k8s.io/v1, kind: CSIStorageCapacity, storageClassName: late, nodeTopology: {}, maximumVolumeSize: SIZE}",
		"{apiVersion: v1, kind: ResourceQuota, spec: {hard: {requests.storage: SIZE}}, status: {used: {requests.storage: SIZE}}}",
		database(asks),
	}, "\x00"), "@", "x"), "SIZE")

	decoder := serializer.NewCodecFactory(kube.Scheme).UniversalDeserializer()
	for vast := 1; vast < len(parts); vast++ {
		source := strings.Join(parts[:vast], "1.5Gi") + "1e999999999" + strings.Join(parts[vast:], "1.5Gi")
		in := input.New(input.Query{AllNamespaces: true})
		for document := range strings.SplitSeq(source, "\x00") {
			object, _, err := decoder.Decode([]byte("---\n"+document), nil, nil)
			must.Do(t, err)
			in.Add(object)
		}
		done := make(chan error, 1)
		go func() {
			w := world.New(in)
			s, err := scopeOf(w)
			if err == nil {
				explain(w, s)
			}
			done <- err
		}()
		select {
		case err := <-done:
			must.Do(t, err)
		case <-time.After(testenv.Patience):
			t.Fatalf("explain spins on the quantity after %q", parts[vast-1])
		}
	}
}
