package snapshot

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
)

// The kinds of the group snapshot API.
type (
	Group        = groupv1.VolumeGroupSnapshot
	GroupContent = groupv1.VolumeGroupSnapshotContent
	GroupClass   = groupv1.VolumeGroupSnapshotClass
)

// The finalizers and annotations of groups, which mean what those of snapshots do.
const (
	groupPrefix = "groupsnapshot.storage.kubernetes.io/"

	GroupFinalizer              = groupPrefix + "volumegroupsnapshot-bound-protection"
	GroupContentFinalizer       = groupPrefix + "volumegroupsnapshotcontent-bound-protection"
	DefaultGroupClassAnnotation = groupPrefix + "is-default-class"
	GroupBeingCreatedAnnotation = groupPrefix + "volumegroupsnapshot-being-created"
	GroupBeingDeletedAnnotation = groupPrefix + "volumegroupsnapshot-being-deleted"

	groupSecretNameAnnotation      = groupPrefix + "deletion-secret-name"
	groupSecretNamespaceAnnotation = groupPrefix + "deletion-secret-namespace"

	groupKind = "VolumeGroupSnapshot"
)

// GroupContentName returns the name of the content that a group has, or will have.
func GroupContentName(group *Group) string {
	if name := group.Spec.Source.VolumeGroupSnapshotContentName; name != nil {
		return *name
	}
	return ptr.Deref(groupStatus(group).BoundVolumeGroupSnapshotContentName, "groupsnapcontent-"+string(group.UID))
}

// GroupReady reports whether claims can be restored from all of a group's members.
func GroupReady(group *Group) bool { return ptr.Deref(groupStatus(group).ReadyToUse, false) }

// GroupHandle returns the ID that the driver has confirmed for the content's group, or "".
func GroupHandle(content *GroupContent) string {
	return ptr.Deref(groupContentStatus(content).VolumeGroupSnapshotHandle, "")
}

// MemberHandles returns the driver's IDs of a group's snapshots.
func MemberHandles(content *GroupContent) (handles []string) {
	if imported := content.Spec.Source.GroupSnapshotHandles; imported != nil {
		return imported.VolumeSnapshotHandles
	}
	for _, info := range groupContentStatus(content).VolumeSnapshotInfoList {
		handles = append(handles, info.SnapshotHandle)
	}
	return handles
}

// MemberContentNames returns the names of the contents that are made for a group's volumes.
func MemberContentNames(content *GroupContent) (names []string) {
	for _, volume := range content.Spec.Source.VolumeHandles {
		names = append(names, contentPrefix+memberDigest(content, volume))
	}
	return names
}

func memberDigest(content *GroupContent, volumeHandle string) string {
	return fmt.Sprintf("%x", sha256.Sum256([]byte(string(content.Spec.VolumeGroupSnapshotRef.UID)+volumeHandle)))
}

// GroupOf returns the name of the group that a snapshot is a member of, or "".
func GroupOf(snapshot *snapshotv1.VolumeSnapshot) string {
	if owner := groupOwner(snapshot); owner != nil {
		return owner.Name
	}
	return ptr.Deref(ptr.Deref(snapshot.Status, snapshotv1.VolumeSnapshotStatus{}).VolumeGroupSnapshotName, "")
}

func groupOwner(snapshot *snapshotv1.VolumeSnapshot) *metav1.OwnerReference {
	i := slices.IndexFunc(snapshot.OwnerReferences, func(owner metav1.OwnerReference) bool {
		return owner.Kind == groupKind && strings.HasPrefix(owner.APIVersion, groupv1.GroupName+"/")
	})
	if i < 0 {
		return nil
	}
	return &snapshot.OwnerReferences[i]
}

func groupStatus(group *Group) groupv1.VolumeGroupSnapshotStatus {
	return ptr.Deref(group.Status, groupv1.VolumeGroupSnapshotStatus{})
}

func groupContentStatus(content *GroupContent) groupv1.VolumeGroupSnapshotContentStatus {
	return ptr.Deref(content.Status, groupv1.VolumeGroupSnapshotContentStatus{})
}
