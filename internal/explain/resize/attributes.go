package resize

import (
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/attributes"
)

// modifying asks the resizer's rule about a change of attributes class.
func modifying(w *world.World, claim *corev1.PersistentVolumeClaim) *report.Finding {
	if !attributes.Changing(claim) {
		return nil
	}
	target, volume := attributes.Target(claim), w.Volumes[claim.Spec.VolumeName]
	class, driver := w.AttributesClasses[target], ""
	if volume != nil {
		driver = world.DriverOf(volume)
	} else if class != nil {
		driver = class.DriverName
	}
	status := ptr.Deref(claim.Status.ModifyVolumeStatus, corev1.ModifyVolumeStatus{})
	if class == nil && !w.Sees(input.KindAttributesClass) && status.Status != corev1.PersistentVolumeClaimModifyVolumePending {
		class = &storagev1.VolumeAttributesClass{DriverName: driver} // Only Pending says that the resizer missed it.
	}
	// With no time given, a refusal never grows old enough to be tried again.
	plan := attributes.Decide(claim, class, driver, time.Time{})
	finding := w.ClaimFinding(report.ModificationStuck, claim, report.RoleVolume, "%s", plan.Reason)
	failure := conditionClause(claim, corev1.PersistentVolumeClaimVolumeModifyVolumeError)
	switch {
	case plan.Step == attributes.WaitForClass:
		finding.Fix(report.Fix{
			Description: "create VolumeAttributesClass " + target + " if it is missing, for the volume's driver",
			Command:     remedy.Command(w, "get", "volumeattributesclasses"),
		})
	case plan.Step == attributes.Infeasible:
	case plan.Step == attributes.Modify && failure != "":
		finding.Message += failure
	case plan.Step == attributes.Modify && status.Status == "":
		finding.Message = "no resizer has begun to apply VolumeAttributesClass " + target
		finding.Fix(remedy.Inspect(w, claim, "if this lasts, check that the driver runs a resizer, and that it can modify volumes"))
	default:
		return nil
	}
	back := remedy.Remove("/spec/volumeAttributesClassName")
	if current := claim.Status.CurrentVolumeAttributesClassName; current != nil {
		back = remedy.Set(back.Path, current)
	}
	return finding.Fix(report.Fix{Description: "go back to the attributes that the volume has", Command: remedy.Patch(w, claim, back)})
}
