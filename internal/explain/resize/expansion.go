// Package resize explains a bound claim that has not got the size or the attributes that it asks for.
package resize

import (
	"cmp"
	"fmt"
	"regexp"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/conditions"
	"github.com/stowage/stowage/internal/rules/expansion"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/protection"
)

// Claim explains a bound claim that has not got the size or attributes it asks for.
func Claim(w *world.World, claim *corev1.PersistentVolumeClaim) *report.Finding {
	if input.Draft(claim) || claim.Status.Capacity.Storage().IsZero() {
		return nil
	}
	return cmp.Or(expanding(w, claim), modifying(w, claim))
}

func expanding(w *world.World, claim *corev1.PersistentVolumeClaim) *report.Finding {
	request, have := claim.Spec.Resources.Requests.Storage(), claim.Status.Capacity.Storage()
	if !inspect.WantsMore(claim) {
		return nil
	}
	volume := w.Volumes[claim.Spec.VolumeName]
	pods := w.Mounters(claim)
	failure := nodeError(w, claim, pods)
	// With no time given, a refusal never grows old enough to be tried again.
	facts := expansion.Facts{MustBeUnused: expansion.WasBusy(claim) && len(pods) > 0}
	plan := expansion.Decide(claim, cmp.Or(volume, standIn(claim)), facts)
	finding := w.ClaimFinding(report.ExpansionUnfinished, claim, report.RoleVolume, "%s", plan.Reason)

	switch state := expansion.State(claim); {
	case plan.Step == expansion.WaitUntilUnused:
		finding.Cause, finding.At.Broken = report.ExpansionInUse, report.RolePod
		return finding.Fix(growUnused(w, claim, pods))
	case plan.Step == expansion.Infeasible && state == corev1.PersistentVolumeClaimControllerResizeInfeasible:
		// The API server takes a smaller request only if it is above the present size.
		least := input.Sum(*have, resource.MustParse("1Mi"))
		finding.Cause = report.ExpansionInfeasible
		return finding.Fix(report.Fix{
			Description: fmt.Sprintf("ask for less; any size above the present %s is allowed", have),
			Command: remedy.Patch(w, claim, remedy.Provided(remedy.RequestPath, request.String()),
				remedy.Set(remedy.RequestPath, &least)),
		})
	case plan.Step == expansion.Infeasible && len(pods) > 0 && onlyUnmounted.MatchString(failure):
		return onNode(w, finding, failure)
	case plan.Step == expansion.Infeasible:
		finding.Cause, finding.At.Broken = report.ExpansionInfeasible, report.RoleNode
		return finding.Fix(report.Fix{
			Description: "put right what the error names, or copy the data to a new claim; the disk has grown and cannot shrink",
		})
	case plan.Step == expansion.WaitForNode && len(pods) == 0:
		finding.Cause, finding.At.Broken = report.ExpansionWaitsForPod, report.RolePod
		if w.Sees(input.KindPod) {
			finding.Message += ", and no pod does"
		}
		return finding.Fix(report.Fix{Description: "start the workload, or mount the claim once with a throwaway pod",
			Command: remedy.UsePod(w, claim)})
	case plan.Step == expansion.WaitForNode:
		return onNode(w, finding, failure)
	case state == "" && conditions.Find(claim, corev1.PersistentVolumeClaimResizing) == nil &&
		w.LastEvent(claim, world.Because("VolumeResizeFailed")) == nil:
		return noResizer(w, finding)
	}
	if clause := conditionClause(claim, corev1.PersistentVolumeClaimControllerResizeError); clause != "" {
		finding.Message += clause
	} else if event := w.LastEvent(claim, world.Because("VolumeResizeFailed")); event != nil {
		finding.Message += "; the last error is: " + event.Message
	}
	return finding.Fix(remedy.Inspect(w, claim, "the resizer tries again by itself; if this lasts, read its log"))
}

// standIn is what a claim's status tells of a volume that cannot be read.
func standIn(claim *corev1.PersistentVolumeClaim) *corev1.PersistentVolume {
	volume := &corev1.PersistentVolume{Spec: corev1.PersistentVolumeSpec{
		Capacity: claim.Status.Capacity,
		ClaimRef: &corev1.ObjectReference{Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID},
	}}
	volume.Name = claim.Spec.VolumeName
	if conditions.Find(claim, corev1.PersistentVolumeClaimFileSystemResizePending) != nil ||
		expansion.State(claim) == corev1.PersistentVolumeClaimNodeResizeInfeasible {
		volume.Spec.Capacity = claim.Spec.Resources.Requests
	}
	return volume
}

