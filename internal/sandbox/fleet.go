//go:build linux

package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/localcluster"
	"github.com/stowage/stowage/internal/localcluster/lostnode"
	"github.com/stowage/stowage/internal/node/status"
)

// fleet is the supervisor's nodes.
type fleet struct {
	sandbox *Sandbox
	lock    *os.File
	layout  *localcluster.Layout
	api     client.Client

	// changing admits one change of the fleet at a time.
	changing sync.Mutex
	// drivers are the sockets of the user's drivers. They belong to whoever is changing the fleet.
	drivers []string

	mu      sync.Mutex
	running map[string]*machine
	tenants map[*tenant]bool
}

// machine is a node that has power.
type machine struct {
	node
	*family
	booted bool
}

func (f *fleet) machine(name string) *machine {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.running[name]
}

func (f *fleet) machines() []*machine {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.SortedFunc(maps.Values(f.running), func(a, b *machine) int {
		return cmp.Or(cmp.Compare(len(a.name), len(b.name)), cmp.Compare(a.name, b.name))
	})
}

// plug gives power to the nodes that have none, and starts their drivers, which
// need no cluster. A driver learns of a new pool or repository by a restart, which mounts outlive.
func (f *fleet) plug(nodes []node, repository string) {
	for _, n := range nodes {
		n.repository = repository
		if n.name == firstNode {
			n.drivers = f.drivers
		}
		m := f.machine(n.name)
		if m != nil && maps.Equal(m.pools, n.pools) && m.repository == repository {
			continue
		} else if m != nil {
			m.stop()
		}
		m = &machine{node: n, family: newFamily(f.sandbox, f.lock, n.name)}
		m.startSelf("driver"+n.suffix, n.driverArgs()...)
		f.mu.Lock()
		f.running[n.name] = m
		f.mu.Unlock()
	}
}

func (f *fleet) unplug(m *machine) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.running, m.name)
}

// up gives the sandbox a shape, and returns once each of its nodes serves. A
// node that fails to is stopped again, and does not hold up the others.
func (f *fleet) up(ctx context.Context, shape Shape) error {
	f.changing.Lock()
	defer f.changing.Unlock()
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	recorded, err := f.sandbox.reshape(shape)
	if err != nil {
		return err
	}
	repository, err := f.sandbox.repository()
	if repository != "" {
		err = offerBackups(ctx, f.api)
	}
	if err != nil {
		return err
	}
	f.plug(f.sandbox.nodes(recorded), repository)
	machines := f.machines()
	failures := make([]error, len(machines))
	var booting sync.WaitGroup
	for i, m := range machines {
		if m.booted {
			continue
		}
		booting.Go(func() {
			err := m.unlessOneExits(ctx, func(ctx context.Context) error { return f.boot(ctx, m) })
			m.booted = err == nil
			if err != nil {
				m.stop()
				f.unplug(m)
				failures[i] = errors.Join(fmt.Errorf("node %s: %w", m.name, err), lostnode.Mark(ctx, f.api, m.name))
			}
		})
	}
	booting.Wait()
	return errors.Join(failures...)
}

func (f *fleet) boot(ctx context.Context, m *machine) error {
	if _, err := grant(f.layout, m.agentKubeconfig(), "system:node:"+m.name, "system:nodes"); err != nil {
		return err
	}
	m.startSelf("node"+m.suffix, m.agentArgs()...)

	var object corev1.Node
	err := wait.PollUntilContextCancel(ctx, pace, true, func(ctx context.Context) (bool, error) {
		return f.api.Get(ctx, client.ObjectKey{Name: m.name}, &object) == nil, nil
	})
	if err != nil {
		return err
	}
	credential := &token{api: f.api, node: m.node}
	if err := credential.renew(ctx, &object); err != nil {
		return err
	}
	if err := localcluster.WriteKubeconfig(m.controllerKubeconfig(), f.layout.TokenConfig(m.controllerToken())); err != nil {
		return err
	}
	go credential.keepFresh(m.life)
	m.startSelf("csi-controller"+m.suffix, m.controllerArgs()...)
	if err := f.startSidecars(m); err != nil {
		return err
	}

	err = wait.PollUntilContextCancel(ctx, pace, true, func(ctx context.Context) (bool, error) { return f.serves(ctx, m.node), nil })
	if err != nil {
		return err
	}
	return lostnode.Clear(ctx, f.api, m.name)
}

// serves reports whether a node's agent has its pods and its driver, and has told the cluster.
func (f *fleet) serves(ctx context.Context, n node) bool {
	state, err := status.Fetch(ctx, n.dir(agentDir))
	if err != nil || !state.Ready || !slices.ContainsFunc(state.Drivers, func(d status.Driver) bool { return d.Name == driver.Name }) {
		return false
	}
	var object corev1.Node
	if f.api.Get(ctx, client.ObjectKey{Name: n.name}, &object) != nil || object.Labels[driver.TopologyKey] == "" {
		return false
	}
	return slices.ContainsFunc(object.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	})
}

// cut takes a node's power away. Its processes get no chance to write anything.
func (f *fleet) cut(ctx context.Context, name string) error {
	f.changing.Lock()
	defer f.changing.Unlock()
	recorded, err := f.sandbox.readMarker()
	if err != nil {
		return err
	}
	n, err := f.sandbox.nodeNamed(recorded, name)
	if err != nil {
		return err
	}
	if m := f.machine(name); m != nil {
		m.kill()
		f.unplug(m)
	}
	f.evict(notice{Reason: "node " + name + " has lost power"})
	marked := lostnode.Mark(ctx, f.api, name)
	if err := n.release(); err != nil {
		err = fmt.Errorf("%w\nthe node is stopped and its data is kept; repeat this once nothing uses its volumes", err)
		return errors.Join(marked, err)
	}
	return marked
}

// stop lets every node finish its step.
func (f *fleet) stop() {
	f.changing.Lock()
	defer f.changing.Unlock()
	machines := f.machines()
	for _, m := range machines {
		f.unplug(m)
	}
	f.evict(notice{Reason: "the sandbox is going down", Grace: stopGrace})
	var stopping sync.WaitGroup
	for _, m := range machines {
		stopping.Go(m.stop)
	}
	stopping.Wait()
}
