// Package faultdriver is a CSI driver for tests. It speaks real gRPC, needs attachment, and keeps
// its disks in a ledger, not on storage. A test can make any call fail, hang or lose its answer.
//
// The driver does what it is told even where that would harm data, and notes it as a violation,
// which fails the test at its end.
package faultdriver

import (
	"cmp"
	"context"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
)

// TopologyKey is the key of the driver's topology, where Options turns that on.
const TopologyKey = "fault.stowage.local/zone"

// Options configures a driver. The zero value has every capability but topology and groups.
type Options struct {
	// Name defaults to fault.stowage.local. Tests that share a cluster give each driver its own.
	Name string
	// NodeID and Zone are what NodeGetInfo answers. NodeID defaults to "node".
	NodeID, Zone string
	// Topology confines each disk to the first preferred zone that has room.
	Topology bool
	// Without and WithoutNode list capabilities that the driver lacks.
	Without     []csi.ControllerServiceCapability_RPC_Type
	WithoutNode []csi.NodeServiceCapability_RPC_Type
	// OfflineExpansion refuses to expand an attached disk.
	OfflineExpansion bool
	// NodeExpansion makes controller expansion ask for node expansion.
	NodeExpansion bool
	// MaxBytes, if set, makes larger sizes OutOfRange.
	MaxBytes int64
	// Groups adds the GroupController service.
	Groups bool
	// Thin makes disks whatever room is left, and reports MaxBytes as the maximum volume size.
	Thin bool
}

// Driver is a running driver.
type Driver struct {
	// Name is the driver's name, and Address the path of its socket.
	Name, Address string

	opts Options

	mu              sync.Mutex
	disks           map[string]*Disk
	snapshots       map[string]*Snapshot
	capacity        map[string]int64
	serial          int
	snapshotsUnripe bool
	faults          map[string][]*injection
	requests        map[string][]proto.Message
	violations      []string
}

// Start serves a driver until the test ends.
func Start(tb testing.TB, opts Options) *Driver {
	tb.Helper()
	// A test's own directory can be too long for a socket's path.
	dir, err := os.MkdirTemp("", "csi")
	if err != nil {
		tb.Fatal(err)
	}
	d := &Driver{
		Name: cmp.Or(opts.Name, "fault.stowage.local"), Address: filepath.Join(dir, "csi.sock"), opts: opts,
		disks: map[string]*Disk{}, snapshots: map[string]*Snapshot{}, capacity: map[string]int64{},
		faults: map[string][]*injection{}, requests: map[string][]proto.Message{},
	}
	listener, err := net.Listen("unix", d.Address)
	if err != nil {
		tb.Fatal(err)
	}
	server := grpc.NewServer(grpc.UnaryInterceptor(d.intercept))
	csi.RegisterIdentityServer(server, identityService{d: d})
	csi.RegisterControllerServer(server, controllerService{d: d})
	csi.RegisterGroupControllerServer(server, groupService{d: d})
	csi.RegisterNodeServer(server, nodeService{d: d})
	go func() { _ = server.Serve(listener) }()
	tb.Cleanup(func() {
		server.Stop()
		if err := os.RemoveAll(dir); err != nil {
			tb.Error(err)
		}
		for _, violation := range d.TakeViolations() {
			tb.Errorf("driver %s: %s", d.Name, violation)
		}
	})
	return d
}

func (d *Driver) can(t csi.ControllerServiceCapability_RPC_Type) bool {
	return !slices.Contains(d.opts.Without, t)
}

type identityService struct {
	csi.UnimplementedIdentityServer
	d *Driver
}

func (s identityService) Probe(context.Context, *csi.ProbeRequest) (*csi.ProbeResponse, error) {
	return &csi.ProbeResponse{}, nil
}

func (s identityService) GetPluginInfo(context.Context, *csi.GetPluginInfoRequest) (*csi.GetPluginInfoResponse, error) {
	return &csi.GetPluginInfoResponse{Name: s.d.Name, VendorVersion: "test"}, nil
}

func (s identityService) GetPluginCapabilities(
	context.Context, *csi.GetPluginCapabilitiesRequest,
) (*csi.GetPluginCapabilitiesResponse, error) {
	service := func(t csi.PluginCapability_Service_Type) *csi.PluginCapability {
		return &csi.PluginCapability{Type: &csi.PluginCapability_Service_{Service: &csi.PluginCapability_Service{Type: t}}}
	}
	expansion := &csi.PluginCapability_VolumeExpansion{Type: csi.PluginCapability_VolumeExpansion_ONLINE}
	if s.d.opts.OfflineExpansion {
		expansion.Type = csi.PluginCapability_VolumeExpansion_OFFLINE
	}
	capabilities := []*csi.PluginCapability{
		service(csi.PluginCapability_Service_CONTROLLER_SERVICE),
		{Type: &csi.PluginCapability_VolumeExpansion_{VolumeExpansion: expansion}},
	}
	if s.d.opts.Groups {
		capabilities = append(capabilities, service(csi.PluginCapability_Service_GROUP_CONTROLLER_SERVICE))
	}
	if s.d.opts.Topology {
		capabilities = append(capabilities, service(csi.PluginCapability_Service_VOLUME_ACCESSIBILITY_CONSTRAINTS))
	}
	return &csi.GetPluginCapabilitiesResponse{Capabilities: capabilities}, nil
}
