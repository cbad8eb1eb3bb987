//go:build linux || darwin

package driver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/stowage/stowage/internal/driver/store"
)

func (s *service) DeleteVolume(ctx context.Context, req *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	if req.GetVolumeId() == "" {
		return nil, missing("the volume ID")
	}
	return &csi.DeleteVolumeResponse{}, s.deleteByID(ctx, store.Volume, req.GetVolumeId())
}

func (s *service) deleteByID(ctx context.Context, kind store.Kind, id string) error {
	// An entry that is still being copied must not appear after it was deleted.
	_, err := s.jobs.cancel(ctx, func(j *job) bool { return j.Purpose == purposeOf(kind) && store.IDFor(j.Name) == id })
	if err == nil && store.ValidID(id) {
		err = s.dropDraft(ctx, store.DraftName(string(purposeOf(kind)), id))
	}
	if err == nil && kind == store.Volume {
		s.receptions.revoke(s.receptions.get(id))
	}
	if err == nil {
		err = s.withEntry(ctx, kind, id, s.delete)
	}
	if err != nil && !errors.Is(err, store.ErrNotFound) {
		return fmt.Errorf("delete %s %s: %w", kind, id, err)
	}
	return nil
}

func (s *service) delete(e *store.Entry) error {
	if err := cmp.Or(s.refusePublished(e), s.jobs.refuseRead(e)); err != nil {
		return err
	}
	if e.Kind == store.Volume {
		s.letGo(e.ID)
	}
	if e.Role == store.Incoming {
		if err := s.backendOf(e).Unstage(e, importMount(e)); err != nil {
			return err
		}
	}
	if err := s.backendOf(e).Release(e); err != nil {
		return err
	}
	return s.pools.of(e).Delete(e)
}

func (s *service) ControllerExpandVolume(
	ctx context.Context, req *csi.ControllerExpandVolumeRequest,
) (*csi.ControllerExpandVolumeResponse, error) {
	wanted := req.GetCapacityRange()
	switch {
	case req.GetVolumeId() == "":
		return nil, missing("the volume ID")
	case wanted.GetRequiredBytes() == 0 && wanted.GetLimitBytes() == 0:
		return nil, missing("a capacity range")
	}
	response := &csi.ControllerExpandVolumeResponse{}
	return response, s.withEntry(ctx, store.Volume, req.GetVolumeId(), func(v *store.Entry) error {
		err := s.grow(v, wanted)
		response.CapacityBytes, response.NodeExpansionRequired = v.Size, s.backendOf(v).Traits().Devices
		if err == nil && response.NodeExpansionRequired {
			response.NodeExpansionRequired = !s.growInUse(v)
		}
		if errors.Is(err, store.ErrNoSpace) {
			// Of the codes that CSI has for growth, this one lets the user recover by asking for less.
			return status.Errorf(codes.OutOfRange, "grow volume %s: %v", v.ID, err)
		}
		return err
	})
}

// growInUse reports whether it could grow the filesystem of a running pod. A kubelet would get to that only at
// the pod's next sync, a minute on, which a filling volume does not have. After a failure the node tries, and says why.
func (s *service) growInUse(v *store.Entry) bool {
	targets, _ := s.liveTargets(v)
	return !v.Block && len(targets) > 0 && s.backendOf(v).GrowFilesystem(v) == nil
}

// grow lengthens the data before the record, so the record never promises space that is not there.
func (s *service) grow(v *store.Entry, wanted *csi.CapacityRange) error {
	size, err := chooseSize(s.backendOf(v).Traits().Units, atLeastOneByte(wanted), v.Size)
	if err := cmp.Or(requireLive(v), err); err != nil {
		return err
	}
	if wanted.GetRequiredBytes() <= v.Size {
		size = v.Size
	}
	if err := s.backendOf(v).Grow(v, size); err != nil || size == v.Size {
		return err
	}
	v.Size = size
	return s.pools.of(v).Save(v)
}

func (s *service) ValidateVolumeCapabilities(
	_ context.Context, req *csi.ValidateVolumeCapabilitiesRequest,
) (*csi.ValidateVolumeCapabilitiesResponse, error) {
	switch {
	case req.GetVolumeId() == "":
		return nil, missing("the volume ID")
	case len(req.GetVolumeCapabilities()) == 0:
		return nil, missing("a volume capability")
	}
	v, err := s.pools.get(store.Volume, req.GetVolumeId())
	if err != nil {
		return nil, err
	}
	if err := s.checkAccess(v, req.GetVolumeCapabilities()...); err != nil {
		return &csi.ValidateVolumeCapabilitiesResponse{Message: status.Convert(err).Message()}, nil
	}
	return &csi.ValidateVolumeCapabilitiesResponse{Confirmed: &csi.ValidateVolumeCapabilitiesResponse_Confirmed{
		VolumeContext: req.GetVolumeContext(), VolumeCapabilities: req.GetVolumeCapabilities(),
	}}, nil
}

func (s *service) checkAccess(v *store.Entry, capabilities ...*csi.VolumeCapability) error {
	a, err := parseAccess(s.backendOf(v).Traits(), capabilities...)
	if err == nil && !a.suits(v.Record) {
		return status.Errorf(codes.FailedPrecondition, "volume %s is %s, and cannot be used as %s", v.ID, accessOf(v.Record), a)
	}
	return err
}

func (s *service) GetCapacity(_ context.Context, req *csi.GetCapacityRequest) (*csi.GetCapacityResponse, error) {
	c, err := parseClass(req.GetParameters())
	if err != nil {
		return nil, err
	}
	name := cmp.Or(c.backend, s.mode.Backend())
	in, err := s.pools.named(c.pool)
	if err != nil || in.serves(name) != nil || !s.within(req.GetAccessibleTopology()) {
		return &csi.GetCapacityResponse{}, nil
	}
	traits := in.backends[name].Traits()
	// Kubernetes asks with a capability that has no access mode, so only the type counts.
	wantsBlock := slices.ContainsFunc(req.GetVolumeCapabilities(), func(c *csi.VolumeCapability) bool { return c.GetBlock() != nil })
	if wantsBlock && !traits.Devices {
		return &csi.GetCapacityResponse{}, nil
	}
	space, err := in.Space()
	if err != nil {
		return nil, err
	}
	largest := space.Largest(c.thin || !traits.Reserves)
	return &csi.GetCapacityResponse{
		AvailableCapacity: space.Free - space.Free%mebibyte,
		MaximumVolumeSize: wrapperspb.Int64(largest - largest%mebibyte),
	}, nil
}
