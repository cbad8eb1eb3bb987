package provisioner_test

import (
	"context"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/google/go-cmp/cmp"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/testing/protocmp"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/controller/csi/sidecar"
	"github.com/stowage/stowage/internal/rules/provisioning"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

func zones(names ...string) (list []*csi.Topology) {
	for _, name := range names {
		list = append(list, &csi.Topology{Segments: map[string]string{faultdriver.TopologyKey: name}})
	}
	return list
}

// pause holds the next call of a method until the returned function is called.
func pause(w *testworld.World, method string) (resume func()) {
	ctx, resume := context.WithCancel(w.Context())
	w.Driver.Inject(method, faultdriver.Fault{Times: 1, Hook: func(context.Context, proto.Message) { <-ctx.Done() }})
	return resume
}

func TestAClaimGetsWhatItsClassDescribes(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{Topology: true})
	// A driver that never comes must not hold up this one.
	w.Drive(sidecar.Options{
		ExtraCreateMetadata: true, Addresses: []string{filepath.Join(t.TempDir(), "absent.sock"), "unix://" + w.Driver.Address},
	})
	w.AddNode("a")
	b := w.AddNode("b")
	testworld.Add(w, &corev1.Secret{ObjectMeta: w.Local("data-key"), StringData: map[string]string{"key": "hunter2"}})
	testworld.Add(w, &storagev1.VolumeAttributesClass{ObjectMeta: w.Global(), DriverName: w.ID, Parameters: map[string]string{"iops": "9"}})
	w.AddClass(testworld.Late, func(class *storagev1.StorageClass) {
		class.MountOptions = []string{"noatime"}
		class.Parameters = map[string]string{
			"tier": "fast", "csi.storage.k8s.io/fstype": "xfs",
			"csi.storage.k8s.io/provisioner-secret-name":      "${pvc.name}-key",
			"csi.storage.k8s.io/provisioner-secret-namespace": "${pvc.namespace}",
			"csi.storage.k8s.io/node-stage-secret-name":       "${pv.name}", "csi.storage.k8s.io/node-stage-secret-namespace": "keys",
		}
	})
	w.Driver.Inject("CreateVolume", faultdriver.Fault{Times: 1, Code: codes.Unauthenticated, Message: "with the key hunter2"})
	c := w.AddClaim("data", testworld.On(b), func(c *claim) { c.Spec.VolumeAttributesClassName = &w.ID })
	volume := w.Bound(c)
	w.Told(c, "ProvisioningFailed", "with the key [secret]")
	w.Told(c, "ProvisioningSucceeded", volume.Name)

	name := "pvc-" + string(c.UID)
	want := &csi.CreateVolumeRequest{
		Name: name, CapacityRange: &csi.CapacityRange{RequiredBytes: testworld.GiB},
		VolumeCapabilities: []*csi.VolumeCapability{{
			AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
			AccessType: &csi.VolumeCapability_Mount{
				Mount: &csi.VolumeCapability_MountVolume{FsType: "xfs", MountFlags: []string{"noatime"}},
			},
		}},
		Parameters: map[string]string{
			"tier": "fast", "csi.storage.k8s.io/pvc/name": "data", "csi.storage.k8s.io/pvc/namespace": w.ID,
			"csi.storage.k8s.io/pv/name": name,
		},
		MutableParameters:         map[string]string{"iops": "9"},
		Secrets:                   map[string]string{"key": "hunter2"},
		AccessibilityRequirements: &csi.TopologyRequirement{Requisite: zones("a", "b"), Preferred: zones("b", "a")},
	}
	if diff := cmp.Diff([]*csi.CreateVolumeRequest{want, want}, faultdriver.Requests[*csi.CreateVolumeRequest](w.Driver),
		protocmp.Transform()); diff != "" {
		t.Errorf("requests (-want +got):\n%s", diff)
	}
	source := volume.Spec.CSI
	if volume.Name != name || source.FSType != "xfs" ||
		*source.NodeStageSecretRef != (corev1.SecretReference{Namespace: "keys", Name: name}) ||
		volume.Spec.NodeAffinity.Required.NodeSelectorTerms[0].MatchExpressions[0].Values[0] != "b" ||
		*volume.Spec.VolumeAttributesClassName != w.ID {
		t.Errorf("the volume is %v", volume)
	}

	w.Delete(&storagev1.StorageClass{ObjectMeta: w.Global()})
	w.Delete(c)
	w.NothingLeft()
	if secrets := faultdriver.Requests[*csi.DeleteVolumeRequest](w.Driver)[0].GetSecrets(); secrets["key"] != "hunter2" {
		t.Errorf("DeleteVolume had the secrets %v", secrets)
	}
}

