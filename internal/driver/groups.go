//go:build linux || darwin

package driver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/driver/store"
)

func (*service) GroupControllerGetCapabilities(
	context.Context, *csi.GroupControllerGetCapabilitiesRequest,
) (*csi.GroupControllerGetCapabilitiesResponse, error) {
	rpc := &csi.GroupControllerServiceCapability_RPC{Type: csi.GroupControllerServiceCapability_RPC_CREATE_DELETE_GET_VOLUME_GROUP_SNAPSHOT}
	return &csi.GroupControllerGetCapabilitiesResponse{Capabilities: []*csi.GroupControllerServiceCapability{
		{Type: &csi.GroupControllerServiceCapability_Rpc{Rpc: rpc}},
	}}, nil
}

// CreateVolumeGroupSnapshot answers only once the group is whole, as CreateSnapshot does.
func (s *service) CreateVolumeGroupSnapshot(
	ctx context.Context, req *csi.CreateVolumeGroupSnapshotRequest,
) (*csi.CreateVolumeGroupSnapshotResponse, error) {
	if err := cmp.Or(checkName(req.GetName()), checkKeys(req.GetParameters())); err != nil {
		return nil, err
	}
	id, volumes := store.IDFor(req.GetName()), asSet(req.GetSourceVolumeIds())
	if len(volumes) == 0 {
		return nil, missing("a source volume ID")
	}
	if taken, err := s.groupTaken(id); err != nil {
		return nil, err
	} else if !taken {
		if err := s.takeGroup(ctx, req.GetName(), volumes); err != nil {
			return nil, err
		}
	}
	group, err := s.describeGroup(id, nil)
	if err != nil {
		return nil, err
	}
	sameSource := func(member *csi.Snapshot, volume string) bool { return member.GetSourceVolumeId() == volume }
	if !slices.EqualFunc(group.GetSnapshots(), volumes, sameSource) {
		return nil, status.Errorf(codes.AlreadyExists, "group snapshot %s exists, and is of other volumes", id)
	}
	return &csi.CreateVolumeGroupSnapshotResponse{GroupSnapshot: group}, nil
}

func (s *service) GetVolumeGroupSnapshot(
	_ context.Context, req *csi.GetVolumeGroupSnapshotRequest,
) (*csi.GetVolumeGroupSnapshotResponse, error) {
	if req.GetGroupSnapshotId() == "" {
		return nil, missing("the group snapshot ID")
	}
	group, err := s.describeGroup(req.GetGroupSnapshotId(), req.GetSnapshotIds())
	return &csi.GetVolumeGroupSnapshotResponse{GroupSnapshot: group}, err
}

func (s *service) DeleteVolumeGroupSnapshot(
	ctx context.Context, req *csi.DeleteVolumeGroupSnapshotRequest,
) (*csi.DeleteVolumeGroupSnapshotResponse, error) {
	id := req.GetGroupSnapshotId()
	if id == "" {
		return nil, missing("the group snapshot ID")
	}
	// A group that is still being copied must not appear after it was deleted.
	_, err := s.jobs.cancel(ctx, func(j *job) bool { return j.Purpose == control.ForGroup && store.IDFor(j.Name) == id })
	if err == nil {
		err = s.deleteGroup(ctx, id, req.GetSnapshotIds())
	}
	return &csi.DeleteVolumeGroupSnapshotResponse{}, err
}

func asSet(ids []string) []string { return slices.Compact(slices.Sorted(slices.Values(ids))) }

// checkMembers compares a caller's list of a group's snapshots, if it gave one.
func checkMembers(g store.Group, ids []string) error {
	if len(ids) > 0 && !slices.Equal(asSet(ids), asSet(g.Snapshots)) {
		return invalid("the snapshots of the group snapshot %s are %q", g.ID, g.Snapshots)
	}
	return nil
}

// group is get for the record of a group, and returns its pool too.
func (ps *pools) group(id string) (store.Group, *pool, error) {
	var doubt error
	for _, p := range ps.open {
		g, err := p.Group(id)
		if !errors.Is(err, store.ErrNotFound) {
			return g, p, err
		}
		doubt = cmp.Or(doubt, p.Check())
	}
	for _, err := range ps.down {
		doubt = err
	}
	if doubt != nil {
		return store.Group{}, nil, fmt.Errorf("group snapshot %q %w: %s", id, errUnsure, doubt.Error())
	}
	return store.Group{}, nil, fmt.Errorf("group snapshot %q: %w", id, store.ErrNotFound)
}

