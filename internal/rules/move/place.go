package move

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

const poolKey = "pool"

// PoolOf returns the pool of a volume of the local driver.
func PoolOf(volume *corev1.PersistentVolume) string {
	return cmp.Or(volume.Spec.CSI.VolumeAttributes[poolKey], api.DefaultPool)
}

// checkNode says why the pods of a group of claims could not run on a node, once those claims are there.
// It does not weigh CPU, memory or the affinity between pods.
func (w *World) checkNode(name string, group []string) error {
	node := w.Nodes[name]
	switch {
	case node == nil:
		return fmt.Errorf("node %s does not exist", name)
	case node.Labels[api.NodeKey] != locality.LabelValue(name):
		return fmt.Errorf("node %s does not run the driver %s", name, api.Driver)
	case !w.up(name):
		return fmt.Errorf("node %s is not ready", name)
	}
	for _, claim := range group {
		for _, pod := range w.PodsOf(claim) {
			switch taint, tainted := locality.Untolerated(&pod, node); {
			case !locality.Selects(&pod)(node):
				return fmt.Errorf("the node selector or affinity of pod %s rules out node %s", pod.Name, name)
			case tainted:
				return fmt.Errorf("pod %s does not tolerate the taint %s of node %s", pod.Name, taint.Key, name)
			}
		}
		for _, other := range w.Beside(claim) {
			if volume := w.VolumeOf(other); volume != nil && !slices.Contains(group, other) && !locality.Reaches(node.Labels, volume) {
				return fmt.Errorf("claim %s shares a pod with claim %s, whose volume %s is out of the reach of node %s",
					claim, other, volume.Name, name)
			}
		}
	}
	return nil
}

// spare returns the room that a node would have left with the group's volumes, as far as it has said.
// A node says so only for the pools of classes that wait for a consumer. Its driver has the last word.
func (w *World) spare(node string, group []string, pool string) (left int64, _ error) {
	needs := map[string]int64{}
	for _, claim := range group {
		volume := w.VolumeOf(claim)
		to := cmp.Or(pool, PoolOf(volume))
		if base := w.StandbyOf(w.Claims[claim]); base != nil && base.Spec.ToNode == node && base.Spec.ToPool == to {
			continue
		}
		free, largest, known := w.room(node, to, volume.Spec.StorageClassName)
		if !known {
			continue
		}
		needs[to] += SizeOf(volume)
		if needs[to] > max(free, largest) {
			return 0, fmt.Errorf("pool %s of node %s has room for %s, not for %s",
				to, node, quantity(max(free, largest)), quantity(needs[to]))
		}
		left = free - needs[to]
	}
	return left, nil
}

// room prefers the figure for the volume's own class, which may be thin.
func (w *World) room(node, pool, preferred string) (free, largest int64, known bool) {
	for _, c := range w.Capacities {
		class := w.Classes[c.StorageClassName]
		switch {
		case class == nil || class.Provisioner != api.Driver || cmp.Or(class.Parameters[poolKey], api.DefaultPool) != pool:
		case c.NodeTopology == nil || c.NodeTopology.MatchLabels[api.NodeKey] != locality.LabelValue(node) || c.Capacity == nil:
		case class.Name == preferred && c.MaximumVolumeSize != nil:
			return amount.Bytes(*c.Capacity), amount.Bytes(*c.MaximumVolumeSize), true
		default:
			free, known = amount.Bytes(*c.Capacity), true
		}
	}
	return free, 0, known
}

// pick returns the best other node for a group: one with a standby of it, or else the one with the most room.
func (w *World) pick(group []string, pool string) (string, error) {
	var best string
	var most int64
	var reasons []string
	for _, name := range slices.Sorted(maps.Keys(w.Nodes)) {
		if name == w.NodeOf(group[0]) {
			continue
		}
		left, noRoom := w.spare(name, group, pool)
		hasStandby := slices.ContainsFunc(group, func(claim string) bool {
			standby := w.StandbyOf(w.Claims[claim])
			return standby != nil && standby.Spec.ToNode == name
		})
		switch err := cmp.Or(w.checkNode(name, group), w.checkUnasked(name, group), noRoom); {
		case err != nil:
			reasons = append(reasons, err.Error())
		case hasStandby:
			return name, nil
		case best == "" || left > most:
			best, most = name, left
		}
	}
	const shown = 3
	switch {
	case best != "":
		return best, nil
	case len(reasons) == 0:
		return "", errors.New("there is no other node")
	case len(reasons) > shown:
		reasons = append(reasons[:shown], fmt.Sprintf("and %d more", len(reasons)-shown))
	}
	return "", fmt.Errorf("no other node will do: %s", strings.Join(reasons, "; "))
}

// checkUnasked has what rules a node out only if the user has not named it.
func (w *World) checkUnasked(name string, group []string) error {
	node := w.Nodes[name]
	if node.Spec.Unschedulable {
		return fmt.Errorf("node %s is cordoned", name)
	}
	for _, claim := range group {
		class := w.Classes[w.VolumeOf(claim).Spec.StorageClassName]
		if class != nil && !provisioning.Allows(class.AllowedTopologies, node.Labels) {
			return fmt.Errorf("the storage class %s does not allow node %s", class.Name, name)
		}
		if taint, tainted := locality.Untolerated(&corev1.Pod{}, node); tainted && len(w.PodsOf(claim)) == 0 {
			return fmt.Errorf("node %s has the taint %s", name, taint.Key)
		}
	}
	return nil
}

func affinityTo(node string) *corev1.VolumeNodeAffinity {
	here := corev1.NodeSelectorRequirement{Key: api.NodeKey, Operator: corev1.NodeSelectorOpIn, Values: []string{locality.LabelValue(node)}}
	terms := []corev1.NodeSelectorTerm{{MatchExpressions: []corev1.NodeSelectorRequirement{here}}}
	return &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: terms}}
}

func quantity(bytes int64) *resource.Quantity { return resource.NewQuantity(bytes, resource.BinarySI) }

func ephemeral(claim *corev1.PersistentVolumeClaim) bool {
	owner := metav1.GetControllerOf(claim)
	return owner != nil && owner.Kind == "Pod"
}