func TestAMistakeInAClassIsReportedAndCanBePutRight(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{})
	w.Drive(sidecar.Options{})
	class := w.AddClass(func(class *storagev1.StorageClass) {
		class.Parameters = map[string]string{"csi.storage.k8s.io/fs-type": "xfs"}
	})
	c := w.AddClaim("data")
	w.Told(c, "ProvisioningFailed", `"csi.storage.k8s.io/fs-type" is unknown`)

	// No answer, and then answers that prove nothing: this order is never given up.
	w.Driver.Inject("CreateVolume", faultdriver.Fault{Times: 1, Code: codes.Unavailable})
	clear := w.Driver.Inject("CreateVolume", faultdriver.Fault{Code: codes.Internal, Message: "no such pool"})
	w.Delete(class)
	class = w.AddClass(func(class *storagev1.StorageClass) { class.Parameters = map[string]string{"pool": "typo"} })
	w.Told(c, "ProvisioningFailed", "no such pool")
	w.Delete(class)
	w.AddClass(func(class *storagev1.StorageClass) { class.Parameters = map[string]string{"pool": "right"} })
	w.Until(c, "the new class to be tried", func() bool {
		requests := faultdriver.Requests[*csi.CreateVolumeRequest](w.Driver)
		return requests[len(requests)-1].GetParameters()["pool"] == "right"
	})
	clear()
	w.Bound(c)
}

func TestAFullNodeSendsTheClaimBackToTheScheduler(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{Topology: true})
	w.Drive(sidecar.Options{StrictTopology: true})
	a, b := w.AddNode("a"), w.AddNode("b")
	w.Driver.SetCapacity("a", 1)
	w.AddClass(testworld.Late)
	c := w.AddClaim("data", testworld.On(a))
	w.Until(c, "the selected node to be removed", func() bool { return c.Annotations[storagehelpers.AnnSelectedNode] == "" })
	testworld.Edit(w, c, func(c *claim) { c.Annotations[storagehelpers.AnnSelectedNode] = b.Name })
	w.Bound(c)
	if disks := w.Driver.Disks(); len(disks) != 1 || disks[0].Zone != "b" {
		t.Errorf("the driver has %+v", disks)
	}
}

func TestAVolumeDeletedBeforeItsClaimStillTakesItsDiskAlong(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{})
	w.Drive(sidecar.Options{})
	w.AddClass()
	c := w.AddClaim("data")
	volume := w.Bound(c)
	w.Delete(volume)
	w.Bound(w.AddClaim("later"))
	if calls := w.Driver.Calls("DeleteVolume"); calls != 0 {
		t.Fatal("a claimed disk was deleted")
	}
	resume := pause(w, "DeleteVolume")
	w.Delete(c)
	w.Called("DeleteVolume", 1)
	must.Do(w, w.Reload(volume))
	resume()
	w.Gone(volume)
	w.NodesOfOnlyDisk()
}

func TestARetainedDiskOutlivesItsVolume(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{})
	w.Drive(sidecar.Options{})
	w.AddClass()
	c := w.AddClaim("data")
	volume := w.Bound(c)
	testworld.Edit(w, volume, func(volume *corev1.PersistentVolume) {
		volume.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	})
	w.Delete(c)
	w.Delete(volume)
	w.Gone(volume)
	w.NodesOfOnlyDisk()
}

func TestADiskThatASecondVolumeNamesIsKept(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{})
	w.Drive(sidecar.Options{})
	w.AddClass()
	c := w.AddClaim("data")
	volume := w.Bound(c)
	twin := testworld.Add(w, &corev1.PersistentVolume{ObjectMeta: w.Global(), Spec: corev1.PersistentVolumeSpec{
		Capacity: volume.Spec.Capacity, AccessModes: volume.Spec.AccessModes, PersistentVolumeSource: volume.Spec.PersistentVolumeSource,
	}})
	w.Delete(c)
	w.Told(volume, "VolumeFailedDelete", "the volume "+twin.Name+" uses the same disk")
	w.NodesOfOnlyDisk()
	w.Delete(twin)
	w.NothingLeft()
}

func TestAVolumeOfTheStockSidecarsIsAdopted(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{})
	testworld.Add(w, &corev1.Secret{ObjectMeta: w.Local("data"), StringData: map[string]string{"key": "old"}})
	w.AddClass(func(class *storagev1.StorageClass) {
		class.Parameters = map[string]string{"csiProvisionerSecretName": "${pvc.name}", "csiProvisionerSecretNamespace": w.ID}
	})
	c := w.AddClaim("data")
	// An early provisioner wrote neither the finalizer nor the secret's name.
	volume := testworld.Add(w, &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{
			Name: "other-prefix-" + string(c.UID), Annotations: map[string]string{"pv.kubernetes.io/provisioned-by": w.ID},
		},
		Spec: corev1.PersistentVolumeSpec{
			Capacity: c.Spec.Resources.Requests, AccessModes: c.Spec.AccessModes, StorageClassName: w.ID,
			PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimDelete,
			ClaimRef:                      &corev1.ObjectReference{Namespace: w.ID, Name: c.Name, UID: c.UID},
			PersistentVolumeSource: corev1.PersistentVolumeSource{
				CSI: &corev1.CSIPersistentVolumeSource{Driver: w.ID, VolumeHandle: w.Driver.AddDisk("old", testworld.GiB)},
			},
		},
	})
	w.Bound(c)
	w.Drive(sidecar.Options{})
	w.Until(volume, "the finalizer", func() bool { return slices.Contains(volume.Finalizers, provisioning.VolumeFinalizer) })
	w.Delete(c)
	w.NothingLeft()
	secrets := faultdriver.Requests[*csi.DeleteVolumeRequest](w.Driver)[0].GetSecrets()
	if secrets["key"] != "old" || w.Driver.Calls("CreateVolume") > 0 {
		t.Errorf("DeleteVolume had the secrets %v, after %d calls of CreateVolume", secrets, w.Driver.Calls("CreateVolume"))
	}
}

