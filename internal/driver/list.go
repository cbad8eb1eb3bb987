//go:build linux || darwin

package driver

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/stowage/stowage/internal/driver/backup"
	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/driver/store"
)

func (s *service) ListVolumes(_ context.Context, req *csi.ListVolumesRequest) (*csi.ListVolumesResponse, error) {
	persistent := func(v *store.Entry) bool { return !v.Inline && v.Role == store.Live }
	volumes, next, err := s.list(store.Volume, req.GetStartingToken(), req.GetMaxEntries(), persistent)
	response := &csi.ListVolumesResponse{NextToken: next}
	for _, v := range volumes {
		response.Entries = append(response.Entries, &csi.ListVolumesResponse_Entry{Volume: s.describe(v)})
	}
	return response, err
}

// list returns one page. A token holds the last ID served, so it stays good while entries come and go.
func (s *service) list(kind store.Kind, token string, limit int32, keep func(*store.Entry) bool) ([]*store.Entry, string, error) {
	const prefix = "after:"
	after, ours := strings.CutPrefix(token, prefix)
	switch {
	case limit < 0:
		return nil, "", invalid("max_entries is negative")
	case token != "" && !ours:
		return nil, "", status.Errorf(codes.Aborted, "%q is not a token of this driver", token)
	}
	page, err := s.pools.list(kind)
	page = slices.DeleteFunc(page, func(e *store.Entry) bool { return e.ID <= after || !keep(e) })
	if limit > 0 && len(page) > int(limit) {
		return page[:limit], prefix + page[limit-1].ID, err
	}
	return page, "", err
}

func (s *service) ListSnapshots(ctx context.Context, req *csi.ListSnapshotsRequest) (*csi.ListSnapshotsResponse, error) {
	id, source := req.GetSnapshotId(), req.GetSourceVolumeId()
	snapshots, next, err := s.list(store.Snapshot, req.GetStartingToken(), req.GetMaxEntries(), func(e *store.Entry) bool {
		return (id == "" || id == e.ID) && (source == "" || source == e.Source.ID)
	})
	// Backups belong to no node, so they are listed only by their ID.
	if _, _, isBackup := control.ParseBackupHandle(id); isBackup && err == nil {
		found, err := s.findSnapshot(ctx, id)
		if err != nil && !errors.Is(err, backup.ErrNoBackup) {
			return nil, err
		}
		if err == nil && cmp.Or(source, found.Source.ID) == found.Source.ID {
			snapshots = append(snapshots, found)
		}
	}
	response := &csi.ListSnapshotsResponse{NextToken: next}
	for _, snapshot := range snapshots {
		response.Entries = append(response.Entries, &csi.ListSnapshotsResponse_Entry{Snapshot: describeSnapshot(snapshot)})
	}
	return response, err
}
