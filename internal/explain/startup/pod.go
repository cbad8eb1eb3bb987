// Package startup explains a pod that waits for its volumes.
package startup

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/placement"
	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/ephemeral"
	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// Pod returns what is wrong between a pod and its volumes. What is wrong with
// a claim itself is that claim's finding, which names the pods that wait. Some findings may be nil.
func Pod(w *world.World, pod *corev1.Pod) (findings []*report.Finding) {
	if !world.Starting(pod) {
		return []*report.Finding{started(w, pod)}
	}
	uses := podvolumes.Uses(pod)
	claimsReady := true
	for i := range pod.Spec.Volumes {
		use := podvolumes.Use{Volume: &pod.Spec.Volumes[i]}
		if j := slices.IndexFunc(uses, func(u podvolumes.Use) bool { return u.Volume == use.Volume }); j >= 0 {
			use = uses[j]
		}
		name := podvolumes.ClaimName(pod, use.Volume)
		at := w.Around(w.Claim(pod.Namespace, name))
		at.Pod, at.ClaimName = pod, name
		if finding := forUse(w, at, use); finding != nil {
			findings = append(findings, finding)
		}
		claimsReady = claimsReady && (at.Claim == nil || at.Claim.Status.Phase == corev1.ClaimBound && at.Claim.DeletionTimestamp == nil)
	}
	if pod.Spec.NodeName == "" {
		if finding := placement.Obstacle(w, pod); finding != nil && finding.Object == input.RefOf(pod) {
			findings = append(findings, finding)
		}
	}
	if finding := twice(w, pod, uses); finding != nil {
		findings = append(findings, finding)
	}
	if len(findings) == 0 && claimsReady {
		return []*report.Finding{hearsay(w, pod)}
	}
	return findings
}

func forUse(w *world.World, at report.Focus, use podvolumes.Use) *report.Finding {
	pod, claim, used := at.Pod, at.Claim, use.Mounted || use.Mapped
	switch {
	case use.Volume.CSI != nil && used:
		return driverMissing(w, at, use.Volume.CSI.Driver)
	case at.ClaimName == "":
		return nil
	case claim == nil:
		return claimMissing(w, at, use.Volume)
	}
	if _, err := ephemeral.Missing(pod, use.Volume, claim); err != nil {
		return notOwned(w, at, use.Volume, err)
	}
	if err := use.CheckMode(world.IsBlock(claim.Spec.VolumeMode)); err != nil {
		return wrongMode(w, at, use.Volume.Name, err)
	}
	if finding := exclusive(w, at); finding != nil {
		return finding
	}
	if pod.Spec.NodeName == "" || !used || at.Volume == nil || claim.Status.Phase != corev1.ClaimBound {
		return nil
	}
	if w.Sees(input.KindNode) && w.Nodes[pod.Spec.NodeName] != nil && !world.Reaches(at.Volume)(w.Nodes[pod.Spec.NodeName]) {
		return placement.OutOfReach(w, pod, claim, at.Volume)
	}
	if driver := world.DriverOf(at.Volume); driver != "" {
		return cmp.Or(driverMissing(w, at, driver), unattached(w, at))
	}
	return nil
}

func claimMissing(w *world.World, at report.Focus, source *corev1.Volume) *report.Finding {
	pod := at.Pod
	if !w.Sees(input.KindClaim) && !input.Draft(pod) {
		return nil
	}
	finding := report.New(report.ClaimMissing, pod, at, report.RoleClaim,
		"the pod uses claim %s, which does not exist in namespace %s", at.ClaimName, pod.Namespace)
	if source.Ephemeral != nil {
		finding.Message = fmt.Sprintf("claim %s, for the ephemeral volume %s, has not been created", at.ClaimName, source.Name)
		if event := w.LastEvent(pod, world.Because("FailedBinding")); event != nil {
			finding.Message += ": " + event.Message
			return finding.Fix(report.Fix{Description: "put right what the error names; the controller tries again by itself"})
		}
		return finding.Fix(remedy.CheckController(w, pod))
	}
	name := input.Key{Namespace: pod.Namespace, Name: at.ClaimName}
	if left := w.LeftBy(name); len(left) > 0 {
		finding.Message += "; its data is on " + prose.List("volume", pick.Names(left))
		for _, volume := range left[:min(len(left), world.NearestShown)] {
			finding.Fix(remedy.ClaimAgain(w, name, volume))
		}
		return finding
	}
	if place := w.Replicas[name]; place != nil {
		return finding.Fix(report.Fix{
			Description: "see why StatefulSet " + place.Set.Name + " does not create the claim",
			Command:     remedy.Kubectl(w, "describe", place.Set),
		})
	}
	unused := func() []string {
		return pick.All(pick.NamesIn(w.Claims, pod.Namespace), func(name string) bool {
			return len(w.Users[input.Key{Namespace: pod.Namespace, Name: name}]) == 0
		})
	}
	meant := w.Spelling.Guess(input.Ref{Kind: input.KindClaim, Namespace: pod.Namespace, Name: at.ClaimName}, unused)
	if meant != "" {
		finding.Message += "; did you mean " + meant + "?"
		fix := remedy.ChangePod(w, pod,
			"claimName "+meant, remedy.Set(remedy.VolumePath(pod, source)+"/persistentVolumeClaim/claimName", meant))
		finding.Fix(fix.Warn("The pod can then read and overwrite the data of claim " + meant + "."))
	}
	return finding.Fix(report.Fix{Description: "create claim " + at.ClaimName + " in namespace " + pod.Namespace})
}

