package faultdriver

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

type controllerService struct {
	csi.UnimplementedControllerServer
	d *Driver
}

func (s controllerService) ControllerGetCapabilities(
	context.Context, *csi.ControllerGetCapabilitiesRequest,
) (*csi.ControllerGetCapabilitiesResponse, error) {
	resp := &csi.ControllerGetCapabilitiesResponse{}
	for _, t := range []csi.ControllerServiceCapability_RPC_Type{
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME,
		csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME,
		csi.ControllerServiceCapability_RPC_PUBLISH_READONLY,
		csi.ControllerServiceCapability_RPC_GET_CAPACITY,
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT,
		csi.ControllerServiceCapability_RPC_LIST_SNAPSHOTS,
		csi.ControllerServiceCapability_RPC_CLONE_VOLUME,
		csi.ControllerServiceCapability_RPC_EXPAND_VOLUME,
		csi.ControllerServiceCapability_RPC_MODIFY_VOLUME,
		csi.ControllerServiceCapability_RPC_LIST_VOLUMES,
		csi.ControllerServiceCapability_RPC_LIST_VOLUMES_PUBLISHED_NODES,
	} {
		if s.d.can(t) {
			resp.Capabilities = append(resp.Capabilities, &csi.ControllerServiceCapability{
				Type: &csi.ControllerServiceCapability_Rpc{Rpc: &csi.ControllerServiceCapability_RPC{Type: t}},
			})
		}
	}
	return resp, nil
}

func (s controllerService) CreateVolume(_ context.Context, req *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	disk, err := s.findOrMake(req)
	if err != nil {
		return nil, err
	}
	volume := &csi.Volume{
		VolumeId: disk.ID, CapacityBytes: disk.Bytes, ContentSource: req.GetVolumeContentSource(),
		VolumeContext: map[string]string{"name": disk.Name},
	}
	if s.d.opts.Topology {
		volume.AccessibleTopology = []*csi.Topology{{Segments: map[string]string{TopologyKey: disk.Zone}}}
	}
	return &csi.CreateVolumeResponse{Volume: volume}, nil
}

func (s controllerService) findOrMake(req *csi.CreateVolumeRequest) (*Disk, error) {
	d, bytes := s.d, req.GetCapacityRange().GetRequiredBytes()
	if req.GetName() == "" || len(req.GetVolumeCapabilities()) == 0 {
		return nil, status.Error(codes.InvalidArgument, "a name and capabilities are required")
	}
	for _, disk := range d.disks {
		if disk.Name != req.GetName() {
			continue
		}
		if disk.Bytes < bytes || !maps.Equal(disk.Parameters, req.GetParameters()) {
			return nil, status.Errorf(codes.AlreadyExists, "disk %s was made to another request", disk.Name)
		}
		return disk, nil
	}
	if d.opts.MaxBytes > 0 && bytes > d.opts.MaxBytes {
		return nil, status.Errorf(codes.OutOfRange, "the largest disk has %d bytes", d.opts.MaxBytes)
	}
	source := req.GetVolumeContentSource().GetSnapshot().GetSnapshotId() + req.GetVolumeContentSource().GetVolume().GetVolumeId()
	if source != "" && d.snapshots[source] == nil && d.disks[source] == nil {
		return nil, status.Errorf(codes.NotFound, "no source %q", source)
	}
	zones := []string{d.opts.Zone}
	if preferred := req.GetAccessibilityRequirements().GetPreferred(); len(preferred) > 0 {
		zones = nil
		for _, topology := range preferred {
			zones = append(zones, topology.GetSegments()[TopologyKey])
		}
	}
	i := slices.IndexFunc(zones, func(zone string) bool { return d.opts.Thin || d.free(zone) >= bytes })
	if i < 0 {
		return nil, status.Errorf(codes.ResourceExhausted, "no room in zones %q", zones)
	}
	disk := &Disk{
		ID: d.newID("disk"), Name: req.GetName(), Bytes: bytes, NodeBytes: bytes, Zone: zones[i], Source: source,
		Parameters: req.GetParameters(), MutableParameters: maps.Clone(req.GetMutableParameters()),
	}
	d.disks[disk.ID] = disk
	return disk, nil
}

