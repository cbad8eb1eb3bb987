// Package engine holds a node's desired and actual state, and brings the one to the other.
//
// The populator has one worker a pod, and turns the pod into wants. The reconciler has one worker a
// volume, and takes the steps that package podvolumes chooses. The engine does no I/O and starts no
// goroutine of its own, so a test can run it in any order.
package engine

import (
	"context"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// Host is the machine. Every method is safe to repeat, also after it failed half way.
type Host interface {
	// Connected reports whether a CSI driver can be called. It does not block.
	Connected(driver string) bool

	PreparePod(pod types.UID, access podvolumes.Access) error
	// NamePod makes the pod's stable directory appear. It goes with the pod's last mount, or with RemovePod.
	NamePod(pod types.UID, namespace, name string) error
	RemovePod(pod types.UID, namespace, name string) error
	// CheckEnded returns an error while the pod's workload says that it is running.
	CheckEnded(pod types.UID) error

	Record(podvolumes.Mount) error
	Forget(podvolumes.Mount) error
	Stage(context.Context, *podvolumes.Want) error
	Publish(context.Context, *podvolumes.Want) error
	Refresh(*podvolumes.Want) error
	Expand(context.Context, *podvolumes.Want) error
	Unpublish(context.Context, podvolumes.Mount) error
	Unstage(context.Context, podvolumes.Mount) error
}

// Cluster is the Kubernetes API.
type Cluster interface {
	// Observe calls read with the cluster's objects, and from then on wakes the pod when one of those
	// that were read changes.
	Observe(pod types.UID, read func(podvolumes.Objects))
	// Confirm checks a want against the API server itself.
	Confirm(context.Context, *podvolumes.Want) error
	// Report brings the pod's status up to date, and removes a deleted pod that is released.
	Report(context.Context, *corev1.Pod, podvolumes.Progress) error
	// Warn records an event. It does not block.
	Warn(pod *corev1.Pod, reason, message string)
	// WarnIfLasting is Warn for what may be no more than one cache lagging behind another. It calls
	// holds later, and not from this goroutine.
	WarnIfLasting(pod *corev1.Pod, reason, message string, holds func() bool)
}

// Wakers schedule work. None of them may block or call the engine.
type Wakers struct {
	// Pod schedules SyncPod, and Volume schedules SyncVolume.
	Pod    func(types.UID)
	Volume func(podvolumes.VolumeID)
	// InUse is called when the answer of the engine's InUse has changed.
	InUse func()
}

// Source is where a pod comes from.
type Source string

// The sources of pods.
const (
	API       Source = "the API server"
	Manifests Source = "the manifest directory"
)

// Engine is safe for concurrent use, provided that each pod and each volume has one worker.
type Engine struct {
	host    Host
	cluster Cluster
	wake    Wakers
	metrics metrics

	mu      sync.Mutex
	unread  map[Source]bool
	pods    map[types.UID]*pod
	volumes map[podvolumes.VolumeID]*volume
	// ready stays true once every source has been read and no pod was left unseen.
	// apiReady is the same for the API server alone.
	ready, apiReady bool
	unseen          int
	watchers        map[types.NamespacedName]map[chan struct{}]bool
}

// pod is a pod that a source has, or that has something left on the node.
type pod struct {
	uid  types.UID
	name types.NamespacedName
	// object is nil if no source has the pod.
	object *corev1.Pod
	source Source
	// seen is false from the pod's arrival until the populator has turned it into wants.
	seen    bool
	arrived time.Time
	// prepared is the object for which the pod's directory was last set up.
	prepared *corev1.Pod
	// named is true while the pod's stable directory leads to all its volumes. The directory may outlast that.
	named   bool
	problem string
	slots   map[string]*slot
}

// slot is one volume name of one pod: a place for one mount.
type slot struct {
	pod  *pod
	name string
	// used is true while the pod is wanted and one of its containers uses the name.
	used bool
	want *podvolumes.Want
	have *podvolumes.Have
	// unresolved is the populator's error, failure the reconciler's, and activity what the
	// reconciler is doing or waiting for.
	unresolved, failure, activity string
	// failed is the reason of the event for failure. It is empty for what only has to be waited for.
	failed string
}

// volume is storage that at least one slot wants or has.
type volume struct {
	slots  map[*slot]bool
	staged bool
	// inUse is the name for volumesInUse, if the volume needs attaching, and listed is true while
	// the Node has it there and in volumesAttached.
	inUse  corev1.UniqueVolumeName
	listed bool
}

// New returns an engine that tears down nothing of a pod until its source has called Read.
func New(host Host, cluster Cluster, wake Wakers, sources ...Source) *Engine {
	e := &Engine{
		host: host, cluster: cluster, wake: wake, metrics: newMetrics(),
		unread:   map[Source]bool{},
		pods:     map[types.UID]*pod{},
		volumes:  map[podvolumes.VolumeID]*volume{},
		watchers: map[types.NamespacedName]map[chan struct{}]bool{},
	}
	for _, source := range sources {
		e.unread[source] = true
	}
	return e
}

// Found is what an earlier run left on the host for one pod.
type Found struct {
	UID    types.UID
	Name   types.NamespacedName
	Named  bool
	Mounts []podvolumes.Have
}

// Restore rebuilds the actual state. It comes before every other call.
func (e *Engine) Restore(found []Found) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, f := range found {
		p := e.pod(f.UID)
		p.name, p.named = f.Name, f.Named
		for _, have := range f.Mounts {
			e.set(p.slot(have.Name), nil, &have)
		}
	}
}

