//go:build linux || darwin

package driver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/moby/sys/mountinfo"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/host/remove"
)

func (s *service) NodePublishVolume(ctx context.Context, req *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	if req.GetVolumeCapability() == nil {
		return nil, missing("a volume capability")
	}
	if req.GetVolumeContext()[kubernetesPrefix+"ephemeral"] == "true" {
		return &csi.NodePublishVolumeResponse{}, s.publishInline(ctx, req)
	}
	err := s.onNode(ctx, "publish", req.GetVolumeId(), "the target path", req.GetTargetPath(), func(v *store.Entry, target string) error {
		if req.GetStagingTargetPath() == "" || v.Inline {
			return fmt.Errorf("%w: it has not been staged", store.ErrState)
		}
		staging, err := cleanPath("the staging path", req.GetStagingTargetPath())
		if err != nil {
			return err
		}
		return s.publish(v, staging, target, req)
	})
	return &csi.NodePublishVolumeResponse{}, err
}

func (s *service) publish(v *store.Entry, staging, path string, req *csi.NodePublishVolumeRequest) error {
	capability := req.GetVolumeCapability()
	if err := cmp.Or(requireLive(v), s.checkAccess(v, capability)); err != nil {
		return err
	}
	mode := capability.GetAccessMode().GetMode()
	target := store.Target{
		Path:      path,
		ReadOnly:  req.GetReadonly() || mode == csi.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY,
		Exclusive: mode == csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER,
	}
	live, err := s.liveTargets(v)
	if err != nil || slices.Contains(live, target) {
		return err
	}
	if err := admit(v, live, target); err != nil {
		return err
	}
	if err := s.settleRollback(v, staging); err != nil {
		return err
	}
	if v.Restage {
		if err := s.stage(v, staging, capability); err != nil {
			return err
		}
	}
	// The record comes first, so that no crash leaves a target that we do not know of.
	if targets := append(live, target); !slices.Equal(targets, v.Targets) {
		v.Targets = targets
		if err := s.pools.of(v).Save(v); err != nil {
			return err
		}
	}
	if shown, err := s.backendOf(v).Shows(v, path); err != nil || shown {
		return err
	}
	options := slices.Clone(capability.GetMount().GetMountFlags())
	if target.ReadOnly {
		options = append(options, "ro")
	}
	return s.backendOf(v).Publish(v, staging, path, options)
}

// admit decides whether a volume may have a new target beside those that it has.
func admit(v *store.Entry, live []store.Target, target store.Target) error {
	for _, other := range live {
		switch {
		case other.Path == target.Path:
			return status.Errorf(codes.AlreadyExists, "volume %s is published at %q in another way", v.ID, other.Path)
		case other.Exclusive || target.Exclusive || v.Inline:
			return fmt.Errorf("%w at %q, and admits one pod", store.ErrInUse, other.Path)
		case v.Block && other.ReadOnly != target.ReadOnly:
			return fmt.Errorf("%w at %q, and a block device cannot be read-only for one pod and writable for another",
				store.ErrInUse, other.Path)
		}
	}
	return nil
}

// liveTargets returns the recorded targets that still show the volume.
func (s *service) liveTargets(v *store.Entry) ([]store.Target, error) {
	var live []store.Target
	for _, target := range v.Targets {
		if shown, err := s.backendOf(v).Shows(v, target.Path); err != nil {
			return nil, err
		} else if shown {
			live = append(live, target)
		}
	}
	return live, nil
}

func (s *service) refusePublished(v *store.Entry) error {
	live, err := s.liveTargets(v)
	if len(live) > 0 {
		return fmt.Errorf("%w: published at %q", store.ErrInUse, live[0].Path)
	}
	return err
}

func (s *service) NodeUnpublishVolume(ctx context.Context, req *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	err := s.onNode(ctx, "unpublish", req.GetVolumeId(), "the target path", req.GetTargetPath(), s.unpublish)
	if errors.Is(err, store.ErrNotFound) && vacant(req.GetTargetPath()) {
		err = nil
	}
	return &csi.NodeUnpublishVolumeResponse{}, err
}

func (s *service) unpublish(v *store.Entry, target string) error {
	for {
		shown, err := s.backendOf(v).Shows(v, target)
		if err != nil {
			return err
		}
		if !shown {
			break
		}
		if err := s.backendOf(v).Unpublish(v, target); err != nil {
			return err
		}
	}
	if err := remove.MountPoint(target); err != nil {
		return err
	}
	if v.Inline {
		return s.delete(v)
	}
	return nil
}

// vacant reports whether nothing is published at path, so that there is nothing to undo for an unknown volume.
func vacant(path string) bool {
	info, err := os.Lstat(path)
	if err != nil {
		return errors.Is(err, fs.ErrNotExist)
	}
	mounted, err := mountinfo.Mounted(path)
	return err == nil && !mounted && info.Mode().Type() != fs.ModeSymlink
}
