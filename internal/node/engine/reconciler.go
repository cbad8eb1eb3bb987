package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/stowage/stowage/internal/controller/kit/contain"
	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// ErrNotStaged, in the error of a Host's Publish, makes the next try begin with Stage.
var ErrNotStaged = errors.New("it will be staged again")

// action is a step that was chosen under the lock, with what it needs to run outside it.
type action struct {
	step  podvolumes.Step
	slot  *slot
	want  *podvolumes.Want
	mount podvolumes.Mount
}

// SyncVolume takes every step that the mounts of one volume can take now. One that fails does not keep
// the others from theirs. After an error it must be called again.
func (e *Engine) SyncVolume(ctx context.Context, id podvolumes.VolumeID) error {
	var failures []error
	for _, s := range e.slotsOf(id) {
		for ctx.Err() == nil {
			a := e.choose(id, s)
			if a.step == podvolumes.Rest {
				break
			}
			start := time.Now()
			err := contain.Panic(func() error { return e.perform(ctx, a) })
			e.metrics.observe(a.step, start, err)
			e.note(ctx, id, a, err)
			if err != nil {
				failures = append(failures, err)
				break
			}
		}
	}
	return errors.Join(failures...)
}

// slotsOf lists arrivals before departures, so that a volume that changes hands stays staged.
func (e *Engine) slotsOf(id podvolumes.VolumeID) []*slot {
	e.mu.Lock()
	defer e.mu.Unlock()
	v := e.volumes[id]
	if v == nil {
		return nil
	}
	return slices.SortedFunc(maps.Keys(v.slots), func(a, b *slot) int {
		switch {
		case a.used && !b.used:
			return -1
		case b.used && !a.used:
			return 1
		}
		return cmp.Or(cmp.Compare(a.pod.uid, b.pod.uid), cmp.Compare(a.name, b.name))
	})
}

func (e *Engine) choose(id podvolumes.VolumeID, s *slot) action {
	e.mu.Lock()
	defer e.mu.Unlock()
	v := e.volumes[id]
	if v == nil || !v.slots[s] {
		return action{}
	}
	facts := podvolumes.Facts{
		Volume: id, Want: s.want, Have: s.have, Settled: e.settled(s.pod) && s.pod.seen,
		Staged: v.staged, Listed: v.listed, Connected: e.host.Connected,
	}
	if !s.satisfied() {
		for other := range v.slots {
			if other != s && other.have != nil && other.have.Volume == id {
				facts.Others = append(facts.Others, other.have)
			}
		}
	}
	step, reason := podvolumes.Next(facts)
	a := action{step: step, slot: s, want: s.want}
	switch step {
	case podvolumes.Rest:
		s.failure = ""
	case podvolumes.Warn:
		e.report(s.pod, &s.failure, warning{reason: failedMount, volume: s.name, err: errors.New(reason), observed: true})
		s.activity, s.failed = reason, ""
		return action{}
	case podvolumes.Record:
		// From here on the pod's directory stays, and no other volume can take the place.
		if s.have == nil {
			e.set(s, s.want, &podvolumes.Have{Mount: s.want.Mount, Phase: podvolumes.Reserved})
		}
	case podvolumes.Publish:
		s.have.Phase = podvolumes.Uncertain
	case podvolumes.Unstage:
		v.staged = false
	}
	if step != podvolumes.Rest {
		a.mount = s.have.Mount
		if s.failure == s.activity {
			// What it was warned of has passed.
			s.failure = ""
		}
		reason = fmt.Sprintf("waiting for the %s step to finish", step)
	}
	if s.activity != reason {
		s.activity = reason
		e.notify(s.pod.name)
	}
	return a
}

