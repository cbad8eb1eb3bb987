package api

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
)

// NamespaceLabel on a VolumeTransfer names the namespace of its claim.
const NamespaceLabel = Driver + "/namespace"

// VolumeTransfer is the central controller's order to two nodes, and its journal. Its name is the volume handle of the copy.
// It has no namespace, so that no tenant can write it, and so that it can wait for a node that is down after the move, the
// claim and their namespace have gone.
type VolumeTransfer struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Spec   TransferSpec   `json:"spec"`
	Status TransferStatus `json:"status,omitzero"`
}

// Purpose says what a copy is for.
type Purpose string

// The purposes. A standby that is promoted becomes a failover.
const (
	ForMove     Purpose = "Move"
	ForImport   Purpose = "Import"
	ForStandby  Purpose = "Standby"
	ForFailover Purpose = "Failover"
)

// Stage says how far the nodes may go. Package rules/move has the order of the stages.
type Stage string

// The stages.
const (
	Copying     Stage = "Copying"     // the application runs, and the copy follows it
	Switching   Stage = "Switching"   // the PV is replaced, or an imported one is protected
	Stopping    Stage = "Stopping"    // an imported claim is deleted, and its pods stop
	HandingOver Stage = "HandingOver" // the copy may go live at any moment
	Promoting   Stage = "Promoting"   // a standby, or the copy of a volume that moves with others, is made live
	Rebinding   Stage = "Rebinding"   // an imported claim is made again
	Finishing   Stage = "Finishing"   // the source is deleted
	Finished    Stage = "Finished"

	Recalling Stage = "Recalling" // the nodes are asked whether the hand-over can still be stopped
	Returning Stage = "Returning" // the claim gets its old volume back
	Dropping  Stage = "Dropping"  // the copy is deleted
	Dropped   Stage = "Dropped"

	Refreshing Stage = "Refreshing" // a standby is kept up to date
	Retiring   Stage = "Retiring"   // the lost node has yet to lock its stale copy
	Retired    Stage = "Retired"    // the stale copy is kept until the transfer is deleted
)

// TransferSpec is written by the central controller alone.
type TransferSpec struct {
	Purpose Purpose `json:"purpose"`
	Stage   Stage   `json:"stage"`
	// Cause says why the transfer is being undone.
	Cause     string    `json:"cause,omitempty"`
	Namespace string    `json:"namespace"`
	Claim     Reference `json:"claim"`
	// Move is the UID of the VolumeMove that the transfer serves. With has those of the claims that go to the same node with it.
	Move types.UID   `json:"move,omitempty"`
	With []Reference `json:"with,omitempty"`

	// Volume names the claim's PV, and Handle the volume that it had at first. An import has no handle.
	Volume   string `json:"volume"`
	Handle   string `json:"handle,omitempty"`
	FromNode string `json:"fromNode"`
	ToNode   string `json:"toNode"`
	ToPool   string `json:"toPool,omitempty"`
	// Base names a standby that becomes the copy.
	Base string `json:"base,omitempty"`
	// Parameters are those of an import's class.
	Parameters      map[string]string `json:"parameters,omitempty"`
	IntervalSeconds int64             `json:"intervalSeconds,omitempty"`
	BytesPerSecond  int64             `json:"bytesPerSecond,omitempty"`
	Force           bool              `json:"force,omitempty"`

	// Each object is on record here before it is changed or made. NewVolume and OldClaim are an import's.
	OldVolume *corev1.PersistentVolume      `json:"oldVolume,omitempty"`
	NewVolume *corev1.PersistentVolume      `json:"newVolume,omitempty"`
	OldClaim  *corev1.PersistentVolumeClaim `json:"oldClaim,omitempty"`
	// OldVolumeSpec and OldClaimSpec are those objects' specs in JSON, if they had fields that the controller does not know.
	OldVolumeSpec string `json:"oldVolumeSpec,omitempty"`
	OldClaimSpec  string `json:"oldClaimSpec,omitempty"`
}

// TransferStatus has a part for each node. An import has only a target.
type TransferStatus struct {
	Source End `json:"source,omitzero"`
	Target End `json:"target,omitzero"`
}

// End is what one node's driver last answered. Step and Phase are those of package driver/control.
type End struct {
	Address string `json:"address,omitempty"`
	Key     string `json:"key,omitempty"`
	Step    string `json:"step,omitempty"`
	Phase   string `json:"phase,omitempty"`
	Trouble string `json:"trouble,omitempty"`
	// Refused says that the trouble will not pass by itself.
	Refused    bool  `json:"refused,omitempty"`
	DoneBytes  int64 `json:"doneBytes,omitempty"`
	TotalBytes int64 `json:"totalBytes,omitempty"`
	SentBytes  int64 `json:"sentBytes,omitempty"`
	// AsOf is the instant that a standby shows.
	AsOf metav1.Time `json:"asOf,omitzero"`
}

// VolumeTransferList is a list of VolumeTransfers.
type VolumeTransferList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []VolumeTransfer `json:"items"`
}

// DeepCopy relies on the status holding only values.
func (t *VolumeTransfer) DeepCopy() *VolumeTransfer {
	next := *t
	next.ObjectMeta = *t.ObjectMeta.DeepCopy()
	spec := &next.Spec
	spec.With, spec.Parameters = slices.Clone(spec.With), maps.Clone(spec.Parameters)
	spec.OldVolume, spec.NewVolume, spec.OldClaim = spec.OldVolume.DeepCopy(), spec.NewVolume.DeepCopy(), spec.OldClaim.DeepCopy()
	return &next
}

// DeepCopyObject implements runtime.Object.
func (t *VolumeTransfer) DeepCopyObject() runtime.Object { return t.DeepCopy() }

// DeepCopyObject implements runtime.Object.
func (l *VolumeTransferList) DeepCopyObject() runtime.Object {
	next := &VolumeTransferList{TypeMeta: l.TypeMeta, ListMeta: *l.DeepCopy(), Items: make([]VolumeTransfer, len(l.Items))}
	for i := range l.Items {
		next.Items[i] = *l.Items[i].DeepCopy()
	}
	return next
}
