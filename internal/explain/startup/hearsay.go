package startup

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/protection"
	"github.com/stowage/stowage/internal/usage"
)

// patience is how long a kubelet may take over a pod, with no word of why, before the pod counts as stuck.
const patience = 5 * time.Minute

var (
	mountFailure = world.Because("FailedMount", "FailedMapVolume")
	// A kubelet's timeouts follow the error that caused them, and say less.
	timeout = regexp.MustCompile(`^Unable to (attach or )?mount volumes.*(timed out waiting|timeout expired|context deadline exceeded)`)
	damage  = regexp.MustCompile(
		`(?i)'fsck' found errors|unexpected inconsistency|can't read superblock|structure needs cleaning|needs repair by hand`)
)

// hearsay passes on what the scheduler or the node says of a starting pod, when the objects show nothing wrong.
func hearsay(w *world.World, pod *corev1.Pod) *report.Finding {
	if input.Draft(pod) {
		return nil
	}
	if pod.Spec.NodeName == "" {
		return unscheduled(w, pod)
	}
	if event := w.LastEvent(pod, world.Because("VolumePermissionChangeInProgress")); event != nil {
		return owning(w, pod, event)
	}
	event := w.LastEvent(pod, func(e *corev1.Event) bool { return mountFailure(e) && !timeout.MatchString(e.Message) })
	if attach := w.LastEvent(pod, world.Because("FailedAttachVolume")); event == nil && attach != nil && !w.Sees(input.KindAttachment) {
		return report.New(report.NotAttached, pod, w.Blamed(pod, attach.Message), report.RoleAttachment,
			"%s", prose.Event("the pod's", attach)).
			Fix(remedy.Inspect(w, pod, "put right what the error names; the controller tries again by itself"))
	}
	if event = cmp.Or(event, w.LastEvent(pod, mountFailure)); event != nil {
		return mountFailed(w, pod, prose.Event("the pod's", event))
	}
	return silent(w, pod)
}

func unscheduled(w *world.World, pod *corev1.Pod) *report.Finding {
	verdict, at := world.SchedulerVerdict(pod), w.Blamed(pod, "")
	if verdict == "" || len(protection.ClaimsOf(pod)) == 0 && !strings.Contains(strings.ToLower(verdict), "volume") {
		w.NotChecked(pod, "the scheduling and mounts of", "it has no node yet, and the scheduler has blamed no volume")
		return nil
	}
	return report.New(report.WaitsForScheduler, pod, at, report.RolePod, "the scheduler says: %s", verdict).
		Fix(remedy.Inspect(w, pod, "clear what the scheduler names; it tries again by itself"))
}

func mountFailed(w *world.World, pod *corev1.Pod, message string) *report.Finding {
	finding := report.New(report.MountFailed, pod, w.Blamed(pod, message), report.RoleNode, "%s", message)
	advice := "put right what the error names; the node tries again by itself"
	switch volume := finding.At.Volume; {
	case damage.MatchString(message):
		finding.Message, finding.At.Broken = "the volume's filesystem is damaged; "+message, report.RoleVolume
		return finding.Fix(remedy.Repair()...)
	case strings.Contains(message, "helper program") && volume != nil &&
		volume.Spec.NFS != nil, strings.Contains(message, "/sbin/mount.<type>"):
		advice = "install the mount helper on node " + pod.Spec.NodeName + ", such as nfs-common or cifs-utils"
	case strings.Contains(message, "bad option") && volume != nil:
		advice = fmt.Sprintf("read the kernel's log on node %s, which has the reason: "+
			"one of the volume's mountOptions %v, another filesystem than its fsType, an xfs clone without nouuid, or damage",
			pod.Spec.NodeName, volume.Spec.MountOptions)
	case strings.Contains(message, "Unable to") && setsOwners(pod):
		finding.Fix(ownOnce(w, pod))
	}
	return finding.Fix(remedy.Inspect(w, pod, advice))
}

func setsOwners(pod *corev1.Pod) bool {
	security := ptr.Deref(pod.Spec.SecurityContext, corev1.PodSecurityContext{})
	return security.FSGroup != nil && ptr.Deref(security.FSGroupChangePolicy, "") != corev1.FSGroupChangeOnRootMismatch
}

func ownOnce(w *world.World, pod *corev1.Pod) report.Fix {
	fix := remedy.ChangePod(w, pod, "fsGroupChangePolicy OnRootMismatch",
		remedy.Set("/spec/securityContext/fsGroupChangePolicy", corev1.FSGroupChangeOnRootMismatch))
	fix.Description += "; with fsGroup alone, the node visits every file at each start"
	return fix
}