func (s controllerService) DeleteVolume(_ context.Context, req *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	if disk := s.d.disks[req.GetVolumeId()]; disk != nil && len(disk.Nodes)+len(disk.Staged)+len(disk.Published) > 0 {
		s.d.violate("%s was deleted while attached to %q and mounted at %q", disk.ID,
			disk.Nodes, slices.Concat(disk.Staged, disk.Published))
	}
	delete(s.d.disks, req.GetVolumeId())
	return &csi.DeleteVolumeResponse{}, nil
}

func (s controllerService) ControllerPublishVolume(
	_ context.Context, req *csi.ControllerPublishVolumeRequest,
) (*csi.ControllerPublishVolumeResponse, error) {
	disk, err := s.d.disk(req.GetVolumeId())
	if err != nil {
		return nil, err
	}
	disk.Nodes = with(disk.Nodes, req.GetNodeId())
	mode := req.GetVolumeCapability().GetAccessMode().GetMode()
	if len(disk.Nodes) > 1 && mode != csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER &&
		mode != csi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY {
		s.d.violate("%s is for one node, but was attached to %q", disk.ID, disk.Nodes)
	}
	return &csi.ControllerPublishVolumeResponse{PublishContext: map[string]string{"device": disk.ID + "@" + req.GetNodeId()}}, nil
}

func (s controllerService) ControllerUnpublishVolume(
	_ context.Context, req *csi.ControllerUnpublishVolumeRequest,
) (*csi.ControllerUnpublishVolumeResponse, error) {
	if req.GetNodeId() == "" {
		s.d.violate("%s was detached from all nodes at once", req.GetVolumeId())
	}
	if disk := s.d.disks[req.GetVolumeId()]; disk != nil {
		if req.GetNodeId() == s.d.nodeID() && len(disk.Staged)+len(disk.Published) > 0 {
			s.d.violate("%s was detached while mounted at %q", disk.ID, slices.Concat(disk.Staged, disk.Published))
		}
		disk.Nodes = without(disk.Nodes, req.GetNodeId())
	}
	return &csi.ControllerUnpublishVolumeResponse{}, nil
}

// ListVolumes gives one disk a page, so that a caller must follow the tokens.
func (s controllerService) ListVolumes(_ context.Context, req *csi.ListVolumesRequest) (*csi.ListVolumesResponse, error) {
	for _, id := range slices.Sorted(maps.Keys(s.d.disks)) {
		if id > req.GetStartingToken() {
			return &csi.ListVolumesResponse{NextToken: id, Entries: []*csi.ListVolumesResponse_Entry{{
				Volume: &csi.Volume{VolumeId: id},
				Status: &csi.ListVolumesResponse_VolumeStatus{PublishedNodeIds: slices.Clone(s.d.disks[id].Nodes)},
			}}}, nil
		}
	}
	return &csi.ListVolumesResponse{}, nil
}

func (s controllerService) GetCapacity(_ context.Context, req *csi.GetCapacityRequest) (*csi.GetCapacityResponse, error) {
	room := &csi.GetCapacityResponse{AvailableCapacity: s.d.free(req.GetAccessibleTopology().GetSegments()[TopologyKey])}
	if s.d.opts.Thin {
		room.MaximumVolumeSize = wrapperspb.Int64(s.d.opts.MaxBytes)
	}
	return room, nil
}

