package snapshot

import (
	"time"

	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
)

// DecideGroupContent is DecideContent for a group.
func DecideGroupContent(content *GroupContent) (ContentStep, string) {
	return contentFacts{
		fromVolume: len(content.Spec.Source.VolumeHandles) > 0,
		imported:   content.Spec.Source.GroupSnapshotHandles != nil,
		bound:      content.Spec.VolumeGroupSnapshotRef.UID != "",
		creating:   metav1.HasAnnotation(content.ObjectMeta, GroupBeingCreatedAnnotation),
		taken:      GroupHandle(content) != "",
		ready:      ptr.Deref(groupContentStatus(content).ReadyToUse, false),
		deleted:    content.DeletionTimestamp != nil,
		released:   metav1.HasAnnotation(content.ObjectMeta, GroupBeingDeletedAnnotation),
		protected:  !lacks(content, GroupContentFinalizer),
		policy:     content.Spec.DeletionPolicy,
	}.decide()
}

// MarkGroupBound is MarkBound for a group.
func MarkGroupBound(content *GroupContent, group *Group) {
	content.Spec.VolumeGroupSnapshotRef.UID = group.UID
	if content.Spec.VolumeGroupSnapshotClassName == nil {
		content.Spec.VolumeGroupSnapshotClassName = group.Spec.VolumeGroupSnapshotClassName
	}
	delete(content.Annotations, GroupBeingDeletedAnnotation)
	if lacks(content, GroupContentFinalizer) {
		content.Finalizers = append(content.Finalizers, GroupContentFinalizer)
	}
}

// MarkGroupFailed shows message as the group's error.
func MarkGroupFailed(group *Group, message string, now time.Time) {
	status := groupStatus(group)
	status.ReadyToUse, status.Error = new(false), failure(status.Error, message, now)
	group.Status = &status
}

// MarkGroupTaken writes the driver's account of a group and of its members to the content's status.
func MarkGroupTaken(content *GroupContent, taken Taken, members []groupv1.VolumeSnapshotInfo) {
	status := groupContentStatus(content)
	status.VolumeGroupSnapshotHandle, status.ReadyToUse, status.Error = &taken.Handle, &taken.Ready, nil
	if status.CreationTime == nil {
		status.CreationTime = new(metav1.NewTime(taken.Time))
	}
	if len(members) > 0 {
		status.VolumeSnapshotInfoList = members
	}
	content.Status = &status
}

// MarkGroupContentFailed shows message as the content's error.
func MarkGroupContentFailed(content *GroupContent, message string, now time.Time) {
	status := groupContentStatus(content)
	status.ReadyToUse, status.Error = new(false), failure(status.Error, message, now)
	content.Status = &status
}
