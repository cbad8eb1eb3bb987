//go:build linux || darwin

package stowagetest

import (
	"context"
	"errors"
	"sync"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/rules/provisioning"
	"github.com/stowage/stowage/internal/socket"
)

// storedSize is every volume's size in the store. Any disk could hold it, and the driver warns only of more data than that.
const storedSize = 64 << 20

// lenient stands before the driver and lifts the limits that only matter to a
// mounted volume. An operator's tests ask for what production has, such as a
// shared terabyte in three zones, which the driver would rightly refuse on a laptop.
type lenient struct {
	csi.UnimplementedIdentityServer
	csi.UnimplementedControllerServer
	csi.UnimplementedNodeServer
	driver *csiclient.Driver
	// node is empty if the volumes are said to be everywhere.
	node   string
	faults *faults

	mu sync.Mutex
	// sizes holds the size that each volume and snapshot is said to have, by its ID.
	sizes map[string]int64
	// claims maps a volume's ID to the types.NamespacedName of the claim that it was made for.
	claims sync.Map
}

func serveLeniently(ctx context.Context, parts *errgroup.Group, n *node, f *faults) error {
	driver, err := csiclient.Connect(ctx, n.path("driver.sock"), csiclient.Options{Services: csiclient.ControllerService})
	if err != nil {
		return err
	}
	listener, err := socket.Listen(n.path("csi.sock"))
	if err != nil {
		return errors.Join(err, driver.Close())
	}
	server, l := grpc.NewServer(), &lenient{driver: driver, faults: f, sizes: map[string]int64{}}
	csi.RegisterIdentityServer(server, l)
	csi.RegisterControllerServer(server, l)
	csi.RegisterNodeServer(server, l)
	if n.name != nowhere {
		l.node = n.name
	}
	context.AfterFunc(ctx, server.Stop)
	parts.Go(func() error {
		if err := errors.Join(server.Serve(listener), driver.Close()); ctx.Err() == nil {
			return err
		}
		return nil
	})
	return nil
}

// atLeast raises the size of a volume or snapshot, and returns it.
func (l *lenient) atLeast(id string, size int64) int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.sizes[id] = max(l.sizes[id], size)
	return l.sizes[id]
}

func (*lenient) Probe(context.Context, *csi.ProbeRequest) (*csi.ProbeResponse, error) {
	return &csi.ProbeResponse{}, nil
}

func (l *lenient) GetPluginInfo(context.Context, *csi.GetPluginInfoRequest) (*csi.GetPluginInfoResponse, error) {
	return &csi.GetPluginInfoResponse{Name: l.driver.Name}, nil
}

func (l *lenient) GetPluginCapabilities(context.Context, *csi.GetPluginCapabilitiesRequest) (*csi.GetPluginCapabilitiesResponse, error) {
	online := &csi.PluginCapability_VolumeExpansion{Type: csi.PluginCapability_VolumeExpansion_ONLINE}
	capabilities := []*csi.PluginCapability{
		service(csi.PluginCapability_Service_CONTROLLER_SERVICE),
		{Type: &csi.PluginCapability_VolumeExpansion_{VolumeExpansion: online}},
	}
	if l.node != "" {
		capabilities = append(capabilities, service(csi.PluginCapability_Service_VOLUME_ACCESSIBILITY_CONSTRAINTS))
	}
	return &csi.GetPluginCapabilitiesResponse{Capabilities: capabilities}, nil
}

func service(kind csi.PluginCapability_Service_Type) *csi.PluginCapability {
	return &csi.PluginCapability{Type: &csi.PluginCapability_Service_{Service: &csi.PluginCapability_Service{Type: kind}}}
}

func (l *lenient) NodeGetInfo(ctx context.Context, request *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	return l.driver.NodeGetInfo(ctx, request)
}

func (*lenient) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	return &csi.NodeGetCapabilitiesResponse{}, nil
}

