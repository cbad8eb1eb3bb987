package explain

import (
	"cmp"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/explain/deletion"
	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/lost"
	"github.com/stowage/stowage/internal/explain/moves"
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/resize"
	"github.com/stowage/stowage/internal/explain/unbound"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/binding"
)

// forClaim returns nil for a claim that is in order, or absent.
func forClaim(w *world.World, claim *corev1.PersistentVolumeClaim) *report.Finding {
	if claim == nil {
		return nil
	}
	finding := moves.UnderWay(w, claim)
	step := w.Steps[binding.KeyOf(claim)]
	// A dump, or a user's permissions, may leave out the volume of a sound claim.
	unknown := step.Cause == binding.LostVolume && claim.Spec.VolumeName != "" && (!w.Sees(input.KindVolume) || w.Offline)
	gone := step.Cause == binding.Misbound || step.Cause == binding.LostVolume && !unknown
	switch {
	case finding != nil:
	case claim.DeletionTimestamp != nil:
		finding = deletion.Claim(w, claim)
	case gone, claim.Status.Phase == corev1.ClaimLost && step.Cause != binding.Bound:
		finding = lost.Claim(w, claim, step)
	case len(w.EarlierVolumes(claim)) > 0:
		finding = lost.Replaced(w, claim)
	case claim.Status.Phase == corev1.ClaimBound:
		return cmp.Or(resize.Claim(w, claim), moves.Aftermath(w, claim))
	default:
		finding = unbound.Claim(w, claim, step)
	}
	if finding != nil {
		finding.Waiting = pick.Names(pick.All(w.ActiveUsers(claim), world.Starting))
	}
	return finding
}
