package sidecar_test

import (
	"flag"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/controller/csi/sidecar"
	"github.com/stowage/stowage/internal/rules/attachment"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
)

func attachmentOf(disk attachment.Disk, node *corev1.Node) *storagev1.VolumeAttachment {
	return &storagev1.VolumeAttachment{ObjectMeta: metav1.ObjectMeta{Name: disk.AttachmentName(node.Name)}}
}

// mountedOn returns a claim whose disk a pod has mounted on a node.
func (w *world) mountedOn(node *corev1.Node, changes ...func(*claim)) (*claim, attachment.Disk, *corev1.Pod) {
	c := w.claim("data", changes...)
	pod := w.pod(c, node)
	disk := w.diskOf(w.bound(c))
	w.mounts(node, disk)
	w.attachedTo(node, disk)
	return c, disk, pod
}

func TestAReadWriteOnceDiskMovesOnlyOnceItIsUnmounted(t *testing.T) {
	w := newWorld(t, faultdriver.Options{})
	w.drive(sidecar.Options{})
	w.class()
	a, b := w.node("a"), w.node("b")
	foreign := corev1.AttachedVolume{Name: "example.com/flex/disk", DevicePath: "/dev/x"}
	w.changeStatus(a, func(status *corev1.NodeStatus) { status.VolumesAttached = []corev1.AttachedVolume{foreign} })
	c, disk, first := w.mountedOn(a)
	w.told(first, "SuccessfulAttachVolume", c.Spec.VolumeName)
	onA := attachmentOf(disk, a)
	if must.Do(w, w.reload(onA)); onA.Status.AttachmentMetadata["device"] != disk.Handle+"@a" {
		t.Errorf("the attachment is %v", onA)
	}

	w.delete(first)
	second := w.pod(c, b)
	w.told(second, "FailedAttachVolume", "Multi-Attach error")
	if nodes := w.nodesOfOnlyDisk(); nodes != "a" {
		t.Fatalf("the disk is on %q while node a has it mounted", nodes)
	}
	w.mounts(a)
	w.attachedTo(b, disk)
	if must.Do(w, w.reload(a)); !slices.Equal(a.Status.VolumesAttached, []corev1.AttachedVolume{foreign}) || w.nodesOfOnlyDisk() != "b" {
		t.Errorf("node a lists %v, and the disk is on %q", a.Status.VolumesAttached, w.nodesOfOnlyDisk())
	}

	w.mounts(b, disk)
	volume := w.bound(c)
	w.delete(second)
	w.delete(c)
	w.told(volume, "VolumeDelete", "still attached to node "+b.Name)
	w.mounts(b)
	w.nothingLeft()
}

func TestAReadWriteManyDiskIsOnSeveralNodes(t *testing.T) {
	w := newWorld(t, faultdriver.Options{})
	w.drive(sidecar.Options{})
	w.class()
	c, disk, _ := w.mountedOn(w.node("a"), func(c *claim) { c.Spec.AccessModes[0] = corev1.ReadWriteMany })
	b := w.node("b")
	w.pod(c, b)
	if w.attachedTo(b, disk); w.nodesOfOnlyDisk() != "a,b" {
		t.Errorf("the disk is on %q", w.nodesOfOnlyDisk())
	}
}

func TestADiskIsTakenFromANodeThatIsOutOfService(t *testing.T) {
	w := newWorld(t, faultdriver.Options{})
	w.drive(sidecar.Options{})
	w.class()
	a, b := w.node("a"), w.node("b")
	c, disk, first := w.mountedOn(a)
	w.changeStatus(a, func(status *corev1.NodeStatus) { status.Conditions[0].Status = corev1.ConditionUnknown })
	w.delete(&storagev1.CSINode{ObjectMeta: metav1.ObjectMeta{Name: a.Name}})
	w.delete(first)
	w.told(w.pod(c, b), "FailedAttachVolume", "node "+a.Name+" has it")
	w.change(a, func() {
		a.Spec.Taints = []corev1.Taint{{Key: corev1.TaintNodeOutOfService, Effect: corev1.TaintEffectNoExecute}}
	})
	w.attachedTo(b, disk)
}

