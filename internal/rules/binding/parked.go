package binding

import (
	"cmp"
	"strings"

	"github.com/google/btree"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/stowage/stowage/internal/rules/amount"
)

// parked holds the claims that nothing fits, so that a new free volume wakes one
// claim that can use it and not all that wait.
type parked struct {
	lines map[kind]*btree.BTreeG[*waiter]
	byKey map[Key]*waiter
}

func newParked() parked {
	return parked{map[kind]*btree.BTreeG[*waiter]{}, map[Key]*waiter{}}
}

type waiter struct {
	size     resource.Quantity
	claim    *corev1.PersistentVolumeClaim
	selector labels.Selector
}

// before puts larger claims first, since fewer volumes can serve them, and then
// older ones. A waiter with no claim marks the start of a size.
func (w *waiter) before(other *waiter) bool {
	if order := amount.Compare(other.size, w.size); order != 0 {
		return order < 0
	}
	if w.claim == nil || other.claim == nil {
		return other.claim != nil
	}
	return cmp.Or(
		w.claim.CreationTimestamp.Compare(other.claim.CreationTimestamp.Time),
		strings.Compare(w.claim.Namespace, other.claim.Namespace),
		strings.Compare(w.claim.Name, other.claim.Name),
	) < 0
}

// Park notes that a claim waits for a free volume. It stays parked until it
// changes or Unpark is called.
func (s *State) Park(claim *corev1.PersistentVolumeClaim) {
	key, k := KeyOf(claim), kindOfClaim(claim)
	s.Unpark(key)
	if s.parked.lines[k] == nil {
		s.parked.lines[k] = btree.NewG(treeDegree, (*waiter).before)
	}
	w := &waiter{requestOf(claim), claim, selectorOf(claim)}
	s.parked.byKey[key] = w
	s.parked.lines[k].ReplaceOrInsert(w)
}

// Unpark notes that a claim is about to be decided again.
func (s *State) Unpark(key Key) {
	w := s.parked.byKey[key]
	if w == nil {
		return
	}
	delete(s.parked.byKey, key)
	k := kindOfClaim(w.claim)
	s.parked.lines[k].Delete(w)
	if s.parked.lines[k].Len() == 0 {
		delete(s.parked.lines, k)
	}
}

func (p parked) firstFor(volume *corev1.PersistentVolume) (first *corev1.PersistentVolumeClaim) {
	line := p.lines[kindOfVolume(volume)]
	if line == nil {
		return nil
	}
	line.AscendGreaterOrEqual(&waiter{size: capacityOf(volume)}, func(w *waiter) bool {
		if fits(w.claim, w.selector, volume) {
			first = w.claim
		}
		return first == nil
	})
	return first
}
