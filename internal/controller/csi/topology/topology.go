// Package topology reads from the cache where a driver's nodes are.
package topology

import (
	"context"
	"maps"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/predicate"

	"github.com/stowage/stowage/internal/rules/provisioning"
)

// Of returns the segment of one node. The error is NotFound if the node or its CSINode is missing.
func Of(ctx context.Context, cache client.Reader, driver, nodeName string) (provisioning.Segment, error) {
	var csiNode storagev1.CSINode
	if err := cache.Get(ctx, client.ObjectKey{Name: nodeName}, &csiNode); err != nil {
		return nil, err
	}
	return of(ctx, cache, driver, &csiNode)
}

// All returns the distinct segments of the nodes on which the driver has registered.
func All(ctx context.Context, cache client.Reader, driver string) ([]provisioning.Segment, error) {
	var csiNodes storagev1.CSINodeList
	if err := cache.List(ctx, &csiNodes, client.UnsafeDisableDeepCopy); err != nil {
		return nil, err
	}
	var segments []provisioning.Segment
	for i := range csiNodes.Items {
		if segment, err := of(ctx, cache, driver, &csiNodes.Items[i]); err == nil {
			segments = append(segments, segment)
		}
	}
	return provisioning.Distinct(segments), nil
}

func of(ctx context.Context, cache client.Reader, driver string, csiNode *storagev1.CSINode) (provisioning.Segment, error) {
	var node corev1.Node
	if err := cache.Get(ctx, client.ObjectKey{Name: csiNode.Name}, &node, client.UnsafeDisableDeepCopy); err != nil {
		return nil, err
	}
	return provisioning.SegmentOf(driver, &node, csiNode)
}

// Changes passes the events of Nodes and CSINodes that can move a segment after the start.
var Changes = predicate.Funcs{
	CreateFunc: func(e event.CreateEvent) bool { return !e.IsInInitialList },
	UpdateFunc: func(e event.UpdateEvent) bool {
		_, isNode := e.ObjectNew.(*corev1.Node)
		return !isNode || !maps.Equal(e.ObjectOld.GetLabels(), e.ObjectNew.GetLabels())
	},
}
