// Package snapshot decides the life of a VolumeSnapshot (Decide, the common
// controller's half) and of its VolumeSnapshotContent (DecideContent, the half
// that calls a driver). The halves speak through the finalizers, annotations and
// names of the stock components, so either can work with its stock counterpart.
// DecideGroup and DecideGroupContent do the same for a VolumeGroupSnapshot.
package snapshot

import (
	"slices"
	"strings"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/rules/provisioning"
	"github.com/stowage/stowage/internal/rules/stock"
)

const (
	prefix = "snapshot.storage.kubernetes.io/"

	// SourceFinalizer keeps a snapshot while a claim is restored from it.
	SourceFinalizer = prefix + "volumesnapshot-as-source-protection"
	// BoundFinalizer keeps a snapshot until its content is deleted.
	BoundFinalizer = prefix + "volumesnapshot-bound-protection"
	// ContentFinalizer keeps a content until the driver has deleted its data.
	ContentFinalizer = prefix + "volumesnapshotcontent-bound-protection"
	// MemberFinalizer keeps a snapshot for as long as its group.
	MemberFinalizer = prefix + "volumesnapshot-in-group-protection"
	// ClaimFinalizer keeps a claim while a snapshot is taken of it.
	ClaimFinalizer = prefix + "pvc-as-source-protection"

	// DefaultClassAnnotation marks the class for a driver's snapshots that name none.
	DefaultClassAnnotation = prefix + "is-default-class"
	// BeingCreatedAnnotation is on a content while a call to take it has no answer.
	BeingCreatedAnnotation = prefix + "volumesnapshot-being-created"
	// BeingDeletedAnnotation is on a content once its snapshot has let go.
	BeingDeletedAnnotation = provisioning.SnapshotBeingDeletedAnnotation
	// NodeLabel on a content names the node that serves it, as NodeLabelValue spells it.
	NodeLabel = locality.ContentLabel

	contentPrefix = "snapcontent-"
	memberPrefix  = "snapshot-"

	secretNameAnnotation      = prefix + "deletion-secret-name"
	secretNamespaceAnnotation = prefix + "deletion-secret-namespace"
	groupHandleAnnotation     = "groupsnapshot.storage.k8s.io/volumeGroupSnapshotHandle"
)

// ContentName returns the name of the content that a snapshot has, or will have.
func ContentName(snapshot *snapshotv1.VolumeSnapshot) string {
	if name := snapshot.Spec.Source.VolumeSnapshotContentName; name != nil {
		return *name
	}
	if name := boundName(snapshot); name != "" {
		return name
	}
	if groupOwner(snapshot) != nil {
		return contentPrefix + strings.TrimPrefix(snapshot.Name, memberPrefix)
	}
	return contentPrefix + string(snapshot.UID)
}

// Naming makes the names by which a driver knows snapshots, which make a repeated call harmless.
// The zero value gives the stock sidecar's.
type Naming stock.Names

// Snapshot returns the name of a content's snapshot.
func (n Naming) Snapshot(content *snapshotv1.VolumeSnapshotContent) string {
	return n.name("snapshot", content.Spec.VolumeSnapshotRef.UID)
}

// Group returns the name of a content's group snapshot.
func (n Naming) Group(content *GroupContent) string {
	return n.name("groupsnapshot", content.Spec.VolumeGroupSnapshotRef.UID)
}

func (n Naming) name(usualPrefix string, uid types.UID) string {
	return stock.Names(n).Of(usualPrefix, uid)
}

// NodeLabelValue returns a node's name, or a digest of one that is too long for a label.
func NodeLabelValue(node string) string { return locality.LabelValue(node) }

// Ready reports whether a claim can be restored from the snapshot.
func Ready(snapshot *snapshotv1.VolumeSnapshot) bool {
	return snapshot.Status != nil && ptr.Deref(snapshot.Status.ReadyToUse, false)
}

// RestoresFrom returns the snapshot that a claim is still waiting to be filled from.
func RestoresFrom(claim *corev1.PersistentVolumeClaim) (types.NamespacedName, bool) {
	source, err := provisioning.SourceOf(claim)
	if err != nil || source.Kind != provisioning.FromSnapshot || claim.Status.Phase != corev1.ClaimPending {
		return types.NamespacedName{}, false
	}
	return types.NamespacedName{Namespace: source.Namespace, Name: source.Name}, true
}

// HoldsClaim reports whether the snapshot still needs the claim of that name in its namespace.
func HoldsClaim(snapshot *snapshotv1.VolumeSnapshot, claim string) bool {
	return ptr.Deref(snapshot.Spec.Source.PersistentVolumeClaimName, "") == claim && !Ready(snapshot) &&
		(snapshot.DeletionTimestamp == nil || protected(snapshot))
}

// finalizersFor returns those that a snapshot needs under a deletion policy.
func finalizersFor(policy snapshotv1.DeletionPolicy) []string {
	if policy == snapshotv1.VolumeSnapshotContentDelete {
		return []string{SourceFinalizer, BoundFinalizer}
	}
	return []string{SourceFinalizer}
}

func protected(snapshot *snapshotv1.VolumeSnapshot) bool {
	return slices.Contains(snapshot.Finalizers, SourceFinalizer) || slices.Contains(snapshot.Finalizers, BoundFinalizer)
}

func boundName(snapshot *snapshotv1.VolumeSnapshot) string {
	if snapshot.Status == nil {
		return ""
	}
	return ptr.Deref(snapshot.Status.BoundVolumeSnapshotContentName, "")
}
