// Package world indexes the objects that were read, and answers the questions that several subjects ask of them.
package world

import (
	"slices"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/protection"
	"github.com/stowage/stowage/internal/rules/provisioning"
	"github.com/stowage/stowage/internal/usage"
)

// World is every object that was read, indexed so that no question about one
// object needs a pass over the others.
type World struct {
	*input.Objects

	Binder    *binding.State
	Steps     map[input.Key]binding.Step
	Users     map[input.Key][]*corev1.Pod // by claim, oldest first
	Replicas  map[input.Key]*Replica      // by claim
	Filling   map[provisioning.Source][]string
	Rivals    map[input.Key]int
	NodeList  []*corev1.Node
	Stock     stock
	Obstacles map[*corev1.Pod]*report.Finding
	Rooms     map[input.Key]*resource.Quantity // by class and node
	Spelling  speller
	// SnapshotsOf holds each claim's, oldest first.
	SnapshotsOf map[input.Key][]*snapshotv1.VolumeSnapshot

	// AsOf is when the objects were as they are here.
	AsOf time.Time
	// Usage is what the nodes said of their volumes, if they were asked.
	Usage usage.Report
	// Tallied marks the nodes whose Loads count the pods of every namespace, though only one is explained.
	Tallied map[string]bool

	homes map[string]*corev1.Node // by the label value that names them
	disks map[string]map[string]*corev1.PersistentVolume
	gaps  map[[2]string][]input.Ref // by check and reason
}

// New indexes objects, and works out where the binder would leave each claim.
func New(in *input.Objects) *World {
	w := &World{
		Objects: in, Steps: map[input.Key]binding.Step{}, Users: map[input.Key][]*corev1.Pod{}, Filling: map[provisioning.Source][]string{},
		Rivals: map[input.Key]int{}, Obstacles: map[*corev1.Pod]*report.Finding{},
		Replicas: map[input.Key]*Replica{}, Rooms: map[input.Key]*resource.Quantity{}, Spelling: speller{},
		SnapshotsOf: map[input.Key][]*snapshotv1.VolumeSnapshot{}, AsOf: in.Now, Tallied: map[string]bool{},
		homes: map[string]*corev1.Node{}, gaps: map[[2]string][]input.Ref{},
	}
	if in.Offline {
		w.AsOf = w.lastSign()
	}
	for _, snap := range pick.OldestFirst(w.Snapshots) {
		claim := input.Key{Namespace: snap.Namespace, Name: ptr.Deref(snap.Spec.Source.PersistentVolumeClaimName, "")}
		w.SnapshotsOf[claim] = append(w.SnapshotsOf[claim], snap)
	}
	for _, pod := range pick.OldestFirst(w.Pods) {
		for _, name := range slices.Compact(slices.Sorted(slices.Values(protection.ClaimsOf(pod)))) {
			claim := input.Key{Namespace: pod.Namespace, Name: name}
			w.Users[claim] = append(w.Users[claim], pod)
		}
	}
	for _, claim := range w.Claims {
		source, err := provisioning.SourceOf(claim)
		if err == nil && source.Kind != "" && provisioning.NeedsSource(claim, source) {
			w.Filling[source] = append(w.Filling[source], claim.Name)
		}
	}
	w.indexReplicas()
	w.NodeList = pick.OldestFirst(w.Nodes)
	w.settle()
	w.countRivals()
	w.Stock = newStock(w.Binder.Volumes())
	return w
}

// Restoring names the claims that are yet to be filled from a snapshot.
func (w *World) Restoring(snap *snapshotv1.VolumeSnapshot) []string {
	return w.Filling[provisioning.Source{Kind: provisioning.FromSnapshot, Namespace: snap.Namespace, Name: snap.Name}]
}

// ActiveUsers returns the pods that use a claim and have not finished.
func (w *World) ActiveUsers(claim *corev1.PersistentVolumeClaim) []*corev1.Pod {
	return pick.All(w.Users[binding.KeyOf(claim)], func(pod *corev1.Pod) bool { return !inspect.Finished(pod) })
}
