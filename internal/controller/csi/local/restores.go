package local

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/controller/kit/served"
	"github.com/stowage/stowage/internal/controller/kit/write"
	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/driver/control"
	rules "github.com/stowage/stowage/internal/rules/restore"
	"github.com/stowage/stowage/internal/rules/snapshot"
)

const (
	atOnce    = time.Millisecond
	askAgain  = 500 * time.Millisecond
	heartbeat = 10 * time.Second
)

func (b *beside) setUpRestores(mgr manager.Manager) error {
	ours := predicate.NewPredicateFuncs(func(object client.Object) bool { return object.(*api.VolumeRestore).Spec.NodeName == b.node })
	// A report of progress must not cut short the pause before the next.
	othersChanges := predicate.Funcs{UpdateFunc: func(e event.UpdateEvent) bool {
		return e.ObjectOld.GetUID() != e.ObjectNew.GetUID() || e.ObjectOld.GetGeneration() != e.ObjectNew.GetGeneration()
	}}
	retries := workqueue.NewTypedItemExponentialFailureRateLimiter[reconcile.Request](100*time.Millisecond, 5*time.Second)
	return served.When(mgr, "restorer", []client.Object{&api.VolumeRestore{}}, func(context.Context) error {
		return builder.ControllerManagedBy(mgr).Named("restorer").WithOptions(controller.Options{RateLimiter: retries}).
			For(&api.VolumeRestore{}, builder.WithPredicates(ours, othersChanges)).
			Complete(reconcile.Func(b.reconcileRestore))
	})
}

// reconcileRestore reads nothing from a cache, since any call may replace a volume's data.
func (b *beside) reconcileRestore(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	restore, err := read.Namespaced[api.VolumeRestore](ctx, b.live, request.Namespace, request.Name)
	if restore == nil || restore.Spec.NodeName != b.node {
		return reconcile.Result{}, err
	}
	seen, err := b.observe(ctx, restore)
	if err != nil {
		return reconcile.Result{}, err
	}
	pause := atOnce
	switch plan := rules.Decide(seen, time.Now()); plan.Step {
	case rules.Rest:
		return reconcile.Result{}, nil
	case rules.Protect:
		_, err = write.Object(ctx, b.cache, restore, func(r *api.VolumeRestore) { controllerutil.AddFinalizer(r, api.RestoreFinalizer) })
	case rules.Begin:
		_, err = write.Status(ctx, b.cache, restore, func(r *api.VolumeRestore) {
			r.Status = api.RestoreStatus{
				Phase: api.RestoreCopying, HeartbeatTime: metav1.Now(),
				VolumeHandle: plan.VolumeHandle, SnapshotHandle: plan.SnapshotHandle,
			}
		})
	case rules.Swap:
		pause, err = b.advance(ctx, restore, control.Swap)
	case rules.SwapWhenFree:
		pause, err = b.advance(ctx, restore, control.SwapWhenFree)
	case rules.Abandon:
		err = b.abandon(ctx, restore, plan.Reason)
	case rules.Refuse:
		err = b.end(ctx, restore, api.RestoreFailed, plan.Reason)
	case rules.Release:
		_, err = write.Object(ctx, b.cache, restore, func(r *api.VolumeRestore) { controllerutil.RemoveFinalizer(r, api.RestoreFinalizer) })
	}
	if err != nil && !apierrors.IsConflict(err) && !apierrors.IsNotFound(err) {
		return reconcile.Result{}, fmt.Errorf("restore claim %s: %w", request, err)
	}
	return reconcile.Result{RequeueAfter: pause}, nil
}

func (b *beside) observe(ctx context.Context, restore *api.VolumeRestore) (o rules.Observed, err error) {
	o.Restore = restore
	if restore.Status.Phase.Ended() {
		return o, nil
	}
	o.Claim, err = read.Namespaced[corev1.PersistentVolumeClaim](ctx, b.live, restore.Namespace, restore.Spec.Claim.Name)
	if o.Claim == nil {
		return o, err
	}
	o.Volume, err = read.Global[corev1.PersistentVolume](ctx, b.live, o.Claim.Spec.VolumeName)
	if err != nil {
		return o, err
	}
	o.Snapshot, err = read.Namespaced[snapshotv1.VolumeSnapshot](ctx, b.live, restore.Namespace, restore.Spec.Snapshot.Name)
	if o.Snapshot != nil {
		o.Content, err = read.Global[snapshotv1.VolumeSnapshotContent](ctx, b.live, snapshot.ContentName(o.Snapshot))
	}
	if meta.IsNoMatchError(err) {
		return o, nil
	}
	return o, err
}

