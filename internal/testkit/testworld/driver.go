package testworld

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/rules/attachment"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// Called waits until the driver has had that many calls of a method.
func (w *World) Called(method string, times int) {
	w.Helper()
	testenv.Eventually(w, "calls of "+method, func() error { return AtLeast(w.Driver.Calls(method), times) })
}

// NothingLeft waits until the driver has no disk, no volume and no open order.
func (w *World) NothingLeft() {
	w.Helper()
	testenv.Eventually(w, "every disk to be deleted", func() error {
		var journals corev1.ConfigMapList
		must.Do(w, w.Client.List(w.Context(), &journals, client.InNamespace(w.ID)))
		for _, journal := range journals.Items {
			if len(journal.Data) > 0 {
				return fmt.Errorf("orders are open: %v", journal.Data)
			}
		}
		if disks := w.Driver.Disks(); len(disks) > 0 {
			return fmt.Errorf("the driver has %+v", disks)
		}
		var volumes corev1.PersistentVolumeList
		must.Do(w, w.Client.List(w.Context(), &volumes))
		for _, v := range volumes.Items {
			if v.Spec.StorageClassName == w.ID {
				return fmt.Errorf("a volume is left: %v", &v)
			}
		}
		return nil
	})
}

// DiskOf returns the disk of one of the driver's volumes.
func (w *World) DiskOf(v *corev1.PersistentVolume) attachment.Disk {
	return attachment.Disk{Driver: w.Driver.Name, Handle: v.Spec.CSI.VolumeHandle}
}

// AttachedTo waits until a node lists a disk.
func (w *World) AttachedTo(node *corev1.Node, disk attachment.Disk) {
	w.Helper()
	w.Until(node, disk.String()+" to be attached", func() bool { return attachment.Listed(node, disk) })
}

// NodesOfOnlyDisk returns the IDs of the nodes that the driver's one disk is attached to.
func (w *World) NodesOfOnlyDisk() string {
	w.Helper()
	disks := w.Driver.Disks()
	if len(disks) != 1 {
		w.Fatalf("the driver has %+v, want one disk", disks)
	}
	return strings.Join(slices.Sorted(slices.Values(disks[0].Nodes)), ",")
}
