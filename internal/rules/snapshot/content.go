package snapshot

import (
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
)

// ContentStep is what to do next for a content.
type ContentStep string

// The steps for a content.
const (
	Rest    ContentStep = "Rest"
	Take    ContentStep = "Take"    // call CreateSnapshot, for the first time or again
	Inquire ContentStep = "Inquire" // ask after a snapshot that was taken elsewhere
	Settle  ContentStep = "Settle"  // remove BeingCreatedAnnotation
	Destroy ContentStep = "Destroy" // call DeleteSnapshot, then remove ContentFinalizer
	Forget  ContentStep = "Forget"  // remove ContentFinalizer
)

// DecideContent returns the next step of the half that calls the driver, and its reason.
func DecideContent(content *snapshotv1.VolumeSnapshotContent) (ContentStep, string) {
	return contentFacts{
		fromVolume: content.Spec.Source.VolumeHandle != nil,
		imported:   content.Spec.Source.SnapshotHandle != nil,
		member:     isMember(content),
		bound:      content.Spec.VolumeSnapshotRef.UID != "",
		creating:   metav1.HasAnnotation(content.ObjectMeta, BeingCreatedAnnotation),
		taken:      Handle(content) != "",
		ready:      ptr.Deref(contentStatus(content).ReadyToUse, false),
		deleted:    content.DeletionTimestamp != nil,
		released:   metav1.HasAnnotation(content.ObjectMeta, BeingDeletedAnnotation),
		protected:  !lacks(content, ContentFinalizer),
		policy:     content.Spec.DeletionPolicy,
	}.decide()
}

// contentFacts are what the step of a content, or of a group's, depends on.
type contentFacts struct {
	fromVolume, imported, member, bound bool
	creating, taken, ready              bool
	deleted, released, protected        bool
	policy                              snapshotv1.DeletionPolicy
}

func (c contentFacts) decide() (ContentStep, string) {
	unwanted := c.deleted && (!c.bound || c.released)
	switch {
	case c.deleted && !c.protected:
		return Rest, "the content has been let go"
	case c.member && unwanted:
		return Forget, "the content is deleted, and its data goes only with its group"
	case c.member && !c.imported:
		return Rest, "the snapshot is taken with its group"
	case c.creating && !c.taken && c.fromVolume && c.bound:
		return Take, "the last call has no answer, so the snapshot may exist"
	case unwanted && c.policy == snapshotv1.VolumeSnapshotContentDelete && c.taken:
		return Destroy, "the content is deleted and its policy is Delete"
	case unwanted:
		return Forget, "the content is deleted and has no data to delete"
	case c.creating && c.taken:
		return Settle, "the driver has answered"
	case c.ready:
		return Rest, "the snapshot is ready"
	case c.imported:
		return Inquire, "the snapshot is not known to be ready"
	case !c.bound || !c.fromVolume:
		return Rest, "the content is not bound to a snapshot"
	}
	return Take, "the snapshot is not ready"
}

// isMember reports whether a content's snapshot is part of a group.
func isMember(content *snapshotv1.VolumeSnapshotContent) bool {
	return contentStatus(content).VolumeGroupSnapshotHandle != nil || metav1.HasAnnotation(content.ObjectMeta, groupHandleAnnotation)
}

// Handle returns the ID that the driver has confirmed for the content's snapshot, or "".
func Handle(content *snapshotv1.VolumeSnapshotContent) string {
	return ptr.Deref(contentStatus(content).SnapshotHandle, "")
}
