package binder

import (
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/rules/binding"
)

const (
	shortestLull, longestLull = 250 * time.Millisecond, 3 * time.Second
	lullPerArrival            = 30 * time.Millisecond
	longestPending            = 30 * time.Second
)

// arrivals follows the present run of new objects.
type arrivals struct {
	last  time.Time
	count int
}

func (a *arrivals) add() {
	if !a.continuing() {
		a.count = 0
	}
	a.last, a.count = time.Now(), a.count+1
}

// lull is the silence that ends a run. It grows with the run, because in a burst
// the watch of claims can fall well behind that of volumes.
func (a *arrivals) lull() time.Duration {
	return min(max(time.Duration(a.count)*lullPerArrival, shortestLull), longestLull)
}

func (a *arrivals) continuing() bool { return time.Since(a.last) < a.lull() }

// claimMayFollow reports whether a write can wait because it will probably not be
// needed. A new volume that is reserved for a claim is usually followed by that
// claim, and nothing acts on its phase Available meanwhile.
func (b *binder) claimMayFollow(t task) bool {
	return t.Cause == binding.Reserved && b.state.Volume(t.key.Name).Status.Phase == corev1.VolumePending &&
		b.arrivals.continuing() && time.Since(t.Volume.CreationTimestamp.Time).Abs() < longestPending
}
