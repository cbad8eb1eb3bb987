// Package resizer grows the volumes of one CSI driver when their claims ask for
// more, and hands over to the node where the driver says so.
package resizer

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/csi/driven"
	"github.com/stowage/stowage/internal/controller/kit/events"
	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/expansion"
	"github.com/stowage/stowage/internal/rules/protection"
)

// Options configures Setup.
type Options = driven.Options

var expandSeconds = promauto.With(metrics.Registry).NewHistogramVec(prometheus.HistogramOpts{
	Name:    "stowage_expand_seconds",
	Help:    "Time that a successful attempt took to grow a volume and record its size, the node's part aside.",
	Buckets: prometheus.ExponentialBuckets(0.005, 3, 10),
}, []string{"driver"})

// Setup adds the resizer of a driver to the manager. It adds nothing for a driver that cannot expand.
func Setup(ctx context.Context, mgr manager.Manager, driver *csiclient.Driver, options Options) error {
	online := driver.HasExpansion(csi.PluginCapability_VolumeExpansion_ONLINE)
	offline := driver.HasExpansion(csi.PluginCapability_VolumeExpansion_OFFLINE)
	nodeOnly := !driver.ControllerCan(csi.ControllerServiceCapability_RPC_EXPAND_VOLUME)
	if nodeOnly && !online && !offline && !driver.NodeCan(csi.NodeServiceCapability_RPC_EXPAND_VOLUME) {
		return nil
	}
	scope, err := driven.NewScope(mgr, driver, options)
	if err != nil {
		return err
	}
	expandSeconds.WithLabelValues(driver.Name)
	r := &reconciler{
		Scope: scope, client: mgr.GetClient(), live: mgr.GetAPIReader(), events: events.Recorder(mgr, "external-resizer "+driver.Name),
		nodeOnly: nodeOnly, online: online || nodeOnly || options.ExpandInUse, offline: offline,
	}
	b := builder.ControllerManagedBy(mgr).Named("resizer").WithOptions(scope.Queue()).
		For(&corev1.PersistentVolumeClaim{}, builder.WithPredicates(claimChanges)).
		Watches(&corev1.PersistentVolume{}, handler.EnqueueRequestsFromMapFunc(r.claimOfVolume))
	if !r.online {
		if err := index.Add(ctx, mgr, index.PodsByClaim, index.AttachmentsByVolume); err != nil {
			return err
		}
		b = b.Watches(&corev1.Pod{}, handler.EnqueueRequestsFromMapFunc(claimsOfPod), builder.WithPredicates(useEnds)).
			Watches(&storagev1.VolumeAttachment{}, handler.EnqueueRequestsFromMapFunc(r.claimOfAttachment), builder.WithPredicates(useEnds))
	}
	return b.Complete(r)
}

// claimChanges leaves out the resizer's own reports of progress, which would cut its backoff short.
var claimChanges = predicate.Funcs{
	CreateFunc: func(e event.CreateEvent) bool { return expansion.Growing(e.Object.(*corev1.PersistentVolumeClaim)) },
	DeleteFunc: func(event.DeleteEvent) bool { return false },
	UpdateFunc: func(e event.UpdateEvent) bool {
		was, is := e.ObjectOld.(*corev1.PersistentVolumeClaim), e.ObjectNew.(*corev1.PersistentVolumeClaim)
		state := expansion.State(is)
		ours := state == corev1.PersistentVolumeClaimControllerResizeInProgress ||
			state == corev1.PersistentVolumeClaimControllerResizeInfeasible
		return expansion.Growing(was) != expansion.Growing(is) || expansion.Growing(is) && (was.UID != is.UID ||
			!amount.Equal(*was.Spec.Resources.Requests.Storage(), *is.Spec.Resources.Requests.Storage()) ||
			!amount.Equal(*was.Status.Capacity.Storage(), *is.Status.Capacity.Storage()) ||
			!ours && state != expansion.State(was))
	},
}

var useEnds = predicate.Funcs{
	CreateFunc: func(event.CreateEvent) bool { return false },
	UpdateFunc: func(e event.UpdateEvent) bool {
		pod, ok := e.ObjectNew.(*corev1.Pod)
		return ok && !usesVolumes(pod) && usesVolumes(e.ObjectOld.(*corev1.Pod))
	},
}

func (r *reconciler) claimOfVolume(ctx context.Context, object client.Object) []reconcile.Request {
	_, marked := object.GetAnnotations()[expansion.PreResizeCapacityAnnotation]
	return r.ClaimOf(ctx, object.(*corev1.PersistentVolume), func(claim *corev1.PersistentVolumeClaim) bool {
		return marked || expansion.Growing(claim)
	})
}

func (r *reconciler) claimOfAttachment(ctx context.Context, object client.Object) []reconcile.Request {
	name := object.(*storagev1.VolumeAttachment).Spec.Source.PersistentVolumeName
	var volume corev1.PersistentVolume
	if name == nil || r.client.Get(ctx, client.ObjectKey{Name: *name}, &volume) != nil {
		return nil
	}
	return r.ClaimOf(ctx, &volume, expansion.Growing)
}

func claimsOfPod(_ context.Context, object client.Object) []reconcile.Request {
	var requests []reconcile.Request
	for _, name := range protection.ClaimsOf(object.(*corev1.Pod)) {
		requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKey{Namespace: object.GetNamespace(), Name: name}})
	}
	return requests
}
