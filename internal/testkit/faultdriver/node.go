package faultdriver

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
)

// nodeService mounts nothing: a published volume is an empty directory.
type nodeService struct {
	csi.UnimplementedNodeServer
	d *Driver
}

func (d *Driver) nodeID() string { return cmp.Or(d.opts.NodeID, "node") }

func (s nodeService) NodeGetInfo(context.Context, *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	resp := &csi.NodeGetInfoResponse{NodeId: s.d.nodeID()}
	if s.d.opts.Topology {
		resp.AccessibleTopology = &csi.Topology{Segments: map[string]string{TopologyKey: s.d.opts.Zone}}
	}
	return resp, nil
}

func (s nodeService) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	resp := &csi.NodeGetCapabilitiesResponse{}
	for _, t := range []csi.NodeServiceCapability_RPC_Type{
		csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME, csi.NodeServiceCapability_RPC_EXPAND_VOLUME,
	} {
		if !slices.Contains(s.d.opts.WithoutNode, t) {
			resp.Capabilities = append(resp.Capabilities, &csi.NodeServiceCapability{
				Type: &csi.NodeServiceCapability_Rpc{Rpc: &csi.NodeServiceCapability_RPC{Type: t}},
			})
		}
	}
	return resp, nil
}

func (s nodeService) attached(id string) (*Disk, error) {
	disk, err := s.d.disk(id)
	if err == nil && s.d.can(csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME) && !slices.Contains(disk.Nodes, s.d.nodeID()) {
		s.d.violate("%s was mounted without being attached", id)
	}
	return disk, err
}

func (s nodeService) NodeStageVolume(_ context.Context, req *csi.NodeStageVolumeRequest) (*csi.NodeStageVolumeResponse, error) {
	disk, err := s.attached(req.GetVolumeId())
	if err != nil {
		return nil, err
	}
	disk.Staged = with(disk.Staged, req.GetStagingTargetPath())
	if len(disk.Staged) > 1 {
		s.d.violate("%s was staged twice, at %q", disk.ID, disk.Staged)
	}
	return &csi.NodeStageVolumeResponse{}, nil
}

func (s nodeService) NodeUnstageVolume(_ context.Context, req *csi.NodeUnstageVolumeRequest) (*csi.NodeUnstageVolumeResponse, error) {
	if disk := s.d.disks[req.GetVolumeId()]; disk != nil {
		if len(disk.Published) > 0 {
			s.d.violate("%s was unstaged while published at %q", disk.ID, disk.Published)
		}
		disk.Staged = without(disk.Staged, req.GetStagingTargetPath())
	}
	return &csi.NodeUnstageVolumeResponse{}, nil
}

func (s nodeService) NodePublishVolume(_ context.Context, req *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	// An inline volume has no disk.
	if req.GetVolumeContext()["csi.storage.k8s.io/ephemeral"] != "true" {
		disk, err := s.attached(req.GetVolumeId())
		if err != nil {
			return nil, err
		}
		if !slices.Contains(s.d.opts.WithoutNode, csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME) &&
			!slices.Contains(disk.Staged, req.GetStagingTargetPath()) {
			s.d.violate("%s was published without being staged", disk.ID)
		}
		disk.Published = with(disk.Published, req.GetTargetPath())
	}
	if err := os.Mkdir(req.GetTargetPath(), 0o750); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	return &csi.NodePublishVolumeResponse{}, nil
}

func (s nodeService) NodeUnpublishVolume(_ context.Context, req *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	if disk := s.d.disks[req.GetVolumeId()]; disk != nil {
		disk.Published = without(disk.Published, req.GetTargetPath())
	}
	if err := os.Remove(req.GetTargetPath()); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	return &csi.NodeUnpublishVolumeResponse{}, nil
}

func (s nodeService) NodeExpandVolume(_ context.Context, req *csi.NodeExpandVolumeRequest) (*csi.NodeExpandVolumeResponse, error) {
	disk, err := s.d.disk(req.GetVolumeId())
	if err != nil {
		return nil, err
	}
	if !s.d.can(csi.ControllerServiceCapability_RPC_EXPAND_VOLUME) {
		disk.Bytes = max(disk.Bytes, req.GetCapacityRange().GetRequiredBytes())
	}
	disk.NodeBytes = disk.Bytes
	return &csi.NodeExpandVolumeResponse{CapacityBytes: disk.NodeBytes}, nil
}
