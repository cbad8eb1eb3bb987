// Package apiclient is the node agent's side of the Kubernetes API: it watches the node's pods and what
// they refer to, and writes the Node, its Lease and CSINode, and the status of pods and claims.
//
// It works with a kubelet's credentials. Secrets and config maps are watched one by one, by name, and
// only while a pod uses them. Of claims and volumes it holds the node's own, and those that its pods use.
package apiclient

import (
	"context"
	"fmt"
	"maps"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/kube/sieve"
	"github.com/stowage/stowage/internal/node/plugins"
	"github.com/stowage/stowage/internal/node/work"
	"github.com/stowage/stowage/internal/rules/locality"
)

const (
	requestTimeout = 30 * time.Second
	// A burst of pods queues here, where it costs no connection and no place in the server's queues.
	readsAtOnce, writesAtOnce = 16, 2
)

// Node describes the Node object.
type Node struct {
	Name   string
	Labels map[string]string
	// Taints are set only when the Node is created.
	Taints []corev1.Taint
	// Capacity and Info describe the machine.
	Capacity corev1.ResourceList
	Info     corev1.NodeSystemInfo
}

// Agent is the rest of the agent, as the client calls it.
type Agent struct {
	SetPod    func(*corev1.Pod)
	DeletePod func(types.UID)
	// PodsRead is called once, after SetPod has been called for every pod of the first list.
	PodsRead func()
	// WakePod must not block.
	WakePod func(types.UID)
	InUse   func(current []corev1.UniqueVolumeName) (names []corev1.UniqueVolumeName, written func(attached []corev1.AttachedVolume))
	Drivers func() []plugins.Plugin
}

// Client is one node's connection to the API server.
type Client struct {
	// ctx bounds the watches that pods start.
	ctx      context.Context
	api      kubernetes.Interface
	node     Node
	agent    Agent
	events   record.EventRecorder
	register *work.Runner[string]
	running  sync.WaitGroup

	reads, writes chan struct{}

	nodes       mirror[*corev1.Node]
	pods        mirror[*corev1.Pod]
	claims      mirror[*corev1.PersistentVolumeClaim]
	volumes     mirror[*corev1.PersistentVolume]
	drivers     mirror[*storagev1.CSIDriver]
	attachments mirror[*storagev1.VolumeAttachment]

	interest   interest
	confirming confirming
	registrar
}

// New returns a client that does nothing until Run is called, and stops when ctx ends.
func New(ctx context.Context, config *rest.Config, node Node, agent Agent) (*Client, error) {
	config = rest.CopyConfig(config)
	config.QPS = -1
	config.ContentType = runtime.ContentTypeProtobuf
	api, err := kubernetes.NewForConfig(config)
	if err != nil {
		return nil, fmt.Errorf("make a client for the API server: %w", err)
	}
	broadcaster := record.NewBroadcaster(record.WithContext(ctx))
	broadcaster.StartRecordingToSink(&corev1client.EventSinkImpl{Interface: api.CoreV1().Events("")})
	c := &Client{
		ctx: ctx, api: api, node: node, agent: agent,
		events: broadcaster.NewRecorder(scheme.Scheme, corev1.EventSource{Component: "stowage-node", Host: node.Name}),
		reads:  make(chan struct{}, readsAtOnce), writes: make(chan struct{}, writesAtOnce),
		interest:  interest{wake: agent.WakePod, topics: map[subject]*topic{}, ofPod: map[types.UID]map[subject]bool{}},
		registrar: newRegistrar(),
	}
	c.register = work.New(ctx, c.syncNode)
	announce(&c.interest, &c.claims, "persistentvolumeclaims")
	announce(&c.interest, &c.volumes, "persistentvolumes")
	announce(&c.interest, &c.drivers, "csidrivers")
	announce(&c.interest, &c.attachments, "volumeattachments")
	c.attachments.sieve = sieve.New(func(a *storagev1.VolumeAttachment) bool { return a.Spec.NodeName == node.Name }, nil)
	narrow(&c.interest, &c.volumes, locality.Local(node.Name).Has)
	narrow(&c.interest, &c.claims, func(claim *corev1.PersistentVolumeClaim) bool {
		return claim.Annotations[storagehelpers.AnnSelectedNode] == node.Name ||
			c.volumes.sieve.Has(types.NamespacedName{Name: claim.Spec.VolumeName})
	})
	announce(&c.interest, &c.nodes, "nodes")
	c.nodes.changed = c.nodeChanged
	c.pods = mirror[*corev1.Pod]{resource: "pods", changed: c.podChanged, loaded: func(ok bool) {
		if ok {
			agent.PodsRead()
		}
	}}
	return c, nil
}

// Run serves until the client's context ends. It fails only if the Node belongs to a kubelet.
func (c *Client) Run() error {
	c.NodeChanged()
	// The pods of a node that is not ours must not be touched.
	select {
	case <-c.ctx.Done():
		return nil
	case err := <-c.foreign:
		return err
	case <-c.claimed:
	}
	core, storage := c.api.CoreV1().RESTClient(), c.api.StorageV1().RESTClient()
	c.running.Go(func() { c.nodes.run(c.ctx, core, "", byName(c.node.Name)) })
	c.running.Go(func() {
		c.pods.run(c.ctx, core, "", fields.OneTermEqualSelector("spec.nodeName", c.node.Name).String())
	})
	c.running.Go(func() { c.claims.run(c.ctx, core, "", "") })
	c.running.Go(func() { c.volumes.run(c.ctx, core, "", "") })
	c.running.Go(func() { c.drivers.run(c.ctx, storage, "", "") })
	c.running.Go(func() { c.attachments.run(c.ctx, storage, "", "") })
	c.running.Go(c.heartbeat)
	defer time.AfterFunc(driversGrace, c.NodeChanged).Stop()
	select {
	case <-c.ctx.Done():
		return nil
	case err := <-c.foreign:
		return err
	}
}

// Wait returns once everything that the client started has ended. No pod may be observed any more.
func (c *Client) Wait() {
	c.register.Wait()
	c.running.Wait()
}

// Problems says what keeps the client from its work.
func (c *Client) Problems() []string {
	var problems []string
	if err := c.lastFailure.Load(); err != nil {
		problems = append(problems, (*err).Error())
	}
	if _, err := c.pods.get("", ""); err != nil && len(problems) == 0 {
		problems = append(problems, err.Error())
	}
	return problems
}

func byName(name string) string { return fields.OneTermEqualSelector("metadata.name", name).String() }

func (c *Client) podChanged(before, after *corev1.Pod) {
	if before != nil && (after == nil || after.UID != before.UID) {
		c.agent.DeletePod(before.UID)
	}
	if after != nil {
		c.agent.SetPod(after)
	}
}

func (c *Client) nodeChanged(before, after *corev1.Node) {
	c.NodeChanged()
	// Pods care for the labels alone, and volumesInUse changes with every one of them.
	if before == nil || after == nil || !maps.Equal(before.Labels, after.Labels) {
		c.interest.publish(subject{resource: c.nodes.resource, name: c.node.Name})
	}
}

// request runs one call to the API server in its turn, and with a deadline.
func request(ctx context.Context, turns chan struct{}, call func(context.Context) error) error {
	select {
	case turns <- struct{}{}:
		defer func() { <-turns }()
	case <-ctx.Done():
		return ctx.Err()
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return call(ctx)
}
