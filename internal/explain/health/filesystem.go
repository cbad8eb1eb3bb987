package health

import (
	"cmp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/podvolumes"
	"github.com/stowage/stowage/internal/usage"
)

// abnormal is the reason that Kubernetes gives for whatever a driver finds. The others are those of Stowage's driver.
const abnormal = "VolumeConditionAbnormal"

var ailments = []string{
	abnormal, "FilesystemErrors", "FilesystemReadOnly", "FilesystemShutDown", "DataMissing", "SizeExceeded", "StoreFull",
	"ReservationShort",
}

// reported explains what the volume's driver has found.
func reported(w *world.World, claim *corev1.PersistentVolumeClaim, reading usage.Reading) *report.Finding {
	problems := pick.All(reading.Problems, func(p usage.Problem) bool { return slices.Contains(ailments, p.Reason) })
	if !reading.HealthKnown || len(problems) == 1 && problems[0].Reason == abnormal {
		problems = append(recorded(w, claim), problems...)
	}
	if len(problems) == 0 {
		return nil
	}
	var messages []string
	for _, problem := range problems {
		messages = append(messages, strings.TrimSuffix(problem.Message, ".")+" ("+problem.Reason+")")
	}
	finding := w.ClaimFinding(report.VolumeUnhealthy, claim, report.RoleVolume, "the driver reports: %s", strings.Join(messages, "; "))
	has := func(reasons ...string) bool {
		return slices.ContainsFunc(problems, func(p usage.Problem) bool { return slices.Contains(reasons, p.Reason) })
	}
	switch {
	case has("DataMissing"):
		return finding.Fix(remedy.Inspect(w, claim, "put the volume's data back on its node, or restore a backup to a new claim"))
	case has("StoreFull", "ReservationShort"):
		return finding.Fix(remedy.Inspect(w, claim,
			"free space on the disk of the volume's node first; the volume's own size is not at fault"))
	case has("SizeExceeded"):
		finding.Cause = report.VolumeFull
		return finding.Fix(double(w, claim, finding.Cause), report.Fix{Description: "delete files that are no longer needed"})
	case has("FilesystemErrors", "FilesystemReadOnly", "FilesystemShutDown"):
		return finding.Fix(mend(w, claim)...)
	}
	return finding.Fix(remedy.Inspect(w, claim, "put right what the driver names")).Fix(mend(w, claim)...)
}

// recorded returns the problems that the API holds, in statuses and events.
func recorded(w *world.World, claim *corev1.PersistentVolumeClaim) (problems []usage.Problem) {
	conditions := slices.Clone(ptr.Deref(claim.Status.HealthStatus, corev1.VolumeHealthStatus{}).HealthConditions)
	pods := w.Mounters(claim)
	var events []*corev1.Event
	for _, pod := range pods {
		for _, name := range volumeNames(pod, claim) {
			for _, volume := range pod.Status.VolumeHealth {
				if volume.Name == name {
					conditions = append(conditions, volume.HealthConditions...)
				}
			}
			events = append(events, w.LastEvent(pod, func(e *corev1.Event) bool {
				return e.Reason == abnormal && strings.HasPrefix(e.Message, "Volume "+name+": ")
			}))
		}
	}
	for _, reason := range ailments {
		event := w.LastEvent(claim, world.Because(reason, "VolumeConditionNormal"))
		// Pods that are all newer than an event have had the volume mounted afresh.
		if event != nil && event.Reason == reason && (len(pods) == 0 || !pods[0].CreationTimestamp.After(world.When(event))) {
			events = append(events, event)
		}
	}
	for _, condition := range conditions {
		problems = append(problems, usage.Problem{Reason: condition.Reason, Message: cmp.Or(condition.Message, string(condition.Status))})
	}
	for _, event := range events {
		if event != nil {
			problems = append(problems, usage.Problem{Reason: event.Reason, Message: event.Message})
		}
	}
	return slices.Compact(problems)
}

func volumeNames(pod *corev1.Pod, claim *corev1.PersistentVolumeClaim) (names []string) {
	for i := range pod.Spec.Volumes {
		if podvolumes.ClaimName(pod, &pod.Spec.Volumes[i]) == claim.Name {
			names = append(names, pod.Spec.Volumes[i].Name)
		}
	}
	return names
}

func mend(w *world.World, claim *corev1.PersistentVolumeClaim) []report.Fix {
	remount := remedy.Remount(w, claim, "the next mount replays the journal, and most drivers check the filesystem first")
	return append([]report.Fix{remount.Warn("Look in the node's kernel log first: a disk that fails or is cut off will do it again.")},
		remedy.Repair()...)
}