func (b *beside) rollBack(ctx context.Context, restore *api.VolumeRestore, step control.Step) (control.RollbackStatus, error) {
	return control.RollBack.Call(ctx, b.driver, control.Rollback{
		ID: "restore-" + string(restore.UID), Volume: restore.Status.VolumeHandle, Snapshot: restore.Status.SnapshotHandle, Step: step,
	})
}

func (b *beside) advance(ctx context.Context, restore *api.VolumeRestore, step control.Step) (pause time.Duration, _ error) {
	answer, err := b.rollBack(ctx, restore, step)
	switch {
	case status.Code(err) == codes.Unimplemented:
		return atOnce, b.abandon(ctx, restore, fmt.Sprintf("the driver on node %s is too old to restore in place", b.node))
	case csiclient.Classify(err) == csiclient.MayHaveHappened:
		_, unsaved := write.Status(ctx, b.cache, restore, func(r *api.VolumeRestore) { r.Status.Message = err.Error() })
		return askAgain, errors.Join(err, unsaved)
	case err != nil:
		return atOnce, b.abandon(ctx, restore, status.Convert(err).Message())
	case answer.Phase == control.Done:
		return atOnce, b.end(ctx, restore, api.RestoreSucceeded, "")
	case answer.Phase == control.Abandoned:
		return atOnce, b.end(ctx, restore, api.RestoreFailed, "the driver dropped its copy")
	}
	_, err = write.Status(ctx, b.cache, restore, func(r *api.VolumeRestore) { report(&r.Status, answer, metav1.Now()) })
	return askAgain, err
}

func report(s *api.RestoreStatus, answer control.RollbackStatus, now metav1.Time) {
	s.Message = answer.Message
	if answer.Phase == control.InUse {
		s.Phase, s.DoneBytes = api.RestoreWaitingForPods, s.TotalBytes
		if s.WaitingSince.IsZero() {
			s.WaitingSince = now
		}
	} else {
		s.Phase, s.DoneBytes, s.TotalBytes = api.RestoreCopying, answer.DoneBytes, answer.TotalBytes
	}
	if now.Sub(s.HeartbeatTime.Time) >= heartbeat {
		s.HeartbeatTime = now
	}
}

// abandon reports a failure only on the driver's word, since the swap may have come first.
func (b *beside) abandon(ctx context.Context, restore *api.VolumeRestore, reason string) error {
	slog.InfoContext(ctx, "abandoning a restore", "claim", client.ObjectKeyFromObject(restore), "uid", restore.UID, "reason", reason)
	switch answer, err := b.rollBack(ctx, restore, control.Abandon); {
	case err != nil && csiclient.Classify(err) != csiclient.Infeasible:
		return err
	case answer.Phase == control.Done:
		return b.end(ctx, restore, api.RestoreSucceeded, "")
	}
	return b.end(ctx, restore, api.RestoreFailed, reason)
}

func (b *beside) end(ctx context.Context, restore *api.VolumeRestore, phase api.RestorePhase, message string) error {
	_, err := write.Status(ctx, b.cache, restore, func(r *api.VolumeRestore) {
		r.Status.Phase, r.Status.Message = phase, message
		if phase == api.RestoreSucceeded {
			r.Status.DoneBytes = r.Status.TotalBytes
		}
	})
	if err != nil {
		return err
	}
	claim, source := claimReference(restore.Namespace, restore.Spec.Claim.Name, restore.Spec.Claim.UID), restore.Spec.Snapshot.Name
	if phase == api.RestoreSucceeded {
		b.events.Eventf(claim, corev1.EventTypeNormal, "Restored", "The volume was rolled back to snapshot %s", source)
	} else {
		b.events.Eventf(claim, corev1.EventTypeWarning, "RestoreFailed",
			"The volume was not rolled back to snapshot %s: %s", source, message)
	}
	return nil
}
