package engine

import (
	"fmt"
	"log/slog"

	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// Everything in this file runs under the engine's lock.

func (e *Engine) pod(uid types.UID) *pod {
	p := e.pods[uid]
	if p == nil {
		p = &pod{uid: uid, seen: true, slots: map[string]*slot{}}
		e.pods[uid] = p
	}
	return p
}

func (p *pod) slot(name string) *slot {
	s := p.slots[name]
	if s == nil {
		s = &slot{pod: p, name: name}
		p.slots[name] = s
	}
	return s
}

func (e *Engine) setSeen(p *pod, seen bool) {
	switch {
	case seen && !p.seen:
		e.unseen--
		// A teardown may have been waiting to learn whether the pod still needs the volume.
		for _, s := range p.slots {
			if s.have != nil {
				e.wake.Volume(s.have.Volume)
			}
		}
	case !seen && p.seen:
		e.unseen++
	}
	p.seen = seen
	e.checkReady()
}

// settled reports whether a pod that no source has is known to be gone. A manifest that cannot be read
// leaves only the static pods in doubt.
func (e *Engine) settled(p *pod) bool { return e.ready || e.apiReady && !podvolumes.IsStatic(p.uid) }

func (e *Engine) checkReady() {
	if e.ready || e.unseen > 0 || e.unread[API] || e.apiReady && len(e.unread) > 0 {
		return
	}
	e.apiReady, e.ready = true, len(e.unread) == 0
	if e.ready {
		slog.Info("read every source of pods", "pods", len(e.pods))
	}
	for uid := range e.pods {
		e.wake.Pod(uid)
	}
	for id := range e.volumes {
		e.wake.Volume(id)
	}
	for name := range e.watchers {
		e.notify(name)
	}
}

// set changes a slot, and keeps the index of volumes true.
func (e *Engine) set(s *slot, want *podvolumes.Want, have *podvolumes.Have) {
	before := s.mounts()
	s.want, s.have = want, have
	after := s.mounts()
	for _, m := range after {
		v := e.volumes[m.Volume]
		if v == nil {
			v = &volume{slots: map[*slot]bool{}}
			e.volumes[m.Volume] = v
		}
		v.slots[s] = true
		if m.Attached && v.inUse == "" {
			v.inUse = m.UniqueName()
			e.wake.InUse()
		}
	}
	for _, m := range before {
		v := e.volumes[m.Volume]
		if v == nil || want != nil && want.Volume == m.Volume || have != nil && have.Volume == m.Volume {
			continue
		}
		delete(v.slots, s)
		if len(v.slots) == 0 {
			delete(e.volumes, m.Volume)
			if v.inUse != "" {
				e.wake.InUse()
			}
		}
	}
	if !s.used && have == nil {
		delete(s.pod.slots, s.name)
	}
}

func (s *slot) mounts() []*podvolumes.Mount {
	var mounts []*podvolumes.Mount
	if s.want != nil {
		mounts = append(mounts, &s.want.Mount)
	}
	if s.have != nil {
		mounts = append(mounts, &s.have.Mount)
	}
	return mounts
}

// satisfied reports whether the slot has what it wants, ready for use.
func (s *slot) satisfied() bool {
	return s.want != nil && s.have != nil && s.have.Phase == podvolumes.Mounted && s.have.Same(s.want.Mount)
}

// complete reports whether a pod has every volume that it uses.
func (p *pod) complete() bool {
	for _, s := range p.slots {
		if s.used && !s.satisfied() {
			return false
		}
	}
	return p.seen && podvolumes.Wanted(p.object)
}

// warning is an error of a pod, or of its volume if that is named.
type warning struct {
	reason, volume string
	err            error
	// observed is set if nothing was tried and failed, and the error comes from what the caches hold.
	observed bool
}

// report keeps an error's text in place, and logs it and raises an event when it is news.
func (e *Engine) report(p *pod, place *string, w warning) {
	text := ""
	if w.err != nil {
		text = w.err.Error()
	}
	if text == *place {
		return
	}
	*place = text
	e.notify(p.name)
	if w.err == nil || podvolumes.IsWaiting(w.err) {
		return
	}
	message := text
	if w.volume != "" {
		message = fmt.Sprintf("volume %q: %s", w.volume, text)
	}
	slog.Warn(w.reason, "pod", p.name.String(), "uid", p.uid, "error", message)
	switch {
	case p.object == nil || p.source != API:
	case w.observed:
		e.cluster.WarnIfLasting(p.object, w.reason, message, func() bool {
			e.mu.Lock()
			defer e.mu.Unlock()
			return *place == text && podvolumes.Wanted(p.object)
		})
	default:
		e.cluster.Warn(p.object, w.reason, message)
	}
}

func (e *Engine) notify(name types.NamespacedName) {
	for changed := range e.watchers[name] {
		select {
		case changed <- struct{}{}:
		default:
		}
	}
}
