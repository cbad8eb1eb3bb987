package binding

import (
	"cmp"
	"slices"
	"strings"

	"github.com/google/btree"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/inspect"
)

const treeDegree = 16

// kind is what a claim and a free volume must agree in exactly.
type kind struct {
	class, attributesClass string
	mode                   corev1.PersistentVolumeMode
}

func kindOfVolume(v *corev1.PersistentVolume) kind {
	return kind{
		storagehelpers.GetPersistentVolumeClass(v), ptr.Deref(v.Spec.VolumeAttributesClassName, ""), inspect.VolumeMode(v.Spec.VolumeMode),
	}
}

func kindOfClaim(c *corev1.PersistentVolumeClaim) kind {
	return kind{
		storagehelpers.GetPersistentVolumeClaimClass(c), ptr.Deref(c.Spec.VolumeAttributesClassName, ""),
		inspect.VolumeMode(c.Spec.VolumeMode),
	}
}

// label picks a shelf of a rack. The zero label is the shelf that has every
// volume, and one with anyValue has those that carry the key.
type label struct {
	key, value string
	anyValue   bool
}

// rack holds the free volumes of one kind and one set of access modes. Each shelf
// is in order of size and then name, so the first fit on it is the best.
type rack struct {
	modes   []corev1.PersistentVolumeAccessMode
	shelves map[label]*btree.BTreeG[stock]
}

type stock struct {
	size   resource.Quantity
	name   string
	volume *corev1.PersistentVolume
}

func stockOf(volume *corev1.PersistentVolume) stock {
	return stock{capacityOf(volume), volume.Name, volume}
}

func (s stock) before(other stock) bool {
	if order := amount.Compare(s.size, other.size); order != 0 {
		return order < 0
	}
	return s.name < other.name
}

// pool finds the best free volume for a claim without looking at the others.
type pool struct {
	racks map[kind][]*rack
	// stocked is the version under which each volume was shelved.
	stocked map[string]*corev1.PersistentVolume
	nodes   *btree.FreeListG[stock]
}

func newPool() pool {
	return pool{map[kind][]*rack{}, map[string]*corev1.PersistentVolume{}, btree.NewFreeListG[stock](btree.DefaultFreeListSize)}
}

func (p pool) add(volume *corev1.PersistentVolume) {
	p.stocked[volume.Name] = volume
	r := p.rackFor(volume)
	for _, l := range labelsOf(volume) {
		if r.shelves[l] == nil {
			r.shelves[l] = btree.NewWithFreeListG(treeDegree, stock.before, p.nodes)
		}
		r.shelves[l].ReplaceOrInsert(stockOf(volume))
	}
}

func (p pool) remove(name string) {
	volume := p.stocked[name]
	if volume == nil {
		return
	}
	delete(p.stocked, name)
	r := p.rackFor(volume)
	for _, l := range labelsOf(volume) {
		r.shelves[l].Delete(stockOf(volume))
		if r.shelves[l].Len() == 0 {
			delete(r.shelves, l)
		}
	}
	if len(r.shelves) == 0 {
		k := kindOfVolume(volume)
		p.racks[k] = slices.DeleteFunc(p.racks[k], func(other *rack) bool { return other == r })
		if len(p.racks[k]) == 0 {
			delete(p.racks, k)
		}
	}
}

func (p pool) rackFor(volume *corev1.PersistentVolume) *rack {
	k, modes := kindOfVolume(volume), distinctModes(volume)
	for _, r := range p.racks[k] {
		if slices.Equal(r.modes, modes) {
			return r
		}
	}
	r := &rack{modes, map[label]*btree.BTreeG[stock]{}}
	p.racks[k] = append(p.racks[k], r)
	return r
}

func (p pool) best(claim *corev1.PersistentVolumeClaim, selector labels.Selector) *corev1.PersistentVolume {
	var best *corev1.PersistentVolume
	for _, r := range p.racks[kindOfClaim(claim)] {
		if !offers(r.modes, claim.Spec.AccessModes) {
			continue
		}
		for _, shelf := range r.narrowest(selector) {
			shelf.AscendGreaterOrEqual(stock{size: requestOf(claim)}, func(s stock) bool {
				if !fits(claim, selector, s.volume) {
					return true
				}
				best = better(best, s.volume)
				return false
			})
		}
	}
	return best
}

// narrowest returns the smallest set of shelves that is sure to hold every volume
// that the selector matches.
func (r *rack) narrowest(selector labels.Selector) []*btree.BTreeG[stock] {
	narrowest := []*btree.BTreeG[stock]{r.shelves[label{}]}
	fewest := narrowest[0].Len()
	requirements, _ := selector.Requirements()
	for _, requirement := range requirements {
		var wanted []label
		switch requirement.Operator() {
		case selection.Equals, selection.In:
			for _, value := range requirement.ValuesUnsorted() {
				wanted = append(wanted, label{key: requirement.Key(), value: value})
			}
		case selection.Exists:
			wanted = []label{{key: requirement.Key(), anyValue: true}}
		default:
			continue
		}
		var shelves []*btree.BTreeG[stock]
		count := 0
		for _, l := range wanted {
			if shelf := r.shelves[l]; shelf != nil {
				shelves, count = append(shelves, shelf), count+shelf.Len()
			}
		}
		if count < fewest {
			narrowest, fewest = shelves, count
		}
	}
	return narrowest
}

// better prefers the fewest access modes, then a reservation, then the smallest
// size, then the first name. Either volume may be nil.
func better(a, b *corev1.PersistentVolume) *corev1.PersistentVolume {
	if a == nil || b == nil {
		return cmp.Or(a, b)
	}
	if cmp.Or(
		cmp.Compare(len(distinctModes(a)), len(distinctModes(b))),
		trueFirst(a.Spec.ClaimRef != nil, b.Spec.ClaimRef != nil),
		amount.Compare(capacityOf(a), capacityOf(b)),
		strings.Compare(a.Name, b.Name),
	) <= 0 {
		return a
	}
	return b
}

func trueFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}

func labelsOf(volume *corev1.PersistentVolume) []label {
	all := make([]label, 1, 1+2*len(volume.Labels))
	for key, value := range volume.Labels {
		all = append(all, label{key: key, value: value}, label{key: key, anyValue: true})
	}
	return all
}

func distinctModes(volume *corev1.PersistentVolume) []corev1.PersistentVolumeAccessMode {
	if len(volume.Spec.AccessModes) == 1 {
		return volume.Spec.AccessModes
	}
	return slices.Compact(slices.Sorted(slices.Values(volume.Spec.AccessModes)))
}

func offers(offered, wanted []corev1.PersistentVolumeAccessMode) bool {
	for _, mode := range wanted {
		if !slices.Contains(offered, mode) {
			return false
		}
	}
	return true
}
