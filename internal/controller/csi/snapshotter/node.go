package snapshotter

import (
	"context"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/controller/kit/write"
	rules "github.com/stowage/stowage/internal/rules/snapshot"
)

// mayServe reports whether a content is this driver's, and not another node's.
func (r *reconciler) mayServe(c *content) bool {
	return c.Spec.Driver == r.Driver.Name && (c.Labels[rules.NodeLabel] == "" || r.Home.HasContent(c) || anyNodeServes(c))
}

// adopt labels a content that names no node, if its data is on this one. Without
// the label no node may act: the wrong one would answer that there is nothing to
// delete, and the snapshot would leak. The label wakes the content again.
func (r *reconciler) adopt(ctx context.Context, c *content) error {
	here, err := r.isHere(ctx, c)
	if !here {
		return err
	}
	_, err = write.Object(ctx, r.client, c, func(c *content) {
		metav1.SetMetaDataLabel(&c.ObjectMeta, rules.NodeLabel, rules.NodeLabelValue(r.Home.Name))
	})
	return err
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
