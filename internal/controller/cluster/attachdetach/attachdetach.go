// Package attachdetach attaches disks to the nodes whose pods need them, by writing
// VolumeAttachments, and keeps each node's volumesAttached true.
//
// One worker decides for a disk on all nodes at once, which keeps a ReadWriteOnce disk on one.
// A node adds a disk to its volumesInUse and only then looks for it in volumesAttached. We take it
// out of volumesAttached in a write that holds only while volumesInUse lacks it, and only then
// detach. So whichever comes first, no mounted disk is detached.
package attachdetach

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/retry"
	"k8s.io/utils/keymutex"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/controller/kit/write"
	"github.com/stowage/stowage/internal/rules/attachment"
)

var forcedDetaches = promauto.With(metrics.Registry).NewCounter(prometheus.CounterOpts{
	Name: "stowage_forced_detaches_total",
	Help: "Disks that were detached from a node which had not confirmed their unmounting.",
})

type reconciler struct {
	Options
	cache  client.Client
	live   client.Reader
	events record.EventRecorder
	memory memory
	// nodes keeps the workers of one node's disks from failing each other's writes.
	nodes keymutex.KeyMutex
}

// Reconcile implements reconcile.TypedReconciler.
func (r *reconciler) Reconcile(ctx context.Context, disk attachment.Disk) (result reconcile.Result, _ error) {
	seen, err := r.observe(ctx, disk)
	if err != nil {
		return result, err
	}
	var failures []error
	for i, plan := range attachment.Decide(disk, seen.places, seen.policy) {
		place := seen.places[i]
		if err := r.apply(ctx, seen, place, plan); err != nil && ctx.Err() == nil {
			failures = append(failures, fmt.Errorf("disk %s on node %s: %w", disk, place.NodeName, err))
		}
		if plan.RetryIn > 0 && (result.RequeueAfter == 0 || plan.RetryIn < result.RequeueAfter) {
			result.RequeueAfter = plan.RetryIn
		}
	}
	if len(failures) > 0 {
		return reconcile.Result{}, errors.Join(failures...)
	}
	return result, nil
}

func (r *reconciler) apply(ctx context.Context, seen *observation, place attachment.Place, plan attachment.Plan) error {
	uses := seen.uses[place.NodeName]
	switch plan.Step {
	case attachment.Attach:
		r.memory.expect(seen.disk, place.NodeName)
		return client.IgnoreAlreadyExists(r.cache.Create(ctx, &storagev1.VolumeAttachment{
			ObjectMeta: metav1.ObjectMeta{Name: seen.disk.AttachmentName(place.NodeName)},
			Spec:       storagev1.VolumeAttachmentSpec{Attacher: seen.disk.Driver, NodeName: place.NodeName, Source: uses[0].source},
		}))
	case attachment.Report, attachment.Withdraw, attachment.Detach, attachment.ForceDetach:
		r.nodes.LockKey(place.NodeName)
		defer func() { _ = r.nodes.UnlockKey(place.NodeName) }()
		return retry.RetryOnConflict(retry.DefaultRetry, func() error { return r.changeNode(ctx, seen, place, plan.Step) })
	case attachment.WaitForOtherNode:
		r.tell(uses, corev1.EventTypeWarning, "FailedAttachVolume", "Multi-Attach error for volume %q: %s", plan.Reason)
	case attachment.WaitForDriver:
		if status := place.Attachment.Status; status.AttachError != nil || status.DetachError != nil {
			r.tell(uses, corev1.EventTypeWarning, "FailedAttachVolume", "AttachVolume.Attach failed for volume %q: %s", plan.Reason)
		}
	}
	return nil
}

// changeNode takes a step only if the API server's node and attachment call for it too. If they do
// not, the cache is behind, and its catching up brings the disk back here.
func (r *reconciler) changeNode(ctx context.Context, seen *observation, place attachment.Place, step attachment.Step) (err error) {
	disk := seen.disk
	if place.Node, err = read.Global[corev1.Node](ctx, r.live, place.NodeName); err != nil {
		return err
	}
	if place.Attachment, err = findAttachment(ctx, r.live, disk, place.NodeName); err != nil {
		return err
	}
	plan := attachment.Decide(disk, []attachment.Place{place}, seen.policy)[0]
	if plan.Step != step {
		return nil
	}
	if disk.Direct() && step == attachment.Report {
		r.memory.expect(disk, place.NodeName)
	}
	if place.Node != nil {
		name := corev1.UniqueVolumeName(disk.String())
		if _, err := write.Status(ctx, r.cache, place.Node, func(next *corev1.Node) {
			next.Status.VolumesAttached = slices.DeleteFunc(next.Status.VolumesAttached,
				func(v corev1.AttachedVolume) bool { return v.Name == name })
			if step == attachment.Report {
				next.Status.VolumesAttached = append(next.Status.VolumesAttached, corev1.AttachedVolume{Name: name})
			}
		}); err != nil {
			return err
		}
	}
	switch step {
	case attachment.Report:
		r.tell(seen.uses[place.NodeName], corev1.EventTypeNormal, "SuccessfulAttachVolume",
			"AttachVolume.Attach succeeded for volume %q on node %s", place.NodeName)
		return nil
	case attachment.ForceDetach:
		slog.Warn("detaching a disk that may be mounted", "disk", disk.String(), "reason", plan.Reason)
		forcedDetaches.Inc()
	}
	if a := place.Attachment; a != nil && step != attachment.Withdraw {
		return client.IgnoreNotFound(r.cache.Delete(ctx, a, client.Preconditions{UID: &a.UID}))
	}
	return nil
}

// tell records an event on each pod. The format takes the volume's name and then the detail.
func (r *reconciler) tell(uses []use, kind, reason, format, detail string) {
	for _, use := range uses {
		r.events.Eventf(use.pod, kind, reason, format, use.volume, detail)
	}
}
