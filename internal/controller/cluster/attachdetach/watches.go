package attachdetach

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"

	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/rules/attachment"
	"github.com/stowage/stowage/internal/rules/protection"
)

// disksOf returns the disks that an object bears on. One that the cache cannot yet lead to is
// brought here by the arrival of the missing link.
func (r *reconciler) disksOf(ctx context.Context, object client.Object) (disks []disk) {
	through := func(link client.Object, namespace, name string) {
		if r.cache.Get(ctx, client.ObjectKey{Namespace: namespace, Name: name}, link, client.UnsafeDisableDeepCopy) == nil {
			disks = append(disks, r.disksOf(ctx, link)...)
		}
	}
	switch o := object.(type) {
	case *corev1.PersistentVolume:
		if disk, ok := attachment.DiskOf(o, r.Migration); ok {
			disks = append(disks, disk)
		}
	case *corev1.PersistentVolumeClaim:
		if o.Status.Phase == corev1.ClaimBound {
			through(&corev1.PersistentVolume{}, "", o.Spec.VolumeName)
		}
	case *corev1.Pod:
		if o.Spec.NodeName == "" {
			return nil
		}
		for _, claim := range protection.ClaimsOf(o) {
			through(&corev1.PersistentVolumeClaim{}, o.Namespace, claim)
		}
		for i := range o.Spec.Volumes {
			if disk, _, ok := attachment.InlineDisk(&o.Spec.Volumes[i], o.Namespace, r.Migration); ok {
				disks = append(disks, disk)
			}
		}
	case *storagev1.VolumeAttachment:
		if name, spec := o.Spec.Source.PersistentVolumeName, o.Spec.Source.InlineVolumeSpec; name != nil {
			through(&corev1.PersistentVolume{}, "", *name)
		} else if spec != nil && spec.CSI != nil {
			disks = append(disks, disk{Driver: spec.CSI.Driver, Handle: spec.CSI.VolumeHandle})
		}
	case *storagev1.CSIDriver:
		var volumes corev1.PersistentVolumeList
		_ = r.cache.List(ctx, &volumes, client.UnsafeDisableDeepCopy)
		for i := range volumes.Items {
			if disk, ok := attachment.DiskOf(&volumes.Items[i], r.Migration); ok && disk.Driver == o.Name {
				disks = append(disks, disk)
			}
		}
	}
	return disks
}

// nodeChanges wakes no disk for a heartbeat, and for a change in a node's lists only those that
// came or went.
func (r *reconciler) nodeChanges() handler.TypedFuncs[client.Object, disk] {
	wake := func(q queue, names sets.Set[corev1.UniqueVolumeName]) {
		for name := range names {
			if disk, ok := attachment.ParseDisk(name); ok {
				q.Add(disk)
			}
		}
	}
	wakeAll := func(ctx context.Context, q queue, object client.Object) {
		wake(q, attachedTo(object.(*corev1.Node)))
		var pods corev1.PodList
		var attachments storagev1.VolumeAttachmentList
		var disks []disk
		// A list from the cache fails only once the controller is stopping.
		_ = r.cache.List(ctx, &pods, podsByNode.Is(object.GetName()), client.UnsafeDisableDeepCopy)
		_ = r.cache.List(ctx, &attachments, index.AttachmentsByNode.Is(object.GetName()), client.UnsafeDisableDeepCopy)
		for i := range pods.Items {
			disks = append(disks, r.disksOf(ctx, &pods.Items[i])...)
		}
		for i := range attachments.Items {
			disks = append(disks, r.disksOf(ctx, &attachments.Items[i])...)
		}
		for _, disk := range disks {
			q.Add(disk)
		}
	}
	return handler.TypedFuncs[client.Object, disk]{
		CreateFunc: func(ctx context.Context, e event.CreateEvent, q queue) { wakeAll(ctx, q, e.Object) },
		DeleteFunc: func(ctx context.Context, e event.DeleteEvent, q queue) { wakeAll(ctx, q, e.Object) },
		UpdateFunc: func(ctx context.Context, e event.UpdateEvent, q queue) {
			before, after := e.ObjectOld.(*corev1.Node), e.ObjectNew.(*corev1.Node)
			wake(q, attachedTo(before).SymmetricDifference(attachedTo(after)))
			wake(q, sets.New(before.Status.VolumesInUse...).SymmetricDifference(sets.New(after.Status.VolumesInUse...)))
			if attachment.Managed(before) != attachment.Managed(after) || attachment.Healthy(before) != attachment.Healthy(after) ||
				attachment.OutOfService(before) != attachment.OutOfService(after) {
				wakeAll(ctx, q, after)
			}
		},
	}
}

func attachedTo(node *corev1.Node) sets.Set[corev1.UniqueVolumeName] {
	names := sets.New[corev1.UniqueVolumeName]()
	for _, attached := range node.Status.VolumesAttached {
		names.Insert(attached.Name)
	}
	return names
}
