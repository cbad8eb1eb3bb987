package protection

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/stowage/stowage/internal/controller/kit/served"
	"github.com/stowage/stowage/internal/controller/kit/write"
	"github.com/stowage/stowage/internal/rules/protection"
)

// unusedSince is the first release whose controller keeps the condition by default. Only that controller reads
// the feature gate, so the API server has no more to tell than its release.
var unusedSince = version.MajorMinor(1, 37)

type queue = workqueue.TypedRateLimitingInterface[reconcile.Request]

// marker keeps the condition Unused of claims.
type marker struct {
	client  client.Client
	users   *claimUsers
	feature atomic.Bool
}

func setupUnused(mgr manager.Manager, users *claimUsers, wanted *bool) error {
	if wanted != nil && !*wanted {
		return nil
	}
	m := &marker{client: mgr.GetClient(), users: users}
	tracked := predicate.NewPredicateFuncs(func(claim client.Object) bool { return m.tracks(claim.(*corev1.PersistentVolumeClaim)) })
	return builder.ControllerManagedBy(mgr).Named("claim-unused").
		WithOptions(controller.Options{MaxConcurrentReconciles: workers}).
		For(&corev1.PersistentVolumeClaim{}, builder.WithPredicates(tracked)).
		Watches(&corev1.Pod{}, users.claimsOfPod(m.tracks)).
		WatchesRawSource(source.Func(func(ctx context.Context, claims queue) error {
			go func() {
				// Both end in an error only when ctx does.
				if wanted != nil || served.AwaitRelease(ctx, mgr, unusedSince) == nil {
					_ = m.begin(ctx, claims)
				}
			}()
			return nil
		})).
		Complete(reconcile.AsReconciler(mgr.GetClient(), m))
}

func (m *marker) tracks(claim *corev1.PersistentVolumeClaim) bool {
	return protection.Tracked(claim, m.feature.Load())
}

// begin turns the feature on, and wakes the claims that were passed over until now.
func (m *marker) begin(ctx context.Context, claims queue) error {
	m.feature.Store(true)
	return wait.PollUntilContextCancel(ctx, time.Second, true, func(ctx context.Context) (bool, error) {
		var all corev1.PersistentVolumeClaimList
		err := m.client.List(ctx, &all, client.UnsafeDisableDeepCopy)
		for i := range all.Items {
			claims.Add(reconcile.Request{NamespacedName: client.ObjectKeyFromObject(&all.Items[i])})
		}
		return err == nil, nil
	})
}

func (m *marker) Reconcile(ctx context.Context, claim *corev1.PersistentVolumeClaim) (reconcile.Result, error) {
	if !m.tracks(claim) {
		return reconcile.Result{}, nil
	}
	// The cache is good enough to leave a claim as it is.
	ask := m.users.any
	if protection.Marked(claim, false) {
		ask = m.users.anyCached
	}
	used, err := ask(ctx, claim, protection.Uses)
	if errors.Is(err, errCacheBehind) {
		return reconcile.Result{RequeueAfter: time.Second}, nil
	} else if err != nil {
		return reconcile.Result{}, err
	}
	_, err = write.Status(ctx, m.client, claim, func(next *corev1.PersistentVolumeClaim) { protection.Mark(next, used, time.Now()) })
	// The change that won a conflict wakes the claim again.
	if err != nil && !apierrors.IsConflict(err) && !apierrors.IsNotFound(err) {
		return reconcile.Result{}, fmt.Errorf("write the condition Unused: %w", err)
	}
	return reconcile.Result{}, nil
}
