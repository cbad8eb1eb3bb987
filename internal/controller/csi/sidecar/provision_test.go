package sidecar_test

import (
	"context"
	"fmt"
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
	"k8s.io/utils/ptr"

	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/metrics"

	"github.com/stowage/stowage/internal/controller/csi/sidecar"
	"github.com/stowage/stowage/internal/rules/provisioning"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func zones(names ...string) (list []*csi.Topology) {
	for _, name := range names {
		list = append(list, &csi.Topology{Segments: map[string]string{faultdriver.TopologyKey: name}})
	}
	return list
}

// pause holds the next call of a method until the returned function is called.
func (w *world) pause(method string) (resume func()) {
	ctx, resume := context.WithCancel(w.Context())
	w.driver.Inject(method, faultdriver.Fault{Times: 1, Hook: func(context.Context, proto.Message) { <-ctx.Done() }})
	return resume
}

func TestAClaimGetsWhatItsClassDescribes(t *testing.T) {
	w := newWorld(t, faultdriver.Options{Topology: true})
	// A driver that never comes must not hold up this one.
	w.drive(sidecar.Options{ExtraCreateMetadata: true, Addresses: []string{filepath.Join(t.TempDir(), "absent.sock"), "unix://" + w.driver.Address}})
	w.node("a")
	b := w.node("b")
	create(w, &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: w.name, Name: "data-key"}, StringData: map[string]string{"key": "hunter2"}})
	create(w, &storagev1.VolumeAttributesClass{ObjectMeta: metav1.ObjectMeta{Name: w.name}, DriverName: w.name, Parameters: map[string]string{"iops": "9"}})
	w.class(late, func(class *storagev1.StorageClass) {
		class.MountOptions = []string{"noatime"}
		class.Parameters = map[string]string{
			"tier": "fast", "csi.storage.k8s.io/fstype": "xfs",
			"csi.storage.k8s.io/provisioner-secret-name": "${pvc.name}-key", "csi.storage.k8s.io/provisioner-secret-namespace": "${pvc.namespace}",
			"csi.storage.k8s.io/node-stage-secret-name": "${pv.name}", "csi.storage.k8s.io/node-stage-secret-namespace": "keys",
		}
	})
	w.driver.Inject("CreateVolume", faultdriver.Fault{Times: 1, Code: codes.Unauthenticated, Message: "with the key hunter2"})
	c := w.claim("data", on(b), func(c *claim) { c.Spec.VolumeAttributesClassName = &w.name })
	volume := w.bound(c)
	w.told(c, "ProvisioningFailed", "with the key [secret]")
	w.told(c, "ProvisioningSucceeded", volume.Name)

	name := "pvc-" + string(c.UID)
	want := &csi.CreateVolumeRequest{
		Name: name, CapacityRange: &csi.CapacityRange{RequiredBytes: gibibyte},
		VolumeCapabilities: []*csi.VolumeCapability{{
			AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
			AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{FsType: "xfs", MountFlags: []string{"noatime"}}},
		}},
		Parameters: map[string]string{
			"tier": "fast", "csi.storage.k8s.io/pvc/name": "data", "csi.storage.k8s.io/pvc/namespace": w.name, "csi.storage.k8s.io/pv/name": name,
		},
		MutableParameters:         map[string]string{"iops": "9"},
		Secrets:                   map[string]string{"key": "hunter2"},
		AccessibilityRequirements: &csi.TopologyRequirement{Requisite: zones("a", "b"), Preferred: zones("b", "a")},
	}
	if diff := cmp.Diff([]*csi.CreateVolumeRequest{want, want}, faultdriver.Requests[*csi.CreateVolumeRequest](w.driver), protocmp.Transform()); diff != "" {
		t.Errorf("requests (-want +got):\n%s", diff)
	}
	if source := volume.Spec.CSI; volume.Name != name || source.FSType != "xfs" || *source.NodeStageSecretRef != (corev1.SecretReference{Namespace: "keys", Name: name}) ||
		volume.Spec.NodeAffinity.Required.NodeSelectorTerms[0].MatchExpressions[0].Values[0] != "b" || *volume.Spec.VolumeAttributesClassName != w.name {
		t.Errorf("the volume is %v", volume)
	}

	w.delete(&storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: w.name}})
	w.delete(c)
	w.nothingLeft()
	if secrets := faultdriver.Requests[*csi.DeleteVolumeRequest](w.driver)[0].GetSecrets(); secrets["key"] != "hunter2" {
		t.Errorf("DeleteVolume had the secrets %v", secrets)
	}
}

