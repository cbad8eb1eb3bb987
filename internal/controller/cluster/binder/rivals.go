package binder

import (
	"errors"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/rules/binding"
)

const (
	// handOverGrace covers the last writes of the previous leader.
	handOverGrace = 2 * time.Second
	// lostAnswerGrace covers a write of ours that failed but may yet take effect.
	lostAnswerGrace = time.Minute
	warnEvery       = time.Minute
)

// rivals notices another binder. Only a binder changes the phase of a claim or a
// volume, so a change that we did not write gives it away.
type rivals struct {
	excusedUntil, warnedAt time.Time
}

func (r *rivals) excuse(d time.Duration) {
	if until := time.Now().Add(d); until.After(r.excusedUntil) {
		r.excusedUntil = until
	}
}

// noticeRival looks at a version that the watch brings, before it is stored. While
// a write of ours is in flight, only its answer can tell whose the change was.
func (b *binder) noticeRival(object client.Object) {
	key := binding.KeyOf(object)
	held := b.held(key)
	if held == nil || phaseOf(object) == "" || b.writing[key] {
		return
	}
	if binding.Older(held, object) && phaseOf(held) != phaseOf(object) {
		b.warnOfRival(object)
	}
}

func (b *binder) judgeWrite(t task, err error) {
	switch held := b.held(binding.KeyOf(t.seen)); {
	case apierrors.IsConflict(err):
		writeConflicts.Inc()
		if held != nil && held.GetUID() == t.seen.GetUID() && phaseOf(held) != phaseOf(t.seen) {
			b.warnOfRival(held)
		}
	case err != nil && !errors.Is(err, errStale) && !apierrors.IsNotFound(err):
		b.rivals.excuse(lostAnswerGrace)
	}
}

func (b *binder) warnOfRival(object client.Object) {
	now := time.Now()
	if now.Before(b.rivals.excusedUntil) {
		return
	}
	foreignChanges.Inc()
	if now.Sub(b.rivals.warnedAt) >= warnEvery {
		b.rivals.warnedAt = now
		b.log.Warn("another binder is also at work: turn off persistentvolume-binder-controller in kube-controller-manager, "+
			"and run replicas with --leader-elect",
			"object", describe(object), "phase", phaseOf(object))
	}
}
