package explain

import (
	"cmp"
	"fmt"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/rules/conditions"
	"github.com/stowage/stowage/internal/rules/expansion"
	"github.com/stowage/stowage/internal/rules/inspect"
)

// changing explains a bound claim that has not got the size or attributes it asks for.
func (w *world) changing(claim *corev1.PersistentVolumeClaim) *Finding {
	if draft(claim) || claim.Status.Capacity.Storage().IsZero() {
		return nil
	}
	return cmp.Or(w.expanding(claim), w.modifying(claim))
}

func (w *world) expanding(claim *corev1.PersistentVolumeClaim) *Finding {
	request, have := claim.Spec.Resources.Requests.Storage(), claim.Status.Capacity.Storage()
	if !inspect.WantsMore(claim) {
		return nil
	}
	volume := w.volumes[claim.Spec.VolumeName]
	pods := filter(w.activeUsers(claim), func(pod *corev1.Pod) bool { return pod.Spec.NodeName != "" })
	// With no time given, a refusal never grows old enough to be tried again.
	facts := expansion.Facts{MustBeUnused: expansion.WasBusy(claim) && len(pods) > 0}
	plan := expansion.Decide(claim, cmp.Or(volume, standIn(claim)), facts)
	finding := w.claimFinding(ExpansionUnfinished, claim, roleVolume, "%s", plan.Reason)

	switch state := expansion.State(claim); {
	case plan.Step == expansion.WaitUntilUnused:
		finding.Cause, finding.at.broken = ExpansionInUse, rolePod
		return finding.fix(w.growUnused(claim, pods))
	case plan.Step == expansion.Infeasible && state == corev1.PersistentVolumeClaimControllerResizeInfeasible:
		// The API server takes a smaller request only if it is above the present size.
		least := sum(*have, resource.MustParse("1Mi"))
		finding.Cause = ExpansionInfeasible
		return finding.fix(Fix{
			Description: fmt.Sprintf("ask for less; any size above the present %s is allowed", have),
			Command:     w.patch(claim, provided(requestPath, request.String()), set(requestPath, &least)),
		})
	case plan.Step == expansion.Infeasible:
		finding.Cause, finding.at.broken = ExpansionInfeasible, roleNode
		return finding.fix(Fix{
			Description: "put right what the error names, or copy the data to a new claim; the disk has grown and cannot shrink",
		})
	case plan.Step == expansion.WaitForNode && len(pods) == 0:
		finding.Cause, finding.at.broken = ExpansionWaitsForPod, rolePod
		if w.sees(kindPod) {
			finding.Message += ", and no pod does"
		}
		return finding.fix(Fix{Description: "start the workload, or mount the claim once with a throwaway pod", Command: w.usePod(claim)})
	case plan.Step == expansion.WaitForNode:
		finding.Cause, finding.at.broken = ExpansionWaitsForNode, roleNode
		finding.Message += conditionClause(claim, corev1.PersistentVolumeClaimNodeResizeError)
		finding.fix(Fix{Description: "wait for the node's next pass"})
		if w.isEphemeral(claim) {
			return finding // A new pod would get a new volume.
		}
		restart := w.stopPods(pods)
		restart.Description += " and start again; some filesystems grow only when they are mounted afresh"
		return finding.fix(restart)
	case state == "" && conditions.Find(claim, corev1.PersistentVolumeClaimResizing) == nil &&
		w.lastEvent(claim, because("VolumeResizeFailed")) == nil:
		return w.noResizer(finding)
	}
	if clause := conditionClause(claim, corev1.PersistentVolumeClaimControllerResizeError); clause != "" {
		finding.Message += clause
	} else if event := w.lastEvent(claim, because("VolumeResizeFailed")); event != nil {
		finding.Message += "; the last error is: " + event.Message
	}
	return finding.fix(w.findPods("the resizer tries again by itself; if this lasts, read its log"))
}

