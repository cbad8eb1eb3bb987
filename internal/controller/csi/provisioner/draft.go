package provisioner

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/controller/csi/topology"
	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

// unfitSource is a copy that cannot be made yet. A change of the source wakes its claims, and sourceRecheck
// covers a change of the volume or content behind it.
type unfitSource struct{ error }

const sourceRecheck = 15 * time.Second

// draft gathers the order for a claim. It changes nothing.
func (r *claims) draft(
	ctx context.Context, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass,
) (*provisioning.Order, error) {
	translated, _, err := r.Migration.Class(class)
	if err != nil {
		return nil, err
	}
	// A migrated volume is recorded as the work of its in-tree plugin.
	translated.Provisioner = class.Provisioner
	order, err := provisioning.NewOrder(r.driver.Name, claim, translated, r.Settings)
	if err != nil {
		return nil, err
	}
	order.Placed = time.Now()
	if order.Segments, err = r.segments(ctx, claim, translated, order.SelectedNode); err != nil {
		return nil, err
	}
	if name := order.Volume.Spec.VolumeAttributesClassName; name != nil {
		if order.MutableParameters, err = r.attributes(ctx, *name); err != nil {
			return nil, err
		}
	}

	if order.Source, err = provisioning.SourceOf(claim); err != nil {
		return nil, err
	}
	var where provisioning.Whereabouts
	switch order.Source.Kind {
	case provisioning.FromClaim:
		order.SourceHandle, where, err = r.cloneSource(ctx, claim, order.Source)
	case provisioning.FromSnapshot:
		order.SourceHandle, where, err = r.restoreSource(ctx, claim, order.Source)
	}
	if err == nil && where == provisioning.Away {
		err = sourceAway{order.Source}
	}
	return order, err
}

func (r *claims) segments(
	ctx context.Context, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, selected string,
) (_ []provisioning.Segment, err error) {
	if !r.driver.HasTopology() {
		return nil, nil
	}
	placement := provisioning.Placement{ClaimName: claim.Name, Allowed: class.AllowedTopologies, Strict: r.StrictTopology}
	if r.Node != nil {
		placement.Selected, placement.Strict = r.Node.Topology, true
		return placement.Segments()
	}
	if selected == "" && len(placement.Allowed) == 0 && r.NoImmediateTopology {
		return nil, nil
	}
	if selected != "" {
		if placement.Selected, err = topology.Of(ctx, r.cache, r.driver.Name, selected); err != nil {
			return nil, elsewhere{fmt.Errorf("find the selected node's topology: %w", err), selected}
		}
	}
	if len(placement.Allowed) == 0 && (selected == "" || !placement.Strict) {
		if placement.Cluster, err = topology.All(ctx, r.cache, r.driver.Name); err != nil {
			return nil, err
		}
	}
	return placement.Segments()
}

func (r *claims) attributes(ctx context.Context, name string) (map[string]string, error) {
	if !r.driver.ControllerCan(csi.ControllerServiceCapability_RPC_MODIFY_VOLUME) {
		return nil, fmt.Errorf("the driver %s does not support spec.volumeAttributesClassName", r.driver.Name)
	}
	var class storagev1.VolumeAttributesClass
	if err := r.live.Get(ctx, client.ObjectKey{Name: name}, &class); err != nil {
		return nil, fmt.Errorf("read the volume attributes class: %w", err)
	}
	if class.DriverName != r.driver.Name {
		return nil, fmt.Errorf("the volume attributes class %s is for the driver %s, not for %s", name, class.DriverName, r.driver.Name)
	}
	return class.Parameters, nil
}

func (r *claims) cloneSource(
	ctx context.Context, claim *corev1.PersistentVolumeClaim, from provisioning.Source,
) (handle string, _ provisioning.Whereabouts, _ error) {
	if !r.driver.ControllerCan(csi.ControllerServiceCapability_RPC_CLONE_VOLUME) {
		return "", provisioning.Unplaced, fmt.Errorf("the driver %s cannot clone volumes", r.driver.Name)
	}
	source, err := read.Namespaced[corev1.PersistentVolumeClaim](ctx, r.live, from.Namespace, from.Name)
	if err != nil {
		return "", provisioning.Unplaced, fmt.Errorf("read the source claim: %w", err)
	}
	if source == nil {
		return "", provisioning.Unplaced, unfitSource{fmt.Errorf("the source claim %s does not exist", from.Name)}
	}
	volume, err := read.Global[corev1.PersistentVolume](ctx, r.live, source.Spec.VolumeName)
	if volume != nil {
		volume, _, err = r.Migration.Volume(volume)
	}
	if err != nil {
		return "", provisioning.Unplaced, err
	}
	if handle, err = provisioning.CheckClone(r.driver.Name, claim, source, volume); err != nil {
		return "", provisioning.Unplaced, unfitSource{err}
	}
	return handle, r.rules.FindVolume(volume), nil
}

func (r *claims) restoreSource(
	ctx context.Context, claim *corev1.PersistentVolumeClaim, from provisioning.Source,
) (handle string, _ provisioning.Whereabouts, _ error) {
	if !r.driver.ControllerCan(csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT) {
		return "", provisioning.Unplaced, fmt.Errorf("the driver %s has no snapshots", r.driver.Name)
	}
	snapshot, err := read.Namespaced[snapshotv1.VolumeSnapshot](ctx, r.live, from.Namespace, from.Name)
	if meta.IsNoMatchError(err) {
		return "", provisioning.Unplaced, errors.New("the cluster does not have the VolumeSnapshot API")
	}
	if err != nil {
		return "", provisioning.Unplaced, fmt.Errorf("read the snapshot: %w", err)
	}
	if err := r.watchSnapshots(); err != nil {
		return "", provisioning.Unplaced, err
	}
	if snapshot == nil {
		return "", provisioning.Unplaced, unfitSource{fmt.Errorf("the snapshot %s does not exist", from.Name)}
	}
	var content *snapshotv1.VolumeSnapshotContent
	if snapshot.Status != nil && snapshot.Status.BoundVolumeSnapshotContentName != nil {
		content, err = read.Global[snapshotv1.VolumeSnapshotContent](ctx, r.live, *snapshot.Status.BoundVolumeSnapshotContentName)
		if err != nil {
			return "", provisioning.Unplaced, fmt.Errorf("read the snapshot's content: %w", err)
		}
	}
	if handle, err = provisioning.CheckRestore(r.driver.Name, claim, snapshot, content); err != nil {
		return "", provisioning.Unplaced, unfitSource{err}
	}
	return handle, r.rules.FindContent(content), nil
}
