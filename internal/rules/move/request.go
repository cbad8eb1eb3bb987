package move

import (
	"cmp"
	"fmt"

	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/api"
)

// ForMove returns the next step for a VolumeMove: to give it its transfer, to report on that, or to let it go.
// obstacle is why the transfer's last step failed, if it did.
func (w *World) ForMove(move *api.VolumeMove, obstacle string) Step {
	t, deleting := w.TransferOf(move.UID), move.DeletionTimestamp != nil
	switch {
	case held(move) && (move.Status.Phase.Ended() || deleting && (t == nil || settled(t))):
		return release(move, "the claim has a volume that works")
	case move.Status.Phase.Ended():
		return wait("%s", move.Status.Message)
	case t != nil:
		status := w.statusOf(t)
		if !status.Phase.Ended() {
			status.Message = cmp.Or(obstacle, status.Message)
		}
		return report(move, status)
	case deleting:
		return wait("the move was cancelled")
	}
	switch t, err := w.Plan(move); {
	case IsLater(err):
		return report(move, api.MoveStatus{Phase: api.MovePending, Message: err.Error()})
	case err != nil:
		return report(move, api.MoveStatus{Phase: api.MoveFailed, Message: err.Error()})
	case !held(move):
		return hold(move, "the move must outlast the work on its claim")
	case t.Spec.Purpose == api.ForFailover:
		return Step{Writes: []Write{{Verb: Update, Object: t, Seen: w.StandbyOf(w.Claims[move.Name])}}, Reason: "the standby is promoted"}
	default:
		return do(Create, t, "the volume can go to node "+t.Spec.ToNode)
	}
}

func report(move *api.VolumeMove, status api.MoveStatus) Step {
	if status == move.Status {
		return wait("%s", status.Message)
	}
	step := update(move, status.Message, func(m *api.VolumeMove) { m.Status = status })
	step.Writes[0].Verb = UpdateStatus
	return step
}

func (w *World) statusOf(t *api.VolumeTransfer) api.MoveStatus {
	progress := sender(t)
	status := api.MoveStatus{
		Phase: api.MoveSwitching, Message: w.Next(t).Reason, Transfer: t.Name, FromNode: t.Spec.FromNode, ToNode: t.Spec.ToNode,
		DoneBytes: progress.DoneBytes, TotalBytes: progress.TotalBytes, SentBytes: progress.SentBytes,
	}
	switch {
	case at(t, api.Copying):
		status.Phase = api.MoveCopying
	case unpromotable(t):
		status.Phase = api.MoveFailed
	case at(t, api.Dropping, api.Dropped):
		status.Phase, status.Message = api.MoveFailed, t.Spec.Cause
	case undoing(t):
		status.Phase, status.Message = api.MoveUndoing, t.Spec.Cause+": "+status.Message
	case at(t, api.Finished) && t.Spec.Purpose == api.ForImport:
		status.Phase, status.Message = api.MoveSucceeded, w.imported(t)
	case at(t, api.Finished):
		status.Phase, status.Message = api.MoveSucceeded, "the old copy is deleted"
	case at(t, api.Retiring, api.Retired), at(t, api.Finishing) && !w.up(t.Spec.FromNode):
		status.Phase = api.MoveSucceeded
	}
	return status
}

func (w *World) imported(t *api.VolumeTransfer) string {
	message := fmt.Sprintf("the old data is kept in %s on node %s, as pv/%s", PathOf(t.Spec.OldVolume), t.Spec.FromNode, t.Spec.Volume)
	claim := w.Claims[t.Spec.Claim.Name]
	if claim != nil && storagehelpers.GetPersistentVolumeClaimClass(claim) != t.Spec.NewVolume.Spec.StorageClassName {
		message += "; the claim has the new volume but its old class, because its owner was quicker to make it again"
	}
	return message
}
