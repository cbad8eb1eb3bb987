package move

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/rules/protection"
)

const gibibyte = 1 << 30

var epoch = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

// cluster is an API server with versions, finalizers and graceful deletion. A stored object is never changed in place.
type cluster struct {
	objects map[string]Object
	serial  int
	// guarded is set while a disruption budget refuses evictions.
	guarded bool
	// specs stands for the fields of claims and volumes that our types lack.
	specs map[types.UID]string
}

func keyOf(object Object) string { return fmt.Sprintf("%T/%s", object, object.GetName()) }

func get[T Object](c *cluster, name string) (found T) {
	found, _ = c.objects[fmt.Sprintf("%T/%s", found, name)].(T)
	return found
}

func list[T Object](c *cluster) (found []T) {
	for _, key := range slices.Sorted(maps.Keys(c.objects)) {
		if object, is := c.objects[key].(T); is {
			found = append(found, object)
		}
	}
	return found
}

func (c *cluster) store(object Object) {
	c.serial++
	object.SetResourceVersion(strconv.Itoa(c.serial))
	c.objects[keyOf(object)] = object
	if object.GetDeletionTimestamp() != nil && len(object.GetFinalizers()) == 0 {
		delete(c.objects, keyOf(object))
	}
}

func edit[T Object](c *cluster, object T, change func(T)) {
	next := object.DeepCopyObject().(T)
	change(next)
	c.store(next)
}

func (c *cluster) create(object Object) {
	object = object.DeepCopyObject().(Object)
	object.SetUID(types.UID(fmt.Sprint("uid-", c.serial)))
	object.SetCreationTimestamp(metav1.NewTime(epoch))
	if _, isClaim := object.(*corev1.PersistentVolumeClaim); isClaim {
		object.SetFinalizers([]string{protection.ClaimFinalizer})
	}
	c.store(object)
}

func (c *cluster) remove(object Object) {
	edit(c, object, func(o Object) { o.SetDeletionTimestamp(&metav1.Time{Time: epoch}) })
}

// apply reports whether the API server accepts a write.
func (c *cluster) apply(w Write) bool {
	stored := c.objects[keyOf(w.Object)]
	switch w.Verb {
	case TryCreate:
	case Create:
		if stored != nil {
			return false
		}
		c.create(w.Object)
		c.specs[c.objects[keyOf(w.Object)].GetUID()] = w.Spec
	case Evict, EvictAtOnce, TryEvict:
		if stored == nil || stored.GetUID() != w.Object.GetUID() {
			return true
		}
		if c.guarded && stored.(*corev1.Pod).Status.Phase == corev1.PodRunning {
			return false
		}
		switch w.Verb {
		case EvictAtOnce:
			delete(c.objects, keyOf(stored))
		case Evict:
			c.remove(stored)
		}
	default:
		if stored == nil || stored.GetResourceVersion() != w.Object.GetResourceVersion() {
			return false
		}
		if w.Verb == Delete {
			c.remove(stored)
		} else {
			c.store(w.Object.DeepCopyObject().(Object))
		}
	}
	return true
}

// world hides the pods whenever the controller would not read them.
func (c *cluster) world(claim string) *World {
	w := NewWorld(epoch.Add(gathering))
	w.Specs = c.specs
	w.Transfers = list[*api.VolumeTransfer](c)
	fill(c, w.Moves)
	fill(c, w.Restores)
	fill(c, w.Claims)
	fill(c, w.Volumes)
	fill(c, w.Classes)
	fill(c, w.Nodes)
	for _, capacity := range list[*storagev1.CSIStorageCapacity](c) {
		w.Capacities = append(w.Capacities, *capacity)
	}
	if w.NeedsPods(claim) {
		for _, pod := range list[*corev1.Pod](c) {
			w.Pods = append(w.Pods, *pod)
		}
	}
	return w
}

func fill[T Object](c *cluster, byName map[string]T) {
	for _, object := range list[T](c) {
		byName[object.GetName()] = object
	}
}

func named(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Namespace: "shop", Name: name} }

func sized(bytes int64) corev1.ResourceList {
	return corev1.ResourceList{corev1.ResourceStorage: *quantity(bytes)}
}

// newCluster has the nodes a, b and c, and the class stowage.
func newCluster() *cluster {
	c := &cluster{objects: map[string]Object{}, specs: map[types.UID]string{}}
	for _, name := range []string{"a", "b", "c"} {
		labels := map[string]string{api.NodeKey: name, corev1.LabelHostname: name}
		c.create(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: labels}})
		c.power(name, true)
	}
	c.create(&storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: "stowage"}, Provisioner: api.Driver})
	return c
}

func (c *cluster) power(node string, on bool) {
	status := map[bool]corev1.ConditionStatus{true: corev1.ConditionTrue, false: corev1.ConditionUnknown}[on]
	edit(c, get[*corev1.Node](c, node), func(n *corev1.Node) {
		n.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: status}}
	})
}

func newClaim(name, class string) *corev1.PersistentVolumeClaim {
	return &corev1.PersistentVolumeClaim{ObjectMeta: named(name), Spec: corev1.PersistentVolumeClaimSpec{
		StorageClassName: &class, Resources: corev1.VolumeResourceRequirements{Requests: sized(gibibyte)},
	}}
}

// addClaim adds a bound claim on node a, whose volume is pv-NAME. Its handle, or its path if the class is local-path, is /NAME.
func (c *cluster) addClaim(name, class string) {
	c.create(newClaim(name, class))
	claim := get[*corev1.PersistentVolumeClaim](c, name)
	edit(c, claim, func(claim *corev1.PersistentVolumeClaim) {
		claim.Annotations = map[string]string{storagehelpers.AnnSelectedNode: "a", storagehelpers.AnnBindCompleted: "yes"}
		claim.Spec.VolumeName, claim.Status.Phase, claim.Status.Capacity = "pv-"+name, corev1.ClaimBound, sized(gibibyte)
	})
	volume := &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: "pv-" + name, Finalizers: []string{protection.VolumeFinalizer}},
		Spec: corev1.PersistentVolumeSpec{
			Capacity: sized(gibibyte), StorageClassName: class, NodeAffinity: affinityTo("a"),
			PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimDelete,
			ClaimRef:                      &corev1.ObjectReference{Namespace: claim.Namespace, Name: name, UID: claim.UID},
		},
		Status: corev1.PersistentVolumeStatus{Phase: corev1.VolumeBound},
	}
	if class == "local-path" {
		volume.Spec.HostPath = &corev1.HostPathVolumeSource{Path: "/" + name}
	} else {
		volume.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: api.Driver, VolumeHandle: "/" + name}
	}
	c.create(volume)
	c.specs[claim.UID], c.specs[get[*corev1.PersistentVolume](c, volume.Name).UID] = "of claim "+name, "of "+volume.Name
}

// newPod returns the pod of a StatefulSet. Its finalizer stands for the wait for its node.
func newPod(name, node string, claims ...string) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: named(name), Spec: corev1.PodSpec{NodeName: node}}
	pod.Status.Phase = corev1.PodPending
	pod.OwnerReferences, pod.Finalizers = []metav1.OwnerReference{{Kind: "StatefulSet", Controller: new(true)}}, []string{"kubelet"}
	for _, claim := range claims {
		source := corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim}}
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: claim, VolumeSource: source})
	}
	return pod
}

func (c *cluster) ask(claim string, spec api.MoveSpec) {
	spec.Claim = api.Reference{Name: claim, UID: get[*corev1.PersistentVolumeClaim](c, claim).UID}
	c.create(&api.VolumeMove{ObjectMeta: named(claim), Spec: spec})
}