func (e *Engine) perform(ctx context.Context, a action) error {
	switch a.step {
	case podvolumes.Record:
		if err := e.cluster.Confirm(ctx, a.want); err != nil {
			return err
		}
		return e.host.Record(a.want.Mount)
	case podvolumes.Stage:
		return e.host.Stage(ctx, a.want)
	case podvolumes.Publish:
		return e.publish(ctx, a)
	case podvolumes.Refresh:
		return e.host.Refresh(a.want)
	case podvolumes.Expand:
		return e.host.Expand(ctx, a.want)
	case podvolumes.Unpublish:
		if err := e.host.CheckEnded(a.mount.Pod); err != nil {
			return err
		}
		if !e.beginUnmounting(a) {
			return podvolumes.Waiting("the pod needs the volume again")
		}
		return e.host.Unpublish(ctx, a.mount)
	case podvolumes.Unstage:
		if err := e.host.Unstage(ctx, a.mount); err != nil {
			return err
		}
	}
	return e.host.Forget(a.mount)
}

// publish lets a volume grow before its pod is told that it is there. If it cannot, the pod gets it at
// its old size, and the expand step that follows reports why.
func (e *Engine) publish(ctx context.Context, a action) error {
	if err := e.host.Publish(ctx, a.want); err != nil {
		return err
	}
	if a.want.Grow && e.host.Expand(ctx, a.want) == nil {
		e.mu.Lock()
		defer e.mu.Unlock()
		a.slot.have.Grown = a.want.Capacity
	}
	return nil
}

func (e *Engine) beginUnmounting(a action) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	s := a.slot
	if !s.pod.seen || s.want != nil && s.have.Same(s.want.Mount) {
		return false
	}
	s.have.Phase = podvolumes.Unmounting
	return true
}

// note brings the actual state up to date with a step's outcome.
func (e *Engine) note(ctx context.Context, id podvolumes.VolumeID, a action, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	s, v := a.slot, e.volumes[id]
	if ctx.Err() == nil {
		e.report(s.pod, &s.failure, warning{reason: eventReason(a.step), volume: s.name, err: describe(a.step, err)})
		s.failed = eventReason(a.step)
		if podvolumes.IsWaiting(err) {
			s.failed = ""
		}
	}
	e.notify(s.pod.name)
	if s.have.Phase == podvolumes.Unmounting || s.have.Phase == podvolumes.Unpublished {
		s.pod.named = false
	}
	if err != nil {
		if s.have.Phase == podvolumes.Reserved {
			e.vacate(id, s)
		}
		if errors.Is(err, ErrNotStaged) {
			v.staged = false
		}
		return
	}
	switch a.step {
	case podvolumes.Record:
		e.set(s, s.want, &podvolumes.Have{Mount: a.want.Mount, Phase: podvolumes.Uncertain})
	case podvolumes.Stage:
		v.staged = true
	case podvolumes.Publish:
		s.have.Phase, s.have.Content = podvolumes.Mounted, a.want.Content
		e.wake.Pod(s.pod.uid)
	case podvolumes.Refresh:
		s.have.Content = a.want.Content
	case podvolumes.Expand:
		s.have.Grown = a.want.Capacity
	case podvolumes.Unpublish:
		s.have.Phase, s.pod.named = podvolumes.Unpublished, false
		e.wakeNamesakes(s.pod)
	case podvolumes.Unstage, podvolumes.Forget:
		// A pod may have been waiting for the volume.
		e.wake.Volume(id)
		e.vacate(id, s)
	}
}

// wakeNamesakes wakes the pods that may be waiting for a pod's stable directory.
func (e *Engine) wakeNamesakes(p *pod) {
	for uid, other := range e.pods {
		if other != p && other.name == p.name {
			e.wake.Pod(uid)
		}
	}
}

// vacate empties a slot, and wakes those who can be waiting for that.
func (e *Engine) vacate(id podvolumes.VolumeID, s *slot) {
	if s.want != nil && s.want.Hold {
		// There is nothing left to hold on to.
		e.set(s, nil, nil)
	} else {
		e.set(s, s.want, nil)
	}
	if s.want != nil && s.want.Volume != id {
		e.wake.Volume(s.want.Volume)
	}
	e.wake.Pod(s.pod.uid)
}

func describe(step podvolumes.Step, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", step, err)
}

func eventReason(step podvolumes.Step) string {
	switch step {
	case podvolumes.Expand:
		return failedResize
	case podvolumes.Unpublish, podvolumes.Unstage, podvolumes.Forget:
		return failedUnmount
	}
	return failedMount
}
