package attacher

import (
	"context"
	"log/slog"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/utils/keymutex"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/stowage/stowage/internal/controller/csi/driven"
	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/rules/attachment"
	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/rules/migration"
)

// DefaultAuditPeriod is how often attachments are compared with the driver's own list, if it has one.
const DefaultAuditPeriod = time.Minute

var usualBackoff = driven.Backoff{First: 250 * time.Millisecond, Longest: 2 * time.Minute}

// Options configures the attacher of one driver.
type Options struct {
	// Node, if set, limits the work to the attachments and volumes of that node.
	Node          *locality.Node
	DefaultFSType string
	Migration     migration.Plugins
	Workers       int
	Backoff       driven.Backoff
	// AuditPeriod defaults to DefaultAuditPeriod. AuditPage, if set, limits a page of the driver's list.
	AuditPeriod time.Duration
	AuditPage   int32
}

type queue = workqueue.TypedRateLimitingInterface[reconcile.Request]

func named(name string) reconcile.Request {
	return reconcile.Request{NamespacedName: client.ObjectKey{Name: name}}
}

// Setup adds the attacher of a driver to the manager. For a driver that does not attach, it marks
// attachments as done, unless there will be none.
func Setup(ctx context.Context, mgr manager.Manager, driver *csiclient.Driver, opts Options) error {
	secrets, err := corev1client.NewForConfigAndClient(mgr.GetConfig(), mgr.GetHTTPClient())
	if err != nil {
		return err
	}
	r := &attacher{
		Options: opts, driver: driver, finalizer: attachment.Finalizer(driver.Name),
		cache: mgr.GetClient(), live: mgr.GetAPIReader(), secrets: secrets, admitting: keymutex.NewHashed(256),
	}
	if !r.publishes() {
		if expected, err := r.attachmentsExpected(ctx); !expected {
			return err
		}
	}

	attachSeconds.WithLabelValues(driver.Name, "attach")
	attachSeconds.WithLabelValues(driver.Name, "detach")
	b := builder.ControllerManagedBy(mgr).Named("attacher").
		WithOptions(driven.Queue[reconcile.Request](opts.Workers, opts.Backoff, usualBackoff)).
		For(&volumeAttachment{}, builder.WithPredicates(predicate.NewPredicateFuncs(r.needsCall), predicate.Funcs{UpdateFunc: changesCall}))
	if !r.publishes() {
		return b.Complete(r)
	}

	if err := index.Add(ctx, mgr, index.AttachmentsByVolume, index.AttachmentsByNode); err != nil {
		return err
	}
	b = b.Watches(&storagev1.CSINode{},
		handler.EnqueueRequestsFromMapFunc(func(ctx context.Context, csiNode client.Object) []reconcile.Request {
			return r.waiting(ctx, index.AttachmentsByNode.Is(csiNode.GetName()))
		})).Watches(&volumeAttachment{}, afterDetachment(func(ctx context.Context, volume string) []reconcile.Request {
		return r.waiting(ctx, index.AttachmentsByVolume.Is(volume))
	}))
	if driver.ControllerCan(csi.ControllerServiceCapability_RPC_LIST_VOLUMES_PUBLISHED_NODES) {
		b = b.WatchesRawSource(source.Func(func(ctx context.Context, q queue) error {
			go r.keepAuditing(ctx, q)
			return nil
		}))
	}
	if err := b.Complete(r); err != nil {
		return err
	}
	return builder.ControllerManagedBy(mgr).Named("attacher-volumes").
		For(&corev1.PersistentVolume{}, builder.WithPredicates(predicate.NewPredicateFuncs(r.holdsUp))).
		Watches(&volumeAttachment{}, afterDetachment(func(_ context.Context, volume string) []reconcile.Request {
			return []reconcile.Request{named(volume)}
		})).
		Complete(reconcile.Func(r.releaseVolume))
}

// attachmentsExpected goes by the CSIDriver object, or by the role where that may not be read: a driver's role covers
// attachments if the driver has any.
func (r *attacher) attachmentsExpected(ctx context.Context) (bool, error) {
	var declared storagev1.CSIDriver
	err := r.live.Get(ctx, client.ObjectKey{Name: r.driver.Name}, &declared)
	if apierrors.IsForbidden(err) {
		err = r.live.List(ctx, &storagev1.VolumeAttachmentList{}, client.Limit(1))
	}
	if apierrors.IsForbidden(err) {
		slog.Info("leaving attachments alone: the driver makes none, and the role may not list them", "driver", r.driver.Name)
		return false, nil
	}
	err = client.IgnoreNotFound(err)
	return err == nil && ptr.Deref(declared.Spec.AttachRequired, true), err
}

func (r *attacher) needsCall(object client.Object) bool {
	a := object.(*volumeAttachment)
	return r.serves(a) && r.callFor(a) != attachment.NoCall
}

// changesCall keeps the attacher's own record of an error from cutting its backoff short.
func changesCall(e event.UpdateEvent) bool {
	before, _ := attachment.ForAttachment(e.ObjectOld.(*volumeAttachment))
	after, _ := attachment.ForAttachment(e.ObjectNew.(*volumeAttachment))
	return before != after || e.ObjectOld.GetUID() != e.ObjectNew.GetUID()
}

func afterDetachment(wake func(ctx context.Context, volume string) []reconcile.Request) handler.Funcs {
	return handler.Funcs{DeleteFunc: func(ctx context.Context, e event.DeleteEvent, q queue) {
		if volume := e.Object.(*volumeAttachment).Spec.Source.PersistentVolumeName; volume != nil {
			for _, request := range wake(ctx, *volume) {
				q.Add(request)
			}
		}
	}}
}

func (r *attacher) waiting(ctx context.Context, selector client.MatchingFields) []reconcile.Request {
	var list storagev1.VolumeAttachmentList
	if r.cache.List(ctx, &list, selector, client.UnsafeDisableDeepCopy) != nil {
		return nil
	}
	var requests []reconcile.Request
	for i := range list.Items {
		if r.needsCall(&list.Items[i]) {
			requests = append(requests, named(list.Items[i].Name))
		}
	}
	return requests
}
