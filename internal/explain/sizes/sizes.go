// Package sizes explains a size whose unit is a slip, such as 200m for 200Mi.
package sizes

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/amount"
)

// Claim returns nil unless a claim's request is doubtful, and its volume smaller than what was meant.
func Claim(w *world.World, claim *corev1.PersistentVolumeClaim) *report.Finding {
	warning, text := amount.Doubt(*claim.Spec.Resources.Requests.Storage())
	if warning == "" || claim.DeletionTimestamp != nil {
		return nil
	}
	meant, have := resource.MustParse(text), claim.Status.Capacity.Storage()
	finding := w.ClaimFinding(report.DoubtfulSize, claim, report.RoleClaim, "the request of %s", warning)
	switch {
	case claim.Status.Phase != corev1.ClaimBound || input.Draft(claim):
		return finding.Fix(remedy.CorrectClaim(w, claim, "a request of "+text, remedy.Set(remedy.RequestPath, &meant)))
	case amount.Compare(*have, meant) >= 0:
		return nil
	}
	finding.Message += "; the volume has " + prose.Size(have)
	return finding.Fix(remedy.Grow(w, claim, &meant))
}

// Volume returns nil unless the capacity of a volume that no claim has is doubtful.
func Volume(w *world.World, volume *corev1.PersistentVolume) *report.Finding {
	warning, meant := amount.Doubt(*volume.Spec.Capacity.Storage())
	if warning == "" || volume.Status.Phase != corev1.VolumeAvailable {
		return nil
	}
	const path = "/spec/capacity/storage"
	return report.New(report.DoubtfulSize, volume, w.AroundVolume(volume), report.RoleVolume, "the capacity of %s", warning).Fix(report.Fix{
		Description: "if the storage is that large, give the volume a capacity of " + meant,
		Command:     remedy.Patch(w, volume, remedy.Provided(path, volume.Spec.Capacity.Storage().String()), remedy.Set(path, meant)),
	})
}

// Pod returns nil unless the limit of an emptyDir is doubtful.
func Pod(pod *corev1.Pod) *report.Finding {
	for _, volume := range pod.Spec.Volumes {
		if volume.EmptyDir == nil || volume.EmptyDir.SizeLimit == nil {
			continue
		}
		if warning, meant := amount.Doubt(*volume.EmptyDir.SizeLimit); warning != "" {
			return report.New(report.DoubtfulSize, pod, report.Focus{Pod: pod}, report.RolePod,
				"in volume %s, the sizeLimit of %s", volume.Name, warning).
				Fix(report.Fix{Description: "in the pod's manifest or template, give the volume a sizeLimit of " + meant})
		}
	}
	return nil
}
