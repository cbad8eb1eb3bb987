package provisioning

import (
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/rules/locality"
)

// A copy is a claim that is cloned or restored. A local driver can make it only on the node that
// has its source, and the scheduler does not know that node. It does keep a pod to the node that
// its claims have selected, so the source's node selects itself.

// Whereabouts says where a copy's source is, seen from one node.
type Whereabouts int

const (
	// Unplaced means that the source names no node, or not yet. The selected node may try.
	Unplaced Whereabouts = iota
	// Here means that the source is on this node.
	Here
	// Away means that the source is not on this node.
	Away
)

// Copied reports whether the driver fills a claim from this source.
func (s Source) Copied() bool { return s.Kind == FromClaim || s.Kind == FromSnapshot }

// FindVolume returns the whereabouts of a source's volume, which may be nil.
func (p Provisioner) FindVolume(volume *corev1.PersistentVolume) Whereabouts {
	switch {
	case p.Node == nil || volume == nil || volume.Spec.NodeAffinity == nil:
		return Unplaced
	case p.Node.Has(volume):
		return Here
	default:
		return Away
	}
}

// FindContent returns the whereabouts of a snapshot's content, which may be nil.
func (p Provisioner) FindContent(content *snapshotv1.VolumeSnapshotContent) Whereabouts {
	switch {
	case p.Node == nil || content == nil || content.Labels[locality.ContentLabel] == "" || locality.IsBackup(content):
		return Unplaced
	case p.Node.HasContent(content):
		return Here
	default:
		return Away
	}
}

const (
	// selectionSpan covers the scheduler's writes to the claims of one pod, which come one by one.
	selectionSpan = 2 * time.Second
	// takeOverSpan is how long the source's node, which may be down, can hold up other claims.
	takeOverSpan = 30 * time.Second
	// kinSpan is how far apart two claims can be created and still be taken for one pod's.
	kinSpan = time.Minute
)

// CompanionStep is what a node does about an empty claim that may share its pod with a copy.
type CompanionStep int

const (
	// Proceed means that no copy can draw the claim's pod away.
	Proceed CompanionStep = iota
	// AwaitCopy means that a copy may be about to go to another node.
	AwaitCopy
	// SendBack means that a copy has gone to another node, so the scheduler must choose again.
	SendBack
)

// ForCompanion keeps a pod from getting its copy on one node and an empty volume on another, after
// which it could run nowhere. A node cannot read pods, so it asks the scheduler again: that names
// this node a second time only if no copy of the pod is elsewhere.
//
// copies are those in the claim's namespace that the scheduler places and whose sources are Away.
// waited is how long the claim has been selected for this node.
func (p Provisioner) ForCompanion(
	claim *corev1.PersistentVolumeClaim, copies []*corev1.PersistentVolumeClaim, waited time.Duration, sentBack bool,
) CompanionStep {
	step := Proceed
	for _, other := range copies {
		selected := other.Annotations[storagehelpers.AnnSelectedNode]
		pending := other.Spec.VolumeName == ""
		kin := claim.CreationTimestamp.Sub(other.CreationTimestamp.Time).Abs() <= kinSpan
		switch {
		case sentBack, other.DeletionTimestamp != nil:
		case pending && selected == "" && waited < selectionSpan, pending && selected == p.Node.Name && waited < takeOverSpan:
			return AwaitCopy
		case selected != "" && selected != p.Node.Name && (pending || kin):
			step = SendBack
		}
	}
	return step
}
