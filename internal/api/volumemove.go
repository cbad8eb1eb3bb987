package api

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// MoveFinalizer keeps a VolumeMove until its claim has a volume that works, a VolumeTransfer until
// both nodes have cleaned up, and a claim that is being imported until its successor can be made.
const MoveFinalizer = Driver + "/move"

// VolumeMove asks that a claim's volume be moved, once. It has the name of its claim, so a claim has one at a time.
type VolumeMove struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Spec   MoveSpec   `json:"spec"`
	Status MoveStatus `json:"status,omitzero"`
}

// MoveSpec cannot change. With only a claim, it asks for any other node.
type MoveSpec struct {
	Claim  Reference `json:"claim"`
	ToNode string    `json:"toNode,omitempty"`
	// ToPool without ToNode keeps the volume on its node.
	ToPool string `json:"toPool,omitempty"`
	// ToClass imports a hostPath or local volume. The new claim asks for SizeBytes, if that is more than the old one did.
	ToClass   string `json:"toClass,omitempty"`
	SizeBytes int64  `json:"sizeBytes,omitempty"`
	// FromStandby gives up what was written since the standby's last refresh.
	FromStandby bool `json:"fromStandby,omitempty"`
	// Force lets a pod be evicted that nothing would recreate.
	Force          bool  `json:"force,omitempty"`
	BytesPerSecond int64 `json:"bytesPerSecond,omitempty"`
}

// MovePhase says where a move stands. It is empty until the controller has seen the move.
type MovePhase string

// The phases.
const (
	MovePending   MovePhase = "Pending"
	MoveCopying   MovePhase = "Copying"
	MoveSwitching MovePhase = "Switching"
	MoveUndoing   MovePhase = "Undoing"
	MoveSucceeded MovePhase = "Succeeded"
	MoveFailed    MovePhase = "Failed"
)

// Ended reports whether nothing more will happen to the claim.
func (p MovePhase) Ended() bool { return p == MoveSucceeded || p == MoveFailed }

// MoveStatus is for people. What happens to data is decided from the VolumeTransfer, which a namespace's users cannot write.
type MoveStatus struct {
	Phase      MovePhase `json:"phase,omitempty"`
	Message    string    `json:"message,omitempty"`
	Transfer   string    `json:"transfer,omitempty"`
	FromNode   string    `json:"fromNode,omitempty"`
	ToNode     string    `json:"toNode,omitempty"`
	DoneBytes  int64     `json:"doneBytes,omitempty"`
	TotalBytes int64     `json:"totalBytes,omitempty"`
	SentBytes  int64     `json:"sentBytes,omitempty"`
}

// VolumeMoveList is a list of VolumeMoves.
type VolumeMoveList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []VolumeMove `json:"items"`
}

// DeepCopy relies on the spec and the status holding only values.
func (m *VolumeMove) DeepCopy() *VolumeMove {
	next := *m
	next.ObjectMeta = *m.ObjectMeta.DeepCopy()
	return &next
}

// DeepCopyObject implements runtime.Object.
func (m *VolumeMove) DeepCopyObject() runtime.Object { return m.DeepCopy() }

// DeepCopyObject implements runtime.Object.
func (l *VolumeMoveList) DeepCopyObject() runtime.Object {
	next := &VolumeMoveList{TypeMeta: l.TypeMeta, ListMeta: *l.DeepCopy(), Items: make([]VolumeMove, len(l.Items))}
	for i := range l.Items {
		next.Items[i] = *l.Items[i].DeepCopy()
	}
	return next
}
