//go:build linux || darwin

package driver

import (
	"context"
	"fmt"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/stowage/stowage/internal/driver/store"
)

// These calls take no lock, so that they answer while a long check of a filesystem runs.

func (s *service) NodeGetVolumeStats(_ context.Context, req *csi.NodeGetVolumeStatsRequest) (*csi.NodeGetVolumeStatsResponse, error) {
	switch {
	case req.GetVolumeId() == "":
		return nil, missing("the volume ID")
	case req.GetVolumePath() == "":
		return nil, missing("the volume path")
	}
	v, err := s.pools.get(store.Volume, req.GetVolumeId())
	if err != nil {
		return nil, err
	}
	if shown, err := s.backendOf(v).Shows(v, req.GetVolumePath()); err != nil {
		return nil, err
	} else if !shown {
		return nil, fmt.Errorf("volume %s at %q: %w", v.ID, req.GetVolumePath(), store.ErrNotFound)
	}
	usage, err := s.backendOf(v).Usage(v, req.GetVolumePath())
	if err != nil {
		return nil, doing("measure", v, err)
	}
	response := &csi.NodeGetVolumeStatsResponse{Usage: []*csi.VolumeUsage{describeUsage(csi.VolumeUsage_BYTES, usage.Bytes)}}
	if usage.Inodes.Total > 0 {
		response.Usage = append(response.Usage, describeUsage(csi.VolumeUsage_INODES, usage.Inodes))
	}
	return response, nil
}

func describeUsage(unit csi.VolumeUsage_Unit, a store.Amount) *csi.VolumeUsage {
	return &csi.VolumeUsage{Unit: unit, Total: a.Total, Used: a.Used, Available: a.Available}
}

func (s *service) NodeGetVolumeHealth(_ context.Context, req *csi.NodeGetVolumeHealthRequest) (*csi.NodeGetVolumeHealthResponse, error) {
	health, err := s.health(req.GetVolumeId())
	return &csi.NodeGetVolumeHealthResponse{VolumeHealth: health}, err
}

func (s *service) ControllerGetVolumeHealth(
	_ context.Context, req *csi.ControllerGetVolumeHealthRequest,
) (*csi.ControllerGetVolumeHealthResponse, error) {
	health, err := s.health(req.GetVolumeId())
	return &csi.ControllerGetVolumeHealthResponse{VolumeHealth: health}, err
}

var severities = map[store.Severity]csi.VolumeHealthErrorType{
	store.Degraded:     csi.VolumeHealthErrorType_DEGRADED,
	store.Inaccessible: csi.VolumeHealthErrorType_INACCESSIBLE,
	store.DataLoss:     csi.VolumeHealthErrorType_DATA_LOSS,
}

func (s *service) health(id string) (*csi.VolumeHealth, error) {
	if id == "" {
		return nil, missing("the volume ID")
	}
	v, err := s.pools.get(store.Volume, id)
	if err != nil {
		return nil, err
	}
	problems, err := s.backendOf(v).Problems(v)
	health := &csi.VolumeHealth{VolumeId: id}
	for _, p := range problems {
		health.HealthStatuses = append(health.HealthStatuses, &csi.VolumeHealth_VolumeHealthEntry{
			Status: severities[p.Severity], Reason: p.Reason, Message: p.Message,
		})
	}
	return health, doing("check", v, err)
}
