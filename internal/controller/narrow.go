package controller

import (
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	toolscache "k8s.io/client-go/tools/cache"

	"github.com/stowage/stowage/internal/controller/kit/contain"
	"github.com/stowage/stowage/internal/kube/sieve"
	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/rules/migration"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

// narrowing keeps the claims and volumes of other nodes and other drivers out of a per-node cache.
type narrowing struct {
	migration migration.Plugins
	// served is known only once the driver has answered. While it is nil, everything is kept.
	served  atomic.Pointer[served]
	volumes *sieve.Sieve[*corev1.PersistentVolume]
	claims  *sieve.Sieve[*corev1.PersistentVolumeClaim]
}

type served struct {
	driver string
	node   *locality.Node
}

func newNarrowing(plugins migration.Plugins) *narrowing {
	n := &narrowing{migration: plugins}
	n.volumes, n.claims = sieve.New(n.keepsVolume, nil), sieve.New(n.keepsClaim, nil)
	return n
}

func (n *narrowing) serve(driver string, node *locality.Node) { n.served.Store(&served{driver, node}) }

func (n *narrowing) keepsVolume(volume *corev1.PersistentVolume) bool {
	s := n.served.Load()
	if s == nil {
		return true
	}
	driver, _ := n.migration.VolumeDriver(volume)
	return driver == s.driver && s.node.MayHave(volume)
}

func (n *narrowing) keepsClaim(claim *corev1.PersistentVolumeClaim) bool {
	s := n.served.Load()
	return s == nil || provisioning.ConcernsNode(claim, s.node.Name) || n.volumes.Has(types.NamespacedName{Name: claim.Spec.VolumeName})
}

// newInformer is for cache.Options.
func (n *narrowing) newInformer(
	source toolscache.ListerWatcher, kind runtime.Object, resync time.Duration, indexers toolscache.Indexers,
) toolscache.SharedIndexInformer {
	switch kind.(type) {
	case *corev1.PersistentVolumeClaim:
		return contain.NewInformer(n.claims.Over(toolscache.ToListerWatcherWithContext(source)), kind, resync, indexers)
	case *corev1.PersistentVolume:
		informer := contain.NewInformer(n.volumes.Over(toolscache.ToListerWatcherWithContext(source)), kind, resync, indexers)
		// Only an informer that has stopped refuses a handler.
		_, _ = informer.AddEventHandler(toolscache.ResourceEventHandlerFuncs{
			AddFunc: n.fetchClaim, UpdateFunc: func(_, volume any) { n.fetchClaim(volume) },
		})
		return informer
	default:
		return contain.NewInformer(source, kind, resync, indexers)
	}
}

// fetchClaim brings in a claim that was dropped before its volume was known to be here.
func (n *narrowing) fetchClaim(volume any) {
	if ref := volume.(*corev1.PersistentVolume).Spec.ClaimRef; ref != nil {
		n.claims.Fetch(types.NamespacedName{Namespace: ref.Namespace, Name: ref.Name})
	}
}
