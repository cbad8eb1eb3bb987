package attacher_test

import (
	"flag"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/controller/csi/sidecar"
	"github.com/stowage/stowage/internal/rules/attachment"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

// mounts does what a kubelet does before it mounts, or with no disks after it has unmounted.
func mounts(w *testworld.World, node *corev1.Node, disks ...attachment.Disk) {
	testworld.EditStatus(w, node, func(n *corev1.Node) {
		n.Status.VolumesInUse = nil
		for _, disk := range disks {
			n.Status.VolumesInUse = append(n.Status.VolumesInUse, corev1.UniqueVolumeName(disk.String()))
		}
	})
}

func attachmentOf(disk attachment.Disk, node *corev1.Node) *storagev1.VolumeAttachment {
	return &storagev1.VolumeAttachment{ObjectMeta: metav1.ObjectMeta{Name: disk.AttachmentName(node.Name)}}
}

// mountedOn returns a claim whose disk a pod has mounted on a node.
func mountedOn(w *testworld.World, node *corev1.Node, changes ...func(*claim)) (*claim, attachment.Disk, *corev1.Pod) {
	c := w.AddClaim("data", changes...)
	pod := w.AddPod(c, node)
	disk := w.DiskOf(w.Bound(c))
	mounts(w, node, disk)
	w.AttachedTo(node, disk)
	return c, disk, pod
}

func TestAReadWriteOnceDiskMovesOnlyOnceItIsUnmounted(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{})
	w.Drive(sidecar.Options{})
	w.AddClass()
	a, b := w.AddNode("a"), w.AddNode("b")
	foreign := corev1.AttachedVolume{Name: "example.com/flex/disk", DevicePath: "/dev/x"}
	testworld.EditStatus(w, a, func(n *corev1.Node) { n.Status.VolumesAttached = []corev1.AttachedVolume{foreign} })
	c, disk, first := mountedOn(w, a)
	w.Told(first, "SuccessfulAttachVolume", c.Spec.VolumeName)
	onA := attachmentOf(disk, a)
	must.Do(w, w.Reload(onA))
	if onA.Status.AttachmentMetadata["device"] != disk.Handle+"@a" {
		t.Errorf("the attachment is %v", onA)
	}

	w.Delete(first)
	second := w.AddPod(c, b)
	w.Told(second, "FailedAttachVolume", "Multi-Attach error")
	if nodes := w.NodesOfOnlyDisk(); nodes != "a" {
		t.Fatalf("the disk is on %q while node a has it mounted", nodes)
	}
	mounts(w, a)
	w.AttachedTo(b, disk)
	must.Do(w, w.Reload(a))
	if !slices.Equal(a.Status.VolumesAttached, []corev1.AttachedVolume{foreign}) || w.NodesOfOnlyDisk() != "b" {
		t.Errorf("node a lists %v, and the disk is on %q", a.Status.VolumesAttached, w.NodesOfOnlyDisk())
	}

	mounts(w, b, disk)
	volume := w.Bound(c)
	w.Delete(second)
	w.Delete(c)
	w.Told(volume, "VolumeDelete", "still attached to node "+b.Name)
	mounts(w, b)
	w.NothingLeft()
}

func TestAReadWriteManyDiskIsOnSeveralNodes(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{})
	w.Drive(sidecar.Options{})
	w.AddClass()
	c, disk, _ := mountedOn(w, w.AddNode("a"), func(c *claim) { c.Spec.AccessModes[0] = corev1.ReadWriteMany })
	b := w.AddNode("b")
	w.AddPod(c, b)
	w.AttachedTo(b, disk)
	if w.NodesOfOnlyDisk() != "a,b" {
		t.Errorf("the disk is on %q", w.NodesOfOnlyDisk())
	}
}

func TestADiskIsTakenFromANodeThatIsOutOfService(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{})
	w.Drive(sidecar.Options{})
	w.AddClass()
	a, b := w.AddNode("a"), w.AddNode("b")
	c, disk, first := mountedOn(w, a)
	testworld.EditStatus(w, a, func(n *corev1.Node) { n.Status.Conditions[0].Status = corev1.ConditionUnknown })
	w.Delete(&storagev1.CSINode{ObjectMeta: metav1.ObjectMeta{Name: a.Name}})
	w.Delete(first)
	w.Told(w.AddPod(c, b), "FailedAttachVolume", "node "+a.Name+" has it")
	testworld.Edit(w, a, func(a *corev1.Node) {
		a.Spec.Taints = []corev1.Taint{{Key: corev1.TaintNodeOutOfService, Effect: corev1.TaintEffectNoExecute}}
	})
	w.AttachedTo(b, disk)
}

