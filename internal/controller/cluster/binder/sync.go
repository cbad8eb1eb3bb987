package binder

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/controller/kit/contain"
	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/controller/kit/write"
	"github.com/stowage/stowage/internal/rules/binding"
)

var errStale = errors.New("the API server disagrees with the cache")

// mostSteps ends a loop with a webhook that undoes our writes.
const mostSteps = 12

// task is a step, with the version of the object on which it was decided.
type task struct {
	binding.Step
	key binding.Key
	// seen and next are the object that the step writes, before and after.
	seen, next client.Object
}

// sync performs steps for one claim or volume until it is settled or has to wait.
func (b *binder) sync(ctx context.Context, key binding.Key) error {
	for range mostSteps {
		t, ok := b.decide(key)
		if !ok {
			return b.stopRecycler(ctx, key)
		}
		switch t.Action {
		case binding.None:
			b.report(ctx, t)
			return b.stopRecycler(ctx, key)
		case binding.DeleteHostPath:
			return b.deleteHostPath(ctx, t)
		case binding.Recycle:
			return b.recycle(ctx, t)
		}
		if err := b.perform(ctx, t); err != nil {
			return err
		}
	}
	return fmt.Errorf("still unsettled after %d writes: something undoes them", mostSteps)
}

// decide returns the next task, or false if there is nothing to do or say. If the
// task writes, its object is ours until perform returns.
func (b *binder) decide(key binding.Key) (task, bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for {
		t := task{key: key}
		switch object := b.held(key).(type) {
		case *corev1.PersistentVolumeClaim:
			b.state.Unpark(key)
			t.Step = b.state.ForClaim(object)
			if t.Park {
				b.state.Park(object)
			}
		case *corev1.PersistentVolume:
			t.Step = b.state.ForVolume(object)
		default:
			return t, false
		}

		switch t.Action {
		case binding.Offer:
			claim := binding.KeyOf(t.Claim)
			b.state.Unpark(claim)
			b.offered[claim] = append(b.offered[claim], key)
			b.wake(claim)
			return t, false
		case binding.SaveClaim, binding.SaveClaimStatus:
			t.next = t.Claim
		case binding.SaveVolume, binding.SaveVolumeStatus:
			t.next = t.Volume
		default:
			return t, true
		}
		if b.claimMayFollow(t) {
			b.volumes.AddAfter(key, b.arrivals.lull())
			return t, false
		}
		if b.begin(&t) {
			return t, true
		}
		b.written.Wait()
	}
}

// begin takes the object that a task writes, unless another worker has it.
func (b *binder) begin(t *task) bool {
	target := binding.KeyOf(t.next)
	if b.writing[target] {
		return false
	}
	t.seen = b.held(target)
	if target != t.key {
		b.state.Hold(target.Name)
	}
	b.writing[target] = true
	return true
}

// perform makes the write of a task, and puts the answer into the state without
// waiting for the watch to bring it.
func (b *binder) perform(ctx context.Context, t task) error {
	err := contain.Panic(func() error { return b.save(ctx, t) })
	b.end(t, err)
	if t.Cause == binding.GetsDefaultClass {
		countDefaultClass(err)
	}
	if err != nil {
		return fmt.Errorf("write %s: %w", describe(t.seen), err)
	}
	b.reportWrite(t)
	return nil
}

// end gives back the object that begin took, whatever else fails: other workers wait for it.
func (b *binder) end(t task, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	target := binding.KeyOf(t.next)
	delete(b.writing, target)
	b.written.Broadcast()

	var wake []binding.Key
	// The answer must not bring back an object whose deletion has been seen since.
	if held := b.held(target); err == nil && held != nil && held.GetUID() == t.next.GetUID() {
		t.next.SetManagedFields(nil)
		wake = b.put(t.next)
	}
	if target != t.key {
		wake = append(wake, b.state.Unhold(target.Name)...)
	}
	b.judgeWrite(t, err)
	b.wake(slices.DeleteFunc(wake, func(key binding.Key) bool { return key == t.key })...)
}

func (b *binder) save(ctx context.Context, t task) error {
	if t.NeedsProof {
		if err := b.prove(ctx, t); err != nil {
			return err
		}
	}
	save := write.Save
	if t.Action == binding.SaveClaimStatus || t.Action == binding.SaveVolumeStatus {
		save = write.SaveStatus
	}
	return save(ctx, b.client, t.seen, t.next)
}

// prove asks the API server whether a claim has really lost its volume, or a volume
// its claim.
func (b *binder) prove(ctx context.Context, t task) error {
	if isVolume(t.key) {
		claim, err := read.ClaimOf(ctx, b.live, t.Volume)
		if err == nil && !binding.IsAbandoned(t.Volume, claim) {
			return errStale
		}
		return err
	}
	volume, err := read.Global[corev1.PersistentVolume](ctx, b.live, t.Claim.Spec.VolumeName)
	if err == nil && !binding.IsLost(t.Claim, volume) {
		return errStale
	}
	return err
}

// saveVolume performs a step that was decided outside the state, on the given
// version of a volume.
func (b *binder) saveVolume(ctx context.Context, seen *corev1.PersistentVolume, step binding.Step) error {
	if step.Action == binding.None {
		return nil
	}
	t := task{Step: step, key: binding.KeyOf(seen), next: step.Volume}
	b.awaitTurn(&t)
	t.seen = seen
	return b.perform(ctx, t)
}

func (b *binder) awaitTurn(t *task) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for !b.begin(t) {
		b.written.Wait()
	}
}
