// Package ephemeral creates the claims behind pods' generic ephemeral volumes.
// The garbage collector deletes them with their pods.
package ephemeral

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/tools/record"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/kit/events"
	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/rules/ephemeral"
)

var (
	creations = promauto.With(metrics.Registry).NewCounter(prometheus.CounterOpts{
		Name: "ephemeral_volume_controller_create_total", Help: "Attempts to create the claim of an ephemeral volume.",
	})
	failures = promauto.With(metrics.Registry).NewCounter(prometheus.CounterOpts{
		Name: "ephemeral_volume_controller_create_failures_total", Help: "Failed attempts to create the claim of an ephemeral volume.",
	})
)

// Options configures the reconciler.
type Options struct {
	// Workers is how many pods are handled at once.
	Workers int
}

type reconciler struct {
	client client.Client
	live   client.Reader
	events record.EventRecorder
}

// Setup adds the reconciler to a manager.
func Setup(ctx context.Context, mgr manager.Manager, options Options) error {
	if err := index.Add(ctx, mgr, index.PodsByClaim); err != nil {
		return err
	}
	r := reconciler{mgr.GetClient(), mgr.GetAPIReader(), events.Recorder(mgr, "ephemeral_volume")}
	hasEphemeral := predicate.NewPredicateFuncs(func(pod client.Object) bool {
		return slices.ContainsFunc(pod.(*corev1.Pod).Spec.Volumes, func(v corev1.Volume) bool { return v.Ephemeral != nil })
	})
	deleted := predicate.Funcs{
		CreateFunc: func(event.CreateEvent) bool { return false },
		UpdateFunc: func(e event.UpdateEvent) bool { return e.ObjectOld.GetUID() != e.ObjectNew.GetUID() },
	}
	return builder.ControllerManagedBy(mgr).Named("ephemeral-volume").
		WithOptions(controller.Options{MaxConcurrentReconciles: options.Workers}).
		For(&corev1.Pod{}, builder.WithPredicates(hasEphemeral)).
		Watches(&corev1.PersistentVolumeClaim{}, handler.EnqueueRequestsFromMapFunc(r.podsOf), builder.WithPredicates(deleted)).
		Complete(reconcile.AsReconciler(mgr.GetClient(), r))
}

func (r reconciler) podsOf(ctx context.Context, claim client.Object) []reconcile.Request {
	var pods corev1.PodList
	// A list from a full cache, by an index that exists, cannot fail.
	_ = r.client.List(ctx, &pods, client.InNamespace(claim.GetNamespace()), index.PodsByClaim.Is(claim.GetName()))
	requests := make([]reconcile.Request, len(pods.Items))
	for i := range pods.Items {
		requests[i].NamespacedName = client.ObjectKeyFromObject(&pods.Items[i])
	}
	return requests
}

func (r reconciler) Reconcile(ctx context.Context, pod *corev1.Pod) (reconcile.Result, error) {
	var errs []error
	for i := range pod.Spec.Volumes {
		volume := &pod.Spec.Volumes[i]
		if volume.Ephemeral == nil {
			continue
		}
		err := r.ensure(ctx, r.client, pod, volume)
		if apierrors.IsAlreadyExists(err) {
			// The cache is behind. The claim may be ours, or someone else's.
			err = r.ensure(ctx, r.live, pod, volume)
		}
		if err != nil {
			err = fmt.Errorf("ephemeral volume %s: %w", volume.Name, err)
			r.events.Event(pod, corev1.EventTypeWarning, "FailedBinding", err.Error())
			errs = append(errs, err)
		}
	}
	return reconcile.Result{}, errors.Join(errs...)
}

func (r reconciler) ensure(ctx context.Context, claims client.Reader, pod *corev1.Pod, volume *corev1.Volume) error {
	existing, err := read.Namespaced[corev1.PersistentVolumeClaim](ctx, claims, pod.Namespace, ephemeral.ClaimName(pod, volume))
	if err != nil {
		return err
	}
	claim, err := ephemeral.Missing(pod, volume, existing)
	if claim == nil {
		return err
	}
	creations.Inc()
	if err := r.client.Create(ctx, claim); err != nil {
		if !apierrors.IsAlreadyExists(err) {
			failures.Inc()
		}
		return fmt.Errorf("create claim %s: %w", claim.Name, err)
	}
	return nil
}
