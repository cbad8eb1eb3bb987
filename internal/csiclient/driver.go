// Package csiclient is the one place that calls a CSI driver.
//
// A Driver has the methods of the CSI Controller, GroupController and Node services. Every call is checked against
// the driver's capabilities, waits for earlier calls on the same volume, has a deadline, is
// measured, and returns an error that holds none of the request's secrets. Classify says what such
// an error means for the volume.
package csiclient

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/stowage/stowage/internal/keylock"
	"github.com/stowage/stowage/internal/rules/stock"
	"github.com/stowage/stowage/internal/socket"
)

// DefaultTimeout bounds a call unless Options says otherwise.
const DefaultTimeout = 2 * time.Minute

const (
	probeInterval = 50 * time.Millisecond
	// firstNotice spares the warning when the driver is starting alongside.
	firstNotice  = time.Second
	laterNotices = 10 * time.Second
)

// Services selects the CSI services that the caller uses. A driver's controller and node halves
// are often separate processes, each of which serves only its own.
type Services int

const (
	// ControllerService is used where the driver offers it.
	ControllerService Services = 1 << iota
	// NodeService must be served if it is the only one asked for.
	NodeService
)

// Options configures Connect.
type Options struct {
	// Services defaults to both.
	Services Services
	// Timeout bounds each call. It defaults to DefaultTimeout.
	Timeout time.Duration
	// Timeouts take its place for the calls of single sidecars.
	Timeouts map[stock.Sidecar]time.Duration
	// Permit, if set, is asked just before each call that changes a volume or a snapshot. If it
	// returns an error, the call is not made and counts as unanswered.
	Permit func() error
}

// Driver is a connection to a CSI driver. It is safe for concurrent use, and reconnects when the
// driver restarts.
type Driver struct {
	csi.ControllerClient
	csi.GroupControllerClient
	csi.NodeClient

	// Name is the driver's name, as classes and volumes spell it.
	Name string

	conn     *grpc.ClientConn
	patience patience
	permit   func() error
	busy     keylock.Set[string]

	plugin     []*csi.PluginCapability
	controller []csi.ControllerServiceCapability_RPC_Type
	group      []csi.GroupControllerServiceCapability_RPC_Type
	node       []csi.NodeServiceCapability_RPC_Type
}

// Connect waits until the driver at address, a socket's path or unix:// URL, is ready or ctx ends,
// then reads its name and capabilities.
func Connect(ctx context.Context, address string, opts Options) (*Driver, error) {
	d := &Driver{patience: patience{usual: cmp.Or(opts.Timeout, DefaultTimeout), separate: opts.Timeouts}, permit: opts.Permit}
	conn, err := socket.GRPC(address,
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 20 * time.Millisecond, Multiplier: 1.3, MaxDelay: time.Second},
			MinConnectTimeout: 20 * time.Second,
		}),
		grpc.WithIdleTimeout(0),
		// gRPC reports an oversized answer as ResourceExhausted, which from a driver means
		// that nothing was made.
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
		grpc.WithUnaryInterceptor(d.call),
	)
	if err != nil {
		return nil, fmt.Errorf("connect to the CSI driver at %s: %w", address, err)
	}
	d.conn, d.ControllerClient, d.NodeClient = conn, csi.NewControllerClient(conn), csi.NewNodeClient(conn)
	d.GroupControllerClient = csi.NewGroupControllerClient(conn)

	if err := d.waitUntilReady(ctx, address, cmp.Or(opts.Services, ControllerService|NodeService)); err != nil {
		return nil, errors.Join(fmt.Errorf("connect to the CSI driver at %s: %w", address, err), conn.Close())
	}
	return d, nil
}

// Conn returns the connection, for a driver's calls beyond CSI. They get a deadline and a classifiable error too.
func (d *Driver) Conn() grpc.ClientConnInterface { return d.conn }

// Close ends the connection.
func (d *Driver) Close() error { return d.conn.Close() }

// Probe returns nil if the driver answers and calls itself ready.
func (d *Driver) Probe(ctx context.Context) error {
	resp, err := csi.NewIdentityClient(d.conn).Probe(ctx, &csi.ProbeRequest{})
	if err != nil {
		return err
	}
	// By the specification, a driver that leaves the field out is ready.
	if resp.GetReady() != nil && !resp.GetReady().GetValue() {
		return errors.New("the driver is still starting")
	}
	return nil
}

