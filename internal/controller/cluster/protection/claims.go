package protection

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/singleflight"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/rules/protection"
)

// SetupClaims keeps a deleted claim for as long as a scheduled pod uses it, and keeps the condition Unused of the others.
func SetupClaims(ctx context.Context, mgr manager.Manager, options Options) error {
	if err := index.Add(ctx, mgr, index.PodsByClaim); err != nil {
		return err
	}
	users := &claimUsers{cached: mgr.GetClient(), live: mgr.GetAPIReader()}
	if err := setupUnused(mgr, users, options.MarkUnused); err != nil {
		return err
	}
	g := guard[*corev1.PersistentVolumeClaim]{mgr.GetClient(), protection.ClaimFinalizer, options,
		func(ctx context.Context, claim *corev1.PersistentVolumeClaim) (bool, error) {
			return users.any(ctx, claim, protection.Holds)
		}}
	deleted := func(claim *corev1.PersistentVolumeClaim) bool { return claim.DeletionTimestamp != nil }
	return g.builder(mgr, "claim-protection", &corev1.PersistentVolumeClaim{}).
		Watches(&corev1.Pod{}, users.claimsOfPod(deleted)).
		Complete(reconcile.AsReconciler(mgr.GetClient(), g))
}

type claimUsers struct {
	cached, live client.Reader

	lists singleflight.Group
	// clock orders questions and the starts of lists.
	clock atomic.Uint64
}

// usage is one of the ways in which a pod may use a claim.
type usage func(*corev1.Pod, *corev1.PersistentVolumeClaim) bool

func (uses usage) among(pods []corev1.Pod, claim *corev1.PersistentVolumeClaim) bool {
	return slices.ContainsFunc(pods, func(pod corev1.Pod) bool { return uses(&pod, claim) })
}

func (u *claimUsers) anyCached(ctx context.Context, claim *corev1.PersistentVolumeClaim, uses usage) (bool, error) {
	var cached corev1.PodList
	err := u.cached.List(ctx, &cached, client.InNamespace(claim.Namespace), index.PodsByClaim.Is(claim.Name))
	return uses.among(cached.Items, claim), err
}

// any says no only on the word of the API server.
func (u *claimUsers) any(ctx context.Context, claim *corev1.PersistentVolumeClaim, uses usage) (bool, error) {
	if used, err := u.anyCached(ctx, claim, uses); used || err != nil {
		return used, err
	}
	pods, err := u.livePods(ctx, claim.Namespace)
	if err != nil {
		return false, fmt.Errorf("list the pods that may use the claim: %w", err)
	}
	if uses.among(pods, claim) {
		return true, errCacheBehind
	}
	return false, nil
}

// livePods lists from the API server. Claims that ask together share
// a list, but never one that began before they asked.
func (u *claimUsers) livePods(ctx context.Context, namespace string) ([]corev1.Pod, error) {
	type answer struct {
		began uint64
		pods  corev1.PodList
	}
	for asked := u.clock.Add(1); ; {
		result, err, _ := u.lists.Do(namespace, func() (any, error) {
			a := &answer{began: u.clock.Add(1)}
			return a, u.live.List(ctx, &a.pods, client.InNamespace(namespace))
		})
		if a := result.(*answer); err != nil || a.began > asked {
			return a.pods.Items, err
		}
	}
}

// claimsOfPod wakes those of a pod's claims that matter.
func (u *claimUsers) claimsOfPod(matters func(*corev1.PersistentVolumeClaim) bool) handler.EventHandler {
	return handler.EnqueueRequestsFromMapFunc(func(ctx context.Context, pod client.Object) (requests []reconcile.Request) {
		for _, name := range protection.ClaimsOf(pod.(*corev1.Pod)) {
			key := types.NamespacedName{Namespace: pod.GetNamespace(), Name: name}
			var claim corev1.PersistentVolumeClaim
			if u.cached.Get(ctx, key, &claim, client.UnsafeDisableDeepCopy) == nil && matters(&claim) {
				requests = append(requests, reconcile.Request{NamespacedName: key})
			}
		}
		return requests
	})
}
