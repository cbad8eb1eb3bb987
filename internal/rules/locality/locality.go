// Package locality says which node has a volume's data.
//
// A local driver answers that it has deleted a disk that it never had. So only the node that a
// volume's affinity names, and names alone, may act on it. The chart's admission policy for
// volumes is Node.Has in CEL, and a test holds the two to the same answers.
package locality

import (
	"slices"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"
)

// LocalDriver is Stowage's own driver. Each of its processes has the disks of one node.
const LocalDriver = "stowage.local"

// Node is where a local driver runs. A nil Node stands for a driver that reaches every disk.
type Node struct {
	Name string
	// Topology is what the driver reports there.
	Topology map[string]string
}

// Has reports whether a volume's affinity ties it to this node alone: by the driver's topology, or
// else by a kubernetes.io/hostname that is the node's name.
func (n *Node) Has(volume *corev1.PersistentVolume) bool {
	return n == nil || everyTerm(volume, n.namedBy)
}

// MayHave is false only for a volume that the driver's topology puts somewhere else. Ask it where
// overlooking a volume would do the harm. A hostname is no proof, as it can differ from a node's name.
func (n *Node) MayHave(volume *corev1.PersistentVolume) bool {
	return n == nil || !everyTerm(volume, n.excludedBy)
}

// ContentLabel on a VolumeSnapshotContent names the node that has it, as LabelValue spells it.
const ContentLabel = "snapshot.storage.kubernetes.io/managed-by"

// HasContent is Has for a snapshot's content.
func (n *Node) HasContent(content *snapshotv1.VolumeSnapshotContent) bool {
	label := content.Labels[ContentLabel]
	return n == nil || label == LabelValue(n.Name) || label == formerLabelValue(n.Name)
}

// Reaches is the scheduler's question: whether a pod on a node with these labels can use a volume.
func Reaches(nodeLabels map[string]string, volume *corev1.PersistentVolume) bool {
	return storagehelpers.CheckNodeAffinity(volume, nodeLabels) == nil
}

type term = []corev1.NodeSelectorRequirement

func everyTerm(volume *corev1.PersistentVolume, holds func(term) bool) bool {
	affinity := volume.Spec.NodeAffinity
	if affinity == nil || affinity.Required == nil || len(affinity.Required.NodeSelectorTerms) == 0 {
		return false
	}
	return !slices.ContainsFunc(affinity.Required.NodeSelectorTerms, func(t corev1.NodeSelectorTerm) bool {
		return !holds(t.MatchExpressions)
	})
}

func (n *Node) namedBy(t term) bool {
	keys := 0
	for key, value := range n.Topology {
		mentioned, exactly := requires(t, key, value)
		if !exactly {
			return false
		}
		if mentioned {
			keys++
		}
	}
	if keys > 0 && keys == len(n.Topology) {
		return true
	}
	mentioned, exactly := requires(t, corev1.LabelHostname, LabelValue(n.Name))
	return exactly && (mentioned || keys > 0)
}

// requires reports whether a term mentions a key, and whether each mention asks for just the value.
func requires(t term, key, value string) (mentioned, exactly bool) {
	exactly = true
	for _, r := range t {
		if r.Key == key {
			mentioned = true
			exactly = exactly && r.Operator == corev1.NodeSelectorOpIn && slices.Equal(r.Values, []string{value})
		}
	}
	return mentioned, exactly
}

func (n *Node) excludedBy(t term) bool {
	return slices.ContainsFunc(t, func(r corev1.NodeSelectorRequirement) bool {
		value, known := n.Topology[r.Key]
		return known && r.Operator == corev1.NodeSelectorOpIn && !slices.Contains(r.Values, value)
	})
}
