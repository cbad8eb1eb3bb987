package snapshotbinder

import (
	"context"
	"fmt"
	"slices"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/record"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/kit/write"
	rules "github.com/stowage/stowage/internal/rules/snapshot"
)

type (
	snapshot        = snapshotv1.VolumeSnapshot
	snapshotContent = snapshotv1.VolumeSnapshotContent
	claim           = corev1.PersistentVolumeClaim
)

var readySeconds = promauto.With(metrics.Registry).NewHistogramVec(prometheus.HistogramOpts{
	Name:    "stowage_snapshot_ready_seconds",
	Help:    "Time from a snapshot's creation, which the API keeps to the second, until it is ready.",
	Buckets: prometheus.ExponentialBuckets(1, 2, 13),
}, []string{"driver"})

type reconciler struct {
	client client.Client
	live   client.Reader
	events record.EventRecorder
}

// Reconcile takes one step. The write that it makes wakes it for the next.
func (r *reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	o, err := observe(ctx, r.client, request.NamespacedName)
	if err != nil || o.Snapshot == nil {
		return reconcile.Result{}, err
	}
	plan := rules.Decide(o)
	cached := plan.Step
	if needsFreshEvidence(cached) {
		o, err = observe(ctx, r.live, request.NamespacedName)
		if err != nil || o.Snapshot == nil {
			return reconcile.Result{}, err
		}
		plan = rules.Decide(o)
	}
	return outcome(plan.Step, cached, "snapshot "+request.String(), r.apply(ctx, o, plan))
}

// outcome takes the step that was made, and the one that the cache called for.
func outcome(step, cached rules.Step, subject string, err error) (reconcile.Result, error) {
	if apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || apierrors.IsNotFound(err) || err == nil && step != cached {
		// The cache is behind. Its catching up normally wakes the object first.
		return reconcile.Result{RequeueAfter: time.Second}, nil
	}
	if err != nil {
		return reconcile.Result{}, fmt.Errorf("%s for %s: %w", step, subject, err)
	}
	return reconcile.Result{}, nil
}

// needsFreshEvidence lists the steps that rest on more than the object that they write.
func needsFreshEvidence(step rules.Step) bool {
	return slices.Contains([]rules.Step{
		rules.Fail, rules.CreateContent, rules.BindContent, rules.ReleaseContent, rules.DeleteContent, rules.Release,
		rules.CreateMemberContents, rules.CreateMembers, rules.DeleteMembers, rules.DeleteMemberContents,
	}, step)
}

func (r *reconciler) apply(ctx context.Context, o rules.Observed, plan rules.Plan) (err error) {
	switch plan.Step {
	case rules.Fail:
		var saved *snapshot
		saved, err = write.Status(ctx, r.client, o.Snapshot, func(s *snapshot) { rules.MarkFailed(s, plan.Reason, time.Now()) })
		if saved != o.Snapshot {
			r.events.Event(saved, corev1.EventTypeWarning, plan.Cause.Event(), plan.Reason)
		}
	case rules.Protect:
		_, err = write.Object(ctx, r.client, o.Snapshot, func(s *snapshot) {
			for _, finalizer := range plan.Finalizers {
				controllerutil.AddFinalizer(s, finalizer)
			}
		})
	case rules.SetClass:
		_, err = write.Object(ctx, r.client, o.Snapshot, func(s *snapshot) { s.Spec.VolumeSnapshotClassName = &plan.Class })
	case rules.ProtectClaim:
		_, err = write.Object(ctx, r.client, o.Claim, func(c *claim) { controllerutil.AddFinalizer(c, rules.ClaimFinalizer) })
	case rules.CreateContent:
		err = r.createContent(ctx, o, plan)
	case rules.BindContent:
		_, err = write.Object(ctx, r.client, o.Content, func(c *snapshotContent) { rules.MarkBound(c, o.Snapshot) })
	case rules.Report:
		err = r.report(ctx, o, plan.Status)
	case rules.WaitForRestore, rules.WaitForGroup:
		r.events.Event(o.Snapshot, corev1.EventTypeWarning, "SnapshotDeletePending", plan.Reason)
	case rules.ReleaseContent:
		_, err = write.Object(ctx, r.client, o.Content, release)
	case rules.DeleteContent:
		err = deleteAsSeen(ctx, r.client, o.Content)
	case rules.Release:
		_, err = write.Object(ctx, r.client, o.Snapshot, func(s *snapshot) {
			controllerutil.RemoveFinalizer(s, rules.SourceFinalizer)
			controllerutil.RemoveFinalizer(s, rules.BoundFinalizer)
		})
	}
	return err
}

func release(c *snapshotContent) {
	metav1.SetMetaDataAnnotation(&c.ObjectMeta, rules.BeingDeletedAnnotation, "yes")
}

// deleteAsSeen guards against a change, such as a policy that has just become Retain.
func deleteAsSeen(ctx context.Context, c client.Client, seen client.Object) error {
	same := client.Preconditions{UID: new(seen.GetUID()), ResourceVersion: new(seen.GetResourceVersion())}
	return c.Delete(ctx, seen.DeepCopyObject().(client.Object), same)
}

func (r *reconciler) createContent(ctx context.Context, o rules.Observed, plan rules.Plan) error {
	node, err := r.onlyNode(ctx, o.Volume)
	if err != nil {
		return err
	}
	if node != "" {
		plan.Content.Labels = map[string]string{rules.NodeLabel: rules.NodeLabelValue(node)}
	}
	if err := r.client.Create(ctx, plan.Content); err != nil {
		return err
	}
	r.events.Event(o.Snapshot, corev1.EventTypeNormal, "CreatingSnapshot", plan.Reason)
	return nil
}

func (r *reconciler) report(ctx context.Context, o rules.Observed, status *snapshotv1.VolumeSnapshotStatus) error {
	saved, err := write.Status(ctx, r.client, o.Snapshot, func(s *snapshot) { s.Status = status })
	if err != nil {
		return err
	}
	if status.CreationTime != nil && (o.Snapshot.Status == nil || o.Snapshot.Status.CreationTime == nil) {
		r.events.Eventf(saved, corev1.EventTypeNormal, "SnapshotCreated", "Driver %s has taken the snapshot", o.Content.Spec.Driver)
	}
	if rules.Ready(saved) && !rules.Ready(o.Snapshot) {
		r.events.Event(saved, corev1.EventTypeNormal, "SnapshotReady", "The snapshot can be restored")
		readySeconds.WithLabelValues(o.Content.Spec.Driver).Observe(time.Since(saved.CreationTimestamp.Time).Seconds())
	}
	return nil
}
