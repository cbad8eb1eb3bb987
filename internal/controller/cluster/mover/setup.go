package mover

import (
	"context"
	"log/slog"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/controller/kit/events"
	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/controller/kit/served"
	"github.com/stowage/stowage/internal/rules/move"
)

const name = "volume-move-controller"

var transfersByClaim = index.New("claim", &api.VolumeTransfer{}, func(t *api.VolumeTransfer) []string {
	return []string{claimOf(t, t.Spec.Claim).String()}
})

func claimOf(t *api.VolumeTransfer, claim api.Reference) reconcile.Request {
	return reconcile.Request{NamespacedName: client.ObjectKey{Namespace: t.Spec.Namespace, Name: claim.Name}}
}

// Setup adds the controller, which starts once the cluster serves its kinds.
func Setup(mgr manager.Manager) error {
	core, err := coreclient.NewForConfigAndClient(mgr.GetConfig(), mgr.GetHTTPClient())
	if err != nil {
		return err
	}
	m := &mover{
		Observer: Observer{Live: mgr.GetAPIReader(), Cache: mgr.GetClient()},
		client:   mgr.GetClient(), core: core.RESTClient(), events: events.Recorder(mgr, name),
	}
	return served.When(mgr, name, []client.Object{&api.VolumeMove{}, &api.VolumeTransfer{}}, func(ctx context.Context) error {
		if err := index.Add(ctx, mgr, transfersByClaim); err != nil {
			return err
		}
		standbys.Follow(ctx, m.Cache)
		// With one worker, the moves and standbys of a pod's claims see each other's choice of a node.
		return builder.ControllerManagedBy(mgr).Named("mover").WithOptions(controller.Options{MaxConcurrentReconciles: 1}).
			For(&api.VolumeMove{}, builder.WithPredicates(predicate.Funcs{UpdateFunc: notProgress})).
			Watches(&api.VolumeTransfer{}, handler.EnqueueRequestsFromMapFunc(forTransfer),
				builder.WithPredicates(predicate.Funcs{UpdateFunc: notARefresh})).
			Watches(&corev1.PersistentVolumeClaim{}, handler.EnqueueRequestsFromMapFunc(m.forClaim)).
			Watches(&storagev1.StorageClass{}, handler.EnqueueRequestsFromMapFunc(m.forClass)).
			Complete(m)
	})
}

func notProgress(e event.UpdateEvent) bool {
	old, next := e.ObjectOld.(*api.VolumeMove), e.ObjectNew.(*api.VolumeMove)
	return old.UID != next.UID || old.Generation != next.Generation || next.Status.Phase.Ended()
}

func notARefresh(e event.UpdateEvent) bool {
	old, next := e.ObjectOld.(*api.VolumeTransfer), e.ObjectNew.(*api.VolumeTransfer)
	return next.Spec.Stage != api.Refreshing || old.Generation != next.Generation ||
		old.Status.Source.Refused != next.Status.Source.Refused || old.Status.Target.Refused != next.Status.Target.Refused
}

func forTransfer(_ context.Context, object client.Object) []reconcile.Request {
	t := object.(*api.VolumeTransfer)
	requests := []reconcile.Request{claimOf(t, t.Spec.Claim)}
	for _, other := range t.Spec.With {
		requests = append(requests, claimOf(t, other))
	}
	return requests
}

func (m *mover) forClaim(ctx context.Context, object client.Object) []reconcile.Request {
	claim, key := object.(*corev1.PersistentVolumeClaim), client.ObjectKeyFromObject(object)
	var transfers api.VolumeTransferList
	listErr := m.Cache.List(ctx, &transfers, transfersByClaim.Is(key.String()), client.UnsafeDisableDeepCopy)
	class, err := read.Global[storagev1.StorageClass](ctx, m.Cache, storagehelpers.GetPersistentVolumeClaimClass(claim))
	if listErr == nil && err == nil && len(transfers.Items) == 0 && !move.MentionsStandby(claim, class) {
		return nil
	}
	return []reconcile.Request{{NamespacedName: key}}
}

// forClass is called for a class as it was and as it is.
func (m *mover) forClass(ctx context.Context, class client.Object) (requests []reconcile.Request) {
	if class.GetAnnotations()[move.StandbyAnnotation] == "" {
		return nil
	}
	var claims corev1.PersistentVolumeClaimList
	if err := m.Cache.List(ctx, &claims, client.UnsafeDisableDeepCopy); err != nil {
		slog.WarnContext(ctx, "cannot find the claims of a class", "class", class.GetName(), "error", err)
	}
	for i := range claims.Items {
		if claim := &claims.Items[i]; storagehelpers.GetPersistentVolumeClaimClass(claim) == class.GetName() {
			requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKeyFromObject(claim)})
		}
	}
	return requests
}
