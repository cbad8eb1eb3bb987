// Package attacher has a CSI driver attach and detach disks as VolumeAttachments ask.
//
// An attachment and its volume get a finalizer before the driver is first called, and the
// attachment keeps it until the driver has confirmed the detachment. So while a disk may be
// attached to a node, there is an object that says so.
package attacher

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/util/retry"
	"k8s.io/utils/keymutex"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/controller/kit/write"
	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/rules/attachment"
)

// longestError is the API server's limit for the message of an attachment's error.
const longestError = 1024

var attachSeconds = promauto.With(metrics.Registry).NewHistogramVec(prometheus.HistogramOpts{
	Name:    "stowage_attach_seconds",
	Help:    "Time that a successful attempt took to attach or detach a disk and record it.",
	Buckets: prometheus.ExponentialBuckets(0.005, 3, 12),
}, []string{"driver", "operation"})

type volumeAttachment = storagev1.VolumeAttachment

type attacher struct {
	Options
	driver    *csiclient.Driver
	finalizer string
	cache     client.Client
	live      client.Reader
	secrets   corev1client.SecretsGetter
	// admitting lets one attachment of a volume at a time pass the check for others.
	admitting keymutex.KeyMutex
	// lost holds the names of attachments that the driver's own list contradicts.
	lost sync.Map
}

func (r *attacher) publishes() bool {
	return r.driver.ControllerCan(csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME)
}

func (r *attacher) serves(a *volumeAttachment) bool {
	return a.Spec.Attacher == r.driver.Name && (r.Node == nil || a.Spec.NodeName == r.Node.Name)
}

func (r *attacher) callFor(a *volumeAttachment) attachment.Call {
	call, _ := attachment.ForAttachment(a)
	if _, lost := r.lost.Load(a.Name); lost && a.DeletionTimestamp == nil {
		return attachment.Publish
	}
	return call
}

// Reconcile reads from the API server: on an old version it could attach a disk that has since
// moved to another node.
func (r *attacher) Reconcile(ctx context.Context, request reconcile.Request) (result reconcile.Result, err error) {
	a := &volumeAttachment{}
	if err := r.live.Get(ctx, request.NamespacedName, a); err != nil || !r.serves(a) {
		r.lost.Delete(request.Name)
		return result, client.IgnoreNotFound(err)
	}
	start, operation := time.Now(), "attach"
	switch r.callFor(a) {
	case attachment.NoCall:
		return result, nil
	case attachment.Publish:
		err = r.attach(ctx, a)
	case attachment.Unpublish:
		operation, err = "detach", r.detach(ctx, a)
	}
	switch {
	case err == nil:
		r.lost.Delete(a.Name)
		attachSeconds.WithLabelValues(r.driver.Name, operation).Observe(time.Since(start).Seconds())
		return result, nil
	case ctx.Err() != nil:
		return result, nil
	case apierrors.IsConflict(err):
		return reconcile.Result{RequeueAfter: usualBackoff.First}, nil
	}
	return result, errors.Join(fmt.Errorf("%s %s: %w", operation, a.Name, err), r.recordError(ctx, a, err))
}

func (r *attacher) attach(ctx context.Context, a *volumeAttachment) error {
	var published *csi.ControllerPublishVolumeResponse
	if r.publishes() {
		volume, spec, err := r.volumeOf(ctx, a)
		if err != nil {
			return err
		}
		if volume != nil && !r.Node.MayHave(volume) {
			return fmt.Errorf("the volume %s is not on node %s", volume.Name, r.Node.Name)
		}
		request, err := r.publishRequest(ctx, a, spec)
		if err != nil {
			return err
		}
		// The node has a new identity, and an earlier call for the old one may have happened.
		if old := a.Annotations[attachment.NodeIDAnnotation]; old != "" && old != request.GetNodeId() && attachment.Begun(a) {
			if err := r.unpublish(ctx, spec, old); err != nil && status.Code(err) != codes.NotFound {
				return err
			}
		}
		if a, err = r.begin(ctx, a, volume, request.GetNodeId()); err != nil {
			return err
		}
		if published, err = r.driver.ControllerPublishVolume(ctx, request); err != nil {
			return err
		}
	}
	_, err := write.Status(ctx, r.cache, a, func(next *volumeAttachment) {
		next.Status = storagev1.VolumeAttachmentStatus{Attached: true, AttachmentMetadata: published.GetPublishContext()}
	})
	return err
}

func (r *attacher) publishRequest(
	ctx context.Context, a *volumeAttachment, spec *corev1.PersistentVolumeSpec,
) (*csi.ControllerPublishVolumeRequest, error) {
	nodeID, err := r.nodeID(ctx, a.Spec.NodeName)
	if err != nil {
		return nil, err
	}
	use := csiclient.UseOf(spec)
	use.FSType = cmp.Or(use.FSType, r.DefaultFSType)
	capability, err := r.driver.ControllerCapability(use)
	if err != nil {
		return nil, err
	}
	secrets, err := csiclient.ReadSecret(ctx, r.secrets, spec.CSI.ControllerPublishSecretRef)
	return &csi.ControllerPublishVolumeRequest{
		VolumeId: spec.CSI.VolumeHandle, NodeId: nodeID, VolumeCapability: capability,
		VolumeContext: spec.CSI.VolumeAttributes, Secrets: secrets,
		Readonly: spec.CSI.ReadOnly && r.driver.ControllerCan(csi.ControllerServiceCapability_RPC_PUBLISH_READONLY),
	}, err
}

