package provisioner

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

// request puts an order in the driver's terms. Secrets are read afresh for each call.
func (r *claims) request(ctx context.Context, order *provisioning.Order) (*csi.CreateVolumeRequest, error) {
	spec := &order.Volume.Spec
	request := &csi.CreateVolumeRequest{
		Name:              order.Volume.Name,
		CapacityRange:     &csi.CapacityRange{RequiredBytes: amount.Bytes(*spec.Capacity.Storage()), LimitBytes: order.Limit},
		Parameters:        order.Parameters,
		MutableParameters: order.MutableParameters,
	}
	use := csiclient.UseOf(spec)
	for _, mode := range spec.AccessModes {
		use.AccessModes = []corev1.PersistentVolumeAccessMode{mode}
		capability, err := r.driver.ControllerCapability(use)
		if err != nil {
			return nil, err
		}
		request.VolumeCapabilities = append(request.VolumeCapabilities, capability)
	}
	if len(order.Segments) > 0 {
		request.AccessibilityRequirements = &csi.TopologyRequirement{
			Requisite: topologies(provisioning.Distinct(order.Segments)), Preferred: topologies(order.Segments),
		}
	}
	switch order.Source.Kind {
	case provisioning.FromClaim:
		request.VolumeContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{
			Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: order.SourceHandle},
		}}
	case provisioning.FromSnapshot:
		request.VolumeContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{
			Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: order.SourceHandle},
		}}
	}
	secret, err := provisioning.DeletionSecret(&order.Volume, nil)
	if err != nil {
		return nil, err
	}
	request.Secrets, err = csiclient.ReadSecret(ctx, r.clientset.CoreV1(), secret)
	return request, err
}

func topologies(segments []provisioning.Segment) []*csi.Topology {
	var list []*csi.Topology
	for _, segment := range segments {
		list = append(list, &csi.Topology{Segments: segment})
	}
	return list
}

// diskOf puts the driver's answer in an order's terms.
func (r *claims) diskOf(made *csi.Volume) provisioning.Disk {
	disk := provisioning.Disk{
		Handle: made.GetVolumeId(), Bytes: made.GetCapacityBytes(),
		Attributes: made.GetVolumeContext(), Filled: made.GetContentSource() != nil,
	}
	if r.driver.HasTopology() {
		for _, topology := range made.GetAccessibleTopology() {
			disk.Segments = append(disk.Segments, topology.GetSegments())
		}
	}
	if len(disk.Segments) == 0 && r.Node != nil {
		// No node would own a volume that names none.
		disk.Segments = []provisioning.Segment{r.Node.Topology}
	}
	return disk
}