var slow = flag.Bool("slow", false, "also run the tests that wait for minutes")

func TestADiskIsTakenFromANodeThatStaysDown(t *testing.T) {
	if !*slow {
		t.Skip("waits for six minutes: run it with -slow")
	}
	w := newWorld(t, faultdriver.Options{})
	w.drive(sidecar.Options{})
	w.class()
	a, b := w.node("a"), w.node("b")
	c, disk, first := w.mountedOn(a)
	w.changeStatus(a, func(status *corev1.NodeStatus) { status.Conditions[0].Status = corev1.ConditionUnknown })
	nearly := time.After(attachment.UnmountPatience - 20*time.Second)
	w.delete(first)
	w.pod(c, b)
	if <-nearly; w.nodesOfOnlyDisk() != "a" {
		t.Fatalf("the disk is on %q before its time", w.nodesOfOnlyDisk())
	}
	w.attachedTo(b, disk)
}

func TestAFailureToAttachReachesThePod(t *testing.T) {
	w := newWorld(t, faultdriver.Options{})
	w.drive(sidecar.Options{})
	w.class()
	clear := w.driver.Inject("ControllerPublishVolume", faultdriver.Fault{Code: codes.ResourceExhausted, Message: "no free slot" + strings.Repeat("é", 1000)})
	node, c := w.node("a"), w.claim("data")
	w.told(w.pod(c, node), "FailedAttachVolume", "no free slot")
	clear()
	w.attachedTo(node, w.diskOf(w.bound(c)))
}

func TestAnAttachmentThatNoControllerVettedCannotShareADisk(t *testing.T) {
	w := newWorld(t, faultdriver.Options{})
	w.drive(sidecar.Options{})
	w.class()
	c, _, _ := w.mountedOn(w.node("a"))
	rogue := create(w, &storagev1.VolumeAttachment{ObjectMeta: metav1.ObjectMeta{Name: w.name}, Spec: storagev1.VolumeAttachmentSpec{
		Attacher: w.name, NodeName: w.node("b").Name, Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: &c.Spec.VolumeName},
	}})
	w.until(rogue, "a refusal", func() bool {
		return rogue.Status.AttachError != nil && strings.Contains(rogue.Status.AttachError.Message, "is for one node")
	})
}

func TestADiskDetachedBehindOurBackIsAttachedAgain(t *testing.T) {
	w := newWorld(t, faultdriver.Options{})
	stop := w.drive(sidecar.Options{})
	w.class()
	node := w.node("a")
	_, disk, _ := w.mountedOn(node)
	stop()
	w.driver.Detach(disk.Handle)
	w.drive(sidecar.Options{})
	w.until(node, "the disk to be back", func() bool { return w.nodesOfOnlyDisk() == "a" })
}

func TestADriverThatDoesNotAttachHasItsAttachmentsMarked(t *testing.T) {
	w := newWorld(t, faultdriver.Options{Without: []csi.ControllerServiceCapability_RPC_Type{csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME}})
	w.drive(sidecar.Options{})
	w.class()
	node := w.node("a")
	_, disk, pod := w.mountedOn(node)
	w.delete(pod)
	w.mounts(node)
	w.gone(attachmentOf(disk, node))
	if calls := w.driver.Calls("ControllerPublishVolume") + w.driver.Calls("ControllerUnpublishVolume"); calls > 0 {
		t.Errorf("%d calls that the driver does not offer", calls)
	}
}

// heldWriter keeps a watch's events back while the gate is shut.
type heldWriter struct {
	http.ResponseWriter
	gate *sync.RWMutex
}