// growUnused is the fix that keeps a claim's pods away until its volume has grown.
func (w *world) growUnused(claim *corev1.PersistentVolumeClaim, pods []*corev1.Pod) Fix {
	workload := workloadOf(pods[0])
	mixed := slices.ContainsFunc(pods, func(pod *corev1.Pod) bool { return workloadOf(pod) != workload })
	fix := Fix{
		Description: fmt.Sprintf("stop %s until the volume has grown", listOf("pod", namesOf(pods))),
		Warning:     stopWarning(pods),
	}
	// Pods return whether or not the volume has grown.
	grown := regardless(w.command("wait", "pv/"+claim.Spec.VolumeName, timeoutFor(pods),
		"--for=jsonpath={.spec.capacity.storage}="+claim.Spec.Resources.Requests.Storage().String()))
	named := metav1.ObjectMeta{Namespace: claim.Namespace, Name: workload.Name}
	var owner metav1.Object
	switch {
	case w.isEphemeral(claim):
		return Fix{Description: "ask for the size in the pod's template; an ephemeral volume goes with its pod, so this one cannot grow"}
	case mixed, w.operatorOver(pods[0]) != "":
		return fix
	case workload == Ref{}:
		return w.stopPods(pods)
	case workload.Kind == kindDeployment:
		deployment := &appsv1.Deployment{ObjectMeta: named}
		fix.Command = inTurn("replicas=$("+w.kubectl("get", deployment, "-o", "jsonpath={.spec.replicas}")+")",
			w.kubectl("scale", deployment, "--replicas=0"), grown, w.kubectl("scale", deployment)+` --replicas="$replicas"`)
		return fix
	case workload.Kind == kindStatefulSet:
		owner = &appsv1.StatefulSet{ObjectMeta: named}
	case workload.Kind == kindDaemonSet:
		owner = &appsv1.DaemonSet{ObjectMeta: named}
	default:
		return fix
	}
	stop := w.deletePods(pods, "--ignore-not-found", "--wait=false")
	fix.Command = withSaved(w.setAside(owner), stop, grown, w.createSaved(savedWorkload))
	fix.Warning += " " + asideWarning(owner)
	return fix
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

func (w *world) noResizer(finding *Finding) *Finding {
	claim, volume := finding.at.claim, finding.at.volume
	finding.Cause = ExpansionNoResizer
	if volume == nil || driverOf(volume) != "" {
		finding.Message += ", and no resizer has begun to expand it"
		if volume != nil {
			finding.Message += fmt.Sprintf(": driver %s runs without one, or cannot expand volumes", driverOf(volume))
		}
		return finding.fix(w.findPods("run a resizer beside the driver: the csi-resizer sidecar, or stowage controller with --csi-address"))
	}
	size := claim.Spec.Resources.Requests.Storage()
	finding.Message += fmt.Sprintf(", but %s is not a CSI volume, so nothing can expand it", volume.Name)
	return finding.fix(Fix{
		Description: "grow the storage by hand, then record its new size",
		Command: inTurn(w.patch(volume, set("/spec/capacity/storage", size)),
			w.patchWith(claim, []string{"--subresource=status"}, []op{set("/status/capacity/storage", size)})),
		Warning: "The commands change only the record. They add no space.",
	})
}

func (w *world) modifying(claim *corev1.PersistentVolumeClaim) *Finding {
	status := claim.Status.ModifyVolumeStatus
	failure := conditionClause(claim, corev1.PersistentVolumeClaimVolumeModifyVolumeError)
	if status == nil || status.TargetVolumeAttributesClassName != ptr.Deref(claim.Spec.VolumeAttributesClassName, "") ||
		status.Status == corev1.PersistentVolumeClaimModifyVolumeInProgress && failure == "" {
		return nil
	}
	target := status.TargetVolumeAttributesClassName
	finding := w.claimFinding(ModificationStuck, claim, roleVolume,
		"the change to attributes class %s is %s%s", target, status.Status, failure)
	waiting := conditions.Find(claim, corev1.PersistentVolumeClaimVolumeModifyingVolume)
	if failure == "" && waiting != nil && waiting.Message != "" {
		finding.Message += ": " + waiting.Message
	}
	if status.Status == corev1.PersistentVolumeClaimModifyVolumePending {
		finding.fix(Fix{
			Description: "create VolumeAttributesClass " + target + " if it is missing",
			Command:     w.command("get", "volumeattributesclasses"),
		})
	}
	back := remove("/spec/volumeAttributesClassName")
	if current := claim.Status.CurrentVolumeAttributesClassName; current != nil {
		back = set(back.Path, current)
	}
	return finding.fix(Fix{Description: "go back to the attributes that the volume has", Command: w.patch(claim, back)})
}

func conditionClause(claim *corev1.PersistentVolumeClaim, kind corev1.PersistentVolumeClaimConditionType) string {
	if failure := conditions.Find(claim, kind); failure != nil {
		return "; the last error is: " + failure.Message
	}
	return ""
}
