package snapshot

import (
	"slices"
	"time"

	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
)

// Member is one snapshot of a group. In a plan that creates them, its objects are the ones to create.
type Member struct {
	Snapshot *snapshotv1.VolumeSnapshot
	Content  *snapshotv1.VolumeSnapshotContent
	// info has a VolumeHandle unless the group is imported, and a SnapshotHandle once the driver has reported one.
	info groupv1.VolumeSnapshotInfo
}

func where(members []Member, holds func(Member) bool) []Member {
	return slices.DeleteFunc(slices.Clone(members), func(m Member) bool { return !holds(m) })
}

// WantedContents names the contents that may be of the group's members.
func (o GroupObserved) WantedContents() (names []string) {
	if o.Content == nil {
		return nil
	}
	if o.Content.Spec.Source.GroupSnapshotHandles == nil {
		return MemberContentNames(o.Content)
	}
	for _, snapshot := range o.Snapshots {
		if name := snapshot.Spec.Source.VolumeSnapshotContentName; name != nil {
			names = append(names, *name)
		}
	}
	return names
}

// Owned returns the snapshots that go with the group.
func (o GroupObserved) Owned() []Member { return o.named(true) }

// strays returns the deleted snapshots that wait for an earlier group of this name.
func (o GroupObserved) strays() []Member {
	return where(o.named(false), func(m Member) bool { return m.Snapshot.DeletionTimestamp != nil && !lacks(m.Snapshot, MemberFinalizer) })
}

func (o GroupObserved) named(owned bool) (members []Member) {
	for _, snapshot := range o.Snapshots {
		owner := groupOwner(snapshot)
		if GroupOf(snapshot) == o.Name && owned == (o.Group != nil && (owner == nil || owner.UID == o.Group.UID)) {
			members = append(members, Member{Snapshot: snapshot})
		}
	}
	return members
}

// members returns one for each volume of the content or, of an imported group, for each snapshot that is imported too.
func (o GroupObserved) members() (members []Member) {
	for _, volume := range o.Content.Spec.Source.VolumeHandles {
		digest := memberDigest(o.Content, volume)
		m := Member{Content: o.Contents[contentPrefix+digest], info: groupv1.VolumeSnapshotInfo{VolumeHandle: volume}}
		for _, snapshot := range o.Snapshots {
			if snapshot.Name == memberPrefix+digest {
				m.Snapshot = snapshot
			}
		}
		for _, info := range groupContentStatus(o.Content).VolumeSnapshotInfoList {
			if info.VolumeHandle == volume {
				m.info = info
			}
		}
		members = append(members, m)
	}
	imported := o.Content.Spec.Source.GroupSnapshotHandles
	if imported == nil {
		return members
	}
	for _, snapshot := range o.Snapshots {
		content := o.Contents[ContentName(snapshot)]
		if content != nil && content.Spec.Driver == o.Content.Spec.Driver && content.Spec.VolumeSnapshotRef.UID == snapshot.UID &&
			slices.Contains(imported.VolumeSnapshotHandles, Handle(content)) {
			members = append(members, Member{snapshot, content, groupv1.VolumeSnapshotInfo{SnapshotHandle: Handle(content)}})
		}
	}
	return members
}

// decideMembers gives a member its content, and that its status, before its snapshot, which thus has nothing to take.
func decideMembers(o GroupObserved) GroupPlan {
	if GroupHandle(o.Content) == "" {
		return GroupPlan{Step: WaitForMembers, Reason: "the driver has not named the group"}
	}
	all := o.members()
	// A member that is lost later is not made again, so that it can be removed by hand.
	forming := !GroupReady(o.Group) && o.Content.Spec.Source.GroupSnapshotHandles == nil
	unreported := where(all, func(m Member) bool { return m.info.SnapshotHandle == "" })
	noContent := where(all, func(m Member) bool { return m.Content == nil })
	noSnapshot := where(all, func(m Member) bool { return m.Snapshot == nil })
	behind := where(all, func(m Member) bool {
		if m.Content == nil || m.info.SnapshotHandle == "" {
			return false
		}
		status := contentStatus(m.Content)
		return status.VolumeGroupSnapshotHandle == nil || m.ready(o.Content) && !ptr.Deref(status.ReadyToUse, false)
	})
	loose := where(all, func(m Member) bool {
		return m.Snapshot != nil && m.Snapshot.DeletionTimestamp == nil &&
			(groupOwner(m.Snapshot) == nil || lacks(m.Snapshot, MemberFinalizer))
	})
	unready := where(all, func(m Member) bool {
		return m.Snapshot != nil && m.Snapshot.DeletionTimestamp == nil && !Ready(m.Snapshot)
	})

	switch {
	case forming && len(unreported) > 0 && ptr.Deref(groupContentStatus(o.Content).ReadyToUse, false):
		return failGroup(ContentMismatch, "driver %s has reported no snapshot of the volume %s",
			o.Content.Spec.Driver, unreported[0].info.VolumeHandle)
	case forming && len(unreported) > 0:
		return GroupPlan{Step: WaitForMembers, Reason: "the driver has not named every snapshot"}
	case forming && len(noContent) > 0:
		for i, m := range noContent {
			noContent[i].Content = newMemberContent(o, m.info.VolumeHandle)
		}
		return GroupPlan{Step: CreateMemberContents, Members: noContent, Reason: "the driver has cut the group"}
	case len(behind) > 0:
		return GroupPlan{Step: ReportMembers, Members: behind, Reason: "the group's content has news"}
	case forming && len(noSnapshot) > 0:
		for i, m := range noSnapshot {
			noSnapshot[i].Snapshot = newMember(o, m)
		}
		return GroupPlan{Step: CreateMembers, Members: noSnapshot, Reason: "the members have their contents"}
	case len(loose) > 0:
		return GroupPlan{Step: AdoptMembers, Members: loose, Reason: "these snapshots are of the group"}
	case forming && len(unready) > 0:
		return GroupPlan{Step: WaitForMembers, Members: unready, Reason: "snapshot " + unready[0].Snapshot.Name + " is not ready"}
	}
	return GroupPlan{Step: None}
}

