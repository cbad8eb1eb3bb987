package move

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/rules/expansion"
	"github.com/stowage/stowage/internal/rules/inspect"
)

// Next returns the central controller's next step for a transfer.
func (w *World) Next(t *api.VolumeTransfer) Step {
	switch {
	case at(t, api.Finished, api.Dropped):
		return w.forget(t)
	case at(t, api.Dropping):
		return w.dropping(t)
	case at(t, api.Copying):
		return w.copying(t)
	case at(t, api.Refreshing):
		return w.refreshing(t)
	case t.Spec.Purpose == api.ForImport:
		return w.importing(t)
	case t.Spec.Purpose == api.ForFailover:
		return w.failingOver(t)
	case at(t, api.Switching):
		return w.switching(t)
	case at(t, api.HandingOver, api.Promoting, api.Recalling) && live(t):
		if step, done := w.replace(t, successor(t), t.Spec.ToNode); !done {
			return step
		}
		return w.conclude(t, api.Finishing, "the copy is in use")
	case at(t, api.HandingOver):
		return w.handingOver(t)
	case at(t, api.Promoting):
		return wait("%s", cmp.Or(t.Status.Target.Trouble, "waiting for node "+t.Spec.ToNode+" to put the copy to use"))
	case at(t, api.Recalling):
		return w.recalling(t)
	case at(t, api.Returning):
		if step, done := w.replace(t, t.Spec.OldVolume.DeepCopy(), t.Spec.FromNode); !done {
			return step
		}
		return w.conclude(t, api.Dropping, "the claim has its old volume again")
	}
	return w.finishing(t)
}

// objection says why a transfer should be undone, or is "".
func (w *World) objection(t *api.VolumeTransfer) string {
	move, claim := w.move(t.Spec.Claim.Name, t.Spec.Move), w.claim(t)
	switch {
	case move == nil || move.DeletionTimestamp != nil || t.DeletionTimestamp != nil:
		return "the move was cancelled"
	// From Stopping on, an import has deleted the claim itself.
	case t.Spec.OldClaim == nil && (claim == nil || claim.DeletionTimestamp != nil):
		return "the claim was deleted"
	case t.Status.Source.Refused || t.Status.Target.Refused:
		return trouble(t)
	}
	for _, other := range t.Spec.With {
		theirs, move := w.TransferOf(other.UID), w.move(other.Name, other.UID)
		if theirs != nil && undoing(theirs) || theirs == nil && (move == nil || move.Status.Phase.Ended()) {
			return fmt.Sprintf("claim %s shares a pod with this one, and its move has stopped", other.Name)
		}
	}
	return ""
}

// trouble returns the worst that either driver reports, or "".
func trouble(t *api.VolumeTransfer) string {
	switch source, target := t.Status.Source, t.Status.Target; {
	case target.Trouble != "" && (target.Refused || !source.Refused):
		return fmt.Sprintf("node %s: %s", t.Spec.ToNode, target.Trouble)
	case source.Trouble != "":
		return fmt.Sprintf("node %s: %s", t.Spec.FromNode, source.Trouble)
	}
	return ""
}

// hitch says what keeps a copy from following its source, or is "".
func (w *World) hitch(t *api.VolumeTransfer) string {
	for _, node := range []string{t.Spec.FromNode, t.Spec.ToNode} {
		if !w.up(node) {
			return fmt.Sprintf("waiting for node %s, which is not ready", node)
		}
	}
	switch {
	case trouble(t) != "":
		return trouble(t)
	case t.Status.Target.Step == "":
		return "waiting for the driver on node " + t.Spec.ToNode
	case sender(t).Step == "":
		return "waiting for the driver on node " + t.Spec.FromNode
	}
	return ""
}

// unready says why a transfer in the stage Copying cannot switch yet, whatever its pods say, or is "".
func (w *World) unready(t *api.VolumeTransfer) string {
	claim, volume, rollback := w.claim(t), w.Volumes[t.Spec.Volume], w.Restores[t.Spec.Claim.Name]
	switch {
	case w.hitch(t) != "":
		return w.hitch(t)
	case sender(t).Phase != CaughtUp:
		return "copying while the application runs"
	case claim == nil || !inspect.Bound(claim, volume):
		return "waiting for the claim to be bound"
	case t.Spec.Purpose == api.ForImport:
		return ""
	case rollback != nil && !rollback.Status.Phase.Ended():
		return "waiting for the claim's rollback to end"
	case expansion.Decide(claim, volume, expansion.Facts{Now: w.Now}).Step == expansion.Expand:
		return "waiting for the volume to grow"
	}
	return ""
}