func owning(w *world.World, pod *corev1.Pod, event *corev1.Event) *report.Finding {
	finding := report.New(report.ChangingOwnership, pod, w.Blamed(pod, event.Message), report.RoleNode,
		"the node is giving each file of a volume the pod's fsGroup; %s", prose.Event("the pod's", event))
	if setsOwners(pod) {
		finding.Fix(ownOnce(w, pod))
	}
	return finding.Fix(remedy.Inspect(w, pod, "wait; the pod starts once every file is done"))
}

// silent explains a pod with claims that its kubelet has had for long, with nothing to show for it.
func silent(w *world.World, pod *corev1.Pod) *report.Finding {
	if len(protection.ClaimsOf(pod)) == 0 || w.LastEvent(pod, world.Because("FailedCreatePodSandBox", "NetworkNotReady")) != nil {
		w.NotChecked(pod, "the start of", "it waits, and nothing says that a volume is the reason")
		return nil
	}
	if !w.Overdue(pod.Status.StartTime, patience) {
		w.NotChecked(pod, "the mounts of", "its node has not started it yet, and has reported no error")
		return nil
	}
	node, at := w.Nodes[pod.Spec.NodeName], w.Blamed(pod, "")
	finding := report.New(report.PodNotStarting, pod, at, report.RoleNode,
		"node %s has had the pod for %s, and has neither started it nor said why; it may be waiting for a mount, or pulling an image",
		pod.Spec.NodeName, duration.HumanDuration(w.AsOf.Sub(pod.Status.StartTime.Time)))
	if node != nil && at.Volume != nil && len(w.Attachments[at.Volume.Name]) > 0 && len(node.Status.VolumesAttached) == 0 {
		finding.Message += ". The node's status lists no attached volume, and a kubelet mounts only what is listed there"
		finding.Fix(remedy.CheckController(w, node))
	}
	finding.Fix(remedy.Inspect(w, pod, "look for the pod's name in the kubelet's log on that node, and in the node plugin's"))
	if setsOwners(pod) {
		finding.Fix(ownOnce(w, pod))
	}
	return finding
}

// started explains a pod that got past its mounts once, and fails at them now: after a restart of its node, or at a subPath.
func started(w *world.World, pod *corev1.Pod) *report.Finding {
	if pod.DeletionTimestamp != nil || inspect.Finished(pod) {
		return nil
	}
	var since time.Time // when the mounts last served
	down := false
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if waiting := status.State.Waiting; waiting != nil && strings.Contains(strings.ToLower(waiting.Message), "subpath") {
			return report.New(report.MountFailed, pod, w.Blamed(pod, waiting.Message), report.RolePod,
				"container %s cannot start: %s", status.Name, waiting.Message).Fix(remedy.Inspect(w, pod,
				"the reason is in the kubelet's log on node "+pod.Spec.NodeName+"; often root may not create the directory, "+
					"as on NFS with root_squash or a read-only volume, so create it there first"))
		}
		since = latest(since, ptr.Deref(status.State.Running, corev1.ContainerStateRunning{}).StartedAt,
			ptr.Deref(cmp.Or(status.State.Terminated, status.LastTerminationState.Terminated), corev1.ContainerStateTerminated{}).StartedAt)
	}
	for _, c := range pod.Status.Conditions {
		if c.Status == corev1.ConditionTrue && (c.Type == corev1.PodReady || c.Type == corev1.PodReadyToStartContainers) {
			since = latest(since, c.LastTransitionTime)
		}
		down = down || c.Type == corev1.PodReady && c.Status == corev1.ConditionFalse
	}
	for _, name := range protection.ClaimsOf(pod) {
		reading := w.Usage.Claims[input.Key{Namespace: pod.Namespace, Name: name}]
		i := slices.IndexFunc(reading.Problems, func(p usage.Problem) bool { return p.Reason == "FailedMount" })
		if i >= 0 && reading.Node == pod.Spec.NodeName {
			return mountFailed(w, pod, fmt.Sprintf("node %s cannot mount claim %q: %s", reading.Node, name, reading.Problems[i].Message))
		}
	}
	event := w.LastEvent(pod, func(e *corev1.Event) bool { return mountFailure(e) && world.When(e).After(since) })
	if event == nil || since.IsZero() && !down {
		return nil
	}
	// A pod that is ready outlives a failed refresh of a ConfigMap, and a volume that can be measured is mounted.
	claim := w.Quoted(pod, event.Message)
	if claim == nil && !down || claim != nil && w.Usage.Claims[binding.KeyOf(claim)].Bytes.Known() {
		return nil
	}
	return mountFailed(w, pod, "the pod had started, and its node now fails to mount a volume; "+prose.Event("the pod's", event))
}

func latest(last time.Time, others ...metav1.Time) time.Time {
	for _, other := range others {
		if other.After(last) {
			last = other.Time
		}
	}
	return last
}
