package provisioner

import (
	"errors"

	"k8s.io/apimachinery/pkg/util/sets"
)

var (
	errJournalFull = errors.New("too many earlier calls are still waiting for the driver's answer")
	errOrdered     = errors.New("an earlier order for this claim is still open")
)

// batch is the changes that share one write.
type batch struct {
	adds map[string]string
	// replaces are the adds that may take the place of a stored order.
	replaces sets.Set[string]
	done     chan struct{}
	err      error
	refused  map[string]error
}

func newBatch() *batch {
	return &batch{adds: map[string]string{}, replaces: sets.New[string](), done: make(chan struct{})}
}

// apply returns the stored orders less the drops and with the batch's adds, and notes
// which of those it had to refuse. No add ever pushes out another claim's order.
func (b *batch) apply(stored map[string]string, drops sets.Set[string], room int) map[string]string {
	orders, size := map[string]string{}, 0
	for key, order := range stored {
		if !drops.Has(key) {
			orders[key], size = order, size+len(key)+len(order)
		}
	}
	b.refused = map[string]error{}
	for key, order := range b.adds {
		old, open := orders[key]
		grown := size + len(order) - len(old)
		if !open {
			grown += len(key)
		}
		switch {
		case open && !b.replaces.Has(key):
			b.refused[key] = errOrdered
		case grown > room:
			b.refused[key] = errJournalFull
		default:
			orders[key], size = order, grown
		}
	}
	return orders
}