func TestAMistakeInAClassIsReportedAndCanBePutRight(t *testing.T) {
	w := newWorld(t, faultdriver.Options{})
	w.drive(sidecar.Options{})
	class := w.class(func(class *storagev1.StorageClass) {
		class.Parameters = map[string]string{"csi.storage.k8s.io/fs-type": "xfs"}
	})
	c := w.claim("data")
	w.told(c, "ProvisioningFailed", `"csi.storage.k8s.io/fs-type" is unknown`)

	// No answer, and then answers that prove nothing: this order is never given up.
	w.driver.Inject("CreateVolume", faultdriver.Fault{Times: 1, Code: codes.Unavailable})
	clear := w.driver.Inject("CreateVolume", faultdriver.Fault{Code: codes.Internal, Message: "no such pool"})
	w.delete(class)
	class = w.class(func(class *storagev1.StorageClass) { class.Parameters = map[string]string{"pool": "typo"} })
	w.told(c, "ProvisioningFailed", "no such pool")
	w.delete(class)
	w.class(func(class *storagev1.StorageClass) { class.Parameters = map[string]string{"pool": "right"} })
	w.until(c, "the new class to be tried", func() bool {
		requests := faultdriver.Requests[*csi.CreateVolumeRequest](w.driver)
		return requests[len(requests)-1].GetParameters()["pool"] == "right"
	})
	clear()
	w.bound(c)
}

func TestAFullNodeSendsTheClaimBackToTheScheduler(t *testing.T) {
	w := newWorld(t, faultdriver.Options{Topology: true})
	w.drive(sidecar.Options{StrictTopology: true})
	a, b := w.node("a"), w.node("b")
	w.driver.SetCapacity("a", 1)
	w.class(late)
	c := w.claim("data", on(a))
	w.until(c, "the selected node to be removed", func() bool { return c.Annotations[selectedNode] == "" })
	w.change(c, func() { c.Annotations[selectedNode] = b.Name })
	w.bound(c)
	if disks := w.driver.Disks(); len(disks) != 1 || disks[0].Zone != "b" {
		t.Errorf("the driver has %+v", disks)
	}
}

func TestAVolumeDeletedBeforeItsClaimStillTakesItsDiskAlong(t *testing.T) {
	w := newWorld(t, faultdriver.Options{})
	w.drive(sidecar.Options{})
	w.class()
	c := w.claim("data")
	volume := w.bound(c)
	w.delete(volume)
	w.bound(w.claim("later"))
	if calls := w.driver.Calls("DeleteVolume"); calls != 0 {
		t.Fatal("a claimed disk was deleted")
	}
	resume := w.pause("DeleteVolume")
	w.delete(c)
	w.called("DeleteVolume", 1)
	must.Do(w, w.reload(volume))
	resume()
	w.gone(volume)
	w.nodesOfOnlyDisk()
}

func TestARetainedDiskOutlivesItsVolume(t *testing.T) {
	w := newWorld(t, faultdriver.Options{})
	w.drive(sidecar.Options{})
	w.class()
	c := w.claim("data")
	volume := w.bound(c)
	w.change(volume, func() { volume.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain })
	w.delete(c)
	w.delete(volume)
	w.gone(volume)
	w.nodesOfOnlyDisk()
}

