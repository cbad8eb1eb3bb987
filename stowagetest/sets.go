//go:build linux || darwin

package stowagetest

import (
	"context"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/rules/setclaims"
)

// claimMaker does the StatefulSet controller's part for claims.
type claimMaker struct {
	client client.Client
	live   client.Reader
}

func makeSetsClaims(mgr manager.Manager) error {
	m := claimMaker{mgr.GetClient(), mgr.GetAPIReader()}
	deleted := predicate.Funcs{
		CreateFunc: func(event.CreateEvent) bool { return false }, UpdateFunc: func(event.UpdateEvent) bool { return false },
	}
	return builder.ControllerManagedBy(mgr).Named("stowagetest-statefulsets").
		For(&appsv1.StatefulSet{}).
		Watches(&corev1.PersistentVolumeClaim{}, handler.EnqueueRequestsFromMapFunc(m.setsBeside), builder.WithPredicates(deleted)).
		Complete(m)
}

func (m claimMaker) setsBeside(ctx context.Context, claim client.Object) (requests []reconcile.Request) {
	var sets appsv1.StatefulSetList
	// A cache fails to list only while it stops.
	_ = m.client.List(ctx, &sets, client.InNamespace(claim.GetNamespace()), client.UnsafeDisableDeepCopy)
	for i := range sets.Items {
		requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKeyFromObject(&sets.Items[i])})
	}
	return requests
}

func (m claimMaker) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	// An operator scales down and then deletes the claim. A cache might show the second and not the first.
	var set appsv1.StatefulSet
	if err := m.live.Get(ctx, request.NamespacedName, &set); err != nil || set.DeletionTimestamp != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	for claim := range setclaims.Of(&set) {
		err := m.client.Get(ctx, client.ObjectKeyFromObject(claim), &corev1.PersistentVolumeClaim{})
		if apierrors.IsNotFound(err) {
			err = client.IgnoreAlreadyExists(m.client.Create(ctx, claim))
		}
		if err != nil && !apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause) {
			return reconcile.Result{}, err
		}
	}
	return reconcile.Result{}, nil
}