func noResizer(w *world.World, finding *report.Finding) *report.Finding {
	claim, volume := finding.At.Claim, finding.At.Volume
	finding.Cause = report.ExpansionNoResizer
	if volume == nil || world.DriverOf(volume) != "" {
		finding.Message += ", and no resizer has begun to expand it"
		if volume != nil {
			finding.Message += fmt.Sprintf(": driver %s runs without one, or cannot expand volumes", world.DriverOf(volume))
		}
		return finding.Fix(remedy.Inspect(w, claim,
			"run a resizer beside the driver: the csi-resizer sidecar, or stowage controller with --csi-address"))
	}
	size := claim.Spec.Resources.Requests.Storage()
	finding.Message += fmt.Sprintf(", but %s is not a CSI volume, so nothing can expand it", volume.Name)
	return finding.Fix(report.Fix{
		Description: "grow the storage by hand, then record its new size",
		Command: remedy.InTurn(remedy.Patch(w, volume, remedy.Set("/spec/capacity/storage", size)),
			remedy.PatchWith(w, claim, []string{"--subresource=status"}, []remedy.Op{remedy.Set("/status/capacity/storage", size)})),
		Warning: "The commands change only the record. They add no space.",
	})
}

func conditionClause(claim *corev1.PersistentVolumeClaim, kind corev1.PersistentVolumeClaimConditionType) string {
	if failure := conditions.Find(claim, kind); failure != nil {
		return "; the last error is: " + failure.Message
	}
	return ""
}

// growUnused is the fix that keeps a claim's pods away until its volume has grown.
func growUnused(w *world.World, claim *corev1.PersistentVolumeClaim, pods []*corev1.Pod) report.Fix {
	if w.IsEphemeral(claim) {
		return report.Fix{
			Description: "ask for the size in the pod's template; an ephemeral volume goes with its pod, so this one cannot grow",
		}
	}
	return remedy.StopUntil(w, pods, "the volume has grown", remedy.Command(w, "wait", "pv/"+claim.Spec.VolumeName,
		remedy.TimeoutFor(pods), "--for=jsonpath={.spec.capacity.storage}="+claim.Spec.Resources.Requests.Storage().String()))
}

// onlyUnmounted matches the errors of a filesystem that cannot grow while it is mounted: those of Stowage's driver, of resize2fs,
// and the code that CSI has for it.
var onlyUnmounted = regexp.MustCompile(
	`(?i)while it is mounted|permission denied to resize|not support on-?line resiz|FailedPrecondition|failed with precondition`)

// nodeError returns the last error of the node that is to grow a claim's filesystem, or "".
func nodeError(w *world.World, claim *corev1.PersistentVolumeClaim, pods []*corev1.Pod) string {
	if failure := conditions.Find(claim, corev1.PersistentVolumeClaimNodeResizeError); failure != nil {
		return failure.Message
	}
	failed := world.Because("FileSystemResizeFailed", "VolumeResizeFailed")
	for _, pod := range pods {
		event := w.LastEvent(pod, func(e *corev1.Event) bool {
			return failed(e) && (len(protection.ClaimsOf(pod)) == 1 || w.Quoted(pod, e.Message) == claim)
		})
		if event != nil {
			return event.Message
		}
	}
	return ptr.Deref(w.LastEvent(claim, world.Because("FileSystemResizeFailed")), corev1.Event{}).Message
}

// onNode explains a disk that has grown under a filesystem that has not.
func onNode(w *world.World, finding *report.Finding, failure string) *report.Finding {
	claim := finding.At.Claim
	finding.Cause, finding.At.Broken = report.ExpansionWaitsForNode, report.RoleNode
	switch {
	case onlyUnmounted.MatchString(failure):
		finding.Message = "the disk has grown, and its filesystem cannot while it is mounted, so waiting does not help: " + failure
	case failure != "":
		finding.Message += "; the last error is: " + failure
		finding.Fix(remedy.Inspect(w, claim, "put right what the error names; the node tries again by itself"))
	default:
		finding.Fix(report.Fix{Description: "wait for the node's next pass"})
	}
	return finding.Fix(remedy.Remount(w, claim, "some filesystems grow only when they are mounted afresh"))
}
