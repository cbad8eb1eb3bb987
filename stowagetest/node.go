//go:build linux || darwin

package stowagetest

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/controller/csi/sidecar"
	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/localcluster/lostnode"
)

// nowhere is where claims are placed if there are no nodes. No such Node exists,
// so a test that lists nodes sees only its own.
const nowhere = "stowagetest"

// node is a driver with a store of its own.
type node struct {
	name string
	dir  string

	mu sync.Mutex
	// halt ends the node's controller and waits for it. It is nil while none runs.
	halt func()
}

func newNodes(dir string, count int) []*node {
	if count == 0 {
		return []*node{{name: nowhere, dir: dir}}
	}
	nodes := make([]*node, count)
	for i := range nodes {
		number := strconv.Itoa(i + 1)
		nodes[i] = &node{name: "stowage-" + number, dir: filepath.Join(dir, number)}
	}
	nodes[0].name = "stowage"
	return nodes
}

func (n *node) path(name string) string { return filepath.Join(n.dir, name) }

// sidecars tell the driver each volume's claim, by which faults are injected.
func (n *node) sidecars(nodeName string) sidecar.Options {
	return sidecar.Options{Addresses: []string{n.path("csi.sock")}, NodeName: nodeName, ExtraCreateMetadata: true}
}

func (n *node) labels() map[string]string {
	return map[string]string{driver.TopologyKey: n.name, corev1.LabelHostname: n.name}
}

func (n *node) takesClaims() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.name == nowhere || n.halt != nil
}

func (s *stack) startDriver(n *node) error {
	s.parts.Go(func() error {
		return driver.Run(s.life, driver.Options{
			Address: n.path("driver.sock"), Store: n.path("store"), NodeName: n.name, Mode: driver.ModeDirectory, Symlink: true,
		})
	})
	return serveLeniently(s.life, s.parts, n, &s.faults)
}

// register makes the Node, and starts its controller.
func (s *stack) register(ctx context.Context, n *node) error {
	object := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: n.name, Labels: n.labels()}}
	if err := s.client.Create(ctx, object); err != nil {
		return fmt.Errorf("create node %s: %w", n.name, err)
	}
	s.created = append(s.created, object)
	return s.startNode(ctx, n)
}

func (s *stack) startNode(ctx context.Context, n *node) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.halt == nil {
		life, cancel := context.WithCancel(s.life)
		done := make(chan struct{})
		n.halt = func() {
			cancel()
			<-done
		}
		s.parts.Go(func() error {
			defer close(done)
			return controller.Run(life, s.config, controller.Options{Controllers: []string{}, CSI: n.sidecars(n.name)})
		})
	}
	if err := retry.RetryOnConflict(retry.DefaultBackoff, func() error { return s.reportReady(ctx, n.name) }); err != nil {
		return fmt.Errorf("report node %s as ready: %w", n.name, err)
	}
	return lostnode.Clear(ctx, s.client, n.name)
}

// reportReady also lifts the taint that the API server gives to a new Node.
func (s *stack) reportReady(ctx context.Context, name string) error {
	var object corev1.Node
	if err := s.client.Get(ctx, client.ObjectKey{Name: name}, &object); err != nil {
		return err
	}
	patch := client.StrategicMergeFrom(object.DeepCopy(), client.MergeFromWithOptimisticLock{})
	now := metav1.Now()
	object.Status.Conditions = []corev1.NodeCondition{
		{Type: corev1.NodeReady, Status: corev1.ConditionTrue, LastHeartbeatTime: now, LastTransitionTime: now},
	}
	if err := s.client.Status().Patch(ctx, &object, patch); err != nil {
		return err
	}
	patch = client.MergeFromWithOptions(object.DeepCopy(), client.MergeFromWithOptimisticLock{})
	object.Spec.Taints = slices.DeleteFunc(object.Spec.Taints, func(t corev1.Taint) bool { return t.Key == corev1.TaintNodeNotReady })
	return s.client.Patch(ctx, &object, patch)
}

func (s *stack) stopNode(ctx context.Context, n *node) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.halt != nil {
		n.halt()
		n.halt = nil
	}
	return lostnode.Mark(ctx, s.client, n.name)
}

// StopNode takes a node away, for every test that shares the storage. Its Node
// turns Unknown and is tainted as unreachable, and its pods turn not ready. What
// is asked of its volumes waits until StartNode, and new claims go elsewhere.
func (s *Storage) StopNode(ctx context.Context, name string) error {
	return s.withNode(name, func(n *node) error { return s.stack.stopNode(ctx, n) })
}

// StartNode brings a node back, with its data.
func (s *Storage) StartNode(ctx context.Context, name string) error {
	return s.withNode(name, func(n *node) error { return s.stack.startNode(ctx, n) })
}

func (s *Storage) withNode(name string, do func(*node) error) error {
	// The lock keeps the last Close from stopping the stack meanwhile.
	running.Lock()
	defer running.Unlock()
	i := slices.IndexFunc(s.stack.nodes, func(n *node) bool { return n.name == name })
	switch {
	case s.stack.users == 0:
		return errors.New("stowagetest: the storage is closed")
	case i < 0 || name == nowhere:
		return fmt.Errorf("stowagetest: there is no node %q among the %d of Options.Nodes", name, s.stack.options.Nodes)
	}
	if err := do(s.stack.nodes[i]); err != nil {
		return fmt.Errorf("stowagetest: %w", err)
	}
	return nil
}
