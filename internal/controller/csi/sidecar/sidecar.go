// Package sidecar runs, for each CSI driver, the reconcilers that would otherwise be its sidecar
// containers.
package sidecar

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"sync"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics"

	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/rules/locality"
)

func init() { metrics.Registry.MustRegister(csiclient.Metrics()) }

// DriverNames waits for the drivers and returns their names, sorted.
func DriverNames(ctx context.Context, opts Options) ([]string, error) {
	opts, err := opts.complete()
	if err != nil {
		return nil, err
	}
	var names []string
	for _, address := range opts.Addresses {
		driver, err := csiclient.Connect(ctx, address, csiclient.Options{Timeout: opts.Timeout})
		if err != nil {
			return nil, err
		}
		names = append(names, driver.Name)
		if err := driver.Close(); err != nil {
			return nil, err
		}
	}
	slices.Sort(names)
	return names, nil
}

// Setup returns at once. Each driver's reconcilers start when its socket answers, so a driver that
// is down holds up neither the others nor the rest of the manager. Until then it is not ready.
// The function that Setup returns reports whether a driver of some name is being driven.
func Setup(_ context.Context, mgr manager.Manager, opts Options) (drives func(driver string) bool, _ error) {
	opts, err := opts.complete()
	s := &sidecars{Options: opts, mgr: mgr}
	if err != nil || len(opts.Addresses) == 0 {
		return s.drives, err
	}
	for _, address := range opts.Addresses {
		if err := mgr.Add(connection{s, address}); err != nil {
			return nil, err
		}
	}
	return s.drives, mgr.AddReadyzCheck("csi-drivers", s.ready)
}

type sidecars struct {
	Options
	mgr manager.Manager

	// settingUp admits one driver at a time, since they share indexes.
	settingUp sync.Mutex
	mu        sync.Mutex
	drivers   []*csiclient.Driver
}

func (s *sidecars) connected() []*csiclient.Driver {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.drivers)
}

func (s *sidecars) drives(name string) bool {
	return slices.ContainsFunc(s.connected(), func(d *csiclient.Driver) bool { return d.Name == name })
}

func (s *sidecars) ready(request *http.Request) error {
	drivers := s.connected()
	if len(drivers) < len(s.Addresses) {
		return errors.New("waiting for a CSI driver")
	}
	for _, driver := range drivers {
		if err := driver.Probe(request.Context()); err != nil {
			return fmt.Errorf("driver %s: %w", driver.Name, err)
		}
	}
	return nil
}

// connection is the life of one driver in the manager.
type connection struct {
	*sidecars
	address string
}

// NeedLeaderElection is false so that a standby is connected by the time it takes over.
func (connection) NeedLeaderElection() bool { return false }

// Start implements manager.Runnable.
func (c connection) Start(ctx context.Context) error {
	driver, err := csiclient.Connect(ctx, c.address, csiclient.Options{Timeout: c.Timeout, Timeouts: c.Except.Timeout, Permit: c.Permit})
	if err == nil {
		defer func() { _ = driver.Close() }()
		err = c.setUp(ctx, driver)
	}
	if err != nil && ctx.Err() == nil {
		return err
	}
	<-ctx.Done()
	return nil
}

func (s *sidecars) setUp(ctx context.Context, driver *csiclient.Driver) error {
	s.settingUp.Lock()
	defer s.settingUp.Unlock()
	if s.drives(driver.Name) {
		return fmt.Errorf("two CSI addresses lead to the driver %s", driver.Name)
	}
	if err := s.addReconcilers(ctx, driver); err != nil {
		return fmt.Errorf("set up the CSI driver %s: %w", driver.Name, err)
	}
	slog.Info("driving a CSI driver", "driver", driver.Name, "node", s.NodeName)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.drivers = append(s.drivers, driver)
	return nil
}

// home returns the one node whose disks a driver has, or nil if it reaches all. CSI has no way to
// ask which it is, so another vendor's driver counts as local only in per-node mode. The driver
// knows its topology before the node has registered.
func (s *sidecars) home(ctx context.Context, driver *csiclient.Driver) (*locality.Node, error) {
	// Behind stowagetest the local driver has no topology, and is the only one.
	if s.NodeName == "" && (driver.Name != locality.LocalDriver || !driver.HasTopology()) {
		return nil, nil
	}
	info, err := driver.NodeGetInfo(ctx, &csi.NodeGetInfoRequest{})
	if err != nil {
		return nil, err
	}
	segment := info.GetAccessibleTopology().GetSegments()
	if !driver.HasTopology() || len(segment) == 0 {
		return nil, errors.New("per-node mode needs a driver that reports its topology")
	}
	return &locality.Node{Name: cmp.Or(s.NodeName, info.GetNodeId()), Topology: segment}, nil
}
