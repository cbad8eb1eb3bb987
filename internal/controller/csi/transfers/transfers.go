// Package transfers is a node's part of moves, imports and standbys. It makes the calls that a VolumeTransfer asks of
// the driver stowage.local, and publishes that driver's key and answers. The central part is package cluster/mover.
package transfers

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/controller/kit/served"
	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/rules/move"
)

const (
	whileSwitching = 200 * time.Millisecond
	whileCopying   = time.Second
	// whileStanding is well within the five minutes after which a driver forgets what it was asked.
	whileStanding = 30 * time.Second
	workers       = 16
)

type reconciler struct {
	node   string
	driver *csiclient.Driver
	cache  client.Client
	live   client.Reader
}

// Setup adds nothing for any other driver.
func Setup(ctx context.Context, mgr manager.Manager, driver *csiclient.Driver) error {
	if driver.Name != api.Driver {
		return nil
	}
	info, err := driver.NodeGetInfo(ctx, &csi.NodeGetInfoRequest{})
	if err != nil {
		return err
	}
	r := &reconciler{node: info.GetNodeId(), driver: driver, cache: mgr.GetClient(), live: mgr.GetAPIReader()}
	ours := predicate.NewPredicateFuncs(func(object client.Object) bool {
		spec := object.(*api.VolumeTransfer).Spec
		return spec.FromNode == r.node || spec.ToNode == r.node
	})
	retries := workqueue.NewTypedItemExponentialFailureRateLimiter[reconcile.Request](100*time.Millisecond, 5*time.Second)
	return served.When(mgr, "transfers", []client.Object{&api.VolumeTransfer{}}, func(context.Context) error {
		return builder.ControllerManagedBy(mgr).Named("transfers").
			WithOptions(controller.Options{RateLimiter: retries, MaxConcurrentReconciles: workers}).
			For(&api.VolumeTransfer{}, builder.WithPredicates(ours, predicate.Funcs{UpdateFunc: changesACall})).
			Complete(r)
	})
}

// changesACall keeps a report of progress from cutting short the pause before the next.
func changesACall(e event.UpdateEvent) bool {
	old, next := e.ObjectOld.(*api.VolumeTransfer), e.ObjectNew.(*api.VolumeTransfer)
	differ := func(a, b api.End) bool { return a.Key != b.Key || a.Address != b.Address || a.Phase != b.Phase }
	return old.UID != next.UID || old.Generation != next.Generation ||
		differ(old.Status.Source, next.Status.Source) || differ(old.Status.Target, next.Status.Target)
}

// Reconcile reads nothing from a cache, since a call may delete a copy.
func (r *reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	seen, err := read.Global[api.VolumeTransfer](ctx, r.live, request.Name)
	if seen == nil {
		return reconcile.Result{}, err
	}
	t := seen.DeepCopy()
	var receiving, sending bool
	var receiveErr, sendErr error
	if t.Spec.ToNode == r.node {
		receiving, receiveErr = r.target(ctx, t)
	}
	if t.Spec.FromNode == r.node && t.Spec.Purpose != api.ForImport {
		sending, sendErr = r.source(ctx, t)
	}
	// The patch has only this node's part, which nobody else writes, so it needs no guard but the object's identity.
	if t.Status != seen.Status {
		seen.UID = ""
		err = client.IgnoreNotFound(r.cache.Status().Patch(ctx, t.DeepCopy(), client.MergeFrom(seen)))
	}
	switch err = errors.Join(receiveErr, sendErr, err); {
	case err != nil && ctx.Err() == nil:
		return reconcile.Result{}, fmt.Errorf("transfer %s: %w", t.Name, err)
	case receiving || sending:
		return reconcile.Result{RequeueAfter: pauseFor(t)}, nil
	}
	// What is awaited may be a change of the PV or the claim, and those do not wake a transfer.
	return reconcile.Result{RequeueAfter: max(pauseFor(t), 10*time.Second)}, nil
}

func pauseFor(t *api.VolumeTransfer) time.Duration {
	switch t.Spec.Stage {
	case api.Copying, api.Stopping:
		return whileCopying
	case api.Refreshing:
		if t.Status.Target.AsOf.IsZero() && !t.Status.Source.Refused && !t.Status.Target.Refused {
			return whileCopying
		}
		return min(max(move.Interval(t)/4, whileCopying), whileStanding)
	case api.Retired:
		return whileStanding
	}
	if t.Status.Source.Trouble != "" || t.Status.Target.Trouble != "" {
		return whileCopying
	}
	return whileSwitching
}

// source and target put the driver's answer into t, and report whether there was something to ask.
func (r *reconciler) source(ctx context.Context, t *api.VolumeTransfer) (called bool, _ error) {
	volume, err := read.Global[corev1.PersistentVolume](ctx, r.live, t.Spec.Volume)
	call := move.SourceCall(t, volume)
	if err != nil || call == move.NoCall {
		return false, err
	}
	t.Status.Source = r.ask(ctx, t.Status.Source, call, r.send(t, call))
	return true, nil
}

func (r *reconciler) target(ctx context.Context, t *api.VolumeTransfer) (called bool, _ error) {
	call := move.TargetCall(t)
	request := r.receive(t, call)
	if t.Spec.Purpose == api.ForImport && call != move.NoCall {
		claim, claimErr := read.Namespaced[corev1.PersistentVolumeClaim](ctx, r.live, t.Spec.Namespace, t.Spec.Claim.Name)
		volume, volumeErr := read.Global[corev1.PersistentVolume](ctx, r.live, t.Spec.Volume)
		node, nodeErr := read.Global[corev1.Node](ctx, r.live, r.node)
		if err := errors.Join(claimErr, volumeErr, nodeErr); err != nil {
			return false, err
		}
		var path string
		call, path = move.ImportCall(t, claim, volume, node)
		request = r.bringIn(t, call, path)
	}
	if call == move.NoCall {
		return false, nil
	}
	t.Status.Target = r.ask(ctx, t.Status.Target, call, request)
	return true, nil
}
