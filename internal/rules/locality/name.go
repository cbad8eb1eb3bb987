package locality

import (
	"crypto/sha256"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/stowage/stowage/internal/api"
)

// A node's name may have 253 characters, and a label's value 63.

// nameAttribute, on a volume of the local driver, has the name of a node that its affinity cannot spell out.
const nameAttribute = "node"

// LabelValue returns a node's name, or the start and the Digest of one that is too long for a label.
// No name has an underscore, so neither form can pass for the other.
func LabelValue(node string) string {
	if len(node) <= validation.LabelValueMaxLength {
		return node
	}
	return node[:40] + "_" + Digest(node)
}

// Digest tells nodes' names apart by 62 bits. It is stored in volumes, so it can never change.
//
// The chart's admission policies must work it out too, and CEL has neither a hash nor a fold. So each character and its
// place are scrambled alone, and the results added up. That is enough against chance, and a node does not choose its name.
func Digest(node string) string {
	sum := func(prime int64) (total int64) {
		for i, c := range node {
			x := int64(i*64+strings.IndexRune("abcdefghijklmnopqrstuvwxyz0123456789-.", c)+2) * 100003
			for range 3 {
				x = (x*x + 1) % prime
			}
			total += x
		}
		return total % prime
	}
	return fmt.Sprintf("%d-%d", sum(2147483647), sum(2147483629))
}

// formerLabelValue is how the first release spelled a long name on the snapshot contents of other vendors' drivers.
func formerLabelValue(node string) string {
	if len(node) <= validation.LabelValueMaxLength {
		return node
	}
	return fmt.Sprintf("%.30s-%.16x", node, sha256.Sum256([]byte(node)))
}

// Local returns a node as the local driver describes it.
func Local(name string) *Node {
	return &Node{Name: name, Topology: map[string]string{api.NodeKey: LabelValue(name)}}
}

// WithName returns the attributes of a volume on a node: those given, which it may change, and the name if NodeOf needs it.
func WithName(attributes map[string]string, node string) map[string]string {
	delete(attributes, nameAttribute)
	if LabelValue(node) == node {
		return attributes
	}
	if attributes == nil {
		attributes = map[string]string{}
	}
	attributes[nameAttribute] = node
	return attributes
}

// NodeOf returns the one node that has a volume of the local driver, or "".
func NodeOf(volume *corev1.PersistentVolume) string {
	source, affinity := volume.Spec.CSI, volume.Spec.NodeAffinity
	if source == nil || source.Driver != LocalDriver || affinity == nil || affinity.Required == nil {
		return ""
	}
	// The affinity has the last word: the policies hold a node to that, and not to the attribute.
	if name := source.VolumeAttributes[nameAttribute]; name != "" && Local(name).Has(volume) {
		return name
	}
	for _, term := range affinity.Required.NodeSelectorTerms {
		for _, e := range term.MatchExpressions {
			if len(e.Values) == 1 && !strings.Contains(e.Values[0], "_") && Local(e.Values[0]).Has(volume) {
				return e.Values[0]
			}
		}
	}
	return ""
}
