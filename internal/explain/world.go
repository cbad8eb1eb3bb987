package explain

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/protection"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

type key = types.NamespacedName

// world is every object that was read, indexed so that no question about one
// object needs a pass over the others.
type world struct {
	query   Query
	now     time.Time
	offline bool
	// unseen holds the reason for each kind that could not be read, and missed
	// those of them that a diagnosis asked for.
	unseen map[string]string
	missed map[string]bool

	pods            map[key]*corev1.Pod
	claims          map[key]*corev1.PersistentVolumeClaim
	volumes         map[string]*corev1.PersistentVolume
	classes         map[string]*storagev1.StorageClass
	nodes           map[string]*corev1.Node
	drivers         map[string]*storagev1.CSIDriver
	csiNodes        map[string]*storagev1.CSINode
	attachments     map[string][]*storagev1.VolumeAttachment   // by volume
	capacities      map[string][]*storagev1.CSIStorageCapacity // by class
	snapshots       map[key]*snapshotv1.VolumeSnapshot
	schedules       []*api.SnapshotSchedule
	contents        map[string]*snapshotv1.VolumeSnapshotContent
	snapshotClasses []snapshotv1.VolumeSnapshotClass
	sets            map[key]*appsv1.StatefulSet
	quotas          map[string][]*corev1.ResourceQuota // by namespace
	moves           map[key]*api.VolumeMove
	transfers       map[key][]*api.VolumeTransfer // by claim
	events          map[Ref][]*corev1.Event

	binder     *binding.State
	steps      map[key]binding.Step
	users      map[key][]*corev1.Pod // by claim, oldest first
	replicas   map[key]*replica      // by claim
	filling    map[provisioning.Source][]string
	registered map[string]bool // drivers that some node has
	rivals     map[key]int
	nodeList   []*corev1.Node
	stock      stock
	obstacles  map[*corev1.Pod]*Finding
	rooms      map[key]*resource.Quantity // by class and node
	spelling   speller
}

func newWorld(query Query) *world {
	return &world{
		query: query, now: time.Now(), unseen: map[string]string{}, missed: map[string]bool{},
		pods: map[key]*corev1.Pod{}, claims: map[key]*corev1.PersistentVolumeClaim{}, volumes: map[string]*corev1.PersistentVolume{},
		classes: map[string]*storagev1.StorageClass{}, nodes: map[string]*corev1.Node{},
		drivers: map[string]*storagev1.CSIDriver{}, csiNodes: map[string]*storagev1.CSINode{},
		attachments: map[string][]*storagev1.VolumeAttachment{}, capacities: map[string][]*storagev1.CSIStorageCapacity{},
		snapshots: map[key]*snapshotv1.VolumeSnapshot{}, contents: map[string]*snapshotv1.VolumeSnapshotContent{},
		sets: map[key]*appsv1.StatefulSet{}, quotas: map[string][]*corev1.ResourceQuota{}, events: map[Ref][]*corev1.Event{},
		moves: map[key]*api.VolumeMove{}, transfers: map[key][]*api.VolumeTransfer{},
		steps: map[key]binding.Step{}, users: map[key][]*corev1.Pod{}, filling: map[provisioning.Source][]string{},
		rivals: map[key]int{}, registered: map[string]bool{}, obstacles: map[*corev1.Pod]*Finding{},
		replicas: map[key]*replica{}, rooms: map[key]*resource.Quantity{}, spelling: speller{},
	}
}

