package df

import (
	"cmp"
	"encoding/json"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"

	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/rules/amount"
)

const driverLabel = "csi.storage.k8s.io/drivername"

func poolsOf(nodes []corev1.Node, capacities []storagev1.CSIStorageCapacity, volumes []corev1.PersistentVolume) Pools {
	pools, promises := []Pool{}, promisesOf(volumes)
	for i := range capacities {
		capacity := &capacities[i]
		place, node := placeOf(capacity, nodes)
		if node == nil {
			continue
		}
		driver := capacity.Labels[driverLabel]
		var own []control.Pool
		if json.Unmarshal([]byte(capacity.Annotations[control.PoolsAnnotation]), &own) == nil {
			for _, p := range own {
				pools = append(pools, Pool{Node: place, Name: p.Name, Driver: driver, Size: p.Size, Promised: p.Promised, Free: p.Free})
			}
			continue
		}
		pool := Pool{Node: place, Name: capacity.StorageClassName, Driver: driver}
		if capacity.Capacity != nil {
			pool.Free = amount.Bytes(*capacity.Capacity)
		}
		for _, p := range promises[capacity.StorageClassName] {
			if p.where == nil || p.where.Match(node) {
				pool.Promised += p.size
			}
		}
		pools = append(pools, pool)
	}
	// Each class of a node repeats its pools, as of a slightly different moment. The fullest is the one to show.
	order := func(a, b Pool) int {
		return cmp.Or(cmp.Compare(a.Node, b.Node), cmp.Compare(a.Driver, b.Driver), cmp.Compare(a.Name, b.Name))
	}
	slices.SortFunc(pools, func(a, b Pool) int { return cmp.Or(order(a, b), cmp.Compare(a.Free, b.Free)) })
	return Pools{slices.CompactFunc(pools, func(a, b Pool) bool { return order(a, b) == 0 })}
}

// placeOf names the one node that a capacity is for, or else its topology, and returns a node there if there is any.
func placeOf(capacity *storagev1.CSIStorageCapacity, nodes []corev1.Node) (place string, first *corev1.Node) {
	selector, err := metav1.LabelSelectorAsSelector(capacity.NodeTopology)
	for i := 0; err == nil && i < len(nodes); i++ {
		switch {
		case !selector.Matches(labels.Set(nodes[i].Labels)):
		case first != nil:
			return cmp.Or(selector.String(), "all"), first
		default:
			place, first = nodes[i].Name, &nodes[i]
		}
	}
	return place, first
}

type promise struct {
	size int64
	// where is nil for a volume that every node reaches.
	where *nodeaffinity.NodeSelector
}

// promisesOf groups volumes by class, and parses each affinity once.
func promisesOf(volumes []corev1.PersistentVolume) map[string][]promise {
	promises := map[string][]promise{}
	for i := range volumes {
		spec := &volumes[i].Spec
		p := promise{size: amount.Bytes(*spec.Capacity.Storage())}
		if spec.NodeAffinity != nil && spec.NodeAffinity.Required != nil {
			// The API server has checked it.
			p.where, _ = nodeaffinity.NewNodeSelector(spec.NodeAffinity.Required)
		}
		promises[spec.StorageClassName] = append(promises[spec.StorageClassName], p)
	}
	return promises
}
