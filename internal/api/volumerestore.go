package api

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
)

// RestoreFinalizer keeps a VolumeRestore until its node has dropped the copy and let pods in again.
const RestoreFinalizer = Driver + "/restore"

// VolumeRestore asks that a claim's data be replaced by a snapshot's, once.
// It has the name of its claim, so a claim has one at a time.
type VolumeRestore struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Spec   RestoreSpec   `json:"spec"`
	Status RestoreStatus `json:"status,omitzero"`
}

// Reference names one object of the same namespace, and none that takes its name later.
type Reference struct {
	Name string    `json:"name"`
	UID  types.UID `json:"uid"`
}

// RestoreSpec cannot change.
type RestoreSpec struct {
	Claim    Reference `json:"claim"`
	Snapshot Reference `json:"snapshot"`
	// NodeName is the volume's node. An admission policy cannot look that up, so it stands here.
	NodeName string `json:"nodeName"`
	// WaitForPodsSeconds is how long new pods are kept from the volume while its present ones stop.
	// With zero, the restore fails if a pod has the volume.
	WaitForPodsSeconds int32 `json:"waitForPodsSeconds,omitempty"`
}

// RestorePhase says where a restore stands. It is empty until the node has seen the restore.
type RestorePhase string

// The phases.
const (
	RestoreCopying        RestorePhase = "Copying"
	RestoreWaitingForPods RestorePhase = "WaitingForPods"
	RestoreSucceeded      RestorePhase = "Succeeded"
	RestoreFailed         RestorePhase = "Failed"
)

// Ended reports whether nothing more will happen.
func (p RestorePhase) Ended() bool { return p == RestoreSucceeded || p == RestoreFailed }

// RestoreStatus is written by the volume's node.
type RestoreStatus struct {
	Phase      RestorePhase `json:"phase,omitempty"`
	Message    string       `json:"message,omitempty"`
	DoneBytes  int64        `json:"doneBytes,omitempty"`
	TotalBytes int64        `json:"totalBytes,omitempty"`
	// The handles are on record before the driver is first called, so that the restore
	// can be abandoned after its claim or snapshot has gone.
	VolumeHandle   string `json:"volumeHandle,omitempty"`
	SnapshotHandle string `json:"snapshotHandle,omitempty"`
	// HeartbeatTime is when the driver last answered, to within some seconds.
	HeartbeatTime metav1.Time `json:"heartbeatTime,omitzero"`
	// WaitingSince is when new pods were first kept from the volume.
	WaitingSince metav1.Time `json:"waitingSince,omitzero"`
}

// VolumeRestoreList is a list of VolumeRestores.
type VolumeRestoreList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []VolumeRestore `json:"items"`
}

// DeepCopy relies on the spec and the status holding only values.
func (r *VolumeRestore) DeepCopy() *VolumeRestore {
	next := *r
	next.ObjectMeta = *r.ObjectMeta.DeepCopy()
	return &next
}

// DeepCopyObject implements runtime.Object.
func (r *VolumeRestore) DeepCopyObject() runtime.Object { return r.DeepCopy() }

// DeepCopyObject implements runtime.Object.
func (l *VolumeRestoreList) DeepCopyObject() runtime.Object {
	next := &VolumeRestoreList{TypeMeta: l.TypeMeta, ListMeta: *l.DeepCopy(), Items: make([]VolumeRestore, len(l.Items))}
	for i := range l.Items {
		next.Items[i] = *l.Items[i].DeepCopy()
	}
	return next
}
