package binder

import (
	"context"
	"errors"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/host/remove"
	"github.com/stowage/stowage/internal/rules/binding"
)

// deleteHostPath removes a released volume's directory, on this host, and then the
// volume. The finalizer goes last, because the rules put it back on a volume that
// is not being deleted.
func (b *binder) deleteHostPath(ctx context.Context, t task) error {
	volume := t.Volume
	if err := b.proveReclaim(ctx, volume); err != nil {
		return err
	}
	b.startOperation(t.key, "delete", pluginOf(volume))
	if err := removeUnder(binding.DeletableRoot, volume.Spec.HostPath.Path); err != nil {
		return errors.Join(err, b.saveVolume(ctx, volume, binding.Failed(volume, binding.CannotDelete, err.Error())))
	}
	if volume.DeletionTimestamp == nil {
		return b.client.Delete(ctx, volume, client.Preconditions{UID: &volume.UID, ResourceVersion: &volume.ResourceVersion})
	}
	next := volume.DeepCopy()
	next.Finalizers = slices.DeleteFunc(next.Finalizers, func(f string) bool {
		return f == storagehelpers.PVDeletionInTreeProtectionFinalizer
	})
	return b.saveVolume(ctx, volume, binding.Step{Action: binding.SaveVolume, Cause: binding.Deleting, Volume: next})
}

// proveReclaim reads both sides before data is destroyed, since no write guards
// that.
func (b *binder) proveReclaim(ctx context.Context, volume *corev1.PersistentVolume) error {
	claim, err := read.ClaimOf(ctx, b.live, volume)
	if err != nil {
		return err
	}
	now, err := read.Global[corev1.PersistentVolume](ctx, b.live, volume.Name)
	if err != nil {
		return err
	}
	if now == nil || now.ResourceVersion != volume.ResourceVersion || !binding.IsAbandoned(volume, claim) {
		return errStale
	}
	return nil
}

// removeUnder removes a tree that lies inside root. It follows no link out of root,
// and refuses a tree in which anything is mounted.
func removeUnder(root, tree string) error {
	if err := remove.RefuseMounts(tree); err != nil {
		return err
	}
	return remove.TreeIn(root, strings.TrimPrefix(path.Clean(tree), root+"/"))
}
