package input

import (
	"reflect"

	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/stowage/stowage/internal/api"
)

const (
	KindPod             = "Pod"
	KindClaim           = "PersistentVolumeClaim"
	KindVolume          = "PersistentVolume"
	KindClass           = "StorageClass"
	KindNode            = "Node"
	KindDriver          = "CSIDriver"
	KindCSINode         = "CSINode"
	KindAttachment      = "VolumeAttachment"
	KindCapacity        = "CSIStorageCapacity"
	KindSchedule        = "SnapshotSchedule"
	KindSnapshot        = "VolumeSnapshot"
	KindContent         = "VolumeSnapshotContent"
	KindSnapshotClass   = "VolumeSnapshotClass"
	KindGroup           = "VolumeGroupSnapshot"
	KindStatefulSet     = "StatefulSet"
	KindQuota           = "ResourceQuota"
	KindMove            = "VolumeMove"
	KindTransfer        = "VolumeTransfer"
	KindEvent           = "Event"
	KindNamespace       = "Namespace"
	KindAttributesClass = "VolumeAttributesClass"
	KindDeployment      = "Deployment"
	KindDaemonSet       = "DaemonSet"
	KindJob             = "Job"
)

type kind struct {
	Name, Resource string
	version        schema.GroupVersion
	// local kinds are read only in the namespace that is explained.
	local bool
}

// Kinds is all that is read.
var Kinds = []kind{
	{KindPod, "pods", corev1.SchemeGroupVersion, true},
	{KindClaim, "persistentvolumeclaims", corev1.SchemeGroupVersion, true},
	{KindVolume, "persistentvolumes", corev1.SchemeGroupVersion, false},
	{KindClass, "storageclasses", storagev1.SchemeGroupVersion, false},
	{KindNode, "nodes", corev1.SchemeGroupVersion, false},
	{KindDriver, "csidrivers", storagev1.SchemeGroupVersion, false},
	{KindCSINode, "csinodes", storagev1.SchemeGroupVersion, false},
	{KindAttachment, "volumeattachments", storagev1.SchemeGroupVersion, false},
	{KindCapacity, "csistoragecapacities", storagev1.SchemeGroupVersion, false},
	{KindSchedule, "snapshotschedules", api.GroupVersion, true},
	{KindSnapshot, "volumesnapshots", snapshotv1.SchemeGroupVersion, true},
	{KindContent, "volumesnapshotcontents", snapshotv1.SchemeGroupVersion, false},
	{KindSnapshotClass, "volumesnapshotclasses", snapshotv1.SchemeGroupVersion, false},
	{KindGroup, "volumegroupsnapshots", groupv1.SchemeGroupVersion, true},
	{KindStatefulSet, "statefulsets", appsv1.SchemeGroupVersion, true},
	{KindQuota, "resourcequotas", corev1.SchemeGroupVersion, true},
	{KindMove, "volumemoves", api.GroupVersion, true},
	{KindTransfer, "volumetransfers", api.GroupVersion, false},
	{KindAttributesClass, "volumeattributesclasses", storagev1.SchemeGroupVersion, false},
	{KindNamespace, "namespaces", corev1.SchemeGroupVersion, false},
	{KindEvent, "events", corev1.SchemeGroupVersion, true},
}

// RefOf goes by the Go type, since the items of a list carry no kind.
func RefOf(object metav1.Object) Ref {
	return Ref{Kind: reflect.TypeOf(object).Elem().Name(), Namespace: object.GetNamespace(), Name: object.GetName()}
}
