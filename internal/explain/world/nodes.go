package world

import (
	"regexp"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/rules/restore"
)

// nodeKey matches the labels by which drivers name one node: kubernetes.io/hostname, openebs.io/nodeid and the like.
var nodeKey = regexp.MustCompile(`(^metadata\.name|/(hostname|node|nodename|nodeid))$`)

// HomeOf returns the one node that a volume lies on, or "". The node may be gone.
func (w *World) HomeOf(volume *corev1.PersistentVolume) string {
	if volume == nil || volume.Spec.NodeAffinity == nil || volume.Spec.NodeAffinity.Required == nil {
		return ""
	}
	terms, name := volume.Spec.NodeAffinity.Required.NodeSelectorTerms, restore.NodeOf(volume)
	if name == "" && len(terms) == 1 {
		for _, e := range slices.Concat(terms[0].MatchExpressions, terms[0].MatchFields) {
			if e.Operator == corev1.NodeSelectorOpIn && len(e.Values) == 1 && nodeKey.MatchString(e.Key) {
				name = e.Values[0]
			}
		}
	}
	if name == "" || w.Nodes[name] != nil {
		return name
	}
	// A label's value need not be the node's name.
	if _, known := w.homes[name]; !known {
		w.homes[name] = pick.First(w.NodeList, Reaches(volume))
	}
	if node := w.homes[name]; node != nil {
		return node.Name
	}
	return name
}

// Gone reports whether a node is known not to exist.
func (w *World) Gone(node string) bool {
	return node != "" && w.Nodes[node] == nil && w.Sees(input.KindNode)
}

// Outage completes a sentence about a node that is gone or not Ready. It is "" for any other.
func (w *World) Outage(node string) string {
	if w.Gone(node) {
		return "no longer exists"
	}
	if found := w.Nodes[node]; found != nil {
		for _, c := range found.Status.Conditions {
			if c.Type == corev1.NodeReady && c.Status != corev1.ConditionTrue {
				return "is not Ready" + prose.Since(c.LastTransitionTime.Time)
			}
		}
	}
	return ""
}

// DisksOn returns the volumes that count against a node's limits: those of its pods, and those still attached to it.
func (w *World) DisksOn(node string) map[string]*corev1.PersistentVolume {
	if w.disks != nil {
		return w.disks[node]
	}
	w.disks = map[string]map[string]*corev1.PersistentVolume{}
	note := func(node string, volume *corev1.PersistentVolume) {
		if w.disks[node] == nil {
			w.disks[node] = map[string]*corev1.PersistentVolume{}
		}
		if volume != nil {
			w.disks[node][volume.Name] = volume
		}
	}
	byClaim := map[input.Key]*corev1.PersistentVolume{}
	for _, volume := range w.Volumes {
		if InService(volume) {
			byClaim[input.Key{Namespace: volume.Spec.ClaimRef.Namespace, Name: volume.Spec.ClaimRef.Name}] = volume
		}
		for _, a := range w.Attachments[volume.Name] {
			note(a.Spec.NodeName, volume)
		}
	}
	for name, load := range w.Loads {
		for _, claim := range load.Claims {
			note(name, byClaim[claim])
		}
	}
	return w.disks[node]
}

// SeesAllPods reports whether a node's Load is known to be whole.
func (w *World) SeesAllPods(node string) bool {
	return w.Tallied[node] || !w.Offline && w.Query.AllNamespaces && w.Sees(input.KindPod)
}
