package health

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/podvolumes"
	"github.com/stowage/stowage/internal/usage"
)

// fullAt is below 100 because a filesystem refuses writes while it still has a few blocks.
const fullAt = 99

var growthTrouble = world.Because("AutoGrowAtLimit", "AutoGrowQuota", "AutoGrowInvalid", "AutoGrowUnsupported", "AutoGrowFailed")

func full(w *world.World, claim *corev1.PersistentVolumeClaim, reading usage.Reading) *report.Finding {
	bytes, inodes := reading.Bytes, reading.Inodes
	if bytes.Percent() < fullAt && inodes.Percent() < fullAt || !slices.ContainsFunc(w.Mounters(claim), writes(claim)) {
		return nil
	}
	finding := w.ClaimFinding(report.VolumeFull, claim, report.RoleVolume,
		"%s of %s is used, and %s is left", amount.Short(bytes.Used), amount.Short(bytes.Total), prose.Bytes(bytes.Available))
	tidy := report.Fix{Description: "delete files that are no longer needed"}
	if bytes.Percent() < fullAt {
		finding.Cause = report.OutOfInodes
		finding.Message = fmt.Sprintf("the inodes ran out: %d of %d are used, so no file can be created, though %s is free",
			inodes.Used, inodes.Total, amount.Short(bytes.Available))
	}
	if event := w.LastEvent(claim, growthTrouble); event != nil {
		finding.Message += "; auto-grow says: " + event.Message
	}
	if size := amount.Bytes(*claim.Status.Capacity.Storage()); size > 0 && bytes.Total/2 > size {
		finding.Message += "; those are the figures of a filesystem that the volume shares, so a larger claim would not help"
		return finding.Fix(remedy.InspectNode(w, reading.Node, "free or add space on that filesystem, which node "+reading.Node+" mounts"))
	}
	finding.Fix(double(w, claim, finding.Cause), tidy)
	if finding.Cause == report.OutOfInodes {
		finding.Fix(report.Fix{Description: "copy the data to a claim with xfs, which makes inodes as it needs them: " +
			"its class says csi.storage.k8s.io/fstype: xfs. An ext4 volume gets more only by growing"})
	}
	return finding
}

func double(w *world.World, claim *corev1.PersistentVolumeClaim, cause report.Cause) report.Fix {
	if inspect.WantsMore(claim) {
		return remedy.Inspect(w, claim, "let the expansion to "+prose.Size(claim.Spec.Resources.Requests.Storage())+" finish")
	}
	const mebibyte = 1 << 20
	have := max(amount.Bytes(*claim.Status.Capacity.Storage()), amount.Bytes(*claim.Spec.Resources.Requests.Storage()))
	mebibytes := (min(have, 1<<61) + mebibyte - 1) / mebibyte
	step := mebibytes
	if cause == report.OutOfInodes {
		// ext4 gets more inodes only with a new block group.
		step = max(step, 128)
	}
	return remedy.Grow(w, claim, resource.NewQuantity((mebibytes+step)*mebibyte, resource.BinarySI))
}

// writes returns the test of whether a pod may write to a claim.
func writes(claim *corev1.PersistentVolumeClaim) func(*corev1.Pod) bool {
	return func(pod *corev1.Pod) bool {
		return slices.ContainsFunc(podvolumes.Uses(pod), func(use podvolumes.Use) bool {
			return podvolumes.ClaimName(pod, use.Volume) == claim.Name && !use.ReadOnly && !readOnly(use.Volume)
		})
	}
}

func readOnly(volume *corev1.Volume) bool {
	return volume.PersistentVolumeClaim != nil && volume.PersistentVolumeClaim.ReadOnly
}

// growthStopped passes on auto-grow's warning, which is the only word of a filling volume where there are no statistics.
func growthStopped(w *world.World, claim *corev1.PersistentVolumeClaim) *report.Finding {
	event := w.LastEvent(claim, func(e *corev1.Event) bool {
		return growthTrouble(e) || e.Reason == "AutoGrow" || e.Reason == "VolumeResizeSuccessful" ||
			e.Reason == "FileSystemResizeSuccessful"
	})
	if event == nil || !growthTrouble(event) {
		return nil
	}
	return w.ClaimFinding(report.AutoGrowStopped, claim, report.RoleClaim, "%s", prose.Event("the claim's", event)).
		Fix(remedy.Inspect(w, claim, "put right what the event names, or grow the claim by hand"))
}
