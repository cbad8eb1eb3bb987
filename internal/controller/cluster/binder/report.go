package binder

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/rules/binding"
)

// repeatAfter is well within the hour for which the API server keeps an event.
const repeatAfter = 5 * time.Minute

// note is what the binder remembers, for events and metrics only, about an object
// that is not settled.
type note struct {
	firstSeen time.Time

	said   string
	saidAt time.Time

	operation, plugin string
	operationStart    time.Time
}

func (b *binder) noteFor(key binding.Key) *note {
	if b.notes[key] == nil {
		b.notes[key] = &note{firstSeen: time.Now()}
	}
	return b.notes[key]
}

// noteClaim times a claim from its first sight to its binding.
func (b *binder) noteClaim(claim *corev1.PersistentVolumeClaim) {
	key := binding.KeyOf(claim)
	held := b.state.Claim(key)
	switch n := b.notes[key]; {
	case held == nil && claim.Status.Phase == corev1.ClaimPending:
		b.noteFor(key)
	case held != nil && n != nil && claim.Status.Phase == corev1.ClaimBound && !binding.Older(claim, held):
		if held.Status.Phase == corev1.ClaimPending {
			bindSeconds.Observe(time.Since(n.firstSeen).Seconds())
		}
		b.finishOperation(key)
		delete(b.notes, key)
	}
}

// report says why an object waits.
func (b *binder) report(ctx context.Context, t task) {
	switch t.Cause {
	case binding.WaitsForConsumer:
		var pods corev1.PodList
		if b.client.List(ctx, &pods, client.InNamespace(t.key.Namespace), index.PodsByClaim.Is(t.key.Name)) == nil {
			t.Step = t.WithPods(pods.Items)
		}
	case binding.WaitsForProvisioner:
		b.startOperation(t.key, "provision", t.Claim.Annotations[storagehelpers.AnnStorageProvisioner])
	case binding.WaitsForDeleter:
		b.startOperation(t.key, "delete", binding.Deleter(t.Volume))
	case binding.LostVolume, binding.Misbound, binding.CannotDelete, binding.CannotRecycle, binding.UnknownPolicy:
		// The phase says it, and the event went out with the write of that phase.
		return
	}
	eventType, reason := t.Cause.Event()
	if reason == "" || !b.isNews(t.key, t.Message) {
		return
	}
	if isVolume(t.key) {
		b.events.Event(t.Volume, eventType, reason, t.Message)
	}
	b.events.Event(t.Claim, eventType, reason, t.Message)
}

// reportWrite records the event of a write that made a claim Lost or a volume Failed.
func (b *binder) reportWrite(t task) {
	b.log.Debug("wrote", "object", binding.KeyOf(t.next), "cause", t.Cause)
	if phase := phaseOf(t.next); phase != phaseOf(t.seen) && (phase == string(corev1.ClaimLost) || phase == string(corev1.VolumeFailed)) {
		eventType, reason := t.Cause.Event()
		b.events.Event(t.next, eventType, reason, t.Message)
		b.log.Warn("an object needs an administrator", "object", describe(t.next), "phase", phase, "reason", t.Message)
		if t.Cause == binding.CannotDelete {
			countError(pluginOf(t.Volume), "delete")
		}
	}
}

func (b *binder) isNews(key binding.Key, message string) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.held(key) == nil {
		return false
	}
	n := b.noteFor(key)
	if n.said == message && time.Since(n.saidAt) < repeatAfter {
		return false
	}
	n.said, n.saidAt = message, time.Now()
	return true
}

func phaseOf(object client.Object) string {
	switch object := object.(type) {
	case *corev1.PersistentVolumeClaim:
		return string(object.Status.Phase)
	case *corev1.PersistentVolume:
		return string(object.Status.Phase)
	}
	return ""
}