func (w *World) copying(t *api.VolumeTransfer) Step {
	volume := w.Volumes[t.Spec.Volume]
	if cause := w.objection(t); cause != "" {
		return undo(t, api.Dropping, cause)
	}
	if !heldBy(volume, t.Spec.Claim.UID) || volume.DeletionTimestamp != nil || handleOf(volume) != t.Spec.Handle {
		return undo(t, api.Dropping, fmt.Sprintf("volume %s was deleted or taken from the claim", t.Spec.Volume))
	}
	if reason := w.unready(t); reason != "" {
		return wait("%s", reason)
	}
	if o := w.stranger(t); o != nil {
		return update(t, "claim "+o.Spec.Claim.Name+" shares a pod with this one", func(t *api.VolumeTransfer) {
			t.Spec.With = append(t.Spec.With, api.Reference{Name: o.Spec.Claim.Name, UID: o.Spec.Move})
		})
	}
	other := w.laggard(t, func(o *api.VolumeTransfer) bool { return !at(o, api.Copying) || w.unready(o) == "" })
	if other != "" {
		return wait("waiting for the copy of claim %s, which shares a pod with this one", other)
	}
	var rehearsal Step
	for _, claim := range groupOf(t) {
		if err := checkRestart(w.Users(claim), t.Spec.Force); err != nil {
			return wait("%v", err)
		}
		rehearsal = rehearsal.then(onPods(TryEvict, running(w.Users(claim))))
	}
	if t.Spec.Purpose == api.ForImport {
		if others := without(w.claim(t).Finalizers, ownFinalizers...); len(others) > 0 {
			return wait("the claim cannot be made again while it has the finalizer %s", others[0])
		}
		rehearsal = rehearsal.then(remake(TryCreate, heir(w.claim(t), t.Spec.NewVolume, t.Spec.ToNode), w.Specs[t.Spec.Claim.UID], ""))
	}
	// The pods may be others than at the start. Even those of an import must be able to come back to the same node.
	if err := w.checkNode(t.Spec.ToNode, groupOf(t)); err != nil {
		return wait("%v", err)
	}
	return rehearsal.then(update(t, "the copy has caught up", func(t *api.VolumeTransfer) {
		t.Spec.Stage, t.Spec.OldVolume, t.Spec.OldVolumeSpec = api.Switching, record(volume), w.Specs[volume.UID]
	}))
}

func (w *World) switching(t *api.VolumeTransfer) Step {
	if cause := w.objection(t); cause != "" {
		return undo(t, api.Returning, cause)
	}
	if step, done := w.replace(t, successor(t), t.Spec.ToNode); !done {
		return step
	}
	other := w.laggard(t, func(o *api.VolumeTransfer) bool {
		return !at(o, api.Copying, api.Switching) || w.switched(o)
	})
	switch {
	case !w.switched(t):
		return wait("waiting for the volume controller to bind the claim again")
	case other != "":
		return wait("waiting for the volume of claim %s, which shares a pod with this one", other)
	}
	return advance(t, api.HandingOver, "the volume names the copy")
}

func (w *World) switched(t *api.VolumeTransfer) bool {
	claim, volume := w.claim(t), w.Volumes[t.Spec.Volume]
	return claim != nil && handleOf(volume) == t.Name && inspect.Bound(claim, volume) && volume.Status.Phase == corev1.VolumeBound
}

// holders returns the pods that may have the source. In a move within a node, those went before the PV named the copy.
func (w *World) holders(t *api.VolumeTransfer) []corev1.Pod {
	return only(w.Users(t.Spec.Claim.Name), func(pod *corev1.Pod) bool { return pod.Spec.NodeName != t.Spec.ToNode })
}