func TestAMigratedClassGivesAnInTreeVolume(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{Name: "cinder.csi.openstack.org"})
	w.Drive(sidecar.Options{})
	w.AddClass(func(class *storagev1.StorageClass) { class.Provisioner = "kubernetes.io/cinder" })
	c := w.AddClaim("data")
	volume := w.Bound(c)
	if volume.Spec.Cinder == nil || volume.Annotations["pv.kubernetes.io/provisioned-by"] != "kubernetes.io/cinder" {
		t.Fatalf("the volume is %v", volume)
	}
	node, inline := w.AddNode("a"), w.Driver.AddDisk("inline", testworld.GiB)
	pods := []*corev1.Pod{w.AddPod(c, node), w.AddPodWith(corev1.VolumeSource{Cinder: &corev1.CinderVolumeSource{VolumeID: inline}}, node)}
	w.Until(node, "both disks to be attached", func() bool { return len(node.Status.VolumesAttached) == 2 })
	w.Delete(pods[0])
	w.Delete(pods[1])
	w.Delete(c)
	w.Gone(volume)
	w.Until(node, "the inline disk to be detached", func() bool { return w.NodesOfOnlyDisk() == "" })
}

func TestACloneHoldsItsSource(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{})
	w.Drive(sidecar.Options{})
	w.AddClass()
	fromSource := func(c *claim) {
		c.Spec.DataSource = &corev1.TypedLocalObjectReference{Kind: "PersistentVolumeClaim", Name: "source"}
	}
	source := w.AddClaim("source")
	handle := w.Bound(source).Spec.CSI.VolumeHandle

	block := w.AddClaim("block", fromSource, func(c *claim) { c.Spec.VolumeMode = ptr.To(corev1.PersistentVolumeBlock) })
	w.Told(block, "ProvisioningFailed", "volumeMode is Block")
	w.Delete(block)

	resume := pause(w, "CreateVolume")
	clone := w.AddClaim("clone", fromSource)
	w.Called("CreateVolume", 2)
	w.Delete(source)
	w.Until(source, "only the clone to hold the source", func() bool {
		return slices.Equal(source.Finalizers, []string{provisioning.CloneFinalizer})
	})
	resume()
	w.Bound(clone)
	w.Gone(source)
	if disks := w.Driver.Disks(); disks[len(disks)-1].Source != handle {
		t.Errorf("the driver has %+v", disks)
	}
}

func TestARestoreWaitsForItsSnapshotAndHoldsIt(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{})
	w.Drive(sidecar.Options{})
	w.AddClass()
	w.Bound(w.AddClaim("source"))
	restored := w.AddClaim("restored", func(c *claim) {
		c.Spec.DataSource = &corev1.TypedLocalObjectReference{
			APIGroup: ptr.To(snapshotv1.GroupName), Kind: "VolumeSnapshot", Name: "backup",
		}
	})
	w.Told(restored, "ProvisioningFailed", "the snapshot backup does not exist")

	resume := pause(w, "CreateVolume")
	testworld.Add(w, &snapshotv1.VolumeSnapshotClass{
		ObjectMeta: w.Global(), Driver: w.ID, DeletionPolicy: snapshotv1.VolumeSnapshotContentDelete,
	})
	snapshot := testworld.Add(w, &snapshotv1.VolumeSnapshot{ObjectMeta: w.Local("backup"), Spec: snapshotv1.VolumeSnapshotSpec{
		VolumeSnapshotClassName: &w.ID, Source: snapshotv1.VolumeSnapshotSource{PersistentVolumeClaimName: ptr.To("source")},
	}})
	w.Called("CreateVolume", 2)
	w.Delete(snapshot)
	must.Do(w, w.Reload(snapshot))
	if !slices.Contains(snapshot.Finalizers, provisioning.RestoreFinalizer) {
		t.Errorf("the snapshot has the finalizers %q", snapshot.Finalizers)
	}
	resume()
	w.Bound(restored)
	w.Gone(snapshot)
	if disks := w.Driver.Disks(); !strings.HasPrefix(disks[1].Source, "snapshot-") {
		t.Errorf("the driver has %+v", disks)
	}
}
