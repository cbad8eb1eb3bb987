package local

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/controller/kit/write"
	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/rules/expansion"
	"github.com/stowage/stowage/internal/rules/grow"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/restore"
)

// measureTimeout keeps a volume on a sick disk from holding a worker.
const measureTimeout = 5 * time.Second

// setUpFilling tells the grower of this node's volumes as they pass their thresholds. A kubelet would take minutes.
func (b *beside) setUpFilling(mgr manager.Manager) error {
	return builder.ControllerManagedBy(mgr).Named("filling").
		WithOptions(controller.Options{
			// A volume goes on filling while its driver restarts.
			RateLimiter: workqueue.NewTypedItemExponentialFailureRateLimiter[reconcile.Request](100*time.Millisecond, 2*time.Second),
		}).
		For(&corev1.PersistentVolume{}, builder.WithPredicates(predicate.NewPredicateFuncs(b.has))).
		Watches(&corev1.PersistentVolumeClaim{}, handler.EnqueueRequestsFromMapFunc(volumeOfClaim)).
		Watches(&storagev1.StorageClass{}, handler.EnqueueRequestsFromMapFunc(b.volumesOfClass)).
		Complete(reconcile.Func(b.gauge))
}

func (b *beside) has(volume client.Object) bool {
	return restore.NodeOf(volume.(*corev1.PersistentVolume)) == b.node
}

func volumeOfClaim(_ context.Context, claim client.Object) []reconcile.Request {
	if name := claim.(*corev1.PersistentVolumeClaim).Spec.VolumeName; name != "" {
		return []reconcile.Request{{NamespacedName: client.ObjectKey{Name: name}}}
	}
	return nil
}

func (b *beside) volumesOfClass(ctx context.Context, class client.Object) (requests []reconcile.Request) {
	var volumes corev1.PersistentVolumeList
	// A cache fails only when the process is stopping.
	_ = b.cache.List(ctx, &volumes, client.UnsafeDisableDeepCopy)
	for i := range volumes.Items {
		if volume := &volumes.Items[i]; volume.Spec.StorageClassName == class.GetName() && b.has(volume) {
			requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKeyFromObject(volume)})
		}
	}
	return requests
}

func (b *beside) gauge(ctx context.Context, request reconcile.Request) (result reconcile.Result, _ error) {
	volume, err := read.Global[corev1.PersistentVolume](ctx, b.cache, request.Name)
	if volume == nil || !b.has(volume) {
		return result, err
	}
	// A write in the midst of an expansion would collide with the resizer's. Its end wakes the volume again.
	claim, err := read.ClaimOf(ctx, b.cache, volume)
	if claim == nil || !inspect.Bound(claim, volume) || expansion.Growing(claim) {
		return result, err
	}
	class, err := read.Global[storagev1.StorageClass](ctx, b.cache, volume.Spec.StorageClassName)
	if err != nil {
		return result, err
	}
	post := func(v *corev1.PersistentVolume) { delete(v.Annotations, grow.FillingAnnotation) }
	// The grower tells of a policy that is malformed.
	if policy, _ := grow.PolicyOf(claim, class); policy != nil {
		timed, cancel := context.WithTimeout(ctx, measureTimeout)
		defer cancel()
		usage, err := control.Measure.Call(timed, b.driver, volume.Spec.CSI.VolumeHandle)
		if err != nil {
			return result, fmt.Errorf("measure volume %s: %w", volume.Name, err)
		}
		reading := grow.Reading{Bytes: usage.Bytes, Inodes: usage.Inodes}
		post, result.RequeueAfter = func(v *corev1.PersistentVolume) { policy.Post(claim, v, reading) }, policy.Pause(reading)
	}
	if _, err := write.Object(ctx, b.cache, volume, post); client.IgnoreNotFound(err) != nil && !apierrors.IsConflict(err) {
		return reconcile.Result{}, fmt.Errorf("report on volume %s: %w", volume.Name, err)
	}
	return result, nil
}
