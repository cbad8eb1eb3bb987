package apiclient

import (
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/node/plugins"
)

// driversGrace is how long after a start the drivers of an earlier run stay listed without connecting.
const driversGrace = 3 * time.Second

func (c *Client) writeCSINode(ctx context.Context, node *corev1.Node, connected []plugins.Plugin) error {
	wanted := map[string]storagev1.CSINodeDriver{}
	for _, plugin := range connected {
		entry := storagev1.CSINodeDriver{
			Name: plugin.Name, NodeID: plugin.Info.GetNodeId(),
			TopologyKeys: slices.Sorted(maps.Keys(plugin.Info.GetAccessibleTopology().GetSegments())),
		}
		if limit := plugin.Info.GetMaxVolumesPerNode(); limit > 0 {
			entry.Allocatable = &storagev1.VolumeNodeResources{Count: ptr.To(int32(min(limit, math.MaxInt32)))}
		}
		wanted[plugin.Name], c.met[plugin.Name] = entry, true
	}

	csiNodes := c.api.StorageV1().CSINodes()
	stored, err := csiNodes.Get(ctx, node.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		stored, err = csiNodes.Create(ctx, &storagev1.CSINode{
			ObjectMeta: metav1.ObjectMeta{Name: node.Name, OwnerReferences: c.ownedByNode()},
		}, metav1.CreateOptions{})
	}
	if err != nil {
		return fmt.Errorf("read its CSINode: %w", err)
	}

	// An entry cannot be changed, so one that differs is taken out and then put back.
	for {
		next := stored.DeepCopy()
		next.OwnerReferences = c.ownedByNode()
		next.Spec.Drivers = slices.DeleteFunc(next.Spec.Drivers, func(entry storagev1.CSINodeDriver) bool {
			expected := !c.met[entry.Name] && time.Since(c.started) < driversGrace
			return !expected && !equality.Semantic.DeepEqual(entry, wanted[entry.Name])
		})
		for _, name := range slices.Sorted(maps.Keys(wanted)) {
			if !slices.ContainsFunc(stored.Spec.Drivers, func(entry storagev1.CSINodeDriver) bool { return entry.Name == name }) {
				next.Spec.Drivers = append(next.Spec.Drivers, wanted[name])
			}
		}
		if equality.Semantic.DeepEqual(stored, next) {
			return nil
		}
		stored, err = csiNodes.Update(ctx, next, metav1.UpdateOptions{})
		if err != nil {
			return fmt.Errorf("update its CSINode: %w", err)
		}
	}
}
