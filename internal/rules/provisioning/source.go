package provisioning

import (
	"fmt"
	"slices"
	"strconv"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/inspect"
)

// SourceKind says what a new volume is filled from.
type SourceKind string

// The kinds of source. An empty volume has the empty kind.
const (
	FromClaim     SourceKind = "PersistentVolumeClaim"
	FromSnapshot  SourceKind = "VolumeSnapshot"
	FromPopulator SourceKind = "Populator"
)

// Source is the object that a claim is filled from.
type Source struct {
	Kind      SourceKind `json:"kind"`
	Namespace string     `json:"namespace"`
	Name      string     `json:"name"`
}

// SourceOf returns a claim's data source, or the zero Source.
func SourceOf(claim *corev1.PersistentVolumeClaim) (Source, error) {
	var group, kind, name string
	switch local, ref := claim.Spec.DataSource, claim.Spec.DataSourceRef; {
	case local != nil:
		group, kind, name = ptr.Deref(local.APIGroup, ""), local.Kind, local.Name
	case ref == nil:
		return Source{}, nil
	case ptr.Deref(ref.Namespace, "") != "" && *ref.Namespace != claim.Namespace:
		return Source{}, fmt.Errorf("spec.dataSourceRef.namespace is %s: a source in another namespace is not supported", *ref.Namespace)
	default:
		group, kind, name = ptr.Deref(ref.APIGroup, ""), ref.Kind, ref.Name
	}
	switch {
	case group == "" && kind == string(FromClaim), group == snapshotv1.GroupName && kind == string(FromSnapshot):
		return Source{SourceKind(kind), claim.Namespace, name}, nil
	default:
		return Source{FromPopulator, claim.Namespace, kind + "." + group + "/" + name}, nil
	}
}

// NeedsSource reports whether a claim may yet be filled from the source, which must then stay.
func NeedsSource(claim *corev1.PersistentVolumeClaim, source Source) bool {
	own, err := SourceOf(claim)
	return err == nil && own == source && claim.Spec.VolumeName == "" && claim.DeletionTimestamp == nil
}

// CheckClone returns the handle of the disk to clone, or why the claim cannot be cloned from the
// source. The volume is the source's, in its CSI form, or nil if it has none.
func CheckClone(driver string, claim, source *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) (string, error) {
	switch {
	case source.DeletionTimestamp != nil && !slices.Contains(source.Finalizers, CloneFinalizer):
		return "", fmt.Errorf("the source claim %s is being deleted", source.Name)
	case source.Status.Phase != corev1.ClaimBound || volume == nil:
		return "", fmt.Errorf("the source claim %s is not bound", source.Name)
	case !inspect.Bound(source, volume) || volume.Status.Phase != corev1.VolumeBound:
		return "", fmt.Errorf("the volume of the source claim %s is not bound to it", source.Name)
	case volume.Spec.CSI == nil || volume.Spec.CSI.Driver != driver:
		return "", fmt.Errorf("the source claim %s does not belong to the driver %s", source.Name, driver)
	case inspect.VolumeMode(claim.Spec.VolumeMode) != inspect.VolumeMode(volume.Spec.VolumeMode):
		return "", fmt.Errorf("the claim's volumeMode is %s, but that of the source claim %s is %s",
			inspect.VolumeMode(claim.Spec.VolumeMode), source.Name, inspect.VolumeMode(volume.Spec.VolumeMode))
	case amount.Compare(*claim.Spec.Resources.Requests.Storage(), *source.Spec.Resources.Requests.Storage()) < 0:
		return "", fmt.Errorf("the claim requests %s, less than the %s of the source claim %s",
			claim.Spec.Resources.Requests.Storage(), source.Spec.Resources.Requests.Storage(), source.Name)
	}
	return volume.Spec.CSI.VolumeHandle, nil
}

// CheckRestore returns the handle of the snapshot to restore, or why the claim cannot be restored
// from it. The content is the snapshot's, or nil if it has none.
func CheckRestore(
	driver string, claim *corev1.PersistentVolumeClaim, snapshot *snapshotv1.VolumeSnapshot, content *snapshotv1.VolumeSnapshotContent,
) (string, error) {
	status := ptr.Deref(snapshot.Status, snapshotv1.VolumeSnapshotStatus{})
	switch {
	// A deleted snapshot waits for the claims that name it, so it serves them until its content goes.
	case content != nil && (content.DeletionTimestamp != nil || metav1.HasAnnotation(content.ObjectMeta, SnapshotBeingDeletedAnnotation)):
		return "", fmt.Errorf("the snapshot %s is being deleted", snapshot.Name)
	case content == nil || !ptr.Deref(status.ReadyToUse, false) || content.Status == nil || content.Status.SnapshotHandle == nil:
		return "", fmt.Errorf("the snapshot %s is not ready", snapshot.Name)
	case content.Spec.VolumeSnapshotRef.UID != snapshot.UID:
		return "", fmt.Errorf("the content of the snapshot %s is not bound to it", snapshot.Name)
	case content.Spec.Driver != driver:
		return "", fmt.Errorf("the snapshot %s belongs to the driver %s, not to %s", snapshot.Name, content.Spec.Driver, driver)
	case status.RestoreSize != nil && amount.Compare(*claim.Spec.Resources.Requests.Storage(), *status.RestoreSize) < 0:
		return "", fmt.Errorf("the claim requests %s, less than the %s that the snapshot %s needs",
			claim.Spec.Resources.Requests.Storage(), status.RestoreSize, snapshot.Name)
	// Mounting a block volume that a user wrote hands the kernel a filesystem of their making.
	case content.Spec.SourceVolumeMode != nil && *content.Spec.SourceVolumeMode != inspect.VolumeMode(claim.Spec.VolumeMode) &&
		!allowsModeChange(content):
		return "", fmt.Errorf("the snapshot %s is of a %s volume: to restore it as %s, "+
			"an administrator must annotate the VolumeSnapshotContent %s with %s=true",
			snapshot.Name, *content.Spec.SourceVolumeMode, inspect.VolumeMode(claim.Spec.VolumeMode), content.Name, annAllowModeChange)
	}
	return *content.Status.SnapshotHandle, nil
}

func allowsModeChange(content *snapshotv1.VolumeSnapshotContent) bool {
	allowed, err := strconv.ParseBool(content.Annotations[annAllowModeChange])
	return err == nil && allowed
}
