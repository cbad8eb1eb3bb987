package modifier

import (
	"context"
	"log/slog"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/csi/driven"
	"github.com/stowage/stowage/internal/controller/kit/events"
	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/controller/kit/served"
	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/rules/attributes"
)

// Options configures Setup.
type Options = driven.Options

var claimsByTarget = index.New("attributes-target", &claim{}, func(c *claim) []string {
	if !attributes.Changing(c) {
		return nil
	}
	return []string{attributes.Target(c)}
})

// claimChanges leaves out the modifier's own reports of progress, which would cut its backoff short.
var claimChanges = predicate.Funcs{
	CreateFunc: func(e event.CreateEvent) bool { return attributes.Changing(e.Object.(*claim)) },
	DeleteFunc: func(event.DeleteEvent) bool { return false },
	UpdateFunc: func(e event.UpdateEvent) bool {
		was, is := e.ObjectOld.(*claim), e.ObjectNew.(*claim)
		return attributes.Changing(is) && (!attributes.Changing(was) || was.UID != is.UID ||
			!ptr.Equal(was.Spec.VolumeAttributesClassName, is.Spec.VolumeAttributesClassName) ||
			was.Status.ModifyVolumeStatus != nil && is.Status.ModifyVolumeStatus == nil)
	},
}

// Setup adds the modifier of a driver to the manager. It adds nothing for a driver
// that cannot modify volumes, and waits for a cluster that has no attributes classes.
func Setup(ctx context.Context, mgr manager.Manager, driver *csiclient.Driver, options Options) error {
	if !driver.ControllerCan(csi.ControllerServiceCapability_RPC_MODIFY_VOLUME) {
		return nil
	}
	scope, err := driven.NewScope(mgr, driver, options)
	if err != nil {
		return err
	}
	if err := index.Add(ctx, mgr, claimsByTarget); err != nil {
		return err
	}
	modifySeconds.WithLabelValues(driver.Name)
	r := &reconciler{
		Scope: scope, client: mgr.GetClient(), live: mgr.GetAPIReader(), events: events.Recorder(mgr, "external-resizer "+driver.Name),
	}
	return served.When(mgr, "modifier", []client.Object{&storagev1.VolumeAttributesClass{}}, func(context.Context) error {
		return builder.ControllerManagedBy(mgr).Named("modifier").WithOptions(scope.Queue()).
			For(&claim{}, builder.WithPredicates(claimChanges)).
			Watches(&corev1.PersistentVolume{},
				handler.EnqueueRequestsFromMapFunc(func(ctx context.Context, volume client.Object) []reconcile.Request {
					return r.ClaimOf(ctx, volume.(*corev1.PersistentVolume), attributes.Changing)
				})).
			Watches(&storagev1.VolumeAttributesClass{}, handler.EnqueueRequestsFromMapFunc(r.claimsOfClass)).
			Complete(r)
	})
}

func (r *reconciler) claimsOfClass(ctx context.Context, class client.Object) []reconcile.Request {
	var claims corev1.PersistentVolumeClaimList
	if err := r.client.List(ctx, &claims, claimsByTarget.Is(class.GetName())); err != nil {
		slog.ErrorContext(ctx, "cannot find the claims that wait for a class", "class", class.GetName(), "error", err)
	}
	var requests []reconcile.Request
	for i := range claims.Items {
		requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKeyFromObject(&claims.Items[i])})
	}
	return requests
}