func (s controllerService) ControllerExpandVolume(
	_ context.Context, req *csi.ControllerExpandVolumeRequest,
) (*csi.ControllerExpandVolumeResponse, error) {
	disk, err := s.d.disk(req.GetVolumeId())
	switch bytes := req.GetCapacityRange().GetRequiredBytes(); {
	case err != nil:
		return nil, err
	case bytes <= disk.Bytes:
	case s.d.opts.MaxBytes > 0 && bytes > s.d.opts.MaxBytes:
		return nil, status.Errorf(codes.OutOfRange, "the largest disk has %d bytes", s.d.opts.MaxBytes)
	case s.d.opts.OfflineExpansion && len(disk.Nodes) > 0:
		return nil, status.Errorf(codes.FailedPrecondition, "%s is attached", disk.ID)
	case bytes-disk.Bytes > s.d.free(disk.Zone):
		return nil, status.Errorf(codes.ResourceExhausted, "no room in zone %q", disk.Zone)
	default:
		disk.Bytes = bytes
	}
	return &csi.ControllerExpandVolumeResponse{CapacityBytes: disk.Bytes, NodeExpansionRequired: s.d.opts.NodeExpansion}, nil
}

func (s controllerService) ControllerModifyVolume(
	_ context.Context, req *csi.ControllerModifyVolumeRequest,
) (*csi.ControllerModifyVolumeResponse, error) {
	disk, err := s.d.disk(req.GetVolumeId())
	if err != nil {
		return nil, err
	}
	if disk.MutableParameters == nil {
		disk.MutableParameters = map[string]string{}
	}
	maps.Copy(disk.MutableParameters, req.GetMutableParameters())
	return &csi.ControllerModifyVolumeResponse{}, nil
}

func (s controllerService) CreateSnapshot(_ context.Context, req *csi.CreateSnapshotRequest) (*csi.CreateSnapshotResponse, error) {
	for _, snapshot := range s.d.snapshots {
		if snapshot.Name != req.GetName() {
			continue
		}
		if snapshot.DiskID != req.GetSourceVolumeId() {
			return nil, status.Errorf(codes.AlreadyExists, "snapshot %s is of another disk", snapshot.Name)
		}
		return &csi.CreateSnapshotResponse{Snapshot: s.describe(snapshot)}, nil
	}
	disk, err := s.d.disk(req.GetSourceVolumeId())
	if err != nil {
		return nil, err
	}
	snapshot := &Snapshot{ID: s.d.newID("snapshot"), Name: req.GetName(), DiskID: disk.ID, Bytes: disk.Bytes, Taken: time.Now()}
	s.d.snapshots[snapshot.ID] = snapshot
	return &csi.CreateSnapshotResponse{Snapshot: s.describe(snapshot)}, nil
}

func (s controllerService) DeleteSnapshot(_ context.Context, req *csi.DeleteSnapshotRequest) (*csi.DeleteSnapshotResponse, error) {
	if snapshot := s.d.snapshots[req.GetSnapshotId()]; snapshot != nil && snapshot.Group != "" {
		s.d.violate("snapshot %s was deleted without its group", snapshot.ID)
	}
	delete(s.d.snapshots, req.GetSnapshotId())
	return &csi.DeleteSnapshotResponse{}, nil
}

func (s controllerService) ListSnapshots(_ context.Context, req *csi.ListSnapshotsRequest) (*csi.ListSnapshotsResponse, error) {
	resp := &csi.ListSnapshotsResponse{}
	for _, id := range slices.Sorted(maps.Keys(s.d.snapshots)) {
		snapshot := s.d.snapshots[id]
		if (req.GetSnapshotId() == "" || req.GetSnapshotId() == id) &&
			(req.GetSourceVolumeId() == "" || req.GetSourceVolumeId() == snapshot.DiskID) {
			resp.Entries = append(resp.Entries, &csi.ListSnapshotsResponse_Entry{Snapshot: s.describe(snapshot)})
		}
	}
	return resp, nil
}

func (s controllerService) describe(snapshot *Snapshot) *csi.Snapshot {
	return &csi.Snapshot{
		SnapshotId: snapshot.ID, SourceVolumeId: snapshot.DiskID, SizeBytes: snapshot.Bytes,
		CreationTime: timestamppb.New(snapshot.Taken), ReadyToUse: !s.d.snapshotsUnripe, GroupSnapshotId: snapshot.Group,
	}
}
