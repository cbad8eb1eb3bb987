// Package plugins keeps the node's connections to CSI drivers: those at given addresses, and those that
// announce themselves in a directory by the kubelet's plugin registration protocol.
package plugins

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/node/work"
)

// Plugin is a connected driver, and what it says of this node.
type Plugin struct {
	*csiclient.Driver
	Address string
	Info    *csi.NodeGetInfoResponse

	// origin is the flag's value or the registration socket that brought the driver.
	origin string
}

// Set is the drivers of a node. It is safe for concurrent use.
type Set struct {
	timeout time.Duration
	changed func()

	mu sync.Mutex
	// plugins is in the order of arrival. During an upgrade two have one name, and the newer serves.
	plugins  []Plugin
	problems map[string]string
}

// NewSet returns an empty set whose drivers' calls have a timeout. It calls changed after a driver
// has come or gone.
func NewSet(timeout time.Duration, changed func()) *Set {
	return &Set{timeout: timeout, changed: changed, problems: map[string]string{}}
}

// Driver returns the driver of a name, or nil.
func (s *Set) Driver(name string) *csiclient.Driver {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, plugin := range slices.Backward(s.plugins) {
		if plugin.Name == name {
			return plugin.Driver
		}
	}
	return nil
}

// All returns the drivers that serve, by name.
func (s *Set) All() []Plugin {
	s.mu.Lock()
	defer s.mu.Unlock()
	byName := map[string]Plugin{}
	for _, plugin := range s.plugins {
		byName[plugin.Name] = plugin
	}
	return slices.SortedFunc(maps.Values(byName), func(a, b Plugin) int { return cmp.Compare(a.Name, b.Name) })
}

// Problems says which drivers are not connected, and why.
func (s *Set) Problems() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Sorted(maps.Values(s.problems))
}

// Run connects to the drivers at addresses and to those that register in directory, until ctx ends.
func (s *Set) Run(ctx context.Context, addresses []string, directory string) error {
	ctx, cancel := context.WithCancel(ctx)
	given := work.New(ctx, func(ctx context.Context, address string) error {
		s.note(address, "waiting for the CSI driver at "+address)
		plugin, err := s.connect(ctx, address, address)
		if err == nil {
			s.replace(address, &plugin)
		}
		return s.outcome(ctx, address, err)
	})
	for _, address := range slices.Compact(slices.Sorted(slices.Values(addresses))) {
		given.Wake(address)
	}
	registered := work.New(ctx, func(ctx context.Context, socket string) error {
		return s.outcome(ctx, socket, s.register(ctx, socket))
	})
	err := watch(ctx, directory, registered.Wake)
	cancel()
	given.Wait()
	registered.Wait()

	s.mu.Lock()
	defer s.mu.Unlock()
	for _, plugin := range s.plugins {
		err = errors.Join(err, plugin.Close())
	}
	return err
}

func (s *Set) connect(ctx context.Context, origin, address string) (Plugin, error) {
	driver, err := csiclient.Connect(ctx, address, csiclient.Options{Services: csiclient.NodeService, Timeout: s.timeout})
	if err != nil {
		return Plugin{}, err
	}
	info, err := driver.NodeGetInfo(ctx, &csi.NodeGetInfoRequest{})
	if err == nil && info.GetNodeId() == "" {
		err = errors.New("NodeGetInfo gave no node ID")
	}
	if err != nil {
		return Plugin{}, errors.Join(fmt.Errorf("CSI driver %s: %w", driver.Name, err), driver.Close())
	}
	return Plugin{Driver: driver, Address: address, Info: info, origin: origin}, nil
}

// replace drops the driver that came from origin, if any, and adds plugin, if any.
func (s *Set) replace(origin string, plugin *Plugin) {
	s.mu.Lock()
	i := slices.IndexFunc(s.plugins, func(p Plugin) bool { return p.origin == origin })
	if i >= 0 {
		slog.Info("a CSI driver has gone", "driver", s.plugins[i].Name, "error", s.plugins[i].Close())
		s.plugins = slices.Delete(s.plugins, i, i+1)
	}
	if plugin != nil {
		slog.Info("connected to a CSI driver", "driver", plugin.Name, "address", plugin.Address)
		s.plugins = append(s.plugins, *plugin)
	}
	s.mu.Unlock()
	if i >= 0 || plugin != nil {
		s.changed()
	}
}

func (s *Set) outcome(ctx context.Context, origin string, err error) error {
	if err == nil || ctx.Err() != nil {
		s.note(origin, "")
	} else if s.note(origin, origin+": "+err.Error()) {
		slog.Warn("cannot use a CSI driver", "socket", origin, "error", err)
	}
	return err
}

func (s *Set) note(origin, problem string) (news bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	news = s.problems[origin] != problem
	s.problems[origin] = problem
	if problem == "" {
		delete(s.problems, origin)
	}
	return news
}
