package move

import (
	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/rules/restore"
)

// Call is what a node asks of its driver. Most are the steps of package driver/control.
type Call string

// The calls.
const (
	// NoCall leaves the driver alone.
	NoCall Call = ""
	// Introduce only publishes the driver's key, for the other end.
	Introduce Call = "Introduce"
	Accept    Call = "Accept"
	Promote   Call = "Promote"
	Follow    Call = "Follow"
	HandOver  Call = "HandOver"
	Refresh   Call = "Refresh"
	Abandon   Call = "Abandon"
	TakeBack  Call = "TakeBack"
	Finish    Call = "Finish"
	Retire    Call = "Retire"
	// Discard deletes a retired volume.
	Discard Call = "Discard"
)

// The phases of package driver/control that decide something here.
const (
	Waiting    = "Waiting"
	CaughtUp   = "CaughtUp"
	Committed  = "Committed"
	HandedOver = "HandedOver"
	Live       = "Live"
	Done       = "Done"
	Abandoned  = "Abandoned"
)

func committed(t *api.VolumeTransfer) bool {
	return t.Status.Source.Phase == Committed || t.Status.Source.Phase == HandedOver
}

func live(t *api.VolumeTransfer) bool { return t.Status.Target.Phase == Live }

func answered(end api.End, call Call) bool { return end.Step == string(call) && end.Phase == Done }

// SourceCall returns what the node that has the volume asks next. It takes the PV, which may be nil, as just read:
// nothing is sent that the claim does not own, and nothing is given up that the PV still names.
func SourceCall(t *api.VolumeTransfer, volume *corev1.PersistentVolume) Call {
	source, named := t.Status.Source, handleOf(volume)
	owned := heldBy(volume, t.Spec.Claim.UID) && named == t.Spec.Handle && restore.NodeOf(volume) == t.Spec.FromNode
	switch {
	case t.Spec.Purpose == api.ForImport, source.Phase == Abandoned, at(t, api.Finished, api.Dropped):
		return NoCall
	case undoing(t) && committed(t) && (Grouped(t) || t.Status.Target.Phase == Abandoned):
		return TakeBack
	case undoing(t):
		return Abandon
	case at(t, api.Finishing) && live(t) && named != t.Spec.Handle && !answered(source, Finish):
		return Finish
	case at(t, api.Retiring) && live(t) && named != t.Spec.Handle && !answered(source, Retire):
		return Retire
	case at(t, api.Retired) && t.DeletionTimestamp != nil && named != t.Spec.Handle && !answered(source, Discard):
		return Discard
	case t.Spec.Purpose == api.ForFailover, at(t, api.Finishing):
		return NoCall
	// A target that has not accepted the source's key would refuse the connection.
	case t.Status.Target.Phase == "":
		return Introduce
	case at(t, api.Refreshing) && owned:
		return Refresh
	case at(t, api.Copying) && owned, at(t, api.Switching):
		return Follow
	case at(t, api.HandingOver) && named == t.Name:
		return HandOver
	}
	return NoCall
}

// TargetCall returns what the node that gets a move's or a standby's copy asks next.
func TargetCall(t *api.VolumeTransfer) Call {
	switch {
	// A live copy may since have been deleted with its claim, and must not be begun again.
	case live(t), t.Status.Target.Phase == Abandoned, at(t, api.Dropped):
		return NoCall
	case undoing(t):
		return Abandon
	case at(t, api.Promoting):
		return Promote
	case t.Status.Source.Key == "":
		return Introduce
	}
	return Accept
}

// ImportCall returns what the node of an import asks next, and the directory to read. That comes from the PV alone,
// which only an administrator or a provisioner writes. The objects are as just read, and may be nil.
func ImportCall(
	t *api.VolumeTransfer, claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume, node *corev1.Node,
) (_ Call, path string) {
	switch {
	case live(t), t.Status.Target.Phase == Abandoned, at(t, api.Dropped):
		return NoCall, ""
	case undoing(t):
		return Abandon, ""
	case !heldBy(volume, t.Spec.Claim.UID), PathOf(volume) == "", node == nil, !locality.Reaches(node.Labels, volume):
		return NoCall, ""
	case !at(t, api.HandingOver):
		return Follow, PathOf(volume)
	case claim != nil && claim.UID == t.Spec.Claim.UID && claim.DeletionTimestamp == nil:
		return NoCall, ""
	}
	return HandOver, PathOf(volume)
}

// PathOf returns the directory of a hostPath or local volume, or "".
func PathOf(volume *corev1.PersistentVolume) string {
	switch {
	case volume.Spec.HostPath != nil:
		return volume.Spec.HostPath.Path
	case volume.Spec.Local != nil:
		return volume.Spec.Local.Path
	}
	return ""
}
