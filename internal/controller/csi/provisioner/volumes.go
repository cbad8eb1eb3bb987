package provisioner

import (
	"context"
	"fmt"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/util/workqueue"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/csi/driven"
	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/controller/kit/write"
	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/rules/attachment"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

func (p *provisioner) attaches() bool {
	return p.driver.ControllerCan(csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME)
}

func (p *provisioner) setUpVolumes(ctx context.Context, mgr manager.Manager) error {
	b := builder.ControllerManagedBy(mgr).Named("provisioner-volumes").
		WithOptions(driven.Queue[reconcile.Request](p.Workers, p.Backoff, usualBackoff)).
		For(&corev1.PersistentVolume{}, builder.WithPredicates(predicate.NewPredicateFuncs(func(object client.Object) bool {
			step, _ := provisioning.ForVolume(object.(*corev1.PersistentVolume), provisioning.Users{})
			return step != provisioning.Keep
		})))
	if p.attaches() {
		if err := index.Add(ctx, mgr, index.AttachmentsByVolume); err != nil {
			return err
		}
		b = b.Watches(&storagev1.VolumeAttachment{}, handler.Funcs{
			DeleteFunc: func(_ context.Context, e event.DeleteEvent, queue workqueue.TypedRateLimitingInterface[reconcile.Request]) {
				if name := e.Object.(*storagev1.VolumeAttachment).Spec.Source.PersistentVolumeName; name != nil {
					queue.Add(reconcile.Request{NamespacedName: client.ObjectKey{Name: *name}})
				}
			},
		})
	}
	return b.Complete(reconcile.Func(p.reconcileVolume))
}

func (p *provisioner) reconcileVolume(ctx context.Context, request reconcile.Request) (result reconcile.Result, _ error) {
	volume, err := read.Global[corev1.PersistentVolume](ctx, p.cache, request.Name)
	if volume == nil || !p.rules.Owns(volume) {
		return result, err
	}
	switch step, _ := provisioning.ForVolume(volume, provisioning.Users{}); step {
	case provisioning.AddFinalizer:
		_, err = write.Object(ctx, p.cache, volume, func(next *corev1.PersistentVolume) {
			controllerutil.AddFinalizer(next, provisioning.VolumeFinalizer)
		})
	case provisioning.RemoveFinalizer:
		err = p.letGo(ctx, volume)
	case provisioning.Postpone:
		result.RequeueAfter, err = p.postpone(ctx, volume)
	case provisioning.Delete:
		err = p.reclaim(ctx, volume.Name)
		if err != nil && !apierrors.IsConflict(err) && ctx.Err() == nil {
			p.events.Event(volume, corev1.EventTypeWarning, "VolumeFailedDelete", err.Error())
		}
	}
	// A conflict means that a newer version is on its way through the watch.
	if err == nil || apierrors.IsConflict(err) || ctx.Err() != nil {
		return result, nil
	}
	return reconcile.Result{}, fmt.Errorf("reclaim volume %s: %w", volume.Name, err)
}

// reclaim deletes a disk and then its volume, if the API server confirms what the cache said.
func (p *provisioner) reclaim(ctx context.Context, name string) error {
	volume, err := read.Global[corev1.PersistentVolume](ctx, p.live, name)
	if volume == nil || !p.rules.Owns(volume) {
		return err
	}
	translated, _, err := p.Migration.Volume(volume)
	if err != nil {
		return err
	}
	handle := translated.Spec.CSI.VolumeHandle
	users, err := p.usersOf(ctx, volume, handle)
	if err != nil {
		return err
	}
	step, reason := provisioning.ForVolume(volume, users)
	if step == provisioning.Delete {
		sharing, err := p.volumesOf(ctx, handle)
		unchanged := func(v *corev1.PersistentVolume) bool {
			return v.UID == volume.UID && v.ResourceVersion == volume.ResourceVersion
		}
		// A change of the volume during the wait for the list wakes it again.
		if err != nil || !slices.ContainsFunc(sharing, unchanged) {
			return err
		}
		users.Twins = besides(sharing, volume.Name)
		step, reason = provisioning.ForVolume(volume, users)
	}
	switch {
	case step == provisioning.Hold && len(users.Nodes) > 0:
		// This is the usual order of things, and the attachment's end wakes the volume.
		p.events.Event(volume, corev1.EventTypeNormal, "VolumeDelete", reason)
		return nil
	case step == provisioning.Hold:
		return fmt.Errorf("the disk is kept: %s", reason)
	case step != provisioning.Delete:
		return nil
	}

	secrets, err := p.deletionSecrets(ctx, volume)
	if err != nil {
		return err
	}
	if _, err := p.driver.DeleteVolume(ctx, &csi.DeleteVolumeRequest{VolumeId: handle, Secrets: secrets}); err != nil {
		return err
	}
	if err := p.letGo(ctx, volume); err != nil || volume.DeletionTimestamp != nil {
		return err
	}
	return client.IgnoreNotFound(p.cache.Delete(ctx, volume, client.Preconditions{UID: &volume.UID}))
}

func (p *provisioner) letGo(ctx context.Context, volume *corev1.PersistentVolume) error {
	_, err := write.Object(ctx, p.cache, volume, func(next *corev1.PersistentVolume) {
		controllerutil.RemoveFinalizer(next, provisioning.VolumeFinalizer)
	})
	return client.IgnoreNotFound(err)
}

func (p *provisioner) usersOf(ctx context.Context, volume *corev1.PersistentVolume, handle string) (users provisioning.Users, err error) {
	if users.Claim, err = read.ClaimOf(ctx, p.live, volume); err != nil {
		return users, err
	}
	sharing, err := p.cachedVolumesOf(ctx, handle)
	if err != nil {
		return users, err
	}
	users.Twins = besides(sharing, volume.Name)
	if !p.attaches() {
		return users, nil
	}

	var attachments storagev1.VolumeAttachmentList
	if err := p.cache.List(ctx, &attachments, index.AttachmentsByVolume.Is(volume.Name)); err != nil {
		return users, err
	}
	// The API server cannot select attachments by volume, so the whole list is read only for a
	// volume that has been attached: an attacher marks it before its first call.
	if len(attachments.Items) == 0 && slices.Contains(volume.Finalizers, attachment.Finalizer(p.driver.Name)) {
		if err := p.live.List(ctx, &attachments); err != nil {
			return users, err
		}
	}
	for _, a := range attachments.Items {
		if ptr.Deref(a.Spec.Source.PersistentVolumeName, "") == volume.Name {
			users.Nodes = append(users.Nodes, a.Spec.NodeName)
		}
	}
	return users, nil
}

func (p *provisioner) deletionSecrets(ctx context.Context, volume *corev1.PersistentVolume) (map[string]string, error) {
	class, err := read.Global[storagev1.StorageClass](ctx, p.cache, storagehelpers.GetPersistentVolumeClass(volume))
	if err != nil {
		return nil, err
	}
	ref, err := provisioning.DeletionSecret(volume, ptr.Deref(class, storagev1.StorageClass{}).Parameters)
	if err != nil {
		return nil, err
	}
	secrets, err := csiclient.ReadSecret(ctx, p.clientset.CoreV1(), ref)
	// A secret often goes with the claim's namespace, and many drivers delete without it.
	return secrets, client.IgnoreNotFound(err)
}
