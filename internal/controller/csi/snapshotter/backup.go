package snapshotter

import (
	"context"
	"encoding/json"
	"hash/crc32"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/rules/locality"
	rules "github.com/stowage/stowage/internal/rules/snapshot"
)

const (
	// takersLead is how long the node that took a backup has to delete it, before the others step in.
	takersLead = 5 * time.Second
	// turnSpread keeps the nodes from all calling the repository at once. It does no harm if several do.
	turnSpread = 5 * time.Second
)

// anyNodeServes is true of a backup that was taken elsewhere or is being deleted. The node that took it may be gone.
func anyNodeServes(c *content) bool {
	return locality.IsBackup(c) && (c.Spec.Source.SnapshotHandle != nil || c.DeletionTimestamp != nil)
}

// untilTurn is how long this node leaves a content to others.
func (r *reconciler) untilTurn(c *content) time.Duration {
	if r.Home.HasContent(c) {
		return 0
	}
	turn := c.CreationTimestamp.Time
	if c.DeletionTimestamp != nil {
		turn = c.DeletionTimestamp.Time
	}
	if c.Labels[rules.NodeLabel] != "" {
		turn = turn.Add(takersLead)
	}
	place := time.Duration(crc32.ChecksumIEEE([]byte(r.Home.Name+c.Name))) * time.Millisecond
	return time.Until(turn.Add(place % turnSpread))
}

// describeClaim adds to a backup's parameters what it takes to make its claim again. A claim that is gone adds nothing.
func (r *reconciler) describeClaim(ctx context.Context, c *content, parameters map[string]string) error {
	if _, isBackup := parameters[control.RepositoryParameter]; !isBackup || r.Driver.Name != locality.LocalDriver {
		return nil
	}
	ref := c.Spec.VolumeSnapshotRef
	snapshot, err := read.Namespaced[snapshotv1.VolumeSnapshot](ctx, r.live, ref.Namespace, ref.Name)
	if snapshot == nil || snapshot.UID != ref.UID || snapshot.Spec.Source.PersistentVolumeClaimName == nil {
		return err
	}
	claim, err := read.Namespaced[corev1.PersistentVolumeClaim](ctx, r.live, ref.Namespace, *snapshot.Spec.Source.PersistentVolumeClaimName)
	if claim == nil {
		return err
	}
	spec := control.ClaimSpec{Labels: claim.Labels, Class: storagehelpers.GetPersistentVolumeClaimClass(claim)}
	for _, mode := range claim.Spec.AccessModes {
		spec.AccessModes = append(spec.AccessModes, string(mode))
	}
	encoded, err := json.Marshal(spec)
	parameters[control.ClaimParameter] = string(encoded)
	return err
}
