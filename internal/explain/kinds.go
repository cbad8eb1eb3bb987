package explain

import (
	"reflect"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/stowage/stowage/internal/api"
)

const (
	kindPod           = "Pod"
	kindClaim         = "PersistentVolumeClaim"
	kindVolume        = "PersistentVolume"
	kindClass         = "StorageClass"
	kindNode          = "Node"
	kindDriver        = "CSIDriver"
	kindCSINode       = "CSINode"
	kindAttachment    = "VolumeAttachment"
	kindCapacity      = "CSIStorageCapacity"
	kindSchedule      = "SnapshotSchedule"
	kindSnapshot      = "VolumeSnapshot"
	kindContent       = "VolumeSnapshotContent"
	kindSnapshotClass = "VolumeSnapshotClass"
	kindStatefulSet   = "StatefulSet"
	kindQuota         = "ResourceQuota"
	kindMove          = "VolumeMove"
	kindTransfer      = "VolumeTransfer"
	kindEvent         = "Event"
)

type kind struct {
	name, resource string
	version        schema.GroupVersion
	// local kinds are read only in the namespace that is explained.
	local bool
}

// kinds is all that is read.
var kinds = []kind{
	{kindPod, "pods", corev1.SchemeGroupVersion, true},
	{kindClaim, "persistentvolumeclaims", corev1.SchemeGroupVersion, true},
	{kindVolume, "persistentvolumes", corev1.SchemeGroupVersion, false},
	{kindClass, "storageclasses", storagev1.SchemeGroupVersion, false},
	{kindNode, "nodes", corev1.SchemeGroupVersion, false},
	{kindDriver, "csidrivers", storagev1.SchemeGroupVersion, false},
	{kindCSINode, "csinodes", storagev1.SchemeGroupVersion, false},
	{kindAttachment, "volumeattachments", storagev1.SchemeGroupVersion, false},
	{kindCapacity, "csistoragecapacities", storagev1.SchemeGroupVersion, false},
	{kindSchedule, "snapshotschedules", api.GroupVersion, true},
	{kindSnapshot, "volumesnapshots", snapshotv1.SchemeGroupVersion, true},
	{kindContent, "volumesnapshotcontents", snapshotv1.SchemeGroupVersion, false},
	{kindSnapshotClass, "volumesnapshotclasses", snapshotv1.SchemeGroupVersion, false},
	{kindStatefulSet, "statefulsets", appsv1.SchemeGroupVersion, true},
	{kindQuota, "resourcequotas", corev1.SchemeGroupVersion, true},
	{kindMove, "volumemoves", api.GroupVersion, true},
	{kindTransfer, "volumetransfers", api.GroupVersion, false},
	{kindEvent, "events", corev1.SchemeGroupVersion, true},
}

// refOf goes by the Go type, since the items of a list carry no kind.
func refOf(object metav1.Object) Ref {
	return Ref{Kind: reflect.TypeOf(object).Elem().Name(), Namespace: object.GetNamespace(), Name: object.GetName()}
}