var slow = flag.Bool("slow", false, "also run the tests that wait for minutes")

func TestADiskIsTakenFromANodeThatStaysDown(t *testing.T) {
	if !*slow {
		t.Skip("waits for six minutes: run it with -slow")
	}
	w := testworld.Parallel(t, faultdriver.Options{})
	w.Drive(sidecar.Options{})
	w.AddClass()
	a, b := w.AddNode("a"), w.AddNode("b")
	c, disk, first := mountedOn(w, a)
	testworld.EditStatus(w, a, func(n *corev1.Node) { n.Status.Conditions[0].Status = corev1.ConditionUnknown })
	nearly := time.After(attachment.UnmountPatience - 20*time.Second)
	w.Delete(first)
	w.AddPod(c, b)
	<-nearly
	if w.NodesOfOnlyDisk() != "a" {
		t.Fatalf("the disk is on %q before its time", w.NodesOfOnlyDisk())
	}
	w.AttachedTo(b, disk)
}

func TestAFailureToAttachReachesThePod(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{})
	w.Drive(sidecar.Options{})
	w.AddClass()
	clear := w.Driver.Inject("ControllerPublishVolume", faultdriver.Fault{
		Code: codes.ResourceExhausted, Message: "no free slot" + strings.Repeat("é", 1000),
	})
	node, c := w.AddNode("a"), w.AddClaim("data")
	w.Told(w.AddPod(c, node), "FailedAttachVolume", "no free slot")
	clear()
	w.AttachedTo(node, w.DiskOf(w.Bound(c)))
}

func TestAnAttachmentThatNoControllerVettedCannotShareADisk(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{})
	w.Drive(sidecar.Options{})
	w.AddClass()
	c, _, _ := mountedOn(w, w.AddNode("a"))
	rogue := testworld.Add(w, &storagev1.VolumeAttachment{ObjectMeta: w.Global(), Spec: storagev1.VolumeAttachmentSpec{
		Attacher: w.ID, NodeName: w.AddNode("b").Name, Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: &c.Spec.VolumeName},
	}})
	w.Until(rogue, "a refusal", func() bool {
		return rogue.Status.AttachError != nil && strings.Contains(rogue.Status.AttachError.Message, "is for one node")
	})
}

func TestADiskDetachedBehindOurBackIsAttachedAgain(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{})
	stop := w.Drive(sidecar.Options{})
	w.AddClass()
	node := w.AddNode("a")
	_, disk, _ := mountedOn(w, node)
	stop()
	w.Driver.Detach(disk.Handle)
	w.Drive(sidecar.Options{})
	w.Until(node, "the disk to be back", func() bool { return w.NodesOfOnlyDisk() == "a" })
}

func TestADriverThatDoesNotAttachHasItsAttachmentsMarked(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{
		Without: []csi.ControllerServiceCapability_RPC_Type{csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME},
	})
	w.Drive(sidecar.Options{})
	w.AddClass()
	node := w.AddNode("a")
	_, disk, pod := mountedOn(w, node)
	w.Delete(pod)
	mounts(w, node)
	w.Gone(attachmentOf(disk, node))
	if calls := w.Driver.Calls("ControllerPublishVolume") + w.Driver.Calls("ControllerUnpublishVolume"); calls > 0 {
		t.Errorf("%d calls that the driver does not offer", calls)
	}
}

func TestANodeDoesNotAttachAnotherNodesVolume(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{Topology: true, Zone: "a"})
	a := w.AddNode("a")
	w.Drive(sidecar.Options{NodeName: a.Name})
	volume := w.NewVolume("on-b")
	volume.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: w.ID, VolumeHandle: w.Driver.AddDisk("namesake", testworld.GiB)}
	volume.Spec.NodeAffinity = testworld.Affinity(faultdriver.TopologyKey, "b")
	w.Create(volume)
	rogue := testworld.Add(w, &storagev1.VolumeAttachment{ObjectMeta: w.Global(), Spec: storagev1.VolumeAttachmentSpec{
		Attacher: w.ID, NodeName: a.Name, Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: &volume.Name},
	}})
	w.Until(rogue, "a refusal", func() bool {
		return rogue.Status.AttachError != nil && strings.Contains(rogue.Status.AttachError.Message, "is not on node")
	})
}
