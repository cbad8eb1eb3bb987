package snapshot

import (
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
)

// statusFrom returns the status of the snapshot that is bound to content.
func statusFrom(content *snapshotv1.VolumeSnapshotContent, snapshot *snapshotv1.VolumeSnapshot) *snapshotv1.VolumeSnapshotStatus {
	from := contentStatus(content)
	status := &snapshotv1.VolumeSnapshotStatus{
		BoundVolumeSnapshotContentName: new(content.Name),
		ReadyToUse:                     new(ptr.Deref(from.ReadyToUse, false)),
		Error:                          from.Error.DeepCopy(),
	}
	if from.CreationTime != nil {
		// The API keeps whole seconds; anything finer would never compare equal.
		status.CreationTime = new(metav1.NewTime(time.Unix(0, *from.CreationTime).Truncate(time.Second)))
	}
	if group := GroupOf(snapshot); group != "" {
		status.VolumeGroupSnapshotName = &group
	}
	if from.RestoreSize != nil {
		status.RestoreSize = resource.NewQuantity(*from.RestoreSize, resource.BinarySI)
	}
	return status
}

// MarkBound ties a content to the snapshot that it names.
func MarkBound(content *snapshotv1.VolumeSnapshotContent, snapshot *snapshotv1.VolumeSnapshot) {
	content.Spec.VolumeSnapshotRef.UID = snapshot.UID
	if content.Spec.VolumeSnapshotClassName == nil {
		content.Spec.VolumeSnapshotClassName = snapshot.Spec.VolumeSnapshotClassName
	}
	// A retained content keeps the annotation of its last snapshot, which would let it be deleted under this one.
	delete(content.Annotations, BeingDeletedAnnotation)
	if lacks(content, ContentFinalizer) {
		content.Finalizers = append(content.Finalizers, ContentFinalizer)
	}
}

// MarkFailed shows message as the snapshot's error.
func MarkFailed(snapshot *snapshotv1.VolumeSnapshot, message string, now time.Time) {
	status := ptr.Deref(snapshot.Status, snapshotv1.VolumeSnapshotStatus{})
	status.ReadyToUse = new(false)
	status.Error = failure(status.Error, message, now)
	snapshot.Status = &status
}

// Taken is a driver's account of a snapshot.
type Taken struct {
	Handle string
	Time   time.Time
	Bytes  int64 // zero if unknown
	Ready  bool
	// Group is the handle of the group that the snapshot is deleted with, if any.
	Group string
}

// MarkTaken writes the driver's account to the content's status.
func MarkTaken(content *snapshotv1.VolumeSnapshotContent, taken Taken) {
	status := contentStatus(content)
	status.SnapshotHandle, status.ReadyToUse, status.Error = &taken.Handle, &taken.Ready, nil
	if status.CreationTime == nil {
		status.CreationTime = new(taken.Time.UnixNano())
	}
	if taken.Group != "" {
		status.VolumeGroupSnapshotHandle = &taken.Group
	}
	if taken.Bytes > 0 {
		status.RestoreSize = &taken.Bytes
	}
	content.Status = &status
}

// MarkContentFailed shows message as the content's error.
func MarkContentFailed(content *snapshotv1.VolumeSnapshotContent, message string, now time.Time) {
	status := contentStatus(content)
	status.ReadyToUse = new(false)
	status.Error = failure(status.Error, message, now)
	content.Status = &status
}

// failure keeps an error that has not changed, so that a repeat writes nothing.
func failure(old *snapshotv1.VolumeSnapshotError, message string, now time.Time) *snapshotv1.VolumeSnapshotError {
	if old != nil && ptr.Deref(old.Message, "") == message {
		return old
	}
	return &snapshotv1.VolumeSnapshotError{Message: &message, Time: new(metav1.NewTime(now))}
}

func contentStatus(content *snapshotv1.VolumeSnapshotContent) snapshotv1.VolumeSnapshotContentStatus {
	return ptr.Deref(content.Status, snapshotv1.VolumeSnapshotContentStatus{})
}