func (*lenient) ControllerGetCapabilities(
	context.Context, *csi.ControllerGetCapabilitiesRequest,
) (*csi.ControllerGetCapabilitiesResponse, error) {
	response := &csi.ControllerGetCapabilitiesResponse{}
	for _, call := range []csi.ControllerServiceCapability_RPC_Type{
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME,
		csi.ControllerServiceCapability_RPC_CLONE_VOLUME,
		csi.ControllerServiceCapability_RPC_EXPAND_VOLUME,
		csi.ControllerServiceCapability_RPC_MODIFY_VOLUME,
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT,
		csi.ControllerServiceCapability_RPC_LIST_SNAPSHOTS,
	} {
		response.Capabilities = append(response.Capabilities, &csi.ControllerServiceCapability{
			Type: &csi.ControllerServiceCapability_Rpc{Rpc: &csi.ControllerServiceCapability_RPC{Type: call}},
		})
	}
	return response, nil
}

func (l *lenient) CreateVolume(ctx context.Context, request *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	claim := types.NamespacedName{
		Namespace: request.GetParameters()[provisioning.ReservedPrefix+"pvc/namespace"],
		Name:      request.GetParameters()[provisioning.ReservedPrefix+"pvc/name"],
	}
	for _, fault := range []Fault{SlowProvisioning, FailedProvisioning} {
		if err := l.faults.meet(ctx, fault, claim); err != nil {
			return nil, err
		}
	}
	response, err := l.driver.CreateVolume(ctx, &csi.CreateVolumeRequest{
		Name:                request.GetName(),
		VolumeContentSource: request.GetVolumeContentSource(),
		CapacityRange:       &csi.CapacityRange{RequiredBytes: storedSize},
		VolumeCapabilities: []*csi.VolumeCapability{{
			AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{}},
			AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
		}},
	})
	if err != nil {
		return nil, err
	}
	volume := response.GetVolume()
	l.claims.Store(volume.GetVolumeId(), claim)
	volume.CapacityBytes = l.atLeast(volume.GetVolumeId(), request.GetCapacityRange().GetRequiredBytes())
	if l.node == "" {
		volume.AccessibleTopology = nil
	}
	return response, nil
}

func (l *lenient) DeleteVolume(ctx context.Context, request *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	return l.driver.DeleteVolume(ctx, request)
}

func (l *lenient) ControllerExpandVolume(
	ctx context.Context, request *csi.ControllerExpandVolumeRequest,
) (*csi.ControllerExpandVolumeResponse, error) {
	if claim, known := l.claims.Load(request.GetVolumeId()); known {
		if err := l.faults.meet(ctx, FailedExpansion, claim.(types.NamespacedName)); err != nil {
			return nil, err
		}
	}
	size := l.atLeast(request.GetVolumeId(), request.GetCapacityRange().GetRequiredBytes())
	return &csi.ControllerExpandVolumeResponse{CapacityBytes: size}, nil
}

func (*lenient) ControllerModifyVolume(context.Context, *csi.ControllerModifyVolumeRequest) (*csi.ControllerModifyVolumeResponse, error) {
	return &csi.ControllerModifyVolumeResponse{}, nil
}

func (l *lenient) CreateSnapshot(ctx context.Context, request *csi.CreateSnapshotRequest) (*csi.CreateSnapshotResponse, error) {
	response, err := l.driver.CreateSnapshot(ctx, &csi.CreateSnapshotRequest{
		Name: request.GetName(), SourceVolumeId: request.GetSourceVolumeId(),
	})
	if err != nil {
		return nil, err
	}
	response.Snapshot.SizeBytes = l.atLeast(response.GetSnapshot().GetSnapshotId(), l.atLeast(request.GetSourceVolumeId(), 0))
	return response, nil
}

func (l *lenient) DeleteSnapshot(ctx context.Context, request *csi.DeleteSnapshotRequest) (*csi.DeleteSnapshotResponse, error) {
	return l.driver.DeleteSnapshot(ctx, request)
}

func (l *lenient) ListSnapshots(ctx context.Context, request *csi.ListSnapshotsRequest) (*csi.ListSnapshotsResponse, error) {
	response, err := l.driver.ListSnapshots(ctx, request)
	for _, entry := range response.GetEntries() {
		entry.Snapshot.SizeBytes = l.atLeast(entry.GetSnapshot().GetSnapshotId(), 0)
	}
	return response, err
}
