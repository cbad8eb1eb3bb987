package provisioner_test

import (
	"path"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/controller/csi/sidecar"
	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testhost"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

// localIn describes a driver that attaches nothing, whose controller caches only its node's volumes.
func localIn(zone, name string) faultdriver.Options {
	return faultdriver.Options{
		Name: name, Topology: true, Zone: zone,
		Without: []csi.ControllerServiceCapability_RPC_Type{csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME},
	}
}

func TestEachNodeServesItsOwnClaims(t *testing.T) {
	w := testworld.Parallel(t, localIn("a", ""))
	driverA, driverB := w.Driver, faultdriver.Start(t, localIn("b", w.ID))
	a, b := w.AddNode("a"), w.AddNode("b")
	w.Drive(sidecar.Options{NodeName: a.Name})
	w.Drive(sidecar.Options{NodeName: b.Name, Addresses: []string{driverB.Address}})
	w.AddClass()

	// The two drivers give their first disks the same ID.
	onA, onB := w.AddClaim("on-a", testworld.On(a)), w.AddClaim("on-b", testworld.On(b))
	w.Bound(onA)
	volume := w.Bound(onB)

	clone := w.AddClaim("clone", func(c *claim) {
		c.Spec.DataSource = &corev1.TypedLocalObjectReference{Kind: "PersistentVolumeClaim", Name: onA.Name}
	})
	w.Bound(clone)
	driverA.SetCapacity("a", 2*testworld.GiB)
	anywhere := w.AddClaim("anywhere")
	w.Bound(anywhere)
	if clone.Annotations[storagehelpers.AnnSelectedNode] != a.Name || anywhere.Annotations[storagehelpers.AnnSelectedNode] != b.Name {
		t.Errorf("the clone is on %s, want its source's node, and the other on %s, want the one with room",
			clone.Annotations[storagehelpers.AnnSelectedNode], anywhere.Annotations[storagehelpers.AnnSelectedNode])
	}

	w.Delete(onB)
	w.Gone(volume)
	if len(driverA.Disks()) != 2 || len(driverB.Disks()) != 1 || driverA.Calls("DeleteVolume") > 0 {
		t.Errorf("node a has %+v, and node b has %+v", driverA.Disks(), driverB.Disks())
	}
}

func cloneOf(source string) func(*claim) {
	return func(c *claim) { c.Spec.DataSource = testhost.FromClaim(source) }
}

func sized(size string) func(*claim) {
	return func(c *claim) { c.Spec.Resources.Requests = testworld.Storage(size) }
}

// twoNodes adds the nodes a and b, and runs b's controller. The world's own driver is a's.
func twoNodes(w *testworld.World) (a, b *corev1.Node, driverB *faultdriver.Driver) {
	a, b = w.AddNode("a"), w.AddNode("b")
	driverB = faultdriver.Start(w, localIn("b", w.ID))
	w.Drive(sidecar.Options{NodeName: b.Name, Addresses: []string{driverB.Address}})
	return a, b, driverB
}

func selectedNode(c *claim) string { return c.Annotations[storagehelpers.AnnSelectedNode] }

func TestACopyWaitsForItsSourcesNodeToReturnAndTakesItsCompanionAlong(t *testing.T) {
	w := testworld.Parallel(t, localIn("a", ""))
	a, b, driverB := twoNodes(w)
	stop := w.Drive(sidecar.Options{NodeName: a.Name})
	w.AddClass(testworld.Late)
	w.Bound(w.AddClaim("source", testworld.On(a)))
	stop()

	clone := w.AddClaim("clone", cloneOf("source"), testworld.On(b))
	w.Told(clone, "WaitingForSourceNode", "PersistentVolumeClaim source")
	empty := w.AddClaim("empty", testworld.On(b))
	w.Drive(sidecar.Options{NodeName: a.Name})
	w.Bound(clone)
	w.Until(empty, "the empty claim to be sent back", func() bool { return selectedNode(empty) == "" })
	if calls := driverB.Calls("CreateVolume"); selectedNode(clone) != a.Name || calls > 0 {
		t.Errorf("the clone is for node %s, and node b had %d calls", selectedNode(clone), calls)
	}

	// The scheduler's second choice shows that the two have no pod in common.
	testworld.Edit(w, empty, testworld.On(b))
	w.Bound(empty)
}

func TestARestoreWithImmediateBindingIsMadeOnItsSnapshotsNode(t *testing.T) {
	w := testworld.Parallel(t, localIn("a", ""))
	a, b, driverB := twoNodes(w)
	w.Drive(sidecar.Options{NodeName: a.Name})
	w.AddClass()
	w.Create(&snapshotv1.VolumeSnapshotClass{ObjectMeta: w.Global(), Driver: w.ID, DeletionPolicy: snapshotv1.VolumeSnapshotContentDelete})
	source := w.AddClaim("source", testworld.On(a))
	w.Bound(source)
	restore := func(c *claim) { c.Spec.DataSource = testhost.FromSnapshot("backup") }
	claims := []*claim{w.AddClaim("free", restore), w.AddClaim("misplaced", restore, testworld.On(b))}
	snapshot := testhost.Snapshot("backup", source)
	snapshot.Spec.VolumeSnapshotClassName = new(w.ID)
	w.Create(snapshot)
	for _, c := range claims {
		w.Bound(c)
	}
	if calls := driverB.Calls("CreateVolume"); calls > 0 {
		t.Errorf("node b had %d calls", calls)
	}
}

func TestACopyStaysWithItsSourcesNodeWhenThatIsFull(t *testing.T) {
	w := testworld.Parallel(t, localIn("a", ""))
	a, b, _ := twoNodes(w)
	stop := w.Drive(sidecar.Options{NodeName: a.Name})
	w.AddClass(testworld.Late)
	w.Bound(w.AddClaim("source", testworld.On(a)))
	w.Driver.SetCapacity("a", testworld.GiB)
	clone := w.AddClaim("clone", cloneOf("source"), testworld.On(b))
	w.Told(clone, "ProvisioningFailed", "no room")
	// A restart spares the wait for the next try.
	stop()
	w.Driver.SetCapacity("a", 2*testworld.GiB)
	w.Drive(sidecar.Options{NodeName: a.Name})
	w.Bound(clone)
}

func TestAThinClaimIsLimitedByTheMaximumVolumeSize(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{Topology: true, Zone: "a", Thin: true, MaxBytes: 100 * testworld.GiB})
	w.Driver.SetCapacity("a", testworld.GiB)
	w.Drive(sidecar.Options{NodeName: w.AddNode("a").Name})
	w.AddClass()
	w.Bound(w.AddClaim("thin", sized("100Gi")))
	w.Told(w.AddClaim("too-large", sized("101Gi")), "ProvisioningFailed", "has no room for 101Gi")
}

