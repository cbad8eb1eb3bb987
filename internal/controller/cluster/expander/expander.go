// Package expander hands a claim that asks for more space to the resizer of its
// driver. It grows nothing itself.
package expander

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/record"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/kit/events"
	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/controller/kit/write"
	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/expansion"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/migration"
)

// Options configures the expander.
type Options struct {
	Migration migration.Plugins
	// Drives reports whether the resizer of a CSI driver runs in this process.
	Drives func(driver string) bool
	// Workers is how many claims are handled at once.
	Workers int
}

type reconciler struct {
	Options
	client client.Client
	events record.EventRecorder
}

// Setup adds the expander to a manager.
func Setup(_ context.Context, mgr manager.Manager, options Options) error {
	r := reconciler{options, mgr.GetClient(), events.Recorder(mgr, "volume_expand")}
	asksForMore := predicate.NewPredicateFuncs(func(claim client.Object) bool {
		return inspect.WantsMore(claim.(*corev1.PersistentVolumeClaim))
	})
	// The resizer's own writes to the claim are no reason to say again that we wait for it.
	asksForMore.UpdateFunc = func(e event.UpdateEvent) bool {
		old, claim := e.ObjectOld.(*corev1.PersistentVolumeClaim), e.ObjectNew.(*corev1.PersistentVolumeClaim)
		return claim.Status.Phase == corev1.ClaimBound && (old.Status.Phase != corev1.ClaimBound || old.UID != claim.UID ||
			!amount.Equal(*old.Spec.Resources.Requests.Storage(), *claim.Spec.Resources.Requests.Storage()) ||
			(inspect.WantsMore(claim) && !inspect.WantsMore(old)))
	}
	return builder.ControllerManagedBy(mgr).Named("expander").
		WithOptions(controller.Options{MaxConcurrentReconciles: options.Workers}).
		For(&corev1.PersistentVolumeClaim{}, builder.WithPredicates(asksForMore)).
		Watches(&corev1.PersistentVolume{}, handler.EnqueueRequestsFromMapFunc(r.claimOfHalfGrown)).
		Complete(reconcile.AsReconciler(mgr.GetClient(), r))
}

func (r reconciler) claimOfHalfGrown(_ context.Context, object client.Object) []reconcile.Request {
	volume := object.(*corev1.PersistentVolume)
	if ref := volume.Spec.ClaimRef; ref != nil && expansion.HalfGrown(volume, r.Migration) {
		return []reconcile.Request{{NamespacedName: client.ObjectKey{Namespace: ref.Namespace, Name: ref.Name}}}
	}
	return nil
}

func (r reconciler) Reconcile(ctx context.Context, claim *corev1.PersistentVolumeClaim) (result reconcile.Result, _ error) {
	volume, err := read.Global[corev1.PersistentVolume](ctx, r.client, claim.Spec.VolumeName)
	if err != nil {
		return result, err
	}
	handoff, err := expansion.HandOff(claim, volume, r.Migration, r.Drives)
	if err != nil {
		return result, fmt.Errorf("expand the claim: %w", err)
	}
	if handoff.Resizer != "" {
		_, err := write.Object(ctx, r.client, claim, func(next *corev1.PersistentVolumeClaim) {
			metav1.SetMetaDataAnnotation(&next.ObjectMeta, expansion.ResizerAnnotation, handoff.Resizer)
		})
		if err != nil {
			return result, fmt.Errorf("name the claim's resizer: %w", err)
		}
	}
	if handoff.Waiting != "" {
		r.events.Event(claim, corev1.EventTypeNormal, "ExternalExpanding", handoff.Waiting)
	}
	return result, nil
}