// groupTaken may overlook a pool that is down: the record lies with the first volume, so the group cannot be taken again.
func (s *service) groupTaken(id string) (bool, error) {
	g, _, err := s.pools.group(id)
	if errors.Is(err, store.ErrNotFound) || errors.Is(err, errUnsure) {
		return false, nil
	}
	return g.Whole, err
}

func (s *service) describeGroup(id string, members []string) (*csi.VolumeGroupSnapshot, error) {
	g, _, err := s.pools.group(id)
	if err == nil && !g.Whole {
		err = fmt.Errorf("group snapshot %q: %w", id, store.ErrNotFound)
	}
	if err := cmp.Or(err, checkMembers(g, members)); err != nil {
		return nil, err
	}
	group := &csi.VolumeGroupSnapshot{GroupSnapshotId: id, ReadyToUse: true}
	for _, member := range g.Snapshots {
		e, err := s.pools.get(store.Snapshot, member)
		if err != nil {
			// NotFound would tell the caller that there is nothing to delete.
			return nil, status.Errorf(codes.DataLoss, "group snapshot %s: %v", id, err)
		}
		group.Snapshots = append(group.Snapshots, describeSnapshot(e))
	}
	group.CreationTime = group.Snapshots[0].GetCreationTime()
	return group, nil
}

// refuseMember fails for a snapshot that its group still counts on.
func (s *service) refuseMember(id string) error {
	e, _ := s.pools.get(store.Snapshot, id) // The deletion reports a snapshot that cannot be read.
	if e == nil || e.Group == "" {
		return nil
	}
	if _, _, err := s.pools.group(e.Group); errors.Is(err, store.ErrNotFound) {
		return nil
	}
	return invalid("snapshot %s is part of the group snapshot %s, and is deleted only with it", id, e.Group)
}

func (s *service) deleteGroup(ctx context.Context, id string, members []string) error {
	unlock, err := s.groupLocks.Take(ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	g, in, err := s.pools.group(id)
	if errors.Is(err, store.ErrNotFound) {
		return nil
	}
	if err := cmp.Or(err, checkMembers(g, members)); err != nil {
		return err
	}
	if err := s.dissolve(ctx, g, in); err != nil {
		return fmt.Errorf("delete group snapshot %s: %w", id, err)
	}
	return nil
}

// dissolve deletes the members of a group whose lock the caller holds, and then its record.
func (s *service) dissolve(ctx context.Context, g store.Group, in *pool) error {
	eachMember := func(use func(*store.Entry) error) error {
		for _, id := range g.Snapshots {
			err := s.withEntry(ctx, store.Snapshot, id, func(e *store.Entry) error {
				if e.Group != g.ID {
					return nil
				}
				return use(e)
			})
			if err != nil && !errors.Is(err, store.ErrNotFound) {
				return err
			}
		}
		return nil
	}
	if g.Whole {
		// A restore from one member keeps them all.
		if err := eachMember(s.jobs.refuseRead); err != nil {
			return err
		}
		g.Whole = false
		if err := in.SaveGroup(g); err != nil {
			return err
		}
	}
	if err := eachMember(s.delete); err != nil {
		return err
	}
	return in.ForgetGroup(g)
}

// dropBrokenGroups removes what a crash left of a group that was being put in place, or deleted.
func (s *service) dropBrokenGroups() {
	for _, p := range s.pools.open {
		ids, err := p.Groups()
		for _, id := range ids {
			if unlock, free := s.groupLocks.Try(id); free {
				err = errors.Join(err, s.dropIfBroken(s.life, p, id))
				unlock()
			}
		}
		if err != nil {
			slog.Warn("a group snapshot needs attention", "pool", p.Pool, "error", err)
		}
	}
}

func (s *service) dropIfBroken(ctx context.Context, in *pool, id string) error {
	g, err := in.Group(id)
	if errors.Is(err, store.ErrNotFound) {
		return nil
	} else if err != nil || g.Whole {
		return err
	}
	return s.dissolve(ctx, g, in)
}
