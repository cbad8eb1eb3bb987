package snapshot

import (
	"fmt"
	"slices"

	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/rules/amount"
)

// A group takes a snapshot's steps, and these for its GroupPlan.Members.
const (
	CreateMemberContents Step = "CreateMemberContents"
	ReportMembers        Step = "ReportMembers" // apply MarkMemberTaken to each content
	CreateMembers        Step = "CreateMembers"
	AdoptMembers         Step = "AdoptMembers"   // apply MarkMember to each snapshot
	WaitForMembers       Step = "WaitForMembers" // their own rules have the next move
	DeleteMembers        Step = "DeleteMembers"  // remove MemberFinalizer from each snapshot, and delete it
	DeleteMemberContents Step = "DeleteMemberContents"
)

// GroupPlan is a Plan for a group.
type GroupPlan struct {
	Step    Step
	Reason  string
	Cause   Cause
	Class   string
	Content *GroupContent
	Status  *groupv1.VolumeGroupSnapshotStatus
	Members []Member
}

// GroupObserved is a group and the objects around it; nil is one that does not exist.
type GroupObserved struct {
	Name string
	// APIVersion is the one in which the cluster serves groups.
	APIVersion string
	Group      *Group
	// Content is the one that GroupContentName names.
	Content *GroupContent
	// Classes and Sources, the claims that the group selects, are needed until it has a content.
	Classes []GroupClass
	Sources []Source
	// Volumes are those of the content, by handle.
	Volumes map[string]*corev1.PersistentVolume
	// Snapshots are those of the namespace, and Contents has those that WantedContents names.
	Snapshots []*snapshotv1.VolumeSnapshot
	Contents  map[string]*snapshotv1.VolumeSnapshotContent
	// Restoring names the claims that are being restored from the snapshots that Owned returns.
	Restoring []string
}

// DecideGroup returns the common controller's next step for a group.
func DecideGroup(o GroupObserved) GroupPlan {
	group := o.Group
	switch strays := o.strays(); {
	case len(strays) > 0:
		return GroupPlan{Step: DeleteMembers, Members: strays, Reason: "these snapshots are deleted, and their group is gone"}
	case group == nil:
		return GroupPlan{Step: None, Reason: "the group is gone"}
	case group.DeletionTimestamp != nil:
		return decideDeletedGroup(o)
	case o.Content != nil:
		return decideGroupWithContent(o)
	case group.Spec.Source.Selector == nil, groupStatus(group).BoundVolumeGroupSnapshotContentName != nil:
		return failGroup(ContentMissing, "VolumeGroupSnapshotContent %s does not exist", GroupContentName(group))
	}
	return decideNewGroup(o)
}

func decideGroupWithContent(o GroupObserved) GroupPlan {
	group, content := o.Group, o.Content
	ref := content.Spec.VolumeGroupSnapshotRef
	imported := group.Spec.Source.VolumeGroupSnapshotContentName != nil
	switch {
	case ref.Namespace != group.Namespace || ref.Name != group.Name || ref.UID != "" && ref.UID != group.UID:
		return failGroup(ContentMisbound, "VolumeGroupSnapshotContent %s belongs to another group", content.Name)
	case imported && content.Spec.Source.GroupSnapshotHandles == nil:
		return failGroup(ContentMismatch,
			"VolumeGroupSnapshotContent %s has no source.groupSnapshotHandles, so a group cannot name it as its source", content.Name)
	case !imported && len(content.Spec.Source.VolumeHandles) == 0:
		return failGroup(ContentMismatch, "VolumeGroupSnapshotContent %s was not taken from volumes", content.Name)
	case ref.UID == "" && content.DeletionTimestamp != nil:
		return failGroup(ContentMissing, "VolumeGroupSnapshotContent %s is being deleted", content.Name)
	case lacks(group, GroupFinalizer):
		return GroupPlan{Step: Protect, Reason: "the group must outlast its content"}
	case ref.UID == "", content.DeletionTimestamp == nil && lacks(content, GroupContentFinalizer):
		return GroupPlan{Step: BindContent, Reason: "the content and the group name each other"}
	}
	members := decideMembers(o)
	if members.Step != None && members.Step != WaitForMembers {
		return members
	}
	from := groupContentStatus(content)
	cut := ptr.Deref(from.ReadyToUse, false)
	status := &groupv1.VolumeGroupSnapshotStatus{
		BoundVolumeGroupSnapshotContentName: &content.Name, CreationTime: from.CreationTime, Error: from.Error,
		ReadyToUse: new(cut && members.Step == None),
	}
	switch {
	case !amount.Semantic.DeepEqual(group.Status, status):
		return GroupPlan{Step: Report, Status: status.DeepCopy(), Reason: "the content has news"}
	case from.Error != nil:
		return waitForDriver(content, "failed")
	case !cut:
		return waitForDriver(content, "has not reported the group ready")
	case members.Step == WaitForMembers:
		return members
	}
	return GroupPlan{Step: None, Reason: "the group is ready"}
}

