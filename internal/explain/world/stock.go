package world

import (
	"cmp"
	"fmt"
	"iter"
	"slices"
	"sort"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/keep"
)

// Kept reports whether a class's keepDeleted holds a Released volume. That is as it should be, and not stuck.
func Kept(volume *corev1.PersistentVolume) bool { return keep.Of(volume).Kept }

const NearestShown = 3

// stock finds the volumes nearest to a claim without trying each one. Volumes on
// one shelf differ only in size and labels, so the nearest are those around the
// claim's size, and those with a label that it selects.
type stock struct {
	shelves  map[shelf][]*corev1.PersistentVolume // by size
	labelled map[[2]string][]*corev1.PersistentVolume
	Pointing map[input.Key][]*corev1.PersistentVolume

	// Claims that ask for the same thing share their answers.
	nearestTo map[string][]*corev1.PersistentVolume
	fitting   map[string][]*corev1.PersistentVolume
	served    map[[2]string]bool
}

type shelf struct {
	class, attributesClass, shape string
	phase                         corev1.PersistentVolumePhase
	taken, deleting               bool
}

func newStock(volumes iter.Seq[*corev1.PersistentVolume]) stock {
	s := stock{
		shelves: map[shelf][]*corev1.PersistentVolume{}, labelled: map[[2]string][]*corev1.PersistentVolume{},
		Pointing:  map[input.Key][]*corev1.PersistentVolume{},
		nearestTo: map[string][]*corev1.PersistentVolume{}, fitting: map[string][]*corev1.PersistentVolume{}, served: map[[2]string]bool{},
	}
	// A volume that was made for a claim, and serves it, is no near miss for another.
	offered := pick.All(slices.Collect(volumes), func(v *corev1.PersistentVolume) bool {
		return !InService(v) || !metav1.HasAnnotation(v.ObjectMeta, storagehelpers.AnnDynamicallyProvisioned)
	})
	slices.SortFunc(offered, bySize)
	for _, volume := range offered {
		spec := &volume.Spec
		at := shelf{
			storagehelpers.GetPersistentVolumeClass(volume), ptr.Deref(spec.VolumeAttributesClassName, ""),
			Shape(spec.AccessModes, spec.VolumeMode),
			volume.Status.Phase, spec.ClaimRef != nil, volume.DeletionTimestamp != nil,
		}
		s.shelves[at] = append(s.shelves[at], volume)
		for name, value := range volume.Labels {
			s.labelled[[2]string{name, value}] = append(s.labelled[[2]string{name, value}], volume)
		}
		if ref := spec.ClaimRef; ref != nil {
			claim := input.Key{Namespace: ref.Namespace, Name: ref.Name}
			s.Pointing[claim] = append(s.Pointing[claim], volume)
		}
	}
	return s
}

func bySize(a, b *corev1.PersistentVolume) int {
	return cmp.Or(amount.Compare(*a.Spec.Capacity.Storage(), *b.Spec.Capacity.Storage()), cmp.Compare(a.Name, b.Name))
}

// InService reports whether a volume belongs to a claim that still exists.
func InService(volume *corev1.PersistentVolume) bool {
	return volume.Spec.ClaimRef != nil && volume.Status.Phase == corev1.VolumeBound
}

func wish(claim *corev1.PersistentVolumeClaim) string {
	spec := &claim.Spec
	return fmt.Sprintf("%q %q %s %s %s", storagehelpers.GetPersistentVolumeClaimClass(claim), ptr.Deref(spec.VolumeAttributesClassName, ""),
		spec.Resources.Requests.Storage(), Shape(spec.AccessModes, spec.VolumeMode), metav1.FormatLabelSelector(spec.Selector))
}

// Nearest returns the volumes that come closest to fitting a claim, closest first.
func (s stock) Nearest(claim *corev1.PersistentVolumeClaim) []NearMiss {
	volumes, known := s.nearestTo[wish(claim)]
	if !known {
		anybody := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Annotations: claim.Annotations}, Spec: claim.Spec}
		for _, near := range rank(anybody, s.candidates(claim)) {
			volumes = append(volumes, near.Volume)
		}
		s.nearestTo[wish(claim)] = volumes
	}
	return rank(claim, slices.Concat(s.Pointing[binding.KeyOf(claim)], volumes))
}

func (s stock) candidates(claim *corev1.PersistentVolumeClaim) (found []*corev1.PersistentVolume) {
	around := func(sorted []*corev1.PersistentVolume) {
		i := firstLargeEnough(sorted, claim)
		window := sorted[i:min(i+NearestShown, len(sorted))]
		found = append(append(found, window...), sorted[max(0, i-NearestShown+len(window)):i]...)
	}
	for at, volumes := range s.shelves {
		if !at.taken || at.class == storagehelpers.GetPersistentVolumeClaimClass(claim) {
			around(volumes)
		}
	}
	if selector := claim.Spec.Selector; selector != nil {
		for name, value := range selector.MatchLabels {
			around(s.labelled[[2]string{name, value}])
		}
		for _, term := range selector.MatchExpressions {
			for _, value := range term.Values {
				around(s.labelled[[2]string{term.Key, value}])
			}
		}
	}
	return found
}

func firstLargeEnough(sorted []*corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) int {
	request := claim.Spec.Resources.Requests.Storage()
	return sort.Search(len(sorted), func(i int) bool { return amount.Compare(*sorted[i].Spec.Capacity.Storage(), *request) >= 0 })
}

// Fits returns the free volumes among which the scheduler can choose for a claim.
func (s stock) Fits(claim *corev1.PersistentVolumeClaim) []*corev1.PersistentVolume {
	found, known := s.fitting[wish(claim)]
	if known {
		return found
	}
	for at, volumes := range s.shelves {
		if at.taken || at.class != storagehelpers.GetPersistentVolumeClaimClass(claim) {
			continue
		}
		large := volumes[firstLargeEnough(volumes, claim):]
		found = append(found, pick.All(large, func(v *corev1.PersistentVolume) bool { return len(binding.Mismatches(claim, v)) == 0 })...)
	}
	slices.SortFunc(found, bySize)
	s.fitting[wish(claim)] = found
	return found
}

// FitsOn reports whether a node reaches any volume that fits a claim.
func (s stock) FitsOn(claim *corev1.PersistentVolumeClaim, node *corev1.Node) bool {
	question := [2]string{wish(claim), node.Name}
	answer, known := s.served[question]
	if !known {
		answer = slices.ContainsFunc(s.Fits(claim), func(v *corev1.PersistentVolume) bool { return Reaches(v)(node) })
		s.served[question] = answer
	}
	return answer
}

func (s stock) FreeNames() (names []string) {
	for at, volumes := range s.shelves {
		if !at.taken {
			names = append(names, pick.Names(volumes)...)
		}
	}
	return names
}

func (s stock) ClassNames() (names []string) {
	for at := range s.shelves {
		names = append(names, at.class)
	}
	return names
}
