package explain

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/move"
)

// moving says where a claim's move stands, or is nil. It goes before all other findings, since a move makes
// its claim Lost or Terminating for a while, and the usual cures would then do harm.
func (w *world) moving(claim *corev1.PersistentVolumeClaim) *Finding {
	asked := w.moves[binding.KeyOf(claim)]
	if asked == nil || asked.Status.Phase.Ended() {
		return nil
	}
	status := asked.Status
	finding := w.claimFinding(Moving, claim, roleVolume, "the VolumeMove is waiting to begin")
	if status.ToNode != "" {
		finding.Message = fmt.Sprintf("the move from node %s to node %s is in the phase %s", status.FromNode, status.ToNode, status.Phase)
	}
	if status.Phase == api.MoveCopying && status.TotalBytes > 0 {
		finding.Message += fmt.Sprintf(", at %.0f%%", 100*float64(status.DoneBytes)/float64(status.TotalBytes))
	}
	// Only the controller knows why a write of its own was refused. What a move waits for is fresher from the rules.
	news, controllersTurn := status.Message, status.Phase == ""
	if seen := w.ofMoves(claim.Namespace); seen != nil && seen.TransferOf(asked.UID) != nil {
		step := seen.Next(seen.TransferOf(asked.UID))
		if controllersTurn = len(step.Writes) > 0; !controllersTurn {
			news = step.Reason
		}
	}
	if news != "" {
		finding.Message += ": " + news
	}
	if asked.DeletionTimestamp == nil && !asked.Spec.FromStandby {
		finding.fix(Fix{Description: "wait for the move, or cancel it", Command: w.kubectl("delete", asked, "--wait=false")})
	}
	if controllersTurn {
		finding.fix(w.findPods("if this lasts, check that a stowage controller runs volume-move-controller"))
	}
	return finding
}

// ofMoves returns what the rules of moves see of a namespace, or nil if that would be wrong for lack of rights.
func (w *world) ofMoves(namespace string) *move.World {
	if !w.sees(kindTransfer) || !w.sees(kindVolume) || !w.sees(kindNode) || !w.sees(kindPod) {
		return nil
	}
	seen := move.NewWorld(w.now)
	seen.Volumes, seen.Nodes, seen.Classes = w.volumes, w.nodes, w.classes
	for name, transfers := range w.transfers {
		if name.Namespace == namespace {
			seen.Transfers = append(seen.Transfers, transfers...)
		}
	}
	for name, asked := range w.moves {
		if name.Namespace == namespace {
			seen.Moves[name.Name], seen.Claims[name.Name] = asked, w.claims[name]
			for _, pod := range w.users[name] {
				seen.Pods = append(seen.Pods, *pod)
			}
		}
	}
	return seen
}

// moved returns what an earlier move has left for the user to decide, or nil.
func (w *world) moved(claim *corev1.PersistentVolumeClaim) *Finding {
	name := binding.KeyOf(claim)
	if i := slices.IndexFunc(w.transfers[name], func(t *api.VolumeTransfer) bool { return t.Spec.Stage == api.Retired }); i >= 0 {
		t := w.transfers[name][i]
		return w.claimFinding(StaleCopy, claim, roleVolume,
			"the claim was started from a standby, and node %s has returned with the old volume, %s", t.Spec.FromNode, t.Spec.Handle,
		).fix(Fix{
			Description: "delete the stale copy, which no pod can mount",
			Warning:     "It alone has what was written after the standby's last refresh.",
			Command:     w.kubectl("delete", t, "--wait=false"),
		})
	}
	asked := w.moves[name]
	if asked == nil || asked.Status.Phase != api.MoveFailed || asked.Spec.Claim.UID != claim.UID {
		return nil
	}
	return w.claimFinding(MoveFailed, claim, roleVolume, "the claim keeps the volume that it had: %s", asked.Status.Message).
		fix(Fix{Description: "mend that and move it again, or forget the move", Command: w.kubectl("delete", asked, "--wait=false")})
}
