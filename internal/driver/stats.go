//go:build linux || darwin

package driver

import (
	"context"
	"fmt"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/rules/amount"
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

func (s *service) measure(_ context.Context, id string) (control.Usage, error) {
	v, err := s.pools.get(store.Volume, id)
	if err != nil {
		return control.Usage{}, err
	}
	targets, err := s.liveTargets(v)
	if len(targets) == 0 {
		return control.Usage{}, err
	}
	usage, err := s.backendOf(v).Usage(v, targets[0].Path)
	if err != nil {
		return control.Usage{}, doing("measure", v, err)
	}
	// Had the pod let go meanwhile, the figures would be those of the host's disk.
	if shown, err := s.backendOf(v).Shows(v, targets[0].Path); !shown {
		return control.Usage{}, err
	}
	return control.Usage{Bytes: amount.Fill(usage.Bytes), Inodes: amount.Fill(usage.Inodes)}, nil
}

func (s *service) listPools(context.Context, struct{}) ([]control.Pool, error) {
	listed := []control.Pool{}
	for _, p := range s.pools.open {
		space, spaceErr := p.Space()
		volumes, _, listErr := p.List(store.Volume)
		// One lost disk must not hide the others.
		if p.Check() != nil || spaceErr != nil || listErr != nil {
			continue
		}
		pool := control.Pool{Name: p.Pool, Size: space.Total, Free: space.Free - space.Free%mebibyte}
		for _, v := range volumes {
			pool.Promised += v.Size
		}
		listed = append(listed, pool)
	}
	return listed, nil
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
