package snapshotter

import (
	"context"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/rules/locality"
	rules "github.com/stowage/stowage/internal/rules/snapshot"
)

// mayServe reports whether a content is this driver's, and not another node's.
func (r *reconciler) mayServe(c *content) bool {
	return c.Spec.Driver == r.Driver.Name && (c.Labels[rules.NodeLabel] == "" || r.Home.HasContent(c) || anyNodeServes(c))
}

// needsNode reports whether a content must be adopted before its step. Any node may let go of one that has no data
// to delete, which no node might ever recognise.
func needsNode(c client.Object, home *locality.Node, step rules.ContentStep) bool {
	return home != nil && c.GetLabels()[rules.NodeLabel] == "" && step != rules.Forget
}

func (r *reconciler) isHere(ctx context.Context, c *content) (bool, error) {
	if handle := existingHandle(c); handle != "" {
		if !r.canAsk() {
			return false, nil
		}
		found, err := r.ask(ctx, c, handle)
		if apierrors.IsNotFound(err) {
			// A content can outlive its class, and most drivers list without the class's secret.
			found, err = r.list(ctx, handle, nil)
		}
		return found != nil, err
	}
	var snapshot snapshotv1.VolumeSnapshot
	ref := c.Spec.VolumeSnapshotRef
	err := r.live.Get(ctx, client.ObjectKey{Namespace: ref.Namespace, Name: ref.Name}, &snapshot)
	if err != nil || snapshot.Spec.Source.PersistentVolumeClaimName == nil {
		return false, client.IgnoreNotFound(err)
	}
	source, err := r.Read(ctx, r.live, client.ObjectKey{Namespace: ref.Namespace, Name: *snapshot.Spec.Source.PersistentVolumeClaimName})
	return source != nil && c.Spec.Source.VolumeHandle != nil && source.CSI.Spec.CSI.VolumeHandle == *c.Spec.Source.VolumeHandle, err
}

func existingHandle(c *content) string {
	if handle := c.Spec.Source.SnapshotHandle; handle != nil {
		return *handle
	}
	return rules.Handle(c)
}
