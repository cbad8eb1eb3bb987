package attacher_test

import (
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/controller/csi/sidecar"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

const attachDetach = "persistentvolume-attach-detach-controller"

// These tests are not parallel, because they choose who attaches.

func TestACacheThatIsBehindPutsNoDiskOnTwoNodes(t *testing.T) {
	w := testworld.WithDriver(t, faultdriver.Options{})
	way, freeze := w.Lagging("volumeattachments", nil)
	w.RunController(way, controller.Options{})
	w.Drive(sidecar.Options{})
	w.AddClass()
	a, b := w.AddNode("a"), w.AddNode("b")
	mountedOn(w, a)
	c := w.AddClaim("moving")
	disk := w.DiskOf(w.Bound(c))

	freeze()
	w.AddPod(c, b)
	w.Exists(attachmentOf(disk, b))
	w.Told(w.AddPod(c, a), "FailedAttachVolume", "node "+b.Name+" has it")
}

func TestTheStockControllerAndOursTakeOverFromEachOther(t *testing.T) {
	w := testworld.WithDriver(t, faultdriver.Options{})
	w.RunController(w.Config, controller.Options{Controllers: []string{"*", "-" + attachDetach}})
	w.Drive(sidecar.Options{})
	stock := w.StartControllerManager(t, "--controllers="+attachDetach)
	w.AddClass()
	a, b := w.AddNode("a"), w.AddNode("b")
	direct := []corev1.VolumeSource{
		{ISCSI: &corev1.ISCSIVolumeSource{TargetPortal: "127.0.0.1:3260", IQN: "iqn.2001-04.com.example:disk", Lun: 2}},
		{FC: &corev1.FCVolumeSource{TargetWWNs: []string{"500a0982991b8dc5", "500a0982891b8dc5"}, Lun: new(int32(1))}},
		{FC: &corev1.FCVolumeSource{WWIDs: []string{"3600508b400105e210000900000490000"}}},
	}
	var pods []*corev1.Pod
	for _, source := range direct {
		pods = append(pods, w.AddPodWith(source, a))
	}
	c, disk, first := mountedOn(w, a)
	w.Until(a, "all four disks", func() bool { return len(a.Status.VolumesAttached) == 4 })
	stock.Kill()
	byName := func(x, y corev1.AttachedVolume) int { return strings.Compare(string(x.Name), string(y.Name)) }
	theirs := slices.SortedFunc(slices.Values(a.Status.VolumesAttached), byName)

	stop := w.RunController(w.Config, controller.Options{Controllers: []string{attachDetach}})
	for i, source := range direct {
		w.Delete(pods[i])
		w.AddPodWith(source, b)
	}
	w.Delete(first)
	second := w.AddPod(c, b)
	mounts(w, a)
	w.Until(b, "all four disks", func() bool { return len(b.Status.VolumesAttached) == 4 })
	w.Until(a, "no disk", func() bool { return len(a.Status.VolumesAttached) == 0 })
	if ours := slices.SortedFunc(slices.Values(b.Status.VolumesAttached), byName); !slices.Equal(ours, theirs) {
		t.Errorf("we list %v, and the stock controller %v", ours, theirs)
	}
	stop()

	w.Delete(second)
	w.StartControllerManager(t, "--controllers="+attachDetach)
	w.Gone(attachmentOf(disk, b))
	if nodes := w.NodesOfOnlyDisk(); nodes != "" {
		t.Errorf("the disk is still on %q", nodes)
	}
}