func TestADiskThatASecondVolumeNamesIsKept(t *testing.T) {
	w := newWorld(t, faultdriver.Options{})
	w.drive(sidecar.Options{})
	w.class()
	c := w.claim("data")
	volume := w.bound(c)
	twin := create(w, &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: w.name}, Spec: corev1.PersistentVolumeSpec{
		Capacity: volume.Spec.Capacity, AccessModes: volume.Spec.AccessModes, PersistentVolumeSource: volume.Spec.PersistentVolumeSource,
	}})
	w.delete(c)
	w.told(volume, "VolumeFailedDelete", "the volume "+twin.Name+" uses the same disk")
	w.nodesOfOnlyDisk()
	w.delete(twin)
	w.nothingLeft()
}

func TestAVolumeOfTheStockSidecarsIsAdopted(t *testing.T) {
	w := newWorld(t, faultdriver.Options{})
	create(w, &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: w.name, Name: "data"}, StringData: map[string]string{"key": "old"}})
	w.class(func(class *storagev1.StorageClass) {
		class.Parameters = map[string]string{"csiProvisionerSecretName": "${pvc.name}", "csiProvisionerSecretNamespace": w.name}
	})
	c := w.claim("data")
	// An early provisioner wrote neither the finalizer nor the secret's name.
	volume := create(w, &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: "other-prefix-" + string(c.UID), Annotations: map[string]string{"pv.kubernetes.io/provisioned-by": w.name}},
		Spec: corev1.PersistentVolumeSpec{
			Capacity: c.Spec.Resources.Requests, AccessModes: c.Spec.AccessModes, StorageClassName: w.name,
			PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimDelete,
			ClaimRef:                      &corev1.ObjectReference{Namespace: w.name, Name: c.Name, UID: c.UID},
			PersistentVolumeSource:        corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: w.name, VolumeHandle: w.driver.AddDisk("old", gibibyte)}},
		},
	})
	w.bound(c)
	w.drive(sidecar.Options{})
	w.until(volume, "the finalizer", func() bool { return slices.Contains(volume.Finalizers, provisioning.VolumeFinalizer) })
	w.delete(c)
	w.nothingLeft()
	if secrets := faultdriver.Requests[*csi.DeleteVolumeRequest](w.driver)[0].GetSecrets(); secrets["key"] != "old" || w.driver.Calls("CreateVolume") > 0 {
		t.Errorf("DeleteVolume had the secrets %v, after %d calls of CreateVolume", secrets, w.driver.Calls("CreateVolume"))
	}
}

func TestAMigratedClassGivesAnInTreeVolume(t *testing.T) {
	w := newWorld(t, faultdriver.Options{Name: "cinder.csi.openstack.org"})
	w.drive(sidecar.Options{})
	w.class(func(class *storagev1.StorageClass) { class.Provisioner = "kubernetes.io/cinder" })
	c := w.claim("data")
	volume := w.bound(c)
	if volume.Spec.Cinder == nil || volume.Annotations["pv.kubernetes.io/provisioned-by"] != "kubernetes.io/cinder" {
		t.Fatalf("the volume is %v", volume)
	}
	node, inline := w.node("a"), w.driver.AddDisk("inline", gibibyte)
	pods := []*corev1.Pod{w.pod(c, node), w.podWith(corev1.VolumeSource{Cinder: &corev1.CinderVolumeSource{VolumeID: inline}}, node)}
	w.until(node, "both disks to be attached", func() bool { return len(node.Status.VolumesAttached) == 2 })
	w.delete(pods[0])
	w.delete(pods[1])
	w.delete(c)
	w.gone(volume)
	w.until(node, "the inline disk to be detached", func() bool { return w.nodesOfOnlyDisk() == "" })
}

