package protection

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/singleflight"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/rules/protection"
)

// SetupClaims keeps a deleted claim for as long as a scheduled pod uses it.
func SetupClaims(ctx context.Context, mgr manager.Manager, options Options) error {
	if err := index.Add(ctx, mgr, index.PodsByClaim); err != nil {
		return err
	}
	users := &claimUsers{cached: mgr.GetClient(), live: mgr.GetAPIReader()}
	g := guard[*corev1.PersistentVolumeClaim]{mgr.GetClient(), protection.ClaimFinalizer, options, users.any}
	return g.builder(mgr, "claim-protection", &corev1.PersistentVolumeClaim{}).
		Watches(&corev1.Pod{}, handler.EnqueueRequestsFromMapFunc(users.deletedClaimsOf)).
		Complete(reconcile.AsReconciler(mgr.GetClient(), g))
}

type claimUsers struct {
	cached, live client.Reader

	lists singleflight.Group
	// clock orders questions and the starts of lists.
	clock atomic.Uint64
}

func (u *claimUsers) any(ctx context.Context, claim *corev1.PersistentVolumeClaim) (bool, error) {
	holds := func(pod corev1.Pod) bool { return protection.Holds(&pod, claim) }
	var cached corev1.PodList
	if err := u.cached.List(ctx, &cached, client.InNamespace(claim.Namespace), index.PodsByClaim.Is(claim.Name)); err != nil {
		return false, err
	}
	if slices.ContainsFunc(cached.Items, holds) {
		return true, nil
	}
	pods, err := u.scheduledPods(ctx, claim.Namespace)
	if err != nil {
		return false, fmt.Errorf("list the pods that may use the claim: %w", err)
	}
	if slices.ContainsFunc(pods, holds) {
		return true, errCacheBehind
	}
	return false, nil
}

// scheduledPods lists from the API server. Claims that are deleted together share
// a list, but never one that began before they asked.
func (u *claimUsers) scheduledPods(ctx context.Context, namespace string) ([]corev1.Pod, error) {
	type answer struct {
		began uint64
		pods  corev1.PodList
	}
	for asked := u.clock.Add(1); ; {
		result, err, _ := u.lists.Do(namespace, func() (any, error) {
			a := &answer{began: u.clock.Add(1)}
			return a, u.live.List(ctx, &a.pods, client.InNamespace(namespace),
				client.MatchingFieldsSelector{Selector: fields.OneTermNotEqualSelector("spec.nodeName", "")})
		})
		if a := result.(*answer); err != nil || a.began > asked {
			return a.pods.Items, err
		}
	}
}

func (u *claimUsers) deletedClaimsOf(ctx context.Context, pod client.Object) []reconcile.Request {
	var requests []reconcile.Request
	for _, name := range protection.ClaimsOf(pod.(*corev1.Pod)) {
		key := types.NamespacedName{Namespace: pod.GetNamespace(), Name: name}
		var claim corev1.PersistentVolumeClaim
		if u.cached.Get(ctx, key, &claim, client.UnsafeDisableDeepCopy) == nil && claim.DeletionTimestamp != nil {
			requests = append(requests, reconcile.Request{NamespacedName: key})
		}
	}
	return requests
}
