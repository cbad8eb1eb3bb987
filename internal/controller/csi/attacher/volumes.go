package attacher

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/controller/kit/write"
)

func (r *attacher) holdsUp(volume client.Object) bool {
	return volume.GetDeletionTimestamp() != nil && controllerutil.ContainsFinalizer(volume, r.finalizer) &&
		r.Node.MayHave(volume.(*corev1.PersistentVolume))
}

// releaseVolume lets a deleted volume go once it has no attachment.
func (r *attacher) releaseVolume(ctx context.Context, request reconcile.Request) (result reconcile.Result, _ error) {
	volume := &corev1.PersistentVolume{}
	if err := r.cache.Get(ctx, request.NamespacedName, volume); err != nil || !r.holdsUp(volume) {
		return result, client.IgnoreNotFound(err)
	}
	var attachments storagev1.VolumeAttachmentList
	if err := r.cache.List(ctx, &attachments, index.AttachmentsByVolume.Is(volume.Name)); err != nil || len(attachments.Items) > 0 {
		return result, err
	}
	_, err := write.Object(ctx, r.cache, volume, func(next *corev1.PersistentVolume) { controllerutil.RemoveFinalizer(next, r.finalizer) })
	if apierrors.IsConflict(err) {
		return result, nil
	}
	return result, client.IgnoreNotFound(err)
}
