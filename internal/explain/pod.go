package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/rules/ephemeral"
	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// starting reports whether a pod may yet be waiting for its volumes. Its sandbox
// and its containers come only after they are mounted.
func starting(pod *corev1.Pod) bool {
	containers := slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses)
	return pod.Status.Phase == corev1.PodPending && pod.DeletionTimestamp == nil &&
		!slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
			return c.Type == corev1.PodReadyToStartContainers && c.Status == corev1.ConditionTrue
		}) &&
		!slices.ContainsFunc(containers, func(s corev1.ContainerStatus) bool {
			return s.State.Waiting == nil || !slices.Contains([]string{"ContainerCreating", "PodInitializing"}, s.State.Waiting.Reason)
		})
}

// forPod returns what is wrong between a pod and its volumes. What is wrong with
// a claim itself is that claim's finding, which names the pods that wait.
func (w *world) forPod(pod *corev1.Pod) (findings []*Finding) {
	if !starting(pod) {
		return nil
	}
	uses := podvolumes.Uses(pod)
	claimsReady := true
	for i := range pod.Spec.Volumes {
		use := podvolumes.Use{Volume: &pod.Spec.Volumes[i]}
		if j := slices.IndexFunc(uses, func(u podvolumes.Use) bool { return u.Volume == use.Volume }); j >= 0 {
			use = uses[j]
		}
		name := podvolumes.ClaimName(pod, use.Volume)
		at := w.around(w.claim(pod.Namespace, name))
		at.pod, at.claimName = pod, name
		if finding := w.forUse(at, use); finding != nil {
			findings = append(findings, finding)
		}
		claimsReady = claimsReady && (at.claim == nil || at.claim.Status.Phase == corev1.ClaimBound && at.claim.DeletionTimestamp == nil)
	}
	if pod.Spec.NodeName == "" {
		if finding := w.obstacle(pod); finding != nil && finding.Object == refOf(pod) {
			findings = append(findings, finding)
		}
	}
	if len(findings) == 0 && claimsReady {
		if finding := w.hearsay(pod); finding != nil {
			return []*Finding{finding}
		}
	}
	return findings
}

func (w *world) forUse(at focus, use podvolumes.Use) *Finding {
	pod, claim, used := at.pod, at.claim, use.Mounted || use.Mapped
	switch {
	case use.Volume.CSI != nil && used:
		return w.driverMissing(at, use.Volume.CSI.Driver)
	case at.claimName == "":
		return nil
	case claim == nil:
		return w.claimMissing(at, use.Volume)
	}
	if _, err := ephemeral.Missing(pod, use.Volume, claim); err != nil {
		return w.notOwned(at, use.Volume, err)
	}
	if err := use.CheckMode(isBlock(claim.Spec.VolumeMode)); err != nil {
		return w.wrongMode(at, use.Volume.Name, err)
	}
	if finding := w.exclusive(at); finding != nil {
		return finding
	}
	if pod.Spec.NodeName == "" || !used || at.volume == nil || claim.Status.Phase != corev1.ClaimBound {
		return nil
	}
	if w.sees(kindNode) && w.nodes[pod.Spec.NodeName] != nil && !reaches(at.volume)(w.nodes[pod.Spec.NodeName]) {
		return w.outOfReach(pod, claim, at.volume)
	}
	if driver := driverOf(at.volume); driver != "" {
		return cmp.Or(w.driverMissing(at, driver), w.unattached(at))
	}
	return nil
}

func (w *world) claimMissing(at focus, source *corev1.Volume) *Finding {
	pod := at.pod
	if !w.sees(kindClaim) && !draft(pod) {
		return nil
	}
	finding := newFinding(ClaimMissing, pod, at, roleClaim,
		"the pod uses claim %s, which does not exist in namespace %s", at.claimName, pod.Namespace)
	if source.Ephemeral != nil {
		finding.Message = fmt.Sprintf("claim %s, for the ephemeral volume %s, has not been created", at.claimName, source.Name)
		if event := w.lastEvent(pod, because("FailedBinding")); event != nil {
			finding.Message += ": " + event.Message
			return finding.fix(Fix{Description: "put right what the error names; the controller tries again by itself"})
		}
		return finding.fix(w.checkController())
	}
	name := key{Namespace: pod.Namespace, Name: at.claimName}
	if left := w.leftBy(name); len(left) > 0 {
		finding.Message += "; its data is on " + listOf("volume", namesOf(left))
		for _, volume := range left[:min(len(left), nearestShown)] {
			finding.fix(w.claimAgain(name, volume))
		}
		return finding
	}
	if place := w.replicas[name]; place != nil {
		return finding.fix(Fix{
			Description: "see why StatefulSet " + place.set.Name + " does not create the claim",
			Command:     w.kubectl("describe", place.set),
		})
	}
	unused := func() []string {
		return filter(namesIn(w.claims, pod.Namespace), func(name string) bool {
			return len(w.users[key{Namespace: pod.Namespace, Name: name}]) == 0
		})
	}
	meant := w.spelling.guess(Ref{Kind: kindClaim, Namespace: pod.Namespace, Name: at.claimName}, unused)
	if meant != "" {
		finding.Message += "; did you mean " + meant + "?"
		fix := w.changePod(pod, "claimName "+meant, set(volumePath(pod, source)+"/persistentVolumeClaim/claimName", meant))
		finding.fix(fix.warn("The pod can then read and overwrite the data of claim " + meant + "."))
	}
	return finding.fix(Fix{Description: "create claim " + at.claimName + " in namespace " + pod.Namespace})
}

