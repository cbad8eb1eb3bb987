package world

import (
	"cmp"
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/rules/binding"
)

// NearMiss is a volume and the binder's checks that it fails for a claim.
type NearMiss struct {
	Volume   *corev1.PersistentVolume
	Lacks    []binding.Mismatch
	Distance int
}

// Measure puts a volume to the binder's checks.
func Measure(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) NearMiss {
	near := NearMiss{Volume: volume, Lacks: binding.Mismatches(claim, volume)}
	near.Distance = near.weigh(claim)
	return near
}

// Fails reports whether the volume lacks what a check asks for.
func (n NearMiss) Fails(check binding.Check) bool {
	return slices.ContainsFunc(n.Lacks, func(m binding.Mismatch) bool { return m.Check == check })
}

// Misspelt is the distance of a volume that would fit but for a slip in the class's name.
const Misspelt = 5

// weigh puts a volume that names the claim first, and counts more for a lack
// that says the volume was meant for something else.
func (n NearMiss) weigh(claim *corev1.PersistentVolumeClaim) (distance int) {
	if binding.NamesClaim(n.Volume, claim) {
		return 0
	}
	wanted, offered := storagehelpers.GetPersistentVolumeClaimClass(claim), storagehelpers.GetPersistentVolumeClass(n.Volume)
	for _, lack := range n.Lacks {
		switch {
		case lack.Check == binding.CheckTaken && InService(n.Volume):
			distance += 4
		case lack.Check == binding.CheckTaken:
			distance += 3
		case lack.Check != binding.CheckClass:
			distance += 2
		case len(n.Lacks) == 1 && prose.Closest(wanted, []string{offered}) != "":
			distance += Misspelt
		default:
			distance += Misspelt + 2
		}
	}
	return distance
}

func rank(claim *corev1.PersistentVolumeClaim, volumes []*corev1.PersistentVolume) (ranked []NearMiss) {
	for _, volume := range volumes {
		near := Measure(claim, volume)
		unrelated := near.Fails(binding.CheckClass) && len(near.Lacks) > 1 && !binding.NamesClaim(volume, claim)
		if len(near.Lacks) > 0 && !unrelated {
			ranked = append(ranked, near)
		}
	}
	request := claim.Spec.Resources.Requests.Storage().AsApproximateFloat64()
	gap := func(n NearMiss) float64 {
		return math.Abs(n.Volume.Spec.Capacity.Storage().AsApproximateFloat64() - request)
	}
	slices.SortFunc(ranked, func(a, b NearMiss) int {
		return cmp.Or(cmp.Compare(a.Distance, b.Distance), cmp.Compare(gap(a), gap(b)), cmp.Compare(a.Volume.Name, b.Volume.Name))
	})
	// Beside a volume that was evidently meant, those of other classes are noise.
	if len(ranked) > 0 && ranked[0].Distance <= Misspelt && !InService(ranked[0].Volume) {
		class := storagehelpers.GetPersistentVolumeClass(ranked[0].Volume)
		ranked = pick.All(ranked, func(n NearMiss) bool {
			return !n.Fails(binding.CheckClass) || storagehelpers.GetPersistentVolumeClass(n.Volume) == class
		})
	}
	ranked = slices.CompactFunc(ranked, func(a, b NearMiss) bool { return a.Volume == b.Volume })
	return ranked[:min(len(ranked), NearestShown)]
}

// Describe returns what the report shows.
func (n NearMiss) Describe() report.Near {
	near := report.Near{Volume: n.Volume.Name, Lacks: []string{}}
	for _, lack := range n.Lacks {
		near.Lacks = append(near.Lacks, lack.Message)
	}
	return near
}
