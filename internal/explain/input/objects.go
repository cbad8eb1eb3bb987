// Package input reads the objects that explain looks at, from a cluster or from files.
package input

import (
	"strings"
	"time"

	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	resourcehelper "k8s.io/component-helpers/resource"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/protection"
)

type Key = types.NamespacedName

// Objects is all that was read.
type Objects struct {
	Query   Query
	Now     time.Time
	Offline bool
	// Unseen holds the reason for each kind that could not be read, and missed
	// those of them that a diagnosis asked for.
	Unseen map[string]string
	Missed map[string]bool

	Pods            map[Key]*corev1.Pod
	Claims          map[Key]*corev1.PersistentVolumeClaim
	Volumes         map[string]*corev1.PersistentVolume
	Classes         map[string]*storagev1.StorageClass
	Nodes           map[string]*corev1.Node
	Drivers         map[string]*storagev1.CSIDriver
	CSINodes        map[string]*storagev1.CSINode
	Attachments     map[string][]*storagev1.VolumeAttachment   // by volume
	Capacities      map[string][]*storagev1.CSIStorageCapacity // by class
	Snapshots       map[Key]*snapshotv1.VolumeSnapshot
	Groups          []*groupv1.VolumeGroupSnapshot
	Schedules       []*api.SnapshotSchedule
	Contents        map[string]*snapshotv1.VolumeSnapshotContent
	SnapshotClasses []snapshotv1.VolumeSnapshotClass
	Sets            map[Key]*appsv1.StatefulSet
	Quotas          map[string][]*corev1.ResourceQuota // by namespace
	Moves           map[Key]*api.VolumeMove
	Transfers       map[Key][]*api.VolumeTransfer // by claim
	Events          map[Ref][]*corev1.Event

	AttributesClasses map[string]*storagev1.VolumeAttributesClass
	Namespaces        map[string]*corev1.Namespace
	// Workloads has those that the target names, in any namespace, and no StatefulSet.
	Workloads  map[Key]*Workload
	Loads      map[string]*Load // by node
	Registered map[string]bool  // drivers that some node has
}

// New returns an empty set.
func New(query Query) *Objects {
	return &Objects{
		Query: query, Now: time.Now(), Unseen: map[string]string{}, Missed: map[string]bool{},
		Pods: map[Key]*corev1.Pod{}, Claims: map[Key]*corev1.PersistentVolumeClaim{}, Volumes: map[string]*corev1.PersistentVolume{},
		Classes: map[string]*storagev1.StorageClass{}, Nodes: map[string]*corev1.Node{},
		Drivers: map[string]*storagev1.CSIDriver{}, CSINodes: map[string]*storagev1.CSINode{},
		Attachments: map[string][]*storagev1.VolumeAttachment{}, Capacities: map[string][]*storagev1.CSIStorageCapacity{},
		Snapshots: map[Key]*snapshotv1.VolumeSnapshot{}, Contents: map[string]*snapshotv1.VolumeSnapshotContent{},
		Sets: map[Key]*appsv1.StatefulSet{}, Quotas: map[string][]*corev1.ResourceQuota{}, Events: map[Ref][]*corev1.Event{},
		Moves: map[Key]*api.VolumeMove{}, Transfers: map[Key][]*api.VolumeTransfer{},
		AttributesClasses: map[string]*storagev1.VolumeAttributesClass{}, Namespaces: map[string]*corev1.Namespace{},
		Workloads: map[Key]*Workload{}, Loads: map[string]*Load{}, Registered: map[string]bool{},
	}
}

