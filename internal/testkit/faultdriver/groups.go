package faultdriver

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

type groupService struct {
	csi.UnimplementedGroupControllerServer
	d *Driver
}

func (groupService) GroupControllerGetCapabilities(
	context.Context, *csi.GroupControllerGetCapabilitiesRequest,
) (*csi.GroupControllerGetCapabilitiesResponse, error) {
	rpc := &csi.GroupControllerServiceCapability_RPC{Type: csi.GroupControllerServiceCapability_RPC_CREATE_DELETE_GET_VOLUME_GROUP_SNAPSHOT}
	return &csi.GroupControllerGetCapabilitiesResponse{Capabilities: []*csi.GroupControllerServiceCapability{
		{Type: &csi.GroupControllerServiceCapability_Rpc{Rpc: rpc}},
	}}, nil
}

func (s groupService) CreateVolumeGroupSnapshot(
	_ context.Context, req *csi.CreateVolumeGroupSnapshotRequest,
) (*csi.CreateVolumeGroupSnapshotResponse, error) {
	named := func(snapshot *Snapshot) bool { return snapshot.Name == req.GetName() }
	if s.find(named) == nil {
		group, members := s.d.newID("group"), map[string]*Snapshot{}
		for _, source := range req.GetSourceVolumeIds() {
			disk, err := s.d.disk(source)
			if err != nil {
				return nil, err
			}
			id := s.d.newID("snapshot")
			members[id] = &Snapshot{ID: id, Name: req.GetName(), DiskID: disk.ID, Bytes: disk.Bytes, Taken: time.Now(), Group: group}
		}
		maps.Copy(s.d.snapshots, members)
	}
	return &csi.CreateVolumeGroupSnapshotResponse{GroupSnapshot: s.find(named)}, nil
}

func (s groupService) GetVolumeGroupSnapshot(
	_ context.Context, req *csi.GetVolumeGroupSnapshotRequest,
) (*csi.GetVolumeGroupSnapshotResponse, error) {
	group := s.find(func(snapshot *Snapshot) bool { return snapshot.Group == req.GetGroupSnapshotId() })
	if group == nil {
		return nil, status.Errorf(codes.NotFound, "no group %q", req.GetGroupSnapshotId())
	}
	return &csi.GetVolumeGroupSnapshotResponse{GroupSnapshot: group}, nil
}

// DeleteVolumeGroupSnapshot depends on the caller's list of members, as some drivers do.
func (s groupService) DeleteVolumeGroupSnapshot(
	_ context.Context, req *csi.DeleteVolumeGroupSnapshotRequest,
) (*csi.DeleteVolumeGroupSnapshotResponse, error) {
	maps.DeleteFunc(s.d.snapshots, func(id string, snapshot *Snapshot) bool {
		return snapshot.Group == req.GetGroupSnapshotId() && slices.Contains(req.GetSnapshotIds(), id)
	})
	return &csi.DeleteVolumeGroupSnapshotResponse{}, nil
}

func (s groupService) find(isMember func(*Snapshot) bool) (group *csi.VolumeGroupSnapshot) {
	for _, id := range slices.Sorted(maps.Keys(s.d.snapshots)) {
		if snapshot := s.d.snapshots[id]; isMember(snapshot) {
			member := controllerService{d: s.d}.describe(snapshot)
			group = &csi.VolumeGroupSnapshot{
				GroupSnapshotId: snapshot.Group, CreationTime: member.GetCreationTime(), ReadyToUse: member.GetReadyToUse(),
				Snapshots: append(group.GetSnapshots(), member),
			}
		}
	}
	return group
}
