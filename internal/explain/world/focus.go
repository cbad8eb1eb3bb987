package world

import (
	"cmp"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/inspect"
)

// Around returns the chain through a claim, which may be nil.
func (w *World) Around(claim *corev1.PersistentVolumeClaim) report.Focus {
	if claim == nil {
		return report.Focus{}
	}
	at := report.Focus{ClaimName: claim.Name, Claim: claim, Volume: w.Volumes[claim.Spec.VolumeName]}
	if users := w.Users[binding.KeyOf(claim)]; len(users) > 0 {
		at.Pod = cmp.Or(pick.First(users, func(pod *corev1.Pod) bool { return !inspect.Finished(pod) }), users[0])
	}
	return at
}

// AroundVolume returns the chain through a volume.
func (w *World) AroundVolume(volume *corev1.PersistentVolume) (at report.Focus) {
	if ref := volume.Spec.ClaimRef; ref != nil {
		if claim := w.Claim(ref.Namespace, ref.Name); claim != nil && storagehelpers.IsVolumeBoundToClaim(volume, claim) {
			at = w.Around(claim)
		}
		at.ClaimName = ref.Name
	}
	at.Volume = volume
	return at
}

// Absent describes an object that was not among those read.
func (w *World) Absent(kind, ifSeen string) string {
	if _, hidden := w.Unseen[kind]; hidden {
		return "not seen"
	}
	return ifSeen
}

// Shape writes access modes and a volume mode: ReadWriteOnce Block.
func Shape(modes []corev1.PersistentVolumeAccessMode, mode *corev1.PersistentVolumeMode) string {
	var words []string
	for _, mode := range modes {
		words = append(words, string(mode))
	}
	if IsBlock(mode) {
		return strings.Join(words, "+") + " Block"
	}
	return strings.Join(words, "+")
}

// IsBlock takes nil for Filesystem.
func IsBlock(mode *corev1.PersistentVolumeMode) bool {
	return inspect.VolumeMode(mode) == corev1.PersistentVolumeBlock
}

// ClaimFinding returns a finding of a claim, with the chain through it.
func (w *World) ClaimFinding(
	cause report.Cause, claim *corev1.PersistentVolumeClaim, broken report.Role, format string, args ...any,
) *report.Finding {
	return report.New(cause, claim, w.Around(claim), broken, format, args...)
}
