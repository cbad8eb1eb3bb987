package driven

import (
	"cmp"
	"time"

	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/controller"
)

// Backoff is the first and the longest pause after a failure. A zero field leaves the choice to the reconciler.
type Backoff struct{ First, Longest time.Duration }

// Queue returns the settings of a reconciler that calls a driver, with the usual backoff where none is chosen.
func Queue[Key comparable](workers int, chosen, usual Backoff) controller.TypedOptions[Key] {
	first := cmp.Or(chosen.First, usual.First)
	longest := cmp.Or(chosen.Longest, max(first, usual.Longest))
	return controller.TypedOptions[Key]{
		MaxConcurrentReconciles: workers,
		RateLimiter:             workqueue.NewTypedItemExponentialFailureRateLimiter[Key](first, longest),
	}
}
