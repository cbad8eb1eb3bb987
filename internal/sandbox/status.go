//go:build linux

package sandbox

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/storage/ephemeral"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/node/status"
	"github.com/stowage/stowage/internal/rules/inspect"
)

// Status is what stowage status prints.
type Status struct {
	Running   bool      `json:"running"`
	Volumes   []Volume  `json:"volumes"`
	Kept      []Kept    `json:"kept,omitempty"`
	Nodes     []Node    `json:"nodes,omitempty"`
	Processes []Process `json:"processes,omitempty"`
}

// Node is one node of a running sandbox.
type Node struct {
	Name string `json:"name"`
	// Running is false for a node that was taken away.
	Running bool `json:"running"`
}

// Volume is one volume of one pod.
type Volume struct {
	Namespace        string `json:"namespace"`
	Pod              string `json:"pod"`
	Volume           string `json:"volume"`
	Claim            string `json:"claim"`
	PersistentVolume string `json:"persistentVolume"`
	Capacity         string `json:"capacity"`
	// Node is empty until the pod is scheduled.
	Node  string `json:"node"`
	State string `json:"state"`
	Path  string `json:"path"`
	// Reason says what a volume that is not mounted is waiting for.
	Reason string `json:"reason,omitempty"`
}

// Status reports the volumes of every pod.
func (s *Sandbox) Status(ctx context.Context) (Status, error) {
	processes, err := s.processes(ctx)
	if notRunning(err) {
		return Status{Volumes: []Volume{}}, nil
	} else if err != nil {
		return Status{}, fmt.Errorf("ask the supervisor: %w", err)
	}
	api, err := s.client()
	if err != nil {
		return Status{}, err
	}
	seen, err := s.observe(ctx, api, processes)
	if err != nil {
		return Status{}, err
	}
	kept, err := listKept(ctx, api, seen.nodes)
	if err != nil {
		return Status{}, err
	}
	return Status{Running: true, Volumes: seen.volumes(), Kept: kept, Nodes: seen.nodes, Processes: processes}, nil
}

// observation is the pods as the API and as the node agents have them.
type observation struct {
	pods   []corev1.Pod
	claims map[client.ObjectKey]*corev1.PersistentVolumeClaim
	nodes  []Node
	onNode map[string]status.Pod
	// silent says, for a node, why its agent did not answer.
	silent map[string]string
}

func (s *Sandbox) observe(ctx context.Context, api client.Client, processes []Process) (observation, error) {
	recorded, err := s.readMarker()
	if err != nil {
		return observation{}, err
	}
	var pods corev1.PodList
	var claims corev1.PersistentVolumeClaimList
	if err := cmp.Or(api.List(ctx, &pods), api.List(ctx, &claims)); err != nil {
		return observation{}, fmt.Errorf("read the cluster: %w", err)
	}
	o := observation{
		pods: pods.Items, claims: map[client.ObjectKey]*corev1.PersistentVolumeClaim{},
		onNode: map[string]status.Pod{}, silent: map[string]string{},
	}
	for i := range claims.Items {
		o.claims[client.ObjectKeyFromObject(&claims.Items[i])] = &claims.Items[i]
	}
	for _, n := range s.nodes(recorded) {
		running := recorded.Version == oneNodeVersion || slices.ContainsFunc(processes, func(p Process) bool { return p.Node == n.name })
		o.nodes = append(o.nodes, Node{n.name, running})
		state, err := status.Fetch(ctx, n.dir(agentDir))
		if err != nil && running {
			o.silent[n.name] = err.Error()
		} else if err != nil {
			o.silent[n.name] = "node " + n.name + " is down"
		}
		for _, pod := range state.Pods {
			o.onNode[pod.UID] = pod
		}
	}
	return o, nil
}

func (o observation) volumes() []Volume {
	volumes := []Volume{}
	for i := range o.pods {
		volumes = append(volumes, o.volumesOf(&o.pods[i])...)
	}
	slices.SortFunc(volumes, func(a, b Volume) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Pod, b.Pod), cmp.Compare(a.Volume, b.Volume))
	})
	return volumes
}

func (o observation) volumesOf(pod *corev1.Pod) []Volume {
	var volumes []Volume
	if onNode, known := o.onNode[string(pod.UID)]; known {
		for _, v := range onNode.Volumes {
			volumes = append(volumes, Volume{
				Namespace: pod.Namespace, Pod: pod.Name, Volume: v.Name, Claim: v.Claim, PersistentVolume: v.PersistentVolume,
				Capacity: v.Capacity, Node: pod.Spec.NodeName, State: v.State, Path: stablePath(onNode, v), Reason: v.Reason,
			})
		}
		return volumes
	}
	if inspect.Finished(pod) {
		return nil
	}
	for _, source := range pod.Spec.Volumes {
		v := Volume{
			Namespace: pod.Namespace, Pod: pod.Name, Volume: source.Name,
			Node: pod.Spec.NodeName, State: status.Pending, Reason: o.whyNotOnNode(pod),
		}
		switch {
		case source.PersistentVolumeClaim != nil:
			v.Claim = source.PersistentVolumeClaim.ClaimName
		case source.Ephemeral != nil:
			v.Claim = ephemeral.VolumeClaimName(pod, &source)
		}
		switch claim := o.claims[client.ObjectKey{Namespace: pod.Namespace, Name: v.Claim}]; {
		case v.Claim == "":
		case claim == nil:
			v.Reason = "claim " + v.Claim + " does not exist"
		case claim.Status.Phase == corev1.ClaimBound:
			v.PersistentVolume, v.Capacity = claim.Spec.VolumeName, claim.Status.Capacity.Storage().String()
		default:
			v.Reason = "claim " + v.Claim + " is " + string(claim.Status.Phase) + "; " + v.Reason
		}
		volumes = append(volumes, v)
	}
	return volumes
}

// stablePath returns the path that outlives the pod. That path exists only once
// all of the pod's volumes are mounted, and may lead to an earlier pod until then.
func stablePath(pod status.Pod, v status.Volume) string {
	target, err := filepath.EvalSymlinks(pod.Directory)
	if err != nil || v.Path == "" || target != filepath.Dir(v.Path) {
		return v.Path
	}
	return filepath.Join(pod.Directory, filepath.Base(v.Path))
}

func (o observation) whyNotOnNode(pod *corev1.Pod) string {
	switch name := pod.Spec.NodeName; {
	case name == "":
		for _, condition := range pod.Status.Conditions {
			if condition.Type == corev1.PodScheduled && condition.Message != "" {
				return "the pod is not scheduled: " + condition.Message + o.adviceOn(condition.Message)
			}
		}
		return "the pod is not scheduled yet"
	case slices.ContainsFunc(o.nodes, func(n Node) bool { return n.Name == name }):
		return cmp.Or(o.silent[name], "the node has not seen the pod yet")
	default:
		return fmt.Sprintf("the pod is assigned to node %q, which is not one of the sandbox's", name)
	}
}

// adviceOn knows the scheduler's words for pods that may not share a node.
func (o observation) adviceOn(refusal string) string {
	if len(o.nodes) == MaxNodes || !strings.Contains(refusal, "pod anti-affinity rules") {
		return ""
	}
	return " Its replicas need a node each: repeat up with more --nodes."
}
