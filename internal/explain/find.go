package explain

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/explain/deletion"
	"github.com/stowage/stowage/internal/explain/health"
	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/lost"
	"github.com/stowage/stowage/internal/explain/moves"
	"github.com/stowage/stowage/internal/explain/nodes"
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/quota"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/resize"
	"github.com/stowage/stowage/internal/explain/sizes"
	"github.com/stowage/stowage/internal/explain/snapshots"
	"github.com/stowage/stowage/internal/explain/startup"
	"github.com/stowage/stowage/internal/explain/unbound"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/binding"
)

// find puts each object of the scope to its subjects.
func find(w *world.World, s *scope, result *report.Report) {
	for _, pod := range s.pods {
		result.Add(forPod(w, pod)...)
	}
	if kind := w.Query.Target.Kind; kind == input.KindClaim || kind == input.KindVolume {
		result.Findings = slices.DeleteFunc(result.Findings, func(f *report.Finding) bool {
			return f.At.ClaimName != s.views[0].ClaimName && f.At.ClaimName != ""
		})
	}
	ofPods := len(result.Findings)
	for _, claim := range s.claims {
		result.Add(forClaim(w, claim)...)
		result.Add(sizes.Claim(w, claim))
	}
	for _, volume := range s.volumes {
		result.Add(deletion.Volume(w, volume), sizes.Volume(w, volume))
	}
	if w.Query.Target.Kind == input.KindPod {
		for _, finding := range result.Findings[ofPods:] {
			finding.At.Pod = s.pods[0]
		}
	}
	result.Add(forAttachments(w, s, result.Findings)...)
	for _, snapshot := range s.snapshots {
		result.Add(deletion.Snapshot(w, snapshot))
	}
	for _, group := range s.groups {
		result.Add(deletion.Group(w, group))
	}
	for _, content := range s.contents {
		result.Add(deletion.Content(w, content))
	}
	for _, schedule := range s.schedules {
		result.Add(snapshots.Schedule(w, schedule))
	}
	for _, set := range s.sets {
		result.Add(quota.StatefulSet(w, set))
	}
	for _, namespace := range s.namespaces {
		result.Add(deletion.Namespace(w, namespace, result.Findings))
	}
	if s.idle != nil {
		result.Add(forIdle(w, s)...)
	}
}

func forPod(w *world.World, pod *corev1.Pod) []*report.Finding {
	switch {
	case pod.DeletionTimestamp != nil:
		return []*report.Finding{deletion.Pod(w, pod)}
	case w.Outage(pod.Spec.NodeName) != "" && !input.Draft(pod):
		return []*report.Finding{nodes.Pod(w, pod)}
	}
	return append(startup.Pod(w, pod), sizes.Pod(pod))
}

// forAttachments leaves out those of a volume that has a finding already, which then tells of them.
func forAttachments(w *world.World, s *scope, found []*report.Finding) (findings []*report.Finding) {
	told := map[*corev1.PersistentVolume]bool{}
	for _, finding := range found {
		ofIt := finding.Cause == report.AttachedElsewhere || finding.Cause == report.NotAttached ||
			finding.Cause == report.Terminating && finding.Object.Kind == input.KindVolume
		told[finding.At.Volume] = told[finding.At.Volume] || ofIt
	}
	attachments := slices.Clone(s.attachments)
	for _, volume := range s.volumes {
		if !told[volume] {
			attachments = append(attachments, w.Attachments[volume.Name]...)
		}
	}
	for _, a := range attachments {
		findings = append(findings, deletion.Attachment(w, a))
	}
	return findings
}

// forIdle explains a workload that has no pod to speak for it.
func forIdle(w *world.World, s *scope) (findings []*report.Finding) {
	workload := s.idle.Object
	w.NotChecked(workload, "the mounts of", "it has no pod with volumes in view")
	for _, at := range s.views {
		if at.Claim == nil && w.Sees(input.KindClaim) {
			findings = append(findings, report.New(report.ClaimMissing, workload, at, report.RoleClaim,
				"its pods would use claim %s, which does not exist in namespace %s", at.ClaimName, workload.GetNamespace()).
				Fix(report.Fix{Description: "create claim " + at.ClaimName + ", or correct the name in the pod template"}))
		}
	}
	return findings
}

func forClaim(w *world.World, claim *corev1.PersistentVolumeClaim) []*report.Finding {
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
		if finding = nodes.Claim(w, claim); finding == nil {
			return append(health.Claim(w, claim), resize.Claim(w, claim), moves.Aftermath(w, claim), deletion.Unmount(w, claim))
		}
	default:
		finding = unbound.Claim(w, claim, step)
	}
	if finding != nil {
		finding.Waiting = pick.Names(pick.All(w.ActiveUsers(claim), world.Starting))
	}
	return []*report.Finding{finding, deletion.Unmount(w, claim)}
}