func (w *World) handingOver(t *api.VolumeTransfer) Step {
	holders, cause := w.holders(t), w.objection(t)
	if !w.up(t.Spec.ToNode) {
		cause = cmp.Or(cause, fmt.Sprintf("node %s went down", t.Spec.ToNode))
	}
	switch {
	case w.allGivenUp(t):
		return advance(t, api.Promoting, "all of the pod's volumes are given up")
	// No copy of a group is live yet, so there is nothing to ask the nodes.
	case cause != "" && Grouped(t):
		return undo(t, api.Returning, cause)
	case cause != "":
		return undo(t, api.Recalling, cause)
	}
	if step, done := w.replace(t, successor(t), t.Spec.ToNode); !done {
		return step
	}
	armed := func(t *api.VolumeTransfer) bool {
		source := t.Status.Source
		return live(t) || committed(t) || source.Step == string(HandOver) && source.Phase == CaughtUp && w.hitch(t) == ""
	}
	switch {
	case w.hitch(t) != "":
		return wait("%s", w.hitch(t))
	case len(holders) == 0 && Grouped(t) && committed(t):
		return wait("waiting for the last changes of the pod's other volumes")
	case len(holders) == 0:
		return wait("waiting for node %s to unmount the volume and send its last changes", t.Spec.FromNode)
	case !armed(t) || w.laggard(t, armed) != "":
		return wait("waiting for node %s to be ready for the last pass", t.Spec.FromNode)
	}
	return stop(holders, t.Spec.Force)
}

// recalling needs only one node: a source that never gave the volume up, or a target that has dropped its copy.
func (w *World) recalling(t *api.VolumeTransfer) Step {
	switch {
	case t.Status.Source.Phase == Abandoned || t.Status.Target.Phase == Abandoned:
		return advance(t, api.Returning, "the copy can no longer be used")
	case committed(t):
		return wait("node %s has given the volume up, so only node %s can say which copy is the true one", t.Spec.FromNode, t.Spec.ToNode)
	}
	return wait("waiting for node %s or node %s to stop the hand-over", t.Spec.FromNode, t.Spec.ToNode)
}

// herd evicts the pods that a scheduler sent to the wrong node while the PV changed.
func (w *World) herd(t *api.VolumeTransfer, handle, home string) Step {
	if t.Spec.OldVolume == nil || w.claim(t) == nil || handleOf(w.Volumes[t.Spec.Volume]) != handle {
		return Step{}
	}
	return onPods(Evict, w.strays(t.Spec.Claim.Name, home, t.Spec.Force))
}

func (w *World) finishing(t *api.VolumeTransfer) Step {
	step := w.herd(t, t.Name, t.Spec.ToNode)
	if answered(t.Status.Source, Finish) || w.writtenOff(t, t.Spec.FromNode) {
		return step.then(advance(t, api.Finished, "the old copy is deleted"))
	}
	return step.then(wait("the old copy is deleted as soon as node %s answers", t.Spec.FromNode))
}

func (w *World) dropping(t *api.VolumeTransfer) Step {
	step := w.herd(t, t.Spec.Handle, t.Spec.FromNode)
	switch {
	case t.Status.Target.Phase != Abandoned && !w.writtenOff(t, t.Spec.ToNode):
		return step.then(wait("the copy is deleted as soon as node %s answers", t.Spec.ToNode))
	case sender(t).Phase != Abandoned && !w.writtenOff(t, t.Spec.FromNode):
		return step.then(wait("waiting for node %s to stop sending", t.Spec.FromNode))
	}
	return step.then(advance(t, api.Dropped, "the copy is deleted"))
}

// writtenOff reports whether an administrator has given up on a node, by deleting both it and the transfer.
func (w *World) writtenOff(t *api.VolumeTransfer, node string) bool {
	return t.DeletionTimestamp != nil && w.Nodes[node] == nil
}

// forget removes a transfer that has ended, once nothing needs to learn how.
func (w *World) forget(t *api.VolumeTransfer) Step {
	move := w.move(t.Spec.Claim.Name, t.Spec.Move)
	awaited := slices.ContainsFunc(t.Spec.With, func(other api.Reference) bool {
		theirs := w.TransferOf(other.UID)
		return theirs != nil && !settled(theirs)
	})
	switch {
	case awaited, move != nil && !move.Status.Phase.Ended():
		return wait("the transfer has ended")
	case t.DeletionTimestamp == nil:
		return do(Delete, t, "the transfer has ended")
	case held(t):
		return release(t, "the transfer has ended")
	}
	return Step{}
}