func TestACloneHoldsItsSource(t *testing.T) {
	w := newWorld(t, faultdriver.Options{})
	w.drive(sidecar.Options{})
	w.class()
	fromSource := func(c *claim) {
		c.Spec.DataSource = &corev1.TypedLocalObjectReference{Kind: "PersistentVolumeClaim", Name: "source"}
	}
	source := w.claim("source")
	handle := w.bound(source).Spec.CSI.VolumeHandle

	block := w.claim("block", fromSource, func(c *claim) { c.Spec.VolumeMode = ptr.To(corev1.PersistentVolumeBlock) })
	w.told(block, "ProvisioningFailed", "volumeMode is Block")
	w.delete(block)

	resume := w.pause("CreateVolume")
	clone := w.claim("clone", fromSource)
	w.called("CreateVolume", 2)
	w.delete(source)
	w.until(source, "only the clone to hold the source", func() bool { return slices.Equal(source.Finalizers, []string{provisioning.CloneFinalizer}) })
	resume()
	w.bound(clone)
	w.gone(source)
	if disks := w.driver.Disks(); disks[len(disks)-1].Source != handle {
		t.Errorf("the driver has %+v", disks)
	}
}

func TestARestoreWaitsForItsSnapshotAndHoldsIt(t *testing.T) {
	w := newWorld(t, faultdriver.Options{})
	w.drive(sidecar.Options{})
	w.class()
	w.bound(w.claim("source"))
	restored := w.claim("restored", func(c *claim) {
		c.Spec.DataSource = &corev1.TypedLocalObjectReference{APIGroup: ptr.To(snapshotv1.GroupName), Kind: "VolumeSnapshot", Name: "backup"}
	})
	w.told(restored, "ProvisioningFailed", "the snapshot backup does not exist")

	resume := w.pause("CreateVolume")
	create(w, &snapshotv1.VolumeSnapshotClass{ObjectMeta: metav1.ObjectMeta{Name: w.name}, Driver: w.name, DeletionPolicy: snapshotv1.VolumeSnapshotContentDelete})
	snapshot := create(w, &snapshotv1.VolumeSnapshot{ObjectMeta: metav1.ObjectMeta{Namespace: w.name, Name: "backup"}, Spec: snapshotv1.VolumeSnapshotSpec{
		VolumeSnapshotClassName: &w.name, Source: snapshotv1.VolumeSnapshotSource{PersistentVolumeClaimName: ptr.To("source")},
	}})
	w.called("CreateVolume", 2)
	w.delete(snapshot)
	if must.Do(w, w.reload(snapshot)); !slices.Contains(snapshot.Finalizers, provisioning.RestoreFinalizer) {
		t.Errorf("the snapshot has the finalizers %q", snapshot.Finalizers)
	}
	resume()
	w.bound(restored)
	w.gone(snapshot)
	if disks := w.driver.Disks(); !strings.HasPrefix(disks[1].Source, "snapshot-") {
		t.Errorf("the driver has %+v", disks)
	}
}

func TestADriversHistogramsExistBeforeTheirFirstSample(t *testing.T) {
	w := newWorld(t, faultdriver.Options{})
	w.drive(sidecar.Options{})
	create(w, &snapshotv1.VolumeSnapshotClass{ObjectMeta: metav1.ObjectMeta{Name: w.name}, Driver: w.driver.Name, DeletionPolicy: snapshotv1.VolumeSnapshotContentDelete})
	testenv.Eventually(t, "the series", func() error {
		missing := sets.New("stowage_provision_seconds", "stowage_attach_seconds", "stowage_expand_seconds", "stowage_modify_seconds", "stowage_snapshot_ready_seconds")
		families, err := metrics.Registry.Gather()
		for _, family := range families {
			for _, series := range family.GetMetric() {
				if labels := series.GetLabel(); len(labels) > 0 && labels[0].GetValue() == w.driver.Name {
					missing.Delete(family.GetName())
				}
			}
		}
		if len(missing) > 0 {
			return fmt.Errorf("%v are missing", sets.List(missing))
		}
		return err
	})
}