func (h heldWriter) Write(p []byte) (int, error) {
	h.gate.RLock()
	defer h.gate.RUnlock()
	return h.ResponseWriter.Write(p)
}

func (h heldWriter) Unwrap() http.ResponseWriter { return h.ResponseWriter }

const attachDetach = "persistentvolume-attach-detach-controller"

// These have a cluster of their own, because they choose who attaches.
func testAttachDetachAlone(t *testing.T, cluster *testcluster.Cluster) {
	t.Run("a cache that is behind puts no disk on two nodes", func(t *testing.T) {
		w := worldIn(t, cluster, faultdriver.Options{})
		var gate sync.RWMutex
		w.run(cluster.Proxy(t, func(next http.Handler) http.Handler {
			return http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
				if strings.HasSuffix(r.URL.Path, "/volumeattachments") && r.URL.Query().Has("watch") {
					out = heldWriter{out, &gate}
				}
				next.ServeHTTP(out, r)
			})
		}), controller.Options{})
		w.drive(sidecar.Options{})
		w.class()
		a, b := w.node("a"), w.node("b")
		w.mountedOn(a)
		c := w.claim("moving")
		disk := w.diskOf(w.bound(c))

		gate.Lock()
		defer gate.Unlock()
		w.pod(c, b)
		w.until(attachmentOf(disk, b), "the first attachment", func() bool { return true })
		w.told(w.pod(c, a), "FailedAttachVolume", "node "+b.Name+" has it")
	})

	t.Run("the stock controller and ours take over from each other", func(t *testing.T) {
		w := worldIn(t, cluster, faultdriver.Options{})
		w.run(cluster.Config, controller.Options{Controllers: []string{"*", "-" + attachDetach}})
		w.drive(sidecar.Options{})
		stock := cluster.StartControllerManager(t, "--controllers="+attachDetach)
		w.class()
		a, b := w.node("a"), w.node("b")
		direct := []corev1.VolumeSource{
			{ISCSI: &corev1.ISCSIVolumeSource{TargetPortal: "127.0.0.1:3260", IQN: "iqn.2001-04.com.example:disk", Lun: 2}},
			{FC: &corev1.FCVolumeSource{TargetWWNs: []string{"500a0982991b8dc5", "500a0982891b8dc5"}, Lun: new(int32(1))}},
			{FC: &corev1.FCVolumeSource{WWIDs: []string{"3600508b400105e210000900000490000"}}},
		}
		var pods []*corev1.Pod
		for _, source := range direct {
			pods = append(pods, w.podWith(source, a))
		}
		c, disk, first := w.mountedOn(a)
		w.until(a, "all four disks", func() bool { return len(a.Status.VolumesAttached) == 4 })
		stock.Kill()
		byName := func(x, y corev1.AttachedVolume) int { return strings.Compare(string(x.Name), string(y.Name)) }
		theirs := slices.SortedFunc(slices.Values(a.Status.VolumesAttached), byName)

		stop := w.run(cluster.Config, controller.Options{Controllers: []string{attachDetach}})
		for i, source := range direct {
			w.delete(pods[i])
			w.podWith(source, b)
		}
		w.delete(first)
		second := w.pod(c, b)
		w.mounts(a)
		w.until(b, "all four disks", func() bool { return len(b.Status.VolumesAttached) == 4 })
		w.until(a, "no disk", func() bool { return len(a.Status.VolumesAttached) == 0 })
		if ours := slices.SortedFunc(slices.Values(b.Status.VolumesAttached), byName); !slices.Equal(ours, theirs) {
			t.Errorf("we list %v, and the stock controller %v", ours, theirs)
		}
		stop()

		w.delete(second)
		cluster.StartControllerManager(t, "--controllers="+attachDetach)
		w.gone(attachmentOf(disk, b))
		if nodes := w.nodesOfOnlyDisk(); nodes != "" {
			t.Errorf("the disk is still on %q", nodes)
		}
	})
}
