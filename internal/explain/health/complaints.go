package health

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/protection"
	"github.com/stowage/stowage/internal/usage"
)

var (
	noSpace = regexp.MustCompile(`(?i)no space left on device|disk quota exceeded`)
	broken  = regexp.MustCompile(`(?i)read-only file ?system|input/output error|structure needs cleaning|` +
		`stale (nfs )?file handle|transport endpoint is not connected`)
	denied       = regexp.MustCompile(`(?i)permission denied|operation not permitted`)
	absolutePath = regexp.MustCompile("(?:^|[\\s\"'`‘(=\\[])(/[^\\s\"'`’:,)\\]]+)")
)

// complained explains a container that is not ready, and whose last words blame the claim's filesystem.
// A kubelet records those only with terminationMessagePolicy: FallbackToLogsOnError, or where the container could not start.
func complained(w *world.World, claim *corev1.PersistentVolumeClaim, reading usage.Reading) *report.Finding {
	for _, pod := range w.Mounters(claim) {
		containers := slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers)
		for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
			i := slices.IndexFunc(containers, func(c corev1.Container) bool { return c.Name == status.Name })
			if i < 0 || status.Ready {
				continue
			}
			for line := range strings.Lines(lastWords(w, pod, status)) {
				if finding := complaint(w, claim, reading, pod, &containers[i], strings.TrimSpace(line)); finding != nil {
					finding.At.Pod = pod
					return finding
				}
			}
		}
	}
	return nil
}

func lastWords(w *world.World, pod *corev1.Pod, status corev1.ContainerStatus) (words string) {
	if ended := cmp.Or(status.State.Terminated, status.LastTerminationState.Terminated); ended != nil && ended.ExitCode != 0 {
		words = ended.Message
	}
	probe := w.LastEvent(pod, func(e *corev1.Event) bool {
		return e.Reason == "Unhealthy" && e.InvolvedObject.FieldPath == "spec.containers{"+status.Name+"}"
	})
	if probe != nil {
		words += "\n" + probe.Message
	}
	return words
}

func complaint(
	w *world.World, claim *corev1.PersistentVolumeClaim, reading usage.Reading, pod *corev1.Pod, container *corev1.Container, line string,
) *report.Finding {
	var paths []string
	for _, match := range absolutePath.FindAllStringSubmatch(line, -1) {
		paths = append(paths, match[1]+"/")
	}
	names := volumeNames(pod, claim)
	named := func(mount corev1.VolumeMount) bool {
		return slices.ContainsFunc(paths,
			func(path string) bool { return strings.HasPrefix(path, strings.TrimSuffix(mount.MountPath, "/")+"/") })
	}
	mounts := pick.All(container.VolumeMounts, func(m corev1.VolumeMount) bool { return slices.Contains(names, m.Name) && !m.ReadOnly })
	// A line with no path is taken to be about the pod's only claim.
	sure, likely := slices.ContainsFunc(mounts, named), len(paths) == 0 && len(mounts) > 0 && len(protection.ClaimsOf(pod)) == 1
	if !sure && !likely || !writes(claim)(pod) {
		return nil
	}
	finding := w.ClaimFinding(report.VolumeUnhealthy, claim, report.RoleVolume,
		"container %s of pod %s is not ready, and says: %.300s", container.Name, pod.Name, line)
	switch {
	case noSpace.MatchString(line) && !reading.Bytes.Known():
		finding.Cause = report.VolumeFull
		return finding.Fix(double(w, claim, finding.Cause),
			report.Fix{Description: "delete files that are no longer needed; df -i shows if it is the inodes"})
	case broken.MatchString(line) && !reading.HealthKnown:
		return finding.Fix(mend(w, claim)...)
	case denied.MatchString(line) && sure:
		finding.Cause, finding.At.Broken = report.PermissionDenied, report.RolePod
		if pod.Spec.SecurityContext == nil || pod.Spec.SecurityContext.FSGroup == nil {
			finding.Fix(report.Fix{Description: "in the pod's template, set securityContext.fsGroup to the container's group"})
		}
		return finding.Fix(report.Fix{Description: "give that user the files on the storage itself: " +
			"fsGroup does not reach hostPath, most NFS, or a driver whose fsGroupPolicy rules it out"})
	}
	return nil
}
