// Package protection keeps claims, volumes and attributes classes from being
// deleted while they are in use, through their finalizers.
package protection

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/kit/write"
	"github.com/stowage/stowage/internal/rules/protection"
)

const workers = 32

// errCacheBehind is for a user that only the API server shows. It may go before the
// cache has seen it, and then nothing would wake the object but a retry.
var errCacheBehind = errors.New("in use by an object that the cache has not seen yet")

// Options configures the protection of claims or of volumes.
type Options struct {
	// BinderAdds leaves the adding of the finalizer to the binder in this process,
	// which can do it inside a write of its own and without a conflict.
	BinderAdds bool
	// MarkUnused says whether claims get the condition Unused. Nil follows the cluster's release.
	MarkUnused *bool
}

// guard reconciles one finalizer on one kind of object.
type guard[T client.Object] struct {
	client    client.Client
	finalizer string
	options   Options
	inUse     func(context.Context, T) (bool, error)
}

func (g guard[T]) builder(mgr manager.Manager, name string, kind T) *builder.Builder {
	needsWork := predicate.NewPredicateFuncs(func(object client.Object) bool { return g.step(object) != protection.Keep })
	return builder.ControllerManagedBy(mgr).Named(name).
		WithOptions(controller.Options{MaxConcurrentReconciles: workers}).
		For(kind, builder.WithPredicates(needsWork))
}

func (g guard[T]) step(object client.Object) protection.Step {
	step := protection.For(object, g.finalizer)
	if step == protection.Add && g.options.BinderAdds {
		return protection.Keep
	}
	return step
}

func (g guard[T]) Reconcile(ctx context.Context, object T) (reconcile.Result, error) {
	finalizers := slices.Clone(object.GetFinalizers())
	switch g.step(object) {
	case protection.Keep:
		return reconcile.Result{}, nil
	case protection.Add:
		finalizers = append(finalizers, g.finalizer)
	case protection.RemoveIfUnused:
		switch used, err := g.inUse(ctx, object); {
		case errors.Is(err, errCacheBehind):
			return reconcile.Result{RequeueAfter: time.Second}, nil
		case used || err != nil:
			return reconcile.Result{}, err
		}
		finalizers = slices.DeleteFunc(finalizers, func(f string) bool { return f == g.finalizer })
	}
	_, err := write.Object(ctx, g.client, object, func(next T) { next.SetFinalizers(finalizers) })
	// The change that won a conflict wakes the object again.
	if err != nil && !apierrors.IsConflict(err) && !apierrors.IsNotFound(err) {
		return reconcile.Result{}, fmt.Errorf("write finalizer %s: %w", g.finalizer, err)
	}
	return reconcile.Result{}, nil
}
