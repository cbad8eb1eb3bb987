package resizer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/client-go/tools/record"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/csi/driven"
	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/controller/kit/write"
	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/expansion"
	"github.com/stowage/stowage/internal/rules/inspect"
)

type claim = corev1.PersistentVolumeClaim

type reconciler struct {
	*driven.Scope
	client client.Client
	live   client.Reader
	events record.EventRecorder

	// A driver may declare neither online nor offline: then its answer tells.
	nodeOnly, online, offline bool
}

func (r *reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	b, err := r.Read(ctx, r.client, request.NamespacedName)
	if b == nil || !expansion.Growing(b.Claim) && !expansion.Settled(b.Claim, b.Volume) {
		return reconcile.Result{}, err
	}
	// A claim and a volume from two caches may be of different ages, and each step rests on both.
	b, err = r.Read(ctx, r.live, request.NamespacedName)
	if b == nil {
		return reconcile.Result{}, err
	}
	if expansion.Settled(b.Claim, b.Volume) {
		b.Volume, err = write.Object(ctx, r.client, b.Volume, func(v *corev1.PersistentVolume) {
			delete(v.Annotations, expansion.PreResizeCapacityAnnotation)
		})
		if err != nil {
			return reconcile.Result{}, err
		}
	}
	mustBeUnused, err := r.mustBeUnused(ctx, b)
	if err != nil {
		return reconcile.Result{}, err
	}

	plan := expansion.Decide(b.Claim, b.Volume, expansion.Facts{Now: time.Now(), NodeOnly: r.nodeOnly, MustBeUnused: mustBeUnused})
	switch plan.Step {
	case expansion.Expand:
		return r.expand(ctx, b, plan.Size)
	case expansion.Finish:
		_, err = write.Status(ctx, r.client, b.Claim, func(c *claim) { expansion.MarkFinished(c, plan.Size) })
	case expansion.WaitUntilUnused:
		r.events.Event(b.Claim, corev1.EventTypeWarning, "VolumeResizeFailed", plan.Reason)
		_, err = write.Status(ctx, r.client, b.Claim, func(c *claim) { expansion.MarkWaiting(c, plan, time.Now()) })
	}
	if err != nil {
		return reconcile.Result{}, err
	}
	return reconcile.Result{RequeueAfter: plan.RetryIn}, nil
}

func (r *reconciler) expand(ctx context.Context, b *driven.Bound, size resource.Quantity) (reconcile.Result, error) {
	start := time.Now()
	request, err := r.request(ctx, b, size)
	if err != nil {
		r.events.Event(b.Claim, corev1.EventTypeWarning, "VolumeResizeFailed", err.Error())
		return reconcile.Result{}, fmt.Errorf("expand volume %s: %w", b.Volume.Name, err)
	}
	if b.Claim, err = write.Status(ctx, r.client, b.Claim, func(c *claim) { expansion.MarkStarted(c, size, start) }); err != nil {
		return reconcile.Result{}, err
	}
	r.events.Eventf(b.Claim, corev1.EventTypeNormal, "Resizing", "Growing volume %s to %s", b.Volume.Name, &size)

	nodeRequired := true
	if !r.nodeOnly {
		response, err := r.Driver.ControllerExpandVolume(ctx, request)
		if err != nil {
			return r.failed(ctx, b, failureOf(err), err)
		}
		// Some drivers leave the capacity out.
		if got := response.GetCapacityBytes(); got != 0 && got < amount.Bytes(size) {
			return r.failed(ctx, b, expansion.Failed, fmt.Errorf("the driver was asked for %d bytes and gave %d", amount.Bytes(size), got))
		} else if got > amount.Bytes(size) {
			size = *resource.NewQuantity(got, resource.BinarySI)
		}
		nodeRequired = response.GetNodeExpansionRequired()
	}

	// The volume goes first: a node reads the new size from it once the claim hands over.
	_, err = write.Object(ctx, r.client, b.Volume, func(v *corev1.PersistentVolume) {
		expansion.MarkVolumeGrown(v, b.Claim, size, nodeRequired)
	})
	if err != nil {
		return reconcile.Result{}, err
	}
	mark := func(c *claim) { expansion.MarkFinishedWithoutNode(c, size) }
	reason, message := "VolumeResizeSuccessful", "The volume has grown to %s"
	if nodeRequired {
		mark = func(c *claim) { expansion.MarkNodePending(c, time.Now()) }
		reason, message = "FileSystemResizeRequired", "The volume has grown to %s; its node does the rest"
	}
	if _, err := write.Status(ctx, r.client, b.Claim, mark); err != nil {
		return reconcile.Result{}, err
	}
	r.events.Eventf(b.Claim, corev1.EventTypeNormal, reason, message, &size)
	expandSeconds.WithLabelValues(r.Driver.Name).Observe(time.Since(start).Seconds())
	return reconcile.Result{}, nil
}

func (r *reconciler) request(ctx context.Context, b *driven.Bound, size resource.Quantity) (*csi.ControllerExpandVolumeRequest, error) {
	if r.nodeOnly {
		return nil, nil
	}
	capability, capabilityErr := r.Driver.ControllerCapability(csiclient.UseOf(&b.CSI.Spec))
	secrets, secretErr := r.Secret(ctx, b.CSI.Spec.CSI.ControllerExpandSecretRef)
	return &csi.ControllerExpandVolumeRequest{
		VolumeId:         b.CSI.Spec.CSI.VolumeHandle,
		CapacityRange:    &csi.CapacityRange{RequiredBytes: amount.Bytes(size)},
		VolumeCapability: capability,
		Secrets:          secrets,
	}, errors.Join(capabilityErr, secretErr)
}

func (r *reconciler) failed(ctx context.Context, b *driven.Bound, failure expansion.Failure, cause error) (reconcile.Result, error) {
	r.events.Event(b.Claim, corev1.EventTypeWarning, "VolumeResizeFailed", cause.Error())
	_, err := write.Status(ctx, r.client, b.Claim, func(c *claim) { expansion.MarkFailed(c, failure, cause.Error(), time.Now()) })
	if err == nil && failure == expansion.Refused {
		// The next decision either takes up a request that was lowered meanwhile or sets the long pause.
		return reconcile.Result{RequeueAfter: time.Second}, nil
	}
	return reconcile.Result{}, fmt.Errorf("expand volume %s: %w", b.Volume.Name, errors.Join(cause, err))
}

func failureOf(err error) expansion.Failure {
	switch outcome := csiclient.Classify(err); {
	case outcome == csiclient.MayHaveHappened:
		return expansion.Unanswered
	case outcome == csiclient.Infeasible:
		return expansion.Refused
	case status.Code(err) == codes.FailedPrecondition:
		return expansion.Busy
	}
	return expansion.Failed
}

func (r *reconciler) mustBeUnused(ctx context.Context, b *driven.Bound) (bool, error) {
	if r.online || !r.offline && !expansion.WasBusy(b.Claim) {
		return false, nil
	}
	var pods corev1.PodList
	var attachments storagev1.VolumeAttachmentList
	err := errors.Join(
		r.client.List(ctx, &pods, client.InNamespace(b.Claim.Namespace), index.PodsByClaim.Is(b.Claim.Name)),
		r.client.List(ctx, &attachments, index.AttachmentsByVolume.Is(b.Volume.Name)),
	)
	return len(attachments.Items) > 0 || slices.ContainsFunc(pods.Items, func(pod corev1.Pod) bool { return usesVolumes(&pod) }), err
}

func usesVolumes(pod *corev1.Pod) bool {
	return pod.Spec.NodeName != "" && !inspect.Finished(pod)
}