// ready takes the group's word too, since the stock sidecar never updates its list of members.
func (m Member) ready(group *GroupContent) bool {
	return m.info.VolumeHandle != "" && (ptr.Deref(m.info.ReadyToUse, false) || ptr.Deref(groupContentStatus(group).ReadyToUse, false))
}

func newMemberContent(o GroupObserved, volumeHandle string) *snapshotv1.VolumeSnapshotContent {
	digest := memberDigest(o.Content, volumeHandle)
	content := &snapshotv1.VolumeSnapshotContent{
		ObjectMeta: metav1.ObjectMeta{
			Name: contentPrefix + digest, Finalizers: []string{ContentFinalizer},
			Annotations: map[string]string{groupHandleAnnotation: GroupHandle(o.Content)},
		},
		Spec: snapshotv1.VolumeSnapshotContentSpec{
			VolumeSnapshotRef: corev1.ObjectReference{
				APIVersion: snapshotv1.SchemeGroupVersion.String(), Kind: "VolumeSnapshot",
				Namespace: o.Group.Namespace, Name: memberPrefix + digest,
			},
			DeletionPolicy: o.Content.Spec.DeletionPolicy,
			Driver:         o.Content.Spec.Driver,
			Source:         snapshotv1.VolumeSnapshotContentSource{VolumeHandle: &volumeHandle},
		},
	}
	if volume := o.Volumes[volumeHandle]; volume != nil {
		content.Spec.SourceVolumeMode = volume.Spec.VolumeMode
	}
	if node := o.Content.Labels[NodeLabel]; node != "" {
		content.Labels = map[string]string{NodeLabel: node}
	}
	if secret := GroupSecret(o.Content); secret != nil {
		content.Annotations[secretNameAnnotation], content.Annotations[secretNamespaceAnnotation] = secret.Name, secret.Namespace
	}
	return content
}

// newMember names no claim if the volume has gone meanwhile.
func newMember(o GroupObserved, m Member) *snapshotv1.VolumeSnapshot {
	claim := ""
	if volume := o.Volumes[m.info.VolumeHandle]; volume != nil && volume.Spec.ClaimRef != nil {
		claim = volume.Spec.ClaimRef.Name
	}
	snapshot := &snapshotv1.VolumeSnapshot{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: o.Group.Namespace, Name: memberPrefix + memberDigest(o.Content, m.info.VolumeHandle),
			Finalizers: finalizersFor(m.Content.Spec.DeletionPolicy),
		},
		Spec: snapshotv1.VolumeSnapshotSpec{Source: snapshotv1.VolumeSnapshotSource{PersistentVolumeClaimName: &claim}},
	}
	MarkMember(snapshot, o)
	return snapshot
}

// MarkMember ties a snapshot to its group.
func MarkMember(snapshot *snapshotv1.VolumeSnapshot, o GroupObserved) {
	if groupOwner(snapshot) == nil {
		snapshot.OwnerReferences = append(snapshot.OwnerReferences,
			metav1.OwnerReference{APIVersion: o.APIVersion, Kind: groupKind, Name: o.Group.Name, UID: o.Group.UID})
	}
	if lacks(snapshot, MemberFinalizer) {
		snapshot.Finalizers = append(snapshot.Finalizers, MemberFinalizer)
	}
}

// MarkMemberTaken writes what the group's content says of a member to the status of that member's content.
func MarkMemberTaken(content *snapshotv1.VolumeSnapshotContent, m Member, group *GroupContent) {
	taken := Taken{
		Handle: m.info.SnapshotHandle, Group: GroupHandle(group), Bytes: ptr.Deref(m.info.RestoreSize, 0),
		Time:  ptr.Deref(groupContentStatus(group).CreationTime, group.CreationTimestamp).Time,
		Ready: m.ready(group) || ptr.Deref(contentStatus(content).ReadyToUse, false),
	}
	if at := m.info.CreationTime; at != nil {
		taken.Time = time.Unix(0, *at)
	}
	MarkTaken(content, taken)
}
