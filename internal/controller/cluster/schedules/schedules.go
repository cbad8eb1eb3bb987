// Package schedules performs SnapshotSchedules. It writes only VolumeSnapshots and their
// contents' deletion policy, so it works with any CSI driver and any snapshot controller.
package schedules

import (
	"context"
	"fmt"
	"strings"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/tools/record"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/controller/kit/events"
	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/controller/kit/served"
	"github.com/stowage/stowage/internal/controller/kit/write"
	rules "github.com/stowage/stowage/internal/rules/schedule"
	"github.com/stowage/stowage/internal/rules/snapshot"
)

const (
	name = "snapshot-schedule-controller"
	// longestSleep covers snapshots that age, a clock that is set, and a write that was refused.
	longestSleep = time.Minute
)

type reconciler struct {
	client client.Client
	live   client.Reader
	events record.EventRecorder
}

// Setup adds the controller to the manager. It starts once the cluster serves schedules and snapshots.
func Setup(_ context.Context, mgr manager.Manager) error {
	return served.When(mgr, name, []client.Object{&api.SnapshotSchedule{}, &snapshotv1.VolumeSnapshot{}}, func(ctx context.Context) error {
		r := &reconciler{client: mgr.GetClient(), live: mgr.GetAPIReader(), events: events.Recorder(mgr, name)}
		successes.Follow(ctx, r.client)
		return builder.ControllerManagedBy(mgr).Named(name).
			For(&api.SnapshotSchedule{}).
			Watches(&snapshotv1.VolumeSnapshot{}, handler.EnqueueRequestsFromMapFunc(makerOf)).
			Complete(r)
	})
}

func makerOf(_ context.Context, snapshot client.Object) []reconcile.Request {
	if maker := snapshot.GetAnnotations()[rules.NameAnnotation]; maker != "" {
		return []reconcile.Request{{NamespacedName: client.ObjectKey{Namespace: snapshot.GetNamespace(), Name: maker}}}
	}
	return nil
}

func (r *reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	var o rules.Observed
	var plan rules.Plan
	// The cache only spares the reads when there is nothing to take or delete.
	for _, from := range []client.Reader{r.client, r.live} {
		var err error
		if o, err = observe(ctx, from, request.NamespacedName); err != nil || o.Schedule == nil {
			return reconcile.Result{}, err
		}
		if plan = rules.Decide(o, time.Now()); len(plan.Take)+len(plan.Expire) == 0 {
			break
		}
	}
	switch err := r.report(ctx, o.Schedule, r.apply(ctx, o.Schedule, plan), plan.Busy); {
	case apierrors.IsConflict(err), apierrors.IsNotFound(err):
		return reconcile.Result{RequeueAfter: time.Second}, nil
	case err != nil:
		return reconcile.Result{}, fmt.Errorf("report on schedule %s: %w", request, err)
	case plan.Status.NextScheduleTime.IsZero():
		return reconcile.Result{}, nil
	}
	return reconcile.Result{RequeueAfter: min(max(time.Until(plan.Status.NextScheduleTime.Time), time.Millisecond), longestSleep)}, nil
}

func observe(ctx context.Context, from client.Reader, key client.ObjectKey) (o rules.Observed, err error) {
	if o.Schedule, err = read.Namespaced[api.SnapshotSchedule](ctx, from, key.Namespace, key.Name); o.Schedule == nil {
		return o, err
	}
	var claims corev1.PersistentVolumeClaimList
	if err := from.List(ctx, &claims, client.InNamespace(key.Namespace), client.UnsafeDisableDeepCopy); err != nil {
		return o, err
	}
	var snapshots snapshotv1.VolumeSnapshotList
	own := client.MatchingLabels{rules.Label: string(o.Schedule.UID)}
	err = from.List(ctx, &snapshots, client.InNamespace(key.Namespace), own, client.UnsafeDisableDeepCopy)
	for i := range claims.Items {
		o.Claims = append(o.Claims, &claims.Items[i])
	}
	for i := range snapshots.Items {
		o.Snapshots = append(o.Snapshots, &snapshots.Items[i])
	}
	return o, err
}

// apply returns the status that results. One claim's failure does not hold up the others, and leaves the run due.
func (r *reconciler) apply(ctx context.Context, schedule *api.SnapshotSchedule, plan rules.Plan) api.ScheduleStatus {
	status := plan.Status
	for _, s := range plan.Expire {
		if err := r.expire(ctx, s); err != nil && !apierrors.IsConflict(err) && !apierrors.IsNotFound(err) {
			status.Message = fmt.Sprintf("delete the expired snapshot %s: %v", s.Name, err)
		}
	}
	for _, s := range plan.Take {
		if err := client.IgnoreAlreadyExists(r.client.Create(ctx, s)); err != nil {
			status.LastScheduleTime = schedule.Status.LastScheduleTime
			status.Message = fmt.Sprintf("take a snapshot of claim %s: %v", *s.Spec.Source.PersistentVolumeClaimName, err)
		}
	}
	return status
}

// expire frees a snapshot's data whatever its class says. Retain is there to guard it from all but its schedule.
func (r *reconciler) expire(ctx context.Context, s *snapshotv1.VolumeSnapshot) error {
	content, err := read.Global[snapshotv1.VolumeSnapshotContent](ctx, r.live, snapshot.ContentName(s))
	if content != nil && content.Spec.VolumeSnapshotRef.UID == s.UID {
		_, err = write.Object(ctx, r.client, content, func(c *snapshotv1.VolumeSnapshotContent) {
			c.Spec.DeletionPolicy = snapshotv1.VolumeSnapshotContentDelete
		})
	}
	if err != nil {
		return err
	}
	// No version is asked for, since the snapshot controller answers the new policy with a finalizer.
	return r.client.Delete(ctx, s, client.Preconditions{UID: &s.UID})
}

func (r *reconciler) report(ctx context.Context, schedule *api.SnapshotSchedule, status api.ScheduleStatus, busy []string) error {
	if _, err := write.Status(ctx, r.client, schedule, func(s *api.SnapshotSchedule) { s.Status = status }); err != nil {
		return err
	}
	was := schedule.Status
	ran := !status.LastScheduleTime.Equal(&was.LastScheduleTime)
	if status.Message != "" && (ran || status.Message != was.Message) {
		r.events.Event(schedule, corev1.EventTypeWarning, "ScheduleFailing", status.Message)
	}
	if ran && len(busy) > 0 {
		r.events.Eventf(schedule, corev1.EventTypeWarning, "RunSkipped",
			"The last snapshot is still being taken, so this run leaves out: %.500s", strings.Join(busy, ", "))
	}
	if !status.LastSuccessfulTime.Equal(&was.LastSuccessfulTime) {
		r.events.Event(schedule, corev1.EventTypeNormal, "RunSucceeded", "Every claim's snapshot is ready")
	}
	return nil
}