// released creates a volume that is due for deletion.
func released(w *testworld.World, name, handle string, affinity *corev1.VolumeNodeAffinity) *corev1.PersistentVolume {
	w.Helper()
	volume := w.NewVolume(name)
	volume.Annotations = map[string]string{storagehelpers.AnnDynamicallyProvisioned: w.Driver.Name}
	volume.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: w.Driver.Name, VolumeHandle: handle}
	volume.Spec.NodeAffinity, volume.Spec.PersistentVolumeReclaimPolicy = affinity, corev1.PersistentVolumeReclaimDelete
	volume.Spec.ClaimRef = &corev1.ObjectReference{Namespace: w.ID, Name: "gone", UID: "gone"}
	w.Create(volume)
	w.InPhase(volume, "Released")
	return volume
}

func TestALocalDriverDeletesOnlyTheDisksOfItsNode(t *testing.T) {
	for name, c := range map[string]struct{ driver, node string }{
		"per node":                               {node: "a"},
		"with Stowage's driver and no node name": {driver: locality.LocalDriver},
	} {
		t.Run(name, func(t *testing.T) {
			w := testworld.Parallel(t, faultdriver.Options{Name: c.driver, NodeID: "a", Topology: true, Zone: "a"})
			// With one worker, a volume that is due is done before any that comes later.
			w.Drive(sidecar.Options{NodeName: c.node, Workers: 1})
			foreign := []*corev1.PersistentVolume{
				released(w, "on-b", "b-1", testworld.Affinity(faultdriver.TopologyKey, "b")),
				released(w, "on-host-b", "b-2", testworld.Affinity(corev1.LabelHostname, "b")),
				released(w, "nowhere", "b-3", nil),
			}
			for _, key := range []string{faultdriver.TopologyKey, corev1.LabelHostname} {
				resume := pause(w, "DeleteVolume")
				volume := released(w, path.Base(key), w.Driver.AddDisk(key, testworld.GiB), testworld.Affinity(key, "a"))
				resume()
				w.Gone(volume)
			}
			for _, volume := range foreign {
				must.Do(t, w.Reload(volume))
			}
			if disks, calls := w.Driver.Disks(), w.Driver.Calls("DeleteVolume"); len(disks) > 0 || calls != 2 {
				t.Errorf("the driver has %+v after %d deletions", disks, calls)
			}
		})
	}
}

func TestANodeFinishesTheOrderOfACentralController(t *testing.T) {
	w := testworld.Parallel(t, localIn("a", ""))
	a := w.AddNode("a")
	heal := w.Driver.Inject("CreateVolume", faultdriver.Fault{AfterEffect: true, Code: codes.Unavailable})
	stop := w.Drive(sidecar.Options{})
	w.AddClass()
	c := w.AddClaim("abandoned")
	w.Called("CreateVolume", 1)
	stop()
	heal()
	w.Delete(c)
	w.Gone(c)

	central := testworld.Read(w, &corev1.ConfigMap{ObjectMeta: w.Local("stowage-orders-" + w.ID)})
	w.Create(&corev1.ConfigMap{ObjectMeta: w.Local(central.Name + "-" + a.Name), Data: central.Data})
	w.Delete(central)
	w.NodesOfOnlyDisk()
	w.Drive(sidecar.Options{NodeName: a.Name})
	w.NothingLeft()
}