func (w *world) add(object runtime.Object) {
	switch o := object.(type) {
	case *corev1.Pod:
		if len(o.Spec.Volumes) > 0 || w.query.Target == (Ref{Kind: kindPod, Name: o.Name}) {
			w.pods[binding.KeyOf(o)] = o
		}
	case *corev1.PersistentVolumeClaim:
		// Without a version, the binder's state takes each simulated write as news.
		o.ResourceVersion = ""
		w.claims[binding.KeyOf(o)] = o
	case *corev1.PersistentVolume:
		o.ResourceVersion = ""
		w.volumes[o.Name] = o
	case *storagev1.StorageClass:
		w.classes[o.Name] = o
	case *corev1.Node:
		o.Status.Images = nil
		w.nodes[o.Name] = o
	case *storagev1.CSIDriver:
		w.drivers[o.Name] = o
	case *storagev1.CSINode:
		w.csiNodes[o.Name] = o
		for _, driver := range o.Spec.Drivers {
			w.registered[driver.Name] = true
		}
	case *storagev1.VolumeAttachment:
		volume := ptr.Deref(o.Spec.Source.PersistentVolumeName, "")
		w.attachments[volume] = append(w.attachments[volume], o)
	case *storagev1.CSIStorageCapacity:
		w.capacities[o.StorageClassName] = append(w.capacities[o.StorageClassName], o)
	case *api.SnapshotSchedule:
		w.schedules = append(w.schedules, o)
	case *snapshotv1.VolumeSnapshot:
		w.snapshots[binding.KeyOf(o)] = o
	case *snapshotv1.VolumeSnapshotContent:
		w.contents[o.Name] = o
	case *snapshotv1.VolumeSnapshotClass:
		w.snapshotClasses = append(w.snapshotClasses, *o)
	case *appsv1.StatefulSet:
		w.sets[binding.KeyOf(o)] = o
	case *corev1.ResourceQuota:
		w.quotas[o.Namespace] = append(w.quotas[o.Namespace], o)
	case *api.VolumeMove:
		w.moves[binding.KeyOf(o)] = o
	case *api.VolumeTransfer:
		claim := key{Namespace: o.Spec.Namespace, Name: o.Spec.Claim.Name}
		w.transfers[claim] = append(w.transfers[claim], o)
	case *corev1.Event:
		about := Ref{Kind: o.InvolvedObject.Kind, Namespace: o.InvolvedObject.Namespace, Name: o.InvolvedObject.Name}
		w.events[about] = append(w.events[about], o)
	}
}

func (w *world) index() {
	for _, pod := range oldestFirst(w.pods) {
		for _, name := range slices.Compact(slices.Sorted(slices.Values(protection.ClaimsOf(pod)))) {
			claim := key{Namespace: pod.Namespace, Name: name}
			w.users[claim] = append(w.users[claim], pod)
		}
	}
	for _, claim := range w.claims {
		source, err := provisioning.SourceOf(claim)
		if err == nil && source.Kind != "" && provisioning.NeedsSource(claim, source) {
			w.filling[source] = append(w.filling[source], claim.Name)
		}
	}
	w.indexReplicas()
	w.nodeList = oldestFirst(w.nodes)
	w.settle()
	w.countRivals()
	w.stock = newStock(w.binder.Volumes())
}

// sees reports whether the absence of an object of a kind means anything.
func (w *world) sees(kind string) bool {
	_, hidden := w.unseen[kind]
	w.missed[kind] = hidden
	return !hidden
}

func (w *world) claim(namespace, name string) *corev1.PersistentVolumeClaim {
	return w.claims[key{Namespace: namespace, Name: name}]
}

// activeUsers returns the pods that use a claim and have not finished.
func (w *world) activeUsers(claim *corev1.PersistentVolumeClaim) []*corev1.Pod {
	return filter(w.users[binding.KeyOf(claim)], func(pod *corev1.Pod) bool { return !inspect.Finished(pod) })
}

// draftPrefix starts the UID that stands in for one that the API server has not given yet.
const draftPrefix = "draft:"

// draft reports whether an object comes from a manifest that is yet to be applied.
func draft(object metav1.Object) bool { return strings.HasPrefix(string(object.GetUID()), draftPrefix) }

func oldestFirst[K comparable, T metav1.Object](objects map[K]T) []T {
	return slices.SortedFunc(maps.Values(objects), byAge)
}

func byAge[T metav1.Object](a, b T) int {
	return cmp.Or(
		a.GetCreationTimestamp().Compare(b.GetCreationTimestamp().Time),
		cmp.Compare(a.GetNamespace(), b.GetNamespace()),
		cmp.Compare(a.GetName(), b.GetName()))
}

func filter[T any](all []T, keep func(T) bool) (kept []T) {
	for _, item := range all {
		if keep(item) {
			kept = append(kept, item)
		}
	}
	return kept
}

func first[T any](all []*T, matches func(*T) bool) *T {
	if i := slices.IndexFunc(all, matches); i >= 0 {
		return all[i]
	}
	return nil
}
