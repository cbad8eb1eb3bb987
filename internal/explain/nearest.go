package explain

import (
	"cmp"
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/rules/binding"
)

// nearMiss is a volume and the binder's checks that it fails for a claim.
type nearMiss struct {
	volume   *corev1.PersistentVolume
	lacks    []binding.Mismatch
	distance int
}

func measure(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) nearMiss {
	near := nearMiss{volume: volume, lacks: binding.Mismatches(claim, volume)}
	near.distance = near.weigh(claim)
	return near
}

func (n nearMiss) fails(check binding.Check) bool {
	return slices.ContainsFunc(n.lacks, func(m binding.Mismatch) bool { return m.Check == check })
}

// misspelt is the distance of a volume that would fit but for a slip in the class's name.
const misspelt = 5

// weigh puts a volume that names the claim first, and counts more for a lack
// that says the volume was meant for something else.
func (n nearMiss) weigh(claim *corev1.PersistentVolumeClaim) (distance int) {
	if binding.NamesClaim(n.volume, claim) {
		return 0
	}
	wanted, offered := storagehelpers.GetPersistentVolumeClaimClass(claim), storagehelpers.GetPersistentVolumeClass(n.volume)
	for _, lack := range n.lacks {
		switch {
		case lack.Check == binding.CheckTaken && inService(n.volume):
			distance += 4
		case lack.Check == binding.CheckTaken:
			distance += 3
		case lack.Check != binding.CheckClass:
			distance += 2
		case len(n.lacks) == 1 && closest(wanted, []string{offered}) != "":
			distance += misspelt
		default:
			distance += misspelt + 2
		}
	}
	return distance
}

func rank(claim *corev1.PersistentVolumeClaim, volumes []*corev1.PersistentVolume) (ranked []nearMiss) {
	for _, volume := range volumes {
		near := measure(claim, volume)
		unrelated := near.fails(binding.CheckClass) && len(near.lacks) > 1 && !binding.NamesClaim(volume, claim)
		if len(near.lacks) > 0 && !unrelated {
			ranked = append(ranked, near)
		}
	}
	request := claim.Spec.Resources.Requests.Storage().AsApproximateFloat64()
	gap := func(n nearMiss) float64 {
		return math.Abs(n.volume.Spec.Capacity.Storage().AsApproximateFloat64() - request)
	}
	slices.SortFunc(ranked, func(a, b nearMiss) int {
		return cmp.Or(cmp.Compare(a.distance, b.distance), cmp.Compare(gap(a), gap(b)), cmp.Compare(a.volume.Name, b.volume.Name))
	})
	// Beside a volume that was evidently meant, those of other classes are noise.
	if len(ranked) > 0 && ranked[0].distance <= misspelt && !inService(ranked[0].volume) {
		class := storagehelpers.GetPersistentVolumeClass(ranked[0].volume)
		ranked = filter(ranked, func(n nearMiss) bool {
			return !n.fails(binding.CheckClass) || storagehelpers.GetPersistentVolumeClass(n.volume) == class
		})
	}
	ranked = slices.CompactFunc(ranked, func(a, b nearMiss) bool { return a.volume == b.volume })
	return ranked[:min(len(ranked), nearestShown)]
}

func (n nearMiss) describe() Near {
	near := Near{Volume: n.volume.Name, Lacks: []string{}}
	for _, lack := range n.lacks {
		near.Lacks = append(near.Lacks, lack.Message)
	}
	return near
}

func (w *world) withNearest(finding *Finding) *Finding {
	if finding == nil || finding.Nearest != nil {
		return finding
	}
	anyClass := slices.Contains([]Cause{NoClass, EmptyClass, ClassMissing, NoVolumeFits}, finding.Cause)
	for _, near := range w.stock.nearest(finding.at.claim) {
		// A volume with no class may have been meant for a claim that got the default.
		hasClass := storagehelpers.GetPersistentVolumeClass(near.volume) != ""
		if !anyClass && near.distance > misspelt && near.fails(binding.CheckClass) && hasClass {
			continue
		}
		finding.Nearest = append(finding.Nearest, near.describe())
	}
	return finding
}
