package snapshotbinder

import (
	"context"
	"slices"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/controller/kit/write"
	rules "github.com/stowage/stowage/internal/rules/snapshot"
)

// releaseClaim lets go of a claim once no snapshot is being taken of it.
func (r *reconciler) releaseClaim(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	source, err := read.Namespaced[claim](ctx, r.client, request.Namespace, request.Name)
	if source == nil || !controllerutil.ContainsFinalizer(source, rules.ClaimFinalizer) {
		return reconcile.Result{}, err
	}
	held := func(from client.Reader, option client.ListOption) (bool, error) {
		var snapshots snapshotv1.VolumeSnapshotList
		err := from.List(ctx, &snapshots, option)
		return slices.ContainsFunc(snapshots.Items, func(s snapshot) bool { return rules.HoldsClaim(&s, source.Name) }), err
	}
	if is, err := held(r.client, snapshotsByClaim.Is(request.String())); is || err != nil {
		return reconcile.Result{}, err
	}
	// Only a deleted claim is destroyed by this. Any other gets the finalizer back if a snapshot needs it.
	if source.DeletionTimestamp != nil {
		if is, err := held(r.live, client.InNamespace(source.Namespace)); err != nil {
			return reconcile.Result{}, err
		} else if is {
			return reconcile.Result{RequeueAfter: time.Second}, nil
		}
	}
	_, err = write.Object(ctx, r.client, source, func(c *claim) { controllerutil.RemoveFinalizer(c, rules.ClaimFinalizer) })
	if apierrors.IsConflict(err) {
		// The claim's newer version is on its way, and wakes this again.
		err = nil
	}
	return reconcile.Result{}, client.IgnoreNotFound(err)
}