// decideDeletedGroup lets go of the members before the data, so that their own rules keep it for any restore.
func decideDeletedGroup(o GroupObserved) GroupPlan {
	group, content, owned := o.Group, o.Content, o.Owned()
	standing := where(owned, func(m Member) bool { return m.Snapshot.DeletionTimestamp == nil || !lacks(m.Snapshot, MemberFinalizer) })
	lingering := where(owned, func(m Member) bool { return protected(m.Snapshot) })
	switch {
	case lacks(group, GroupFinalizer):
		return GroupPlan{Step: None, Reason: "the group has been let go"}
	case len(standing) > 0 && len(o.Restoring) > 0:
		return GroupPlan{Step: WaitForRestore, Reason: fmt.Sprintf("claim %s is being restored from the group", slices.Min(o.Restoring))}
	case len(standing) > 0:
		return GroupPlan{Step: DeleteMembers, Members: standing, Reason: "the group is deleted and nothing is restored from it"}
	case len(lingering) > 0:
		return GroupPlan{Step: WaitForMembers, Members: lingering, Reason: "snapshot " + lingering[0].Snapshot.Name + " has yet to go"}
	case content == nil || content.Spec.VolumeGroupSnapshotRef.UID != group.UID:
		return GroupPlan{Step: Release, Reason: "the group has no content"}
	}
	// These lost their snapshots before they were bound, or to somebody who removed the finalizers.
	left := where(o.members(), func(m Member) bool {
		return m.Snapshot == nil && m.Content != nil && m.Content.Spec.DeletionPolicy == snapshotv1.VolumeSnapshotContentDelete &&
			(m.Content.DeletionTimestamp == nil || !metav1.HasAnnotation(m.Content.ObjectMeta, BeingDeletedAnnotation))
	})
	switch {
	case len(left) > 0:
		return GroupPlan{Step: DeleteMemberContents, Members: left, Reason: "these contents have no snapshots"}
	case !metav1.HasAnnotation(content.ObjectMeta, GroupBeingDeletedAnnotation):
		return GroupPlan{Step: ReleaseContent, Reason: "the group is deleted and its members are gone"}
	case content.Spec.DeletionPolicy != snapshotv1.VolumeSnapshotContentDelete:
		return GroupPlan{Step: Release, Reason: "the content is retained"}
	case content.DeletionTimestamp == nil:
		return GroupPlan{Step: DeleteContent, Reason: "the deletion policy is Delete"}
	}
	return waitForDriver(content, "has not deleted the group's data")
}

func waitForDriver(content *GroupContent, what string) GroupPlan {
	reason := fmt.Sprintf("driver %s %s", content.Spec.Driver, what)
	if failure := groupContentStatus(content).Error; failure != nil {
		reason += ": " + ptr.Deref(failure.Message, "")
	}
	return GroupPlan{Step: WaitForDriver, Reason: reason}
}

func failGroup(cause Cause, format string, args ...any) GroupPlan {
	return GroupPlan{Step: Fail, Cause: cause, Reason: fmt.Sprintf(format, args...)}
}
