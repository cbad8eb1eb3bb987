package local

import (
	"context"
	"strings"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/rules/attachment"
	"github.com/stowage/stowage/internal/rules/restore"
	"github.com/stowage/stowage/internal/rules/snapshot"
)

// filledClaims finds the claims that a copy may be made for, by UID.
var filledClaims = index.New("filled", &corev1.PersistentVolumeClaim{}, func(claim *corev1.PersistentVolumeClaim) []string {
	if claim.Spec.DataSource == nil && claim.Spec.DataSourceRef == nil {
		return nil
	}
	return []string{string(claim.UID)}
})

// ownerOf returns the claim or VolumeSnapshot that a copy is for, or nil, and whether its deletion has made the copy useless.
// A rollback has no owner here: its VolumeRestore reports and abandons it.
func (b *beside) ownerOf(ctx context.Context, job string) (_ *corev1.ObjectReference, unwanted bool, _ error) {
	if uid, ok := strings.CutPrefix(job, "pvc-"); ok {
		// The provisioner orders from this same cache, so a claim that it lacks has gone.
		var claims corev1.PersistentVolumeClaimList
		if err := b.cache.List(ctx, &claims, filledClaims.Is(uid)); err != nil || len(claims.Items) == 0 {
			return nil, err == nil, err
		}
		claim := &claims.Items[0]
		return claimReference(claim.Namespace, claim.Name, claim.UID), claim.DeletionTimestamp != nil, nil
	}
	uid, ok := strings.CutPrefix(job, "snapshot-")
	if !ok {
		return nil, false, nil
	}
	name := snapshot.ContentName(&snapshotv1.VolumeSnapshot{ObjectMeta: metav1.ObjectMeta{UID: types.UID(uid)}})
	content, err := read.Global[snapshotv1.VolumeSnapshotContent](ctx, b.cache, name)
	if meta.IsNoMatchError(err) {
		return nil, false, nil
	} else if content == nil {
		return nil, false, err
	}
	ref := content.Spec.VolumeSnapshotRef
	owner := &corev1.ObjectReference{
		APIVersion: snapshotv1.SchemeGroupVersion.String(), Kind: "VolumeSnapshot", Namespace: ref.Namespace, Name: ref.Name, UID: ref.UID,
	}
	// A snapshot that a claim waits for, or whose content is retained, is still wanted after its deletion.
	return owner, content.DeletionTimestamp != nil && metav1.HasAnnotation(content.ObjectMeta, snapshot.BeingDeletedAnnotation) &&
		content.Spec.DeletionPolicy == snapshotv1.VolumeSnapshotContentDelete, nil
}

// claimOf goes by the volume, since the name that the driver was told may belong to another claim by now.
func (b *beside) claimOf(ctx context.Context, handle string) (*corev1.ObjectReference, error) {
	var volumes corev1.PersistentVolumeList
	disk := index.VolumesByDisk.Is(attachment.Disk{Driver: api.Driver, Handle: handle}.String())
	err := b.cache.List(ctx, &volumes, disk, client.UnsafeDisableDeepCopy)
	for i := range volumes.Items {
		volume := &volumes.Items[i]
		node, ref := restore.NodeOf(volume), volume.Spec.ClaimRef
		if ref != nil && ref.UID != "" && volume.Status.Phase != corev1.VolumeReleased && (node == "" || node == b.node) {
			return claimReference(ref.Namespace, ref.Name, ref.UID), nil
		}
	}
	return nil, err
}

func claimReference(namespace, name string, uid types.UID) *corev1.ObjectReference {
	return &corev1.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: namespace, Name: name, UID: uid}
}
