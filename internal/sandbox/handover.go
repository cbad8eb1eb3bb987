//go:build linux

package sandbox

import (
	"context"
	"errors"
	"maps"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagevolume "k8s.io/component-helpers/storage/volume"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/sandbox/chart"
)

// centralOrders is the journal of a controller that serves the driver on no node in particular.
const centralOrders = "stowage-orders-" + driver.Name

// handOverToFirstNode clears the cluster of what only a sandbox of format 1 has.
// It runs at each start, before any controller, so it may be killed at any point.
// Volumes and snapshots need nothing: a node's controller knows its own.
func handOverToFirstNode(ctx context.Context, api client.Client) error {
	agentRole := metav1.ObjectMeta{Name: "stowage-node-agent"}
	return errors.Join(
		handOverOrders(ctx, api),
		// The scheduler would go on believing these figures, which nobody renews.
		api.DeleteAllOf(ctx, &storagev1.CSIStorageCapacity{}, client.InNamespace(chart.Namespace), client.MatchingLabels{
			"csi.storage.k8s.io/drivername": driver.Name, "csi.storage.k8s.io/managed-by": "external-provisioner",
		}),
		client.IgnoreNotFound(api.Delete(ctx, &rbacv1.ClusterRoleBinding{ObjectMeta: agentRole})),
		client.IgnoreNotFound(api.Delete(ctx, &rbacv1.ClusterRole{ObjectMeta: agentRole})),
	)
}

// handOverOrders moves the open orders for disks, each of which may have left a disk in the first node's store.
func handOverOrders(ctx context.Context, api client.Client) error {
	var central corev1.ConfigMap
	if err := api.Get(ctx, client.ObjectKey{Namespace: chart.Namespace, Name: centralOrders}, &central); err != nil {
		return client.IgnoreNotFound(err)
	}
	var claims corev1.PersistentVolumeClaimList
	if err := api.List(ctx, &claims); err != nil {
		return err
	}
	for i := range claims.Items {
		claim := &claims.Items[i]
		if central.Data[string(claim.UID)] == "" || claim.Spec.VolumeName != "" {
			continue
		}
		// Otherwise another node could take the claim, and make a second disk.
		patch := client.MergeFrom(claim.DeepCopy())
		metav1.SetMetaDataAnnotation(&claim.ObjectMeta, storagevolume.AnnSelectedNode, firstNode)
		if err := api.Patch(ctx, claim, patch); client.IgnoreNotFound(err) != nil {
			return err
		}
	}
	own := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: chart.Namespace, Name: centralOrders + "-" + firstNode}}
	_, err := controllerutil.CreateOrPatch(ctx, api, own, func() error {
		orders := map[string]string{}
		maps.Copy(orders, central.Data)
		maps.Copy(orders, own.Data)
		own.Labels, own.Data = central.Labels, orders
		return nil
	})
	if err != nil {
		return err
	}
	return api.Delete(ctx, &central)
}