func (in *Objects) Add(object runtime.Object) {
	switch o := object.(type) {
	case *corev1.Pod:
		in.tally(o)
		if len(o.Spec.Volumes) > 0 || in.Query.Target == (Ref{Kind: KindPod, Name: o.Name}) {
			in.Pods[binding.KeyOf(o)] = o
		}
	case *corev1.PersistentVolumeClaim:
		// Without a version, the binder's state takes each simulated write as news.
		o.ResourceVersion = ""
		in.Claims[binding.KeyOf(o)] = o
	case *corev1.PersistentVolume:
		o.ResourceVersion = ""
		in.Volumes[o.Name] = o
	case *storagev1.StorageClass:
		in.Classes[o.Name] = o
	case *corev1.Node:
		o.Status.Images = nil
		in.Nodes[o.Name] = o
	case *storagev1.CSIDriver:
		in.Drivers[o.Name] = o
	case *storagev1.CSINode:
		in.CSINodes[o.Name] = o
		for _, driver := range o.Spec.Drivers {
			in.Registered[driver.Name] = true
		}
	case *storagev1.VolumeAttachment:
		volume := ptr.Deref(o.Spec.Source.PersistentVolumeName, "")
		in.Attachments[volume] = append(in.Attachments[volume], o)
	case *storagev1.CSIStorageCapacity:
		in.Capacities[o.StorageClassName] = append(in.Capacities[o.StorageClassName], o)
	case *api.SnapshotSchedule:
		in.Schedules = append(in.Schedules, o)
	case *groupv1.VolumeGroupSnapshot:
		in.Groups = append(in.Groups, o)
	case *snapshotv1.VolumeSnapshot:
		in.Snapshots[binding.KeyOf(o)] = o
	case *snapshotv1.VolumeSnapshotContent:
		in.Contents[o.Name] = o
	case *snapshotv1.VolumeSnapshotClass:
		in.SnapshotClasses = append(in.SnapshotClasses, *o)
	case *appsv1.StatefulSet:
		in.Sets[binding.KeyOf(o)] = o
	case *corev1.ResourceQuota:
		in.Quotas[o.Namespace] = append(in.Quotas[o.Namespace], o)
	case *api.VolumeMove:
		in.Moves[binding.KeyOf(o)] = o
	case *api.VolumeTransfer:
		claim := Key{Namespace: o.Spec.Namespace, Name: o.Spec.Claim.Name}
		in.Transfers[claim] = append(in.Transfers[claim], o)
	case *storagev1.VolumeAttributesClass:
		in.AttributesClasses[o.Name] = o
	case *corev1.Namespace:
		in.Namespaces[o.Name] = o
	case *appsv1.Deployment, *appsv1.ReplicaSet, *appsv1.DaemonSet, *batchv1.Job, *batchv1.CronJob:
		in.addWorkload(o.(apiObject))
	case *corev1.Event:
		about := Ref{Kind: o.InvolvedObject.Kind, Namespace: o.InvolvedObject.Namespace, Name: o.InvolvedObject.Name}
		in.Events[about] = append(in.Events[about], o)
	}
}

// Sees reports whether the absence of an object of a kind means anything.
func (in *Objects) Sees(kind string) bool {
	_, hidden := in.Unseen[kind]
	in.Missed[kind] = hidden
	return !hidden
}

func (in *Objects) Claim(namespace, name string) *corev1.PersistentVolumeClaim {
	return in.Claims[Key{Namespace: namespace, Name: name}]
}

// draftPrefix starts the UID that stands in for one that the API server has not given yet.
const draftPrefix = "draft:"

// Draft reports whether an object comes from a manifest that is yet to be applied.
func Draft(object metav1.Object) bool { return strings.HasPrefix(string(object.GetUID()), draftPrefix) }

// Load is what the pods of a node take, those without volumes too.
type Load struct {
	Pods     int
	Requests corev1.ResourceList
	Claims   []Key
}

func (in *Objects) tally(pod *corev1.Pod) {
	if pod.Spec.NodeName == "" || inspect.Finished(pod) {
		return
	}
	load := in.Loads[pod.Spec.NodeName]
	if load == nil {
		load = &Load{Requests: corev1.ResourceList{}}
		in.Loads[pod.Spec.NodeName] = load
	}
	load.Pods++
	for name, request := range Requests(pod) {
		load.Requests[name] = Sum(load.Requests[name], request)
	}
	for _, name := range protection.ClaimsOf(pod) {
		load.Claims = append(load.Claims, Key{Namespace: pod.Namespace, Name: name})
	}
}

// Requests returns what the scheduler counts for a pod, or nothing if that is too vast to add up.
func Requests(pod *corev1.Pod) corev1.ResourceList {
	lists := []corev1.ResourceList{pod.Spec.Overhead, ptr.Deref(pod.Spec.Resources, corev1.ResourceRequirements{}).Requests}
	for _, containers := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range containers {
			lists = append(lists, containers[i].Resources.Requests)
		}
	}
	for _, list := range lists {
		for _, request := range list {
			if amount.Vast(request) {
				return nil
			}
		}
	}
	return resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{})
}

// Sum lets a vast quantity stand for the total, whose digits could take hours to work out.
func Sum(a, b resource.Quantity) resource.Quantity {
	switch {
	case amount.Vast(a):
		return a
	case amount.Vast(b):
		return b
	}
	a = a.DeepCopy()
	a.Add(b)
	return a
}
