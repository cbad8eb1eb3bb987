package provisioner

import (
	"context"
	"errors"
	"log/slog"
	"sync"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/workqueue"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/stowage/stowage/internal/controller/csi/driven"
	"github.com/stowage/stowage/internal/controller/csi/topology"
	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

// claimKey has the UID, because an order outlives its claim, whose name may be used again.
type claimKey struct {
	Namespace, Name string
	UID             types.UID
}

type claimQueue = workqueue.TypedRateLimitingInterface[claimKey]

func keyOfRef(ref *corev1.ObjectReference) claimKey {
	return claimKey{ref.Namespace, ref.Name, ref.UID}
}

const anyClass = "*"

var unboundClaims = index.New("unbound-class", &corev1.PersistentVolumeClaim{}, func(claim *corev1.PersistentVolumeClaim) []string {
	if claim.Spec.VolumeName != "" {
		return nil
	}
	return []string{anyClass, storagehelpers.GetPersistentVolumeClaimClass(claim)}
})

var claimsBySource = index.New("source", &corev1.PersistentVolumeClaim{}, func(claim *corev1.PersistentVolumeClaim) []string {
	if from, err := provisioning.SourceOf(claim); err == nil && from.Kind != "" && provisioning.NeedsSource(claim, from) {
		return []string{sourceKey(from.Kind, from.Namespace, from.Name)}
	}
	return nil
})

func sourceKey(kind provisioning.SourceKind, namespace, name string) string {
	return string(kind) + "/" + namespace + "/" + name
}

func (p *provisioner) setUpClaims(mgr manager.Manager) error {
	r := &claims{provisioner: p, attempts: map[types.UID]attempt{}}
	b := builder.TypedControllerManagedBy[claimKey](mgr).Named("provisioner").
		WithOptions(driven.Queue[claimKey](p.Workers, p.Backoff, usualBackoff)).
		Watches(&corev1.PersistentVolumeClaim{}, handler.TypedEnqueueRequestsFromMapFunc(r.afterClaim)).
		Watches(&storagev1.StorageClass{},
			handler.TypedEnqueueRequestsFromMapFunc(func(ctx context.Context, class client.Object) []claimKey {
				return r.waiting(ctx, unboundClaims.Is(class.GetName()))
			})).
		Watches(&corev1.PersistentVolume{}, handler.TypedFuncs[client.Object, claimKey]{DeleteFunc: r.afterVolumeDeletion}).
		WatchesRawSource(source.TypedFunc[claimKey](func(ctx context.Context, queue claimQueue) error {
			p.journal.open(ctx, func(order *provisioning.Order) { queue.Add(keyOfRef(order.Volume.Spec.ClaimRef)) })
			return nil
		}))
	if p.driver.HasTopology() && p.Node == nil {
		all := handler.TypedEnqueueRequestsFromMapFunc(func(ctx context.Context, _ client.Object) []claimKey {
			return r.waiting(ctx, unboundClaims.Is(anyClass))
		})
		b = b.Watches(&storagev1.CSINode{}, all, builder.WithPredicates(topology.Changes)).
			Watches(&corev1.Node{}, all, builder.WithPredicates(topology.Changes))
	}

	// The manager may run the controller before Build returns.
	var built controller.TypedController[claimKey]
	var building sync.Mutex
	building.Lock()
	defer building.Unlock()
	r.watchSnapshots = sync.OnceValue(func() error {
		building.Lock()
		defer building.Unlock()
		return built.Watch(source.TypedKind(mgr.GetCache(), &snapshotv1.VolumeSnapshot{},
			handler.TypedEnqueueRequestsFromMapFunc(func(ctx context.Context, s *snapshotv1.VolumeSnapshot) []claimKey {
				return r.waiting(ctx, claimsBySource.Is(sourceKey(provisioning.FromSnapshot, s.Namespace, s.Name)))
			})))
	})
	built, err := b.Build(r)
	return err
}

// afterClaim is given both sides of an update, so a claim is looked at once more when it is bound.
func (r *claims) afterClaim(ctx context.Context, object client.Object) []claimKey {
	claim := object.(*corev1.PersistentVolumeClaim)
	if claim.Spec.VolumeName != "" {
		return r.waiting(ctx, claimsBySource.Is(sourceKey(provisioning.FromClaim, claim.Namespace, claim.Name)))
	}
	if r.rules.AskedBy(claim) {
		return []claimKey{{claim.Namespace, claim.Name, claim.UID}}
	}
	return nil
}

// afterVolumeDeletion serves a claim again whose volume was removed before the two were bound.
func (r *claims) afterVolumeDeletion(_ context.Context, e event.DeleteEvent, queue claimQueue) {
	ref := e.Object.(*corev1.PersistentVolume).Spec.ClaimRef
	if ref != nil && e.Object.GetName() == r.rules.VolumeName(ref.UID) {
		r.update(ref.UID, func(a *attempt) { a.delivered = false })
		queue.Add(keyOfRef(ref))
	}
}

func (r *claims) waiting(ctx context.Context, selector client.MatchingFields) []claimKey {
	var list corev1.PersistentVolumeClaimList
	if err := r.cache.List(ctx, &list, selector, client.UnsafeDisableDeepCopy); err != nil && !errors.Is(err, ctx.Err()) {
		slog.Error("cannot find the claims that a change affects", "error", err)
	}
	var keys []claimKey
	for i := range list.Items {
		if claim := &list.Items[i]; r.rules.AskedBy(claim) {
			keys = append(keys, claimKey{claim.Namespace, claim.Name, claim.UID})
		}
	}
	return keys
}
