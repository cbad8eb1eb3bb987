package capacity

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/stowage/stowage/internal/controller/csi/topology"
	"github.com/stowage/stowage/internal/controller/kit/contain"
	"github.com/stowage/stowage/internal/controller/kit/events"
	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/rules/migration"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

// Options configures the publisher of one driver.
type Options struct {
	// Node is set in per-node mode.
	Node      *locality.Node
	Namespace string
	// PollInterval catches the changes of capacity that no volume causes.
	PollInterval time.Duration
	// Immediate includes the classes that the scheduler does not place.
	Immediate bool
	Migration migration.Plugins
}

type queue = workqueue.TypedRateLimitingInterface[string]

// Setup adds the publisher to the manager, and returns a function that has it ask again about
// some segments.
func Setup(mgr manager.Manager, driver *csiclient.Driver, opts Options) (refresh func([]provisioning.Segment), _ error) {
	p := &publisher{
		Options: opts, driver: driver, client: mgr.GetClient(), live: mgr.GetAPIReader(),
		labels: ownLabels(driver.Name, opts.Node), events: events.Recorder(mgr, driver.Name),
	}
	objects, err := cache.New(mgr.GetConfig(), cache.Options{
		HTTPClient: mgr.GetHTTPClient(), Scheme: mgr.GetScheme(), Mapper: mgr.GetRESTMapper(),
		DefaultNamespaces:    map[string]cache.Config{opts.Namespace: {}},
		DefaultLabelSelector: labels.SelectorFromSet(p.labels),
		NewInformer:          contain.NewInformer,
	})
	if err != nil {
		return nil, err
	}
	if err := mgr.Add(objects); err != nil {
		return nil, err
	}
	p.objects = objects

	resurvey := handler.TypedEnqueueRequestsFromMapFunc(func(context.Context, client.Object) []string { return []string{survey} })
	b := builder.TypedControllerManagedBy[string](mgr).Named("capacity").
		WithOptions(controller.TypedOptions[string]{
			RateLimiter: workqueue.NewTypedItemExponentialFailureRateLimiter[string](settle, opts.PollInterval),
		}).
		Watches(&storagev1.StorageClass{}, resurvey).
		Watches(&corev1.PersistentVolume{}, p.volumeChanges()).
		WatchesRawSource(source.TypedKind[client.Object](objects, &storagev1.CSIStorageCapacity{},
			handler.TypedEnqueueRequestsFromMapFunc(func(_ context.Context, object client.Object) []string {
				return []string{object.GetName()}
			}),
			predicate.Funcs{UpdateFunc: func(event.UpdateEvent) bool { return false }})).
		WatchesRawSource(source.TypedFunc[string](func(_ context.Context, q queue) error {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.queue = q
			q.Add(survey)
			return nil
		}))
	if opts.Node == nil && driver.HasTopology() {
		b = b.Watches(&storagev1.CSINode{}, resurvey, builder.WithPredicates(topology.Changes)).
			Watches(&corev1.Node{}, resurvey, builder.WithPredicates(topology.Changes))
	}
	return func(full []provisioning.Segment) {
		p.refresh(func(segment provisioning.Segment) bool {
			return slices.ContainsFunc(full, func(other provisioning.Segment) bool { return maps.Equal(segment, other) })
		})
	}, b.Complete(p)
}

// ownLabels are the stock provisioner's, so that in one namespace each clears away the figures
// that the other left, which the scheduler would go on believing.
func ownLabels(driver string, node *locality.Node) map[string]string {
	manager := "external-provisioner"
	if node != nil {
		manager += "-" + node.Name
		if len(manager) > validation.LabelValueMaxLength {
			manager = fmt.Sprintf("%.40s-%.10x", manager, sha256.Sum256([]byte(node.Name)))
		}
	}
	return map[string]string{"csi.storage.k8s.io/drivername": driver, "csi.storage.k8s.io/managed-by": manager}
}

func (p *publisher) volumeChanges() handler.TypedFuncs[client.Object, string] {
	around := func(object client.Object) {
		volume := object.(*corev1.PersistentVolume)
		if driver, _ := p.Migration.VolumeDriver(volume); driver == p.driver.Name {
			p.refresh(func(segment provisioning.Segment) bool {
				return p.Node != nil && p.Node.Has(volume) || locality.Reaches(segment, volume)
			})
		}
	}
	size := func(object client.Object) int64 {
		return amount.Bytes(*object.(*corev1.PersistentVolume).Spec.Capacity.Storage())
	}
	return handler.TypedFuncs[client.Object, string]{
		CreateFunc: func(_ context.Context, e event.CreateEvent, _ queue) {
			if !e.IsInInitialList {
				around(e.Object)
			}
		},
		UpdateFunc: func(_ context.Context, e event.UpdateEvent, _ queue) {
			if size(e.ObjectOld) != size(e.ObjectNew) {
				around(e.ObjectNew)
			}
		},
		DeleteFunc: func(_ context.Context, e event.DeleteEvent, _ queue) { around(e.Object) },
	}
}
