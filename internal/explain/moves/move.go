// Package moves says where a volume's move stands, and what an earlier one has left.
package moves

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/move"
)

// UnderWay says where a claim's move stands, or is nil. It goes before all other findings, since a move makes
// its claim Lost or Terminating for a while, and the usual cures would then do harm.
func UnderWay(w *world.World, claim *corev1.PersistentVolumeClaim) *report.Finding {
	asked := w.Moves[binding.KeyOf(claim)]
	if asked == nil || asked.Status.Phase.Ended() {
		return nil
	}
	status := asked.Status
	finding := w.ClaimFinding(report.Moving, claim, report.RoleVolume, "the VolumeMove is waiting to begin")
	if status.ToNode != "" {
		finding.Message = fmt.Sprintf("the move from node %s to node %s is in the phase %s", status.FromNode, status.ToNode, status.Phase)
	}
	if status.Phase == api.MoveCopying && status.TotalBytes > 0 {
		finding.Message += fmt.Sprintf(", at %.0f%%", 100*float64(status.DoneBytes)/float64(status.TotalBytes))
	}
	// Only the controller knows why a write of its own was refused. What a move waits for is fresher from the rules.
	news, controllersTurn := status.Message, status.Phase == ""
	if seen := ofMoves(w, claim.Namespace); seen != nil && seen.TransferOf(asked.UID) != nil {
		step := seen.Next(seen.TransferOf(asked.UID))
		if controllersTurn = len(step.Writes) > 0; !controllersTurn {
			news = step.Reason
		}
	}
	if news != "" {
		finding.Message += ": " + news
	}
	if asked.DeletionTimestamp == nil && !asked.Spec.FromStandby {
		finding.Fix(report.Fix{Description: "wait for the move, or cancel it", Command: remedy.Kubectl(w, "delete", asked, "--wait=false")})
	}
	if controllersTurn {
		finding.Fix(remedy.Inspect(w, asked, "if this lasts, check that a stowage controller runs volume-move-controller"))
	}
	return finding
}

// ofMoves returns what the rules of moves see of a namespace, or nil if that would be wrong for lack of rights.
func ofMoves(w *world.World, namespace string) *move.World {
	if !w.Sees(input.KindTransfer) || !w.Sees(input.KindVolume) || !w.Sees(input.KindNode) || !w.Sees(input.KindPod) {
		return nil
	}
	seen := move.NewWorld(w.Now)
	seen.Volumes, seen.Nodes, seen.Classes = w.Volumes, w.Nodes, w.Classes
	for name, transfers := range w.Transfers {
		if name.Namespace == namespace {
			seen.Transfers = append(seen.Transfers, transfers...)
		}
	}
	for name, asked := range w.Moves {
		if name.Namespace == namespace {
			seen.Moves[name.Name], seen.Claims[name.Name] = asked, w.Claims[name]
			for _, pod := range w.Users[name] {
				seen.Pods = append(seen.Pods, *pod)
			}
		}
	}
	return seen
}

// Aftermath returns what an earlier move has left for the user to decide, or nil.
func Aftermath(w *world.World, claim *corev1.PersistentVolumeClaim) *report.Finding {
	name := binding.KeyOf(claim)
	if i := slices.IndexFunc(w.Transfers[name], func(t *api.VolumeTransfer) bool { return t.Spec.Stage == api.Retired }); i >= 0 {
		t := w.Transfers[name][i]
		return w.ClaimFinding(report.StaleCopy, claim, report.RoleVolume,
			"the claim was started from a standby, and node %s has returned with the old volume, %s", t.Spec.FromNode, t.Spec.Handle,
		).Fix(report.Fix{
			Description: "delete the stale copy, which no pod can mount",
			Warning:     "It alone has what was written after the standby's last refresh.",
			Command:     remedy.Kubectl(w, "delete", t, "--wait=false"),
		})
	}
	asked := w.Moves[name]
	if asked == nil || asked.Status.Phase != api.MoveFailed || asked.Spec.Claim.UID != claim.UID {
		return nil
	}
	return w.ClaimFinding(report.MoveFailed, claim, report.RoleVolume, "the claim keeps the volume that it had: %s", asked.Status.Message).
		Fix(report.Fix{Description: "mend that and move it again, or forget the move",
			Command: remedy.Kubectl(w, "delete", asked, "--wait=false")})
}
