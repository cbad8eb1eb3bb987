// Package api holds the kinds of the group stowage.local, one a file. Their
// definitions are in the chart, under files/definitions.
package api

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

const (
	// Driver is the name of the local CSI driver, and of the group.
	Driver = "stowage.local"
	// NodeKey is the label that ties a volume of that driver to its node.
	NodeKey = Driver + "/node"
	// DefaultPool is the pool of a volume or a class that names none.
	DefaultPool = "default"
)

// GroupVersion is that of every kind here.
var GroupVersion = schema.GroupVersion{Group: Driver, Version: "v1alpha1"}

// AddToScheme registers the kinds.
func AddToScheme(scheme *runtime.Scheme) error {
	scheme.AddKnownTypes(GroupVersion, &SnapshotSchedule{}, &SnapshotScheduleList{})
	scheme.AddKnownTypes(GroupVersion, &VolumeRestore{}, &VolumeRestoreList{})
	scheme.AddKnownTypes(GroupVersion, &VolumeMove{}, &VolumeMoveList{}, &VolumeTransfer{}, &VolumeTransferList{})
	metav1.AddToGroupVersion(scheme, GroupVersion)
	return nil
}
