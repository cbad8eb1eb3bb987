package apiclient

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/component-helpers/apimachinery/lease"
	"k8s.io/utils/clock"

	"github.com/stowage/stowage/internal/node/plugins"
	"github.com/stowage/stowage/internal/rules/locality"
)

const (
	// runtimeName in a Node's status marks it as this agent's.
	runtimeName = "stowage://no-containers"
	agentLabel  = "stowage.local/agent"

	attachAnnotation = "volumes.kubernetes.io/controller-managed-attach-detach"
	nodeIDAnnotation = "csi.volume.kubernetes.io/nodeid"

	leaseSeconds, leaseInterval = 40, 10 * time.Second
)

// registrar is the state of the one worker that writes the Node and the CSINode.
type registrar struct {
	// claimed is closed once the Node is known to be ours, and foreign receives if it is not.
	claimed chan struct{}
	claim   func()
	foreign chan error

	started     time.Time
	lastFailure atomic.Pointer[error]
	nodeUID     atomic.Pointer[types.UID]
	// met names the drivers that have connected since the start.
	met map[string]bool
}

func newRegistrar() registrar {
	claimed := make(chan struct{})
	return registrar{
		claimed: claimed, claim: sync.OnceFunc(func() { close(claimed) }), foreign: make(chan error, 1),
		started: time.Now(), met: map[string]bool{},
	}
}

// NodeChanged schedules a check of the Node and the CSINode. It does not block.
func (c *Client) NodeChanged() { c.register.Wake(c.node.Name) }

func (c *Client) syncNode(ctx context.Context, name string) error {
	timed, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	err := c.writeNode(timed)
	if err == nil || ctx.Err() != nil {
		c.lastFailure.Store(nil)
		return err
	}
	err = fmt.Errorf("register node %s: %w", name, err)
	if last := c.lastFailure.Swap(&err); last == nil || (*last).Error() != err.Error() {
		slog.Warn("will try again", "error", err)
	}
	return err
}

// writeNode starts from the API server's copy: a cache could hide that an earlier write took a volume
// out of volumesInUse.
func (c *Client) writeNode(ctx context.Context) error {
	nodes := c.api.CoreV1().Nodes()
	drivers := c.agent.Drivers()
	node, err := nodes.Get(ctx, c.node.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		node = &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: c.node.Name}, Spec: corev1.NodeSpec{Taints: c.node.Taints}}
		c.describe(node, nil)
		c.report(&node.Status, nil)
		node, err = nodes.Create(ctx, node, metav1.CreateOptions{})
	}
	if err != nil {
		return err
	}
	if info := node.Status.NodeInfo; info.KubeletVersion != "" && info.ContainerRuntimeVersion != runtimeName {
		const advice = "choose another --node-name, or delete the Node if that kubelet is gone for good"
		select {
		case c.foreign <- fmt.Errorf("node %s belongs to a kubelet (%s): %s", node.Name, info.KubeletVersion, advice):
		default:
		}
		return nil
	}
	c.nodeUID.Store(&node.UID)
	c.claim()

	inUse, written := c.agent.InUse(node.Status.VolumesInUse)
	saved, statusErr := c.patchNode(ctx, node, func(next *corev1.Node) { c.report(&next.Status, inUse) }, "status")
	if statusErr == nil {
		written(saved.Status.VolumesAttached)
	}
	// Whoever reads a driver's topology keys from the CSINode expects to find them among the labels.
	if _, err := c.patchNode(ctx, node, func(next *corev1.Node) { c.describe(next, drivers) }); err != nil {
		return errors.Join(statusErr, err)
	}
	return errors.Join(statusErr, c.writeCSINode(ctx, node, drivers))
}

func (c *Client) patchNode(ctx context.Context, node *corev1.Node, change func(*corev1.Node), subresource ...string) (*corev1.Node, error) {
	next := node.DeepCopy()
	change(next)
	patch, err := diff(*node, *next)
	if err != nil || string(patch) == "{}" {
		return node, err
	}
	return c.api.CoreV1().Nodes().Patch(ctx, node.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{}, subresource...)
}

func (c *Client) describe(node *corev1.Node, drivers []plugins.Plugin) {
	labels := map[string]string{
		agentLabel: "true", corev1.LabelHostname: locality.LabelValue(c.node.Name),
		corev1.LabelOSStable: c.node.Info.OperatingSystem, corev1.LabelArchStable: c.node.Info.Architecture,
	}
	maps.Copy(labels, c.node.Labels)
	ids := map[string]string{}
	for _, driver := range drivers {
		maps.Copy(labels, driver.Info.GetAccessibleTopology().GetSegments())
		ids[driver.Name] = driver.Info.GetNodeId()
	}
	for key, value := range labels {
		metav1.SetMetaDataLabel(&node.ObjectMeta, key, value)
	}
	metav1.SetMetaDataAnnotation(&node.ObjectMeta, attachAnnotation, "true")
	if text, err := json.Marshal(ids); err == nil && len(ids) > 0 {
		metav1.SetMetaDataAnnotation(&node.ObjectMeta, nodeIDAnnotation, string(text))
	}
}

func (c *Client) report(status *corev1.NodeStatus, inUse []corev1.UniqueVolumeName) {
	status.VolumesInUse = slices.Sorted(slices.Values(inUse))
	status.NodeInfo = c.node.Info
	status.NodeInfo.ContainerRuntimeVersion = runtimeName
	// Resources that someone else advertises for the node stay.
	for _, list := range []*corev1.ResourceList{&status.Capacity, &status.Allocatable} {
		if *list == nil {
			*list = corev1.ResourceList{}
		}
		maps.Copy(*list, c.node.Capacity)
	}
	now := metav1.Now()
	ready := corev1.NodeCondition{
		Type: corev1.NodeReady, Status: corev1.ConditionTrue, LastHeartbeatTime: now, LastTransitionTime: now,
		Reason: "AgentReady", Message: "stowage node mounts volumes here, and runs no containers",
	}
	if i := slices.IndexFunc(status.Conditions, func(c corev1.NodeCondition) bool { return c.Type == corev1.NodeReady }); i < 0 {
		status.Conditions = append(status.Conditions, ready)
	} else if status.Conditions[i].Status != corev1.ConditionTrue {
		status.Conditions[i] = ready
	}
}

func (c *Client) ownedByNode() []metav1.OwnerReference {
	return []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: c.node.Name, UID: *c.nodeUID.Load()}}
}

func (c *Client) heartbeat() {
	lease.NewController(clock.RealClock{}, c.api, c.node.Name, leaseSeconds, nil, leaseInterval, c.node.Name, corev1.NamespaceNodeLease,
		func(l *coordinationv1.Lease) error {
			l.OwnerReferences = c.ownedByNode()
			return nil
		}).Run(c.ctx)
}