// SetPod adds or updates a pod of a source. The engine keeps the object and does not change it.
func (e *Engine) SetPod(source Source, object *corev1.Pod) {
	e.mu.Lock()
	defer e.mu.Unlock()
	p := e.pod(object.UID)
	if p.object == nil {
		p.arrived = time.Now()
		e.setSeen(p, false)
	}
	p.object, p.source = object, source
	p.name = types.NamespacedName{Namespace: object.Namespace, Name: object.Name}
	e.wake.Pod(p.uid)
}

// DeletePod notes that a pod's source no longer has it.
func (e *Engine) DeletePod(uid types.UID) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if p := e.pods[uid]; p != nil {
		p.object = nil
		e.wake.Pod(uid)
	}
}

// Read notes that a source has handed over all the pods that it had at one moment.
func (e *Engine) Read(source Source) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.unread, source)
	e.checkReady()
}

// DriverConnected wakes whatever may be waiting for a driver.
func (e *Engine) DriverConnected() {
	e.mu.Lock()
	defer e.mu.Unlock()
	for id := range e.volumes {
		e.wake.Volume(id)
	}
}

// InUse returns what the Node's volumesInUse should be, given what it is, and a function to call with
// the volumesAttached of a Node that has that list.
func (e *Engine) InUse(current []corev1.UniqueVolumeName) (names []corev1.UniqueVolumeName, written func([]corev1.AttachedVolume)) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, name := range current {
		// A volume whose record is damaged is known by its ID alone.
		if v := e.volumes[podvolumes.IDOf(string(name))]; v != nil {
			v.inUse = name
		}
	}
	included := map[podvolumes.VolumeID]*volume{}
	for id, v := range e.volumes {
		if v.inUse != "" {
			names, included[id] = append(names, v.inUse), v
		}
	}
	return names, func(attached []corev1.AttachedVolume) {
		isAttached := map[corev1.UniqueVolumeName]bool{}
		for _, a := range attached {
			isAttached[a.Name] = true
		}
		e.mu.Lock()
		defer e.mu.Unlock()
		for id, v := range included {
			if v.listed != isAttached[v.inUse] {
				v.listed = !v.listed
				e.wake.Volume(id)
			}
		}
	}
}
