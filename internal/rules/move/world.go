package move

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/rules/amount"
)

// World is what one namespace's moves depend on, by name. What is absent does not exist.
type World struct {
	Now time.Time
	// NamespaceEnds is set once the API server has refused a claim because the namespace is being deleted.
	NamespaceEnds bool

	Transfers  []*api.VolumeTransfer
	Moves      map[string]*api.VolumeMove
	Restores   map[string]*api.VolumeRestore
	Claims     map[string]*corev1.PersistentVolumeClaim
	Volumes    map[string]*corev1.PersistentVolume
	Classes    map[string]*storagev1.StorageClass
	Nodes      map[string]*corev1.Node
	Pods       []corev1.Pod
	Capacities []storagev1.CSIStorageCapacity
	// Specs has, in JSON, the spec of each claim and volume that has fields which our types lack.
	Specs map[types.UID]string
}

// NewWorld returns an empty world.
func NewWorld(now time.Time) *World {
	return &World{
		Now: now, Moves: map[string]*api.VolumeMove{}, Restores: map[string]*api.VolumeRestore{},
		Claims: map[string]*corev1.PersistentVolumeClaim{}, Volumes: map[string]*corev1.PersistentVolume{},
		Classes: map[string]*storagev1.StorageClass{}, Nodes: map[string]*corev1.Node{}, Specs: map[types.UID]string{},
	}
}

// Places reports whether a node must be chosen for a claim, which takes the nodes' capacities.
func (w *World) Places(claim string) bool {
	if move := w.Moves[claim]; move != nil && !move.Status.Phase.Ended() && w.TransferOf(move.UID) == nil {
		return true
	}
	wish, _ := w.standbyWish(w.Claims[claim])
	return wish.interval > 0 && w.StandbyOf(w.Claims[claim]) == nil
}

// NeedsPods reports whether a claim's next steps depend on pods and on their other claims. A long copy does not.
func (w *World) NeedsPods(claim string) bool {
	return w.Places(claim) || slices.ContainsFunc(w.TransfersOf(claim), func(t *api.VolumeTransfer) bool {
		return !at(t, api.Refreshing, api.Retired, api.Finished, api.Dropped) && (!at(t, api.Copying) || sender(t).Phase == CaughtUp)
	})
}

// TransfersOf returns the transfers of the claims that have had a name.
func (w *World) TransfersOf(claim string) []*api.VolumeTransfer {
	return slices.DeleteFunc(slices.Clone(w.Transfers), func(t *api.VolumeTransfer) bool { return t.Spec.Claim.Name != claim })
}

// TransferOf returns the transfer that serves a VolumeMove, or nil.
func (w *World) TransferOf(move types.UID) *api.VolumeTransfer {
	return w.find(func(t *api.VolumeTransfer) bool { return move != "" && t.Spec.Move == move })
}

// StandbyOf returns the standby that is kept for a claim, or nil.
func (w *World) StandbyOf(claim *corev1.PersistentVolumeClaim) *api.VolumeTransfer {
	return w.find(func(t *api.VolumeTransfer) bool {
		return claim != nil && t.Spec.Claim.UID == claim.UID && at(t, api.Refreshing)
	})
}

func (w *World) find(matches func(*api.VolumeTransfer) bool) *api.VolumeTransfer {
	if i := slices.IndexFunc(w.Transfers, matches); i >= 0 {
		return w.Transfers[i]
	}
	return nil
}

// move returns the VolumeMove of a name and UID, or nil.
func (w *World) move(name string, uid types.UID) *api.VolumeMove {
	if move := w.Moves[name]; move != nil && move.UID == uid {
		return move
	}
	return nil
}

// claim returns the claim that a transfer was made for, or nil.
func (w *World) claim(t *api.VolumeTransfer) *corev1.PersistentVolumeClaim {
	if claim := w.Claims[t.Spec.Claim.Name]; claim != nil && claim.UID == t.Spec.Claim.UID {
		return claim
	}
	return nil
}

func (w *World) up(name string) bool {
	node := w.Nodes[name]
	return node != nil && slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	})
}

func at(t *api.VolumeTransfer, stages ...api.Stage) bool {
	return slices.Contains(stages, t.Spec.Stage)
}

func undoing(t *api.VolumeTransfer) bool {
	return at(t, api.Recalling, api.Returning, api.Dropping, api.Dropped)
}

// settled reports whether a transfer will leave its claim and the PV alone from now on.
func settled(t *api.VolumeTransfer) bool {
	return at(t, api.Finishing, api.Finished, api.Dropping, api.Dropped, api.Refreshing, api.Retiring, api.Retired)
}

// sender returns the end that knows how far the copy is.
func sender(t *api.VolumeTransfer) api.End {
	if t.Spec.Purpose == api.ForImport {
		return t.Status.Target
	}
	return t.Status.Source
}

// handleOf returns the local driver's ID of a volume, which may be nil, or "".
func handleOf(volume *corev1.PersistentVolume) string {
	if volume == nil || volume.Spec.CSI == nil || volume.Spec.CSI.Driver != api.Driver {
		return ""
	}
	return volume.Spec.CSI.VolumeHandle
}

func heldBy(volume *corev1.PersistentVolume, claim types.UID) bool {
	return volume != nil && volume.Spec.ClaimRef != nil && volume.Spec.ClaimRef.UID == claim
}

// SizeOf returns a volume's capacity in bytes.
func SizeOf(volume *corev1.PersistentVolume) int64 {
	return amount.Bytes(*volume.Spec.Capacity.Storage())
}
