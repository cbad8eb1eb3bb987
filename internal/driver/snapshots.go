//go:build linux || darwin

package driver

import (
	"context"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/driver/store"
)

func (s *service) CreateSnapshot(ctx context.Context, req *csi.CreateSnapshotRequest) (*csi.CreateSnapshotResponse, error) {
	if err := checkName(req.GetName()); err != nil {
		return nil, err
	}
	if req.GetSourceVolumeId() == "" {
		return nil, missing("the source volume ID")
	}
	if err := checkKeys(req.GetParameters(), control.RepositoryParameter, control.ClaimParameter); err != nil {
		return nil, err
	}
	take := s.takeSnapshot
	if _, isBackup := req.GetParameters()[control.RepositoryParameter]; isBackup {
		take = s.takeBackup
	}
	snapshot, err := take(ctx, req)
	if err != nil {
		return nil, err
	}
	if snapshot.Group != "" {
		return nil, status.Errorf(codes.AlreadyExists, "snapshot %s exists, as part of the group %s", snapshot.ID, snapshot.Group)
	}
	if snapshot.Source.ID != req.GetSourceVolumeId() {
		return nil, status.Errorf(codes.AlreadyExists, "snapshot %s exists, and is of volume %s", snapshot.ID, snapshot.Source.ID)
	}
	return &csi.CreateSnapshotResponse{Snapshot: describeSnapshot(snapshot)}, nil
}

// takeSnapshot answers only once the snapshot is whole. Its instant is at the end of the copy, and callers
// take any earlier answer to mean that the application may go on.
func (s *service) takeSnapshot(ctx context.Context, req *csi.CreateSnapshotRequest) (*store.Entry, error) {
	name := req.GetName()
	if snapshot, err := s.pools.existing(store.Snapshot, store.IDFor(name)); snapshot != nil || err != nil {
		return snapshot, err
	}
	v, err := s.pools.get(store.Volume, req.GetSourceVolumeId())
	if err != nil {
		return nil, err
	}
	return s.copyEntry(ctx, s.pools.of(v), store.Snapshot, snapshotRecord(name, v), v)
}

func snapshotRecord(name string, v *store.Entry) store.Record {
	return store.Record{
		Name: name, Created: time.Now().UTC(), Claim: v.Claim, Source: v.Key(),
		Backend: v.Backend, Size: v.Size, Block: v.Block, Filesystem: v.Filesystem,
	}
}

func (s *service) DeleteSnapshot(ctx context.Context, req *csi.DeleteSnapshotRequest) (*csi.DeleteSnapshotResponse, error) {
	if req.GetSnapshotId() == "" {
		return nil, missing("the snapshot ID")
	}
	if name, id, isBackup := control.ParseBackupHandle(req.GetSnapshotId()); isBackup {
		return &csi.DeleteSnapshotResponse{}, s.deleteBackup(ctx, name, id)
	}
	if err := s.refuseMember(req.GetSnapshotId()); err != nil {
		return nil, err
	}
	return &csi.DeleteSnapshotResponse{}, s.deleteByID(ctx, store.Snapshot, req.GetSnapshotId())
}

func describeSnapshot(e *store.Entry) *csi.Snapshot {
	return &csi.Snapshot{
		SnapshotId: e.ID, SourceVolumeId: e.Source.ID, SizeBytes: e.Size, CreationTime: timestamppb.New(e.Created), ReadyToUse: true,
		GroupSnapshotId: e.Group,
	}
}