// begin marks the volume, if there is one, and the attachment.
func (r *attacher) begin(
	ctx context.Context, a *volumeAttachment, volume *corev1.PersistentVolume, nodeID string,
) (*volumeAttachment, error) {
	if volume != nil {
		r.admitting.LockKey(volume.Name)
		defer func() { _ = r.admitting.UnlockKey(volume.Name) }()
		var all storagev1.VolumeAttachmentList
		if err := r.cache.List(ctx, &all, index.AttachmentsByVolume.Is(volume.Name)); err != nil {
			return nil, err
		}
		for i := range all.Items {
			// The cache may not show the mark that another worker has just written.
			if other := &all.Items[i]; other.Name != a.Name && attachment.SingleNode(&volume.Spec) {
				if err := r.live.Get(ctx, client.ObjectKeyFromObject(other), other); apierrors.IsNotFound(err) {
					*other = volumeAttachment{}
				} else if err != nil {
					return nil, err
				}
			}
		}
		if err := attachment.CheckPublish(a, volume, all.Items); err != nil {
			return nil, err
		}
		_, err := write.Object(ctx, r.cache, volume, func(next *corev1.PersistentVolume) {
			controllerutil.AddFinalizer(next, r.finalizer)
		})
		if err != nil {
			return nil, err
		}
	}
	return write.Object(ctx, r.cache, a, func(next *volumeAttachment) {
		controllerutil.AddFinalizer(next, r.finalizer)
		metav1.SetMetaDataAnnotation(&next.ObjectMeta, attachment.NodeIDAnnotation, nodeID)
	})
}

func (r *attacher) detach(ctx context.Context, a *volumeAttachment) error {
	if r.publishes() {
		_, spec, err := r.volumeOf(ctx, a)
		if err != nil {
			return err
		}
		nodeID := a.Annotations[attachment.NodeIDAnnotation]
		if nodeID == "" {
			if nodeID, err = r.nodeID(ctx, a.Spec.NodeName); err != nil {
				return err
			}
		}
		if err := r.unpublish(ctx, spec, nodeID); err != nil {
			return err
		}
	}
	var err error
	if len(a.Finalizers) > 1 {
		// Somebody else will keep the object for a while.
		a, err = write.Status(ctx, r.cache, a, func(next *volumeAttachment) { next.Status = storagev1.VolumeAttachmentStatus{} })
		if err != nil {
			return err
		}
	}
	_, err = write.Object(ctx, r.cache, a, func(next *volumeAttachment) { controllerutil.RemoveFinalizer(next, r.finalizer) })
	return client.IgnoreNotFound(err)
}

// unpublish takes only success for an answer. By the specification, even NotFound means that the
// disk may still be attached.
func (r *attacher) unpublish(ctx context.Context, spec *corev1.PersistentVolumeSpec, nodeID string) error {
	secrets, err := csiclient.ReadSecret(ctx, r.secrets, spec.CSI.ControllerPublishSecretRef)
	if err != nil {
		return err
	}
	_, err = r.driver.ControllerUnpublishVolume(ctx, &csi.ControllerUnpublishVolumeRequest{
		VolumeId: spec.CSI.VolumeHandle, NodeId: nodeID, Secrets: secrets,
	})
	return err
}

// volumeOf returns an attachment's volume, which is nil for an inline one, and its CSI spec.
func (r *attacher) volumeOf(
	ctx context.Context, a *volumeAttachment,
) (volume *corev1.PersistentVolume, spec *corev1.PersistentVolumeSpec, _ error) {
	spec = a.Spec.Source.InlineVolumeSpec
	if name := a.Spec.Source.PersistentVolumeName; name != nil {
		volume = &corev1.PersistentVolume{}
		if err := r.cache.Get(ctx, client.ObjectKey{Name: *name}, volume); err != nil {
			return nil, nil, err
		}
		translated, _, err := r.Migration.Volume(volume)
		if err != nil {
			return nil, nil, err
		}
		spec = &translated.Spec
	}
	if spec == nil || spec.CSI == nil || spec.CSI.Driver != r.driver.Name {
		return nil, nil, fmt.Errorf("spec.source is not a volume of the driver %s", r.driver.Name)
	}
	return volume, spec, nil
}

func (r *attacher) nodeID(ctx context.Context, node string) (string, error) {
	csiNode := &storagev1.CSINode{ObjectMeta: metav1.ObjectMeta{Name: node}}
	if err := r.cache.Get(ctx, client.ObjectKey{Name: node}, csiNode); client.IgnoreNotFound(err) != nil {
		return "", err
	}
	return attachment.NodeID(r.driver.Name, csiNode)
}

func (r *attacher) recordError(ctx context.Context, seen *volumeAttachment, cause error) error {
	message := cause.Error()
	failure := &storagev1.VolumeError{Time: metav1.Now(), Message: strings.ToValidUTF8(message[:min(len(message), longestError)], "")}
	if answer, ok := status.FromError(cause); ok {
		failure.ErrorCode = ptr.To(int32(answer.Code()))
	}
	return client.IgnoreNotFound(retry.RetryOnConflict(retry.DefaultRetry, func() error {
		a := &volumeAttachment{}
		if err := r.live.Get(ctx, client.ObjectKeyFromObject(seen), a); err != nil || a.UID != seen.UID {
			return err
		}
		_, err := write.Status(ctx, r.cache, a, func(next *volumeAttachment) {
			if seen.DeletionTimestamp != nil {
				next.Status.DetachError = failure
			} else {
				next.Status.AttachError = failure
			}
		})
		return err
	}))
}
