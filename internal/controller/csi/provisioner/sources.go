package provisioner

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/controller/kit/served"
	"github.com/stowage/stowage/internal/controller/kit/write"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

const (
	// neededPoll is the safety net for a source whose claim is another provisioner's, and so does not wake it.
	neededPoll = time.Minute
	// openOrderPoll is how often a source looks at an order whose claim is gone.
	openOrderPoll = 2 * time.Second
)

// readSource returns a source, or nil if there is none, and the finalizer that holds it.
func (p *provisioner) readSource(ctx context.Context, from provisioning.Source) (_ client.Object, finalizer string, _ error) {
	if from.Kind == provisioning.FromSnapshot {
		snapshot, err := read.Namespaced[snapshotv1.VolumeSnapshot](ctx, p.live, from.Namespace, from.Name)
		if snapshot == nil {
			return nil, "", err
		}
		return snapshot, provisioning.RestoreFinalizer, nil
	}
	claim, err := read.Namespaced[corev1.PersistentVolumeClaim](ctx, p.live, from.Namespace, from.Name)
	if claim == nil {
		return nil, "", err
	}
	return claim, provisioning.CloneFinalizer, nil
}

// holdSource keeps a source from being deleted under the driver.
func (p *provisioner) holdSource(ctx context.Context, from provisioning.Source) error {
	if from.Kind == "" {
		return nil
	}
	p.sources.RLock()
	defer p.sources.RUnlock()
	err := retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		object, finalizer, err := p.readSource(ctx, from)
		switch {
		case object == nil:
			return cmp.Or(err, errors.New("it is gone"))
		case from.Kind == provisioning.FromSnapshot && object.GetDeletionTimestamp() != nil:
			// A deleted object takes no new finalizer. The snapshot controller's own holds it.
			return nil
		}
		_, err = write.Object(ctx, p.cache, object, func(next client.Object) { controllerutil.AddFinalizer(next, finalizer) })
		return err
	})
	if err != nil {
		return fmt.Errorf("protect the source %s: %w", from.Name, err)
	}
	return nil
}

func (p *provisioner) setUpSources(mgr manager.Manager) error {
	watch := func(name string, kind client.Object, around func(context.Context, client.Object) []provisioning.Source) error {
		return builder.TypedControllerManagedBy[provisioning.Source](mgr).Named(name).
			Watches(kind, handler.TypedEnqueueRequestsFromMapFunc(around)).
			Complete(reconcile.TypedFunc[provisioning.Source](p.releaseSource))
	}
	err := watch("provisioner-sources", &corev1.PersistentVolumeClaim{}, p.sourcesAround)
	if err != nil || !p.driver.ControllerCan(csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT) {
		return err
	}
	// A snapshot's claim may have gone while no process was watching, or under a stock provisioner that left its finalizer.
	const name = "provisioner-snapshots"
	return served.Once(mgr, name,
		func(ctx context.Context) error {
			return p.live.List(ctx, &snapshotv1.VolumeSnapshotList{}, client.Limit(1))
		},
		func(context.Context) error { return watch(name, &snapshotv1.VolumeSnapshot{}, heldSnapshot) })
}

func heldSnapshot(_ context.Context, snapshot client.Object) []provisioning.Source {
	if !controllerutil.ContainsFinalizer(snapshot, provisioning.RestoreFinalizer) {
		return nil
	}
	return []provisioning.Source{{Kind: provisioning.FromSnapshot, Namespace: snapshot.GetNamespace(), Name: snapshot.GetName()}}
}

// sourcesAround is given both sides of an update, so it sees a claim stop needing its source.
func (p *provisioner) sourcesAround(_ context.Context, object client.Object) []provisioning.Source {
	claim := object.(*corev1.PersistentVolumeClaim)
	var sources []provisioning.Source
	if slices.Contains(claim.Finalizers, provisioning.CloneFinalizer) {
		sources = append(sources, provisioning.Source{Kind: provisioning.FromClaim, Namespace: claim.Namespace, Name: claim.Name})
	}
	from, err := provisioning.SourceOf(claim)
	if err == nil && claim.Spec.VolumeName == "" && p.rules.AskedBy(claim) && from.Copied() {
		sources = append(sources, from)
	}
	return sources
}

// releaseSource lets go of a source that neither a claim nor an open order needs.
func (p *provisioner) releaseSource(ctx context.Context, from provisioning.Source) (result reconcile.Result, _ error) {
	p.sources.Lock()
	defer p.sources.Unlock()
	needed, err := p.needed(ctx, p.cache, from, claimsBySource.Is(sourceKey(from.Kind, from.Namespace, from.Name)))
	if err != nil {
		return result, err
	} else if needed {
		return reconcile.Result{RequeueAfter: neededPoll}, nil
	}
	object, finalizer, err := p.readSource(ctx, from)
	if meta.IsNoMatchError(err) {
		return result, nil
	}
	if object == nil || !controllerutil.ContainsFinalizer(object, finalizer) {
		return result, err
	}
	needed, err = p.needed(ctx, p.live, from, client.InNamespace(from.Namespace))
	if err != nil {
		return result, err
	}
	if needed || p.journal.uses(from) {
		return reconcile.Result{RequeueAfter: openOrderPoll}, nil
	}
	_, err = write.Object(ctx, p.cache, object, func(next client.Object) { controllerutil.RemoveFinalizer(next, finalizer) })
	return result, client.IgnoreNotFound(err)
}

func (p *provisioner) needed(ctx context.Context, reader client.Reader, from provisioning.Source, among client.ListOption) (bool, error) {
	var claims corev1.PersistentVolumeClaimList
	err := reader.List(ctx, &claims, among)
	return slices.ContainsFunc(claims.Items, func(claim corev1.PersistentVolumeClaim) bool {
		return provisioning.NeedsSource(&claim, from)
	}), err
}
