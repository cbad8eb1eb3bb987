//go:build linux || darwin

package driver

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/status"

	"github.com/stowage/stowage/internal/driver/store"
)

// onNode checks the two things that every node call has, and runs use with the volume locked.
func (s *service) onNode(ctx context.Context, verb, id, field, path string, use func(v *store.Entry, path string) error) error {
	if id == "" {
		return missing("the volume ID")
	}
	if path == "" {
		return missing(field)
	}
	return s.withEntry(ctx, store.Volume, id, func(v *store.Entry) error {
		path, err := cleanPath(field, path)
		if err == nil {
			err = use(v, path)
		}
		return doing(verb, v, err)
	})
}

// doing says what failed, unless the error is a CSI status, which is complete.
func doing(verb string, v *store.Entry, err error) error {
	if _, complete := status.FromError(err); complete {
		return err
	}
	return fmt.Errorf("%s volume %s: %w", verb, v.ID, err)
}

func (s *service) NodeStageVolume(ctx context.Context, req *csi.NodeStageVolumeRequest) (*csi.NodeStageVolumeResponse, error) {
	if req.GetVolumeCapability() == nil {
		return nil, missing("a volume capability")
	}
	s.awaitArrival(ctx, req.GetVolumeId())
	staging := req.GetStagingTargetPath()
	err := s.onNode(ctx, "stage", req.GetVolumeId(), "the staging path", staging, func(v *store.Entry, path string) error {
		if v.Inline {
			return fmt.Errorf("%w: it is an inline volume of a pod", store.ErrState)
		}
		if err := cmp.Or(requireLive(v), s.checkAccess(v, req.GetVolumeCapability())); err != nil {
			return err
		}
		// A restarted kubelet stages again what its pods still have. Publishing is where new pods are held back.
		if s.refusePublished(v) == nil {
			if err := s.settleRollback(v, path); err != nil {
				return err
			}
		}
		return s.stage(v, path, req.GetVolumeCapability())
	})
	return &csi.NodeStageVolumeResponse{}, err
}

func (s *service) stage(v *store.Entry, path string, capability *csi.VolumeCapability) error {
	if err := s.backendOf(v).Stage(v, path, capability.GetMount().GetMountFlags()); err != nil || !v.Restage {
		return err
	}
	v.Restage = false
	return s.pools.of(v).Save(v)
}

// vacate lets go of a volume that no pod has, or fails with store.ErrInUse. A kubelet keeps a volume staged from one pod
// to the next, so vacate unstages it, if it is told where, and the next publication stages it again.
func (s *service) vacate(v *store.Entry, staging string) error {
	if err := s.refusePublished(v); err != nil {
		return err
	}
	if !v.Restage {
		v.Restage = true
		if err := s.pools.of(v).Save(v); err != nil {
			return err
		}
	}
	if staging != "" {
		if err := s.backendOf(v).Unstage(v, staging); err != nil {
			return err
		}
	}
	return s.backendOf(v).Release(v)
}

func (s *service) NodeUnstageVolume(ctx context.Context, req *csi.NodeUnstageVolumeRequest) (*csi.NodeUnstageVolumeResponse, error) {
	staging := req.GetStagingTargetPath()
	err := s.onNode(ctx, "unstage", req.GetVolumeId(), "the staging path", staging, func(v *store.Entry, path string) error {
		if err := s.refusePublished(v); err != nil {
			return err
		}
		return s.backendOf(v).Unstage(v, path)
	})
	s.errands.wake(req.GetVolumeId())
	if errors.Is(err, store.ErrNotFound) && vacant(staging) {
		err = nil
	}
	return &csi.NodeUnstageVolumeResponse{}, err
}

func (s *service) NodeExpandVolume(ctx context.Context, req *csi.NodeExpandVolumeRequest) (*csi.NodeExpandVolumeResponse, error) {
	response := &csi.NodeExpandVolumeResponse{}
	return response, s.onNode(ctx, "grow", req.GetVolumeId(), "the volume path", req.GetVolumePath(), func(v *store.Entry, _ string) error {
		if wanted := req.GetCapacityRange(); wanted.GetRequiredBytes() > v.Size {
			if err := s.grow(v, wanted); err != nil {
				return err
			}
		}
		err := s.backendOf(v).GrowFilesystem(v)
		response.CapacityBytes = v.Size
		return err
	})
}
