//go:build linux || darwin

package driver

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"

	"github.com/stowage/stowage/internal/driver/backend"
	"github.com/stowage/stowage/internal/driver/store"
)

// Release thaws and detaches the loop devices of a store whose driver has stopped and whose volumes
// are unmounted. It keeps all data, and does nothing if there is no store.
func Release(dir string) error {
	view, err := store.Inspect(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	volumes, damaged, err := view.List(store.Volume)
	hasDevices := slices.ContainsFunc(volumes, func(v *store.Entry) bool { return v.Backend == store.ImageBackend })
	if err != nil || !hasDevices && len(damaged) == 0 {
		return err
	}
	return withStopped(view, func(s *service) error { return s.eachVolume("release", backend.Backend.Release) })
}

// Delete removes a volume or snapshot that is not in use. It asks the store's
// driver at address or, if address is empty, requires that driver to be stopped.
// A member of a group snapshot takes the others along.
func Delete(ctx context.Context, view *store.View, address string, kind store.Kind, id string) error {
	group := &csi.DeleteVolumeGroupSnapshotRequest{}
	if e, err := view.Get(kind, id); err == nil {
		group.GroupSnapshotId = e.Group
	}
	if address == "" {
		return withStopped(view, func(s *service) error {
			if err := s.deleteGroup(ctx, group.GetGroupSnapshotId(), nil); err != nil {
				return err
			}
			return s.deleteByID(ctx, kind, id)
		})
	}
	return withConnection(address, func(conn *grpc.ClientConn) error {
		// Another store may have an entry of the same ID, which nobody has checked.
		info, err := csi.NewIdentityClient(conn).GetPluginInfo(ctx, &csi.GetPluginInfoRequest{})
		if err != nil {
			return err
		}
		place, err := view.Place()
		if err != nil {
			return err
		}
		if info.GetName() != Name || !slices.Contains(slices.Collect(maps.Values(info.GetManifest())), place) {
			return fmt.Errorf("the driver at %s does not serve the store %s", address, view.Root)
		}
		if group.GetGroupSnapshotId() != "" {
			if _, err := csi.NewGroupControllerClient(conn).DeleteVolumeGroupSnapshot(ctx, group); err != nil {
				return err
			}
		}
		if kind == store.Snapshot {
			_, err = csi.NewControllerClient(conn).DeleteSnapshot(ctx, &csi.DeleteSnapshotRequest{SnapshotId: id})
		} else {
			_, err = csi.NewControllerClient(conn).DeleteVolume(ctx, &csi.DeleteVolumeRequest{VolumeId: id})
		}
		return err
	})
}

// withStopped takes the place of a store's driver for a moment.
func withStopped(view *store.View, use func(*service) error) error {
	st, err := store.Open(view.Root, store.Options{Pool: DefaultPool, Node: view.Node, Mode: view.Mode})
	if err != nil {
		return err
	}
	all := &pools{open: []*pool{{st, newBackends(st, false)}}}
	return errors.Join(use(newService(context.Background(), all, Options{NodeName: view.Node, Mode: view.Mode})), st.Close())
}
