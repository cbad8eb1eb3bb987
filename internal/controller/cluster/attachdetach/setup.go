package attachdetach

import (
	"context"
	"log/slog"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/utils/keymutex"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/stowage/stowage/internal/controller/kit/events"
	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/rules/attachment"
	"github.com/stowage/stowage/internal/rules/migration"
)

// Options configures Setup.
type Options struct {
	// DisableForceDetach keeps a disk on a node that is down until the node is tainted out of service.
	DisableForceDetach bool
	Migration          migration.Plugins
}

type (
	disk  = attachment.Disk
	queue = workqueue.TypedRateLimitingInterface[disk]
)

var (
	nodesByDisk = index.New("attached-disk", &corev1.Node{}, func(node *corev1.Node) (names []string) {
		for _, attached := range node.Status.VolumesAttached {
			names = append(names, string(attached.Name))
		}
		return names
	})
	podsByInlineDisk = index.New("inline-disk", &corev1.Pod{}, func(pod *corev1.Pod) (names []string) {
		for i := range pod.Spec.Volumes {
			if disk, _, ok := attachment.InlineDisk(&pod.Spec.Volumes[i], pod.Namespace, migration.Plugins{}); ok {
				names = append(names, disk.String())
			}
		}
		return names
	})
	podsByNode = index.New("node-with-volumes", &corev1.Pod{}, func(pod *corev1.Pod) []string {
		if pod.Spec.NodeName == "" || len(pod.Spec.Volumes) == 0 {
			return nil
		}
		return []string{pod.Spec.NodeName}
	})
	attachmentsByInlineDisk = index.New("inline-disk", &storagev1.VolumeAttachment{}, func(a *storagev1.VolumeAttachment) []string {
		if spec := a.Spec.Source.InlineVolumeSpec; spec != nil && spec.CSI != nil {
			return []string{disk{Driver: spec.CSI.Driver, Handle: spec.CSI.VolumeHandle}.String()}
		}
		return nil
	})
)

// Setup adds the attach/detach controller to the manager.
func Setup(ctx context.Context, mgr manager.Manager, opts Options) error {
	if err := index.Add(ctx, mgr, index.PodsByClaim, index.VolumesByDisk, index.AttachmentsByVolume, index.AttachmentsByNode,
		nodesByDisk, podsByInlineDisk, podsByNode, attachmentsByInlineDisk); err != nil {
		return err
	}
	r := &reconciler{
		Options: opts, cache: mgr.GetClient(), live: mgr.GetAPIReader(),
		events: events.Recorder(mgr, "attachdetach-controller"), nodes: keymutex.NewHashed(256),
	}
	disks := handler.TypedEnqueueRequestsFromMapFunc(r.disksOf)
	return builder.TypedControllerManagedBy[disk](mgr).Named("attach-detach").
		WithOptions(controller.TypedOptions[disk]{
			MaxConcurrentReconciles: 32,
			RateLimiter:             workqueue.NewTypedItemExponentialFailureRateLimiter[disk](100*time.Millisecond, time.Minute),
		}).
		Watches(&corev1.Pod{}, disks).
		Watches(&corev1.PersistentVolumeClaim{}, disks).
		Watches(&corev1.PersistentVolume{}, disks).
		Watches(&storagev1.VolumeAttachment{}, disks).
		Watches(&storagev1.CSIDriver{}, disks).
		Watches(&corev1.Node{}, r.nodeChanges()).
		WatchesRawSource(source.TypedFunc[disk](r.catchUp)).
		Complete(r)
}

// catchUp holds back the workers until the cache has every attachment that the last leader made.
func (r *reconciler) catchUp(ctx context.Context, _ queue) error {
	return wait.PollUntilContextCancel(ctx, time.Second, true, func(ctx context.Context) (bool, error) {
		var current storagev1.VolumeAttachmentList
		if err := r.live.List(ctx, &current); err != nil {
			slog.Warn("cannot list volume attachments", "error", err)
			return false, nil
		}
		for i := range current.Items {
			var cached storagev1.VolumeAttachment
			a := &current.Items[i]
			err := r.cache.Get(ctx, client.ObjectKeyFromObject(a), &cached, client.UnsafeDisableDeepCopy)
			if err != nil || cached.UID != a.UID {
				return false, nil
			}
		}
		return true, nil
	})
}