func volumePath(pod *corev1.Pod, source *corev1.Volume) string {
	return fmt.Sprintf("/spec/volumes/%d", slices.IndexFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == source.Name }))
}

func (w *world) notOwned(at focus, source *corev1.Volume, reason error) *Finding {
	finding := newFinding(EphemeralClaimNotOwned, at.pod, at, roleClaim,
		"%v; the ephemeral volume %s needs that very name", reason, source.Name)
	if owner := metav1.GetControllerOf(at.claim); owner != nil {
		finding.Message += fmt.Sprintf(", and it belongs to %s %s (UID %s)", owner.Kind, owner.Name, owner.UID)
	}
	if metav1.GetControllerOf(at.pod) == nil {
		rename := []op{set("/metadata/name", at.pod.Name+"-2"), remove("/metadata/resourceVersion")}
		finding.fix(Fix{
			Description: "give the pod another name, and its claim gets one too",
			Command:     inTurn(w.copyInto(at.pod, rename, "create"), w.kubectl("delete", at.pod, "--wait=false")),
		})
	}
	inTheWay := w.deleteClaim(at.claim, "delete the claim that is in the way")
	return finding.fix(inTheWay.warn("That claim is someone else's. " + lossWarning(at.volume)))
}

func (w *world) wrongMode(at focus, name string, reason error) *Finding {
	block, right := isBlock(at.claim.Spec.VolumeMode), "volumeMounts"
	if block {
		right = "volumeDevices"
	}
	finding := newFinding(WrongVolumeMode, at.pod, at, rolePod, "the pod cannot use claim %s: %v", at.claimName, reason)
	ops := slices.Concat(
		switchMode("/spec/initContainers", at.pod.Spec.InitContainers, name, block),
		switchMode("/spec/containers", at.pod.Spec.Containers, name, block))
	fix := w.changePod(at.pod, "volume "+name+" under "+right, ops...)
	if block {
		fix = fix.warn("The container then gets a raw device at that path, not a directory. " +
			"Writing to it overwrites what the volume holds.")
	}
	return finding.fix(fix, Fix{Description: "use another claim, of the mode that the pod expects; a claim's volumeMode cannot change"})
}

// exclusive asks whether a pod may join the one that has its claim: one that has
// started, else the oldest that is scheduled, else among manifests the first.
func (w *world) exclusive(at focus) *Finding {
	if !podvolumes.Exclusive(at.claim, at.volume) {
		return nil // This spares a claim with thousands of pods a pass for each.
	}
	users := w.activeUsers(at.claim)
	holder := cmp.Or(
		first(users, func(pod *corev1.Pod) bool { return pod.Spec.NodeName != "" && !starting(pod) }),
		first(users, func(pod *corev1.Pod) bool { return pod.Spec.NodeName != "" || draft(pod) }))
	if holder == nil {
		return nil
	}
	// A trimmed dump may lack UIDs, and within a claim's namespace a name will do.
	mountOf := func(pod *corev1.Pod) podvolumes.Mount {
		return podvolumes.Mount{Pod: types.UID(pod.Name), Namespace: pod.Namespace, PodName: pod.Name, Exclusive: true}
	}
	err := mountOf(at.pod).CheckSharing(mountOf(holder))
	if err == nil {
		return nil
	}
	return newFinding(ReadWriteOncePodInUse, at.pod, at, roleClaim, "the pod cannot use claim %s: %v", at.claimName, err).
		fix(w.makeWay(at.pod, []*corev1.Pod{holder})...).fix(Fix{Description: "give each pod a claim of its own"})
}

// hearsay passes on what the scheduler or the node says of a pod's volumes, when
// the objects show nothing wrong.
func (w *world) hearsay(pod *corev1.Pod) *Finding {
	at := focus{pod: pod}
	verdict := schedulerVerdict(pod)
	if pod.Spec.NodeName == "" && strings.Contains(strings.ToLower(verdict), "volume") {
		return newFinding(WaitsForScheduler, pod, at, rolePod, "the scheduler says: %s", verdict).
			fix(Fix{Description: "clear what the scheduler names; it tries again by itself", Command: w.kubectl("describe", pod)})
	}
	event := w.lastEvent(pod, because("FailedMount", "FailedMapVolume"))
	cause, broken := MountFailed, roleNode
	if !w.sees(kindAttachment) && event == nil {
		event, cause, broken = w.lastEvent(pod, because("FailedAttachVolume")), NotAttached, roleAttachment
	}
	if event == nil {
		return nil
	}
	for i := range pod.Spec.Volumes {
		claim := w.claim(pod.Namespace, podvolumes.ClaimName(pod, &pod.Spec.Volumes[i]))
		quotes := func(name string) bool { return strings.Contains(event.Message, `"`+name+`"`) }
		if claim != nil && (quotes(claim.Spec.VolumeName) || quotes(pod.Spec.Volumes[i].Name)) {
			at = w.around(claim)
			at.pod = pod
		}
	}
	return newFinding(cause, pod, at, broken, "the pod's last %s event says: %s", event.Reason, event.Message).
		fix(Fix{Description: "put right what the error names; the node tries again by itself", Command: w.kubectl("describe", pod)})
}