func (d *Driver) waitUntilReady(ctx context.Context, address string, services Services) error {
	noticeAt := time.Now().Add(firstNotice)
	for {
		err := d.Probe(ctx)
		if err == nil {
			// A driver that restarts just now is waited for again.
			err = d.identify(ctx, services)
			if status.Code(err) != codes.Unavailable {
				return err
			}
		} else if status.Code(err) == codes.Unimplemented {
			return err
		}
		if time.Now().After(noticeAt) {
			slog.Warn("waiting for the CSI driver", "address", address, "error", err)
			noticeAt = time.Now().Add(laterNotices)
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", ctx.Err(), err)
		case <-time.After(probeInterval):
		}
	}
}

func (d *Driver) identify(ctx context.Context, services Services) error {
	identity := csi.NewIdentityClient(d.conn)
	info, err := identity.GetPluginInfo(ctx, &csi.GetPluginInfoRequest{})
	if err != nil {
		return err
	}
	d.Name = info.GetName()
	if d.Name == "" {
		return errors.New("the driver has no name")
	}
	plugin, err := identity.GetPluginCapabilities(ctx, &csi.GetPluginCapabilitiesRequest{})
	if err != nil {
		return err
	}
	d.plugin, d.controller, d.group, d.node = plugin.GetCapabilities(), nil, nil, nil

	if services&ControllerService != 0 && d.HasService(csi.PluginCapability_Service_CONTROLLER_SERVICE) {
		resp, err := d.ControllerGetCapabilities(ctx, &csi.ControllerGetCapabilitiesRequest{})
		if err != nil {
			return err
		}
		for _, c := range resp.GetCapabilities() {
			d.controller = append(d.controller, c.GetRpc().GetType())
		}
	}
	if services&ControllerService != 0 && d.HasService(csi.PluginCapability_Service_GROUP_CONTROLLER_SERVICE) {
		// A driver that announces the service and does not serve it has no groups.
		resp, err := d.GroupControllerGetCapabilities(ctx, &csi.GroupControllerGetCapabilitiesRequest{})
		if Classify(err) == MayHaveHappened {
			return err
		}
		for _, c := range resp.GetCapabilities() {
			d.group = append(d.group, c.GetRpc().GetType())
		}
	}
	if services&NodeService != 0 {
		resp, err := d.NodeGetCapabilities(ctx, &csi.NodeGetCapabilitiesRequest{})
		if err != nil && (services == NodeService || Classify(err) == MayHaveHappened) {
			return err
		}
		for _, c := range resp.GetCapabilities() {
			d.node = append(d.node, c.GetRpc().GetType())
		}
	}
	return nil
}

// HasService reports whether the driver offers a plugin-wide capability.
func (d *Driver) HasService(t csi.PluginCapability_Service_Type) bool {
	return slices.ContainsFunc(d.plugin, func(c *csi.PluginCapability) bool { return c.GetService().GetType() == t })
}

// HasTopology reports whether the driver's volumes are reachable from some nodes only.
func (d *Driver) HasTopology() bool {
	return d.HasService(csi.PluginCapability_Service_VOLUME_ACCESSIBILITY_CONSTRAINTS)
}

// HasExpansion reports whether the driver declares online or offline expansion.
func (d *Driver) HasExpansion(t csi.PluginCapability_VolumeExpansion_Type) bool {
	return slices.ContainsFunc(d.plugin, func(c *csi.PluginCapability) bool { return c.GetVolumeExpansion().GetType() == t })
}

// ControllerCan reports whether the driver's Controller service has a capability.
func (d *Driver) ControllerCan(t csi.ControllerServiceCapability_RPC_Type) bool {
	return slices.Contains(d.controller, t)
}

// GroupCan reports whether the driver's GroupController service has a capability.
func (d *Driver) GroupCan(t csi.GroupControllerServiceCapability_RPC_Type) bool {
	return slices.Contains(d.group, t)
}

// NodeCan reports whether the driver's Node service has a capability.
func (d *Driver) NodeCan(t csi.NodeServiceCapability_RPC_Type) bool {
	return slices.Contains(d.node, t)
}
