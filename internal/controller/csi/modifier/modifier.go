// Package modifier applies to the volumes of one CSI driver the
// VolumeAttributesClass that their claims name.
package modifier

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/client-go/tools/record"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/csi/driven"
	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/controller/kit/write"
	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/rules/attributes"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

type claim = corev1.PersistentVolumeClaim

var modifySeconds = promauto.With(metrics.Registry).NewHistogramVec(prometheus.HistogramOpts{
	Name:    "stowage_modify_seconds",
	Help:    "Time that a successful attempt took to apply a VolumeAttributesClass and record it.",
	Buckets: prometheus.ExponentialBuckets(0.005, 3, 10),
}, []string{"driver"})

type reconciler struct {
	*driven.Scope
	client client.Client
	live   client.Reader
	events record.EventRecorder
}

func (r *reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	b, err := r.Read(ctx, r.client, request.NamespacedName)
	if b == nil || !attributes.Changing(b.Claim) {
		return reconcile.Result{}, err
	}
	// A stale claim would send the driver back to a class that the user has left.
	b, err = r.Read(ctx, r.live, request.NamespacedName)
	if b == nil {
		return reconcile.Result{}, err
	}
	target := attributes.Target(b.Claim)
	class, err := read.Global[storagev1.VolumeAttributesClass](ctx, r.client, target)
	if err != nil {
		return reconcile.Result{}, err
	}

	plan := attributes.Decide(b.Claim, class, r.Driver.Name, time.Now())
	switch plan.Step {
	case attributes.Modify:
		return r.modify(ctx, b, class)
	case attributes.WaitForClass:
		r.events.Event(b.Claim, corev1.EventTypeWarning, "VolumeModifyFailed", plan.Reason)
		_, err = write.Status(ctx, r.client, b.Claim, func(c *claim) { attributes.MarkPending(c, target, plan.Reason, time.Now()) })
	case attributes.Cancel:
		_, err = write.Status(ctx, r.client, b.Claim, attributes.MarkIdle)
	}
	return reconcile.Result{RequeueAfter: plan.RetryIn}, err
}

func (r *reconciler) modify(ctx context.Context, b *driven.Bound, class *storagev1.VolumeAttributesClass) (reconcile.Result, error) {
	start := time.Now()
	secrets, err := r.Secret(ctx, provisioning.ModifySecret(b.CSI))
	if err != nil {
		r.events.Event(b.Claim, corev1.EventTypeWarning, "VolumeModifyFailed", err.Error())
		return reconcile.Result{}, fmt.Errorf("modify volume %s: %w", b.Volume.Name, err)
	}
	if b.Claim, err = write.Status(ctx, r.client, b.Claim, func(c *claim) { attributes.MarkStarted(c, class.Name, start) }); err != nil {
		return reconcile.Result{}, err
	}
	r.events.Eventf(b.Claim, corev1.EventTypeNormal, "VolumeModify", "Applying class %s to volume %s", class.Name, b.Volume.Name)

	parameters := class.Parameters
	if r.ExtraModifyMetadata {
		parameters = provisioning.WithNames(parameters, b.Claim, b.Volume.Name)
	}
	_, err = r.Driver.ControllerModifyVolume(ctx, &csi.ControllerModifyVolumeRequest{
		VolumeId: b.CSI.Spec.CSI.VolumeHandle, Secrets: secrets, MutableParameters: parameters,
	})
	if err != nil {
		return r.failed(ctx, b, err)
	}
	_, err = write.Object(ctx, r.client, b.Volume, func(v *corev1.PersistentVolume) {
		v.Spec.VolumeAttributesClassName = &class.Name
	})
	if err != nil {
		return reconcile.Result{}, err
	}
	if _, err := write.Status(ctx, r.client, b.Claim, func(c *claim) { attributes.MarkDone(c, class.Name) }); err != nil {
		return reconcile.Result{}, err
	}
	r.events.Eventf(b.Claim, corev1.EventTypeNormal, "VolumeModifySuccessful", "Volume %s has class %s", b.Volume.Name, class.Name)
	modifySeconds.WithLabelValues(r.Driver.Name).Observe(time.Since(start).Seconds())
	return reconcile.Result{}, nil
}

func (r *reconciler) failed(ctx context.Context, b *driven.Bound, cause error) (reconcile.Result, error) {
	r.events.Event(b.Claim, corev1.EventTypeWarning, "VolumeModifyFailed", cause.Error())
	var err error
	if outcome := csiclient.Classify(cause); outcome != csiclient.MayHaveHappened {
		infeasible := outcome == csiclient.Infeasible
		_, err = write.Status(ctx, r.client, b.Claim, func(c *claim) { attributes.MarkFailed(c, cause.Error(), infeasible, time.Now()) })
		if err == nil && infeasible {
			// The next decision either takes up a class that was chosen meanwhile or sets the long pause.
			return reconcile.Result{RequeueAfter: time.Second}, nil
		}
	}
	return reconcile.Result{}, fmt.Errorf("modify volume %s: %w", b.Volume.Name, errors.Join(cause, err))
}