func notOwned(w *world.World, at report.Focus, source *corev1.Volume, reason error) *report.Finding {
	finding := report.New(report.EphemeralClaimNotOwned, at.Pod, at, report.RoleClaim,
		"%v; the ephemeral volume %s needs that very name", reason, source.Name)
	if owner := metav1.GetControllerOf(at.Claim); owner != nil {
		finding.Message += fmt.Sprintf(", and it belongs to %s %s (UID %s)", owner.Kind, owner.Name, owner.UID)
	}
	if metav1.GetControllerOf(at.Pod) == nil {
		rename := []remedy.Op{remedy.Set("/metadata/name", at.Pod.Name+"-2"), remedy.Remove("/metadata/resourceVersion")}
		finding.Fix(report.Fix{
			Description: "give the pod another name, and its claim gets one too",
			Command:     remedy.InTurn(remedy.CopyInto(w, at.Pod, rename, "create"), remedy.Kubectl(w, "delete", at.Pod, "--wait=false")),
		})
	}
	inTheWay := remedy.DeleteClaim(w, at.Claim, "delete the claim that is in the way")
	return finding.Fix(inTheWay.Warn("That claim is someone else's. " + remedy.LossWarning(at.Volume)))
}

func wrongMode(w *world.World, at report.Focus, name string, reason error) *report.Finding {
	block, right := world.IsBlock(at.Claim.Spec.VolumeMode), "volumeMounts"
	if block {
		right = "volumeDevices"
	}
	finding := report.New(report.WrongVolumeMode, at.Pod, at, report.RolePod, "the pod cannot use claim %s: %v", at.ClaimName, reason)
	ops := slices.Concat(
		remedy.SwitchMode("/spec/initContainers", at.Pod.Spec.InitContainers, name, block),
		remedy.SwitchMode("/spec/containers", at.Pod.Spec.Containers, name, block))
	fix := remedy.ChangePod(w, at.Pod, "volume "+name+" under "+right, ops...)
	if block {
		fix = fix.Warn("The container then gets a raw device at that path, not a directory. " +
			"Writing to it overwrites what the volume holds.")
	}
	return finding.Fix(fix,
		report.Fix{Description: "use another claim, of the mode that the pod expects; a claim's volumeMode cannot change"})
}

// exclusive asks whether a pod may join the one that has its claim: one that has
// started, else the oldest that is scheduled, else among manifests the first.
func exclusive(w *world.World, at report.Focus) *report.Finding {
	if !podvolumes.Exclusive(at.Claim, at.Volume) {
		return nil // This spares a claim with thousands of pods a pass for each.
	}
	users := w.ActiveUsers(at.Claim)
	holder := cmp.Or(
		pick.First(users, func(pod *corev1.Pod) bool { return pod.Spec.NodeName != "" && !world.Starting(pod) }),
		pick.First(users, func(pod *corev1.Pod) bool { return pod.Spec.NodeName != "" || input.Draft(pod) }))
	if holder == nil {
		return nil
	}
	// A trimmed dump may lack UIDs, and within a claim's namespace a name will do.
	mountOf := func(pod *corev1.Pod) podvolumes.Mount {
		return podvolumes.Mount{Pod: types.UID(pod.Name), Namespace: pod.Namespace, PodName: pod.Name, Exclusive: true}
	}
	err := mountOf(at.Pod).CheckSharing(mountOf(holder))
	if err == nil {
		return nil
	}
	return report.New(report.ReadWriteOncePodInUse, at.Pod, at, report.RoleClaim, "the pod cannot use claim %s: %v", at.ClaimName, err).
		Fix(remedy.MakeWay(w, at.Pod, []*corev1.Pod{holder})...).Fix(report.Fix{Description: "give each pod a claim of its own"})
}
