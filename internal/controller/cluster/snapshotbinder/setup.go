// Package snapshotbinder is the common snapshot controller. It gives each
// VolumeSnapshot its VolumeSnapshotContent, reports the content's progress, and
// protects claims and snapshots while data is copied out of them. It calls no
// driver: package snapshotter, or the stock sidecar, does that. It does the same for
// each VolumeGroupSnapshot, and gives it a VolumeSnapshot for each of its volumes.
package snapshotbinder

import (
	"context"
	"log/slog"
	"slices"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/kit/events"
	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/controller/kit/served"
	rules "github.com/stowage/stowage/internal/rules/snapshot"
)

const name = "snapshot-controller"

var (
	snapshotsByClaim = index.New("source-claim", &snapshotv1.VolumeSnapshot{}, func(s *snapshotv1.VolumeSnapshot) []string {
		if claim := s.Spec.Source.PersistentVolumeClaimName; claim != nil && !rules.Ready(s) {
			return []string{s.Namespace + "/" + *claim}
		}
		return nil
	})
	snapshotsByContent = index.New("content", &snapshotv1.VolumeSnapshot{}, func(s *snapshotv1.VolumeSnapshot) []string {
		return []string{rules.ContentName(s)}
	})
	// A snapshot with no class yet is under "": any class may turn out to be its default.
	snapshotsByClass = index.New("class", &snapshotv1.VolumeSnapshot{}, func(s *snapshotv1.VolumeSnapshot) []string {
		switch {
		case rules.Ready(s):
			return nil
		case s.Spec.VolumeSnapshotClassName == nil:
			return []string{""}
		}
		return []string{*s.Spec.VolumeSnapshotClassName}
	})
)

// Setup adds the controller to the manager. It starts once the cluster serves the snapshot API.
func Setup(_ context.Context, mgr manager.Manager) error {
	kinds := []client.Object{&snapshotv1.VolumeSnapshot{}, &snapshotv1.VolumeSnapshotContent{}, &snapshotv1.VolumeSnapshotClass{}}
	return served.When(mgr, name, kinds, func(ctx context.Context) error {
		if err := index.Add(ctx, mgr, snapshotsByClaim, snapshotsByContent, snapshotsByClass, index.VolumesByDisk); err != nil {
			return err
		}
		r := &reconciler{client: mgr.GetClient(), live: mgr.GetAPIReader(), events: events.Recorder(mgr, name)}
		err := builder.ControllerManagedBy(mgr).Named(name).
			For(&snapshotv1.VolumeSnapshot{}).
			Watches(&snapshotv1.VolumeSnapshotContent{}, handler.EnqueueRequestsFromMapFunc(r.ofContent)).
			Watches(&snapshotv1.VolumeSnapshotClass{}, handler.EnqueueRequestsFromMapFunc(r.ofClass)).
			Watches(&corev1.PersistentVolumeClaim{}, handler.EnqueueRequestsFromMapFunc(r.ofClaim)).
			Watches(&corev1.PersistentVolume{}, handler.EnqueueRequestsFromMapFunc(r.ofVolume)).
			Complete(r)
		if err != nil {
			return err
		}
		if err := r.setUpGroups(mgr); err != nil {
			return err
		}
		held := predicate.NewPredicateFuncs(func(claim client.Object) bool {
			return slices.Contains(claim.GetFinalizers(), rules.ClaimFinalizer)
		})
		return builder.ControllerManagedBy(mgr).Named("snapshot-source-protection").
			For(&corev1.PersistentVolumeClaim{}, builder.WithPredicates(held)).
			Watches(&snapshotv1.VolumeSnapshot{}, handler.EnqueueRequestsFromMapFunc(sourceOf)).
			Complete(reconcile.Func(r.releaseClaim))
	})
}

func (r *reconciler) ofContent(ctx context.Context, content client.Object) []reconcile.Request {
	return r.find(ctx, snapshotsByContent, content.GetName())
}

func (r *reconciler) ofClass(ctx context.Context, class client.Object) []reconcile.Request {
	// A series that begins with its first sample hides that sample from rate().
	readySeconds.WithLabelValues(class.(*snapshotv1.VolumeSnapshotClass).Driver)
	return append(r.find(ctx, snapshotsByClass, class.GetName()), r.find(ctx, snapshotsByClass, "")...)
}

func (r *reconciler) ofClaim(ctx context.Context, claim client.Object) []reconcile.Request {
	requests := r.find(ctx, snapshotsByClaim, client.ObjectKeyFromObject(claim).String())
	if source, restoring := rules.RestoresFrom(claim.(*corev1.PersistentVolumeClaim)); restoring {
		requests = append(requests, reconcile.Request{NamespacedName: source})
	}
	return requests
}

func (r *reconciler) ofVolume(ctx context.Context, volume client.Object) []reconcile.Request {
	if ref := volume.(*corev1.PersistentVolume).Spec.ClaimRef; ref != nil {
		return r.find(ctx, snapshotsByClaim, ref.Namespace+"/"+ref.Name)
	}
	return nil
}

func (r *reconciler) find(ctx context.Context, by index.Index, value string) []reconcile.Request {
	var snapshots snapshotv1.VolumeSnapshotList
	if err := r.client.List(ctx, &snapshots, by.Is(value), client.UnsafeDisableDeepCopy); err != nil && ctx.Err() == nil {
		slog.ErrorContext(ctx, "cannot find the snapshots that a change affects", "object", value, "error", err)
	}
	var requests []reconcile.Request
	for i := range snapshots.Items {
		requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKeyFromObject(&snapshots.Items[i])})
	}
	return requests
}

func sourceOf(_ context.Context, snapshot client.Object) []reconcile.Request {
	if claim := snapshot.(*snapshotv1.VolumeSnapshot).Spec.Source.PersistentVolumeClaimName; claim != nil {
		return []reconcile.Request{{NamespacedName: client.ObjectKey{Namespace: snapshot.GetNamespace(), Name: *claim}}}
	}
	return nil
}
