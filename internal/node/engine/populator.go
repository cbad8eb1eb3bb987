package engine

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"reflect"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/controller/kit/contain"
	"github.com/stowage/stowage/internal/rules/podvolumes"
)

const (
	failedMount   = "FailedMount"
	failedUnmount = "FailedUnmount"
	failedResize  = "FileSystemResizeFailed"
)

// SyncPod turns a pod into wants, and acts on the pod as a whole once its volumes are all there or
// all gone. After an error it must be called again.
func (e *Engine) SyncPod(ctx context.Context, uid types.UID) error {
	var err error
	panicked := contain.Panic(func() error {
		err = e.syncPod(ctx, uid)
		return nil
	})
	if panicked != nil {
		e.setAside(uid, panicked)
	}
	return cmp.Or(panicked, err)
}

// setAside lets a pod that cannot be looked at keep what it has, without keeping the engine from becoming ready.
func (e *Engine) setAside(uid types.UID, cause error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	p := e.pods[uid]
	if p == nil {
		return
	}
	for _, s := range p.slots {
		if podvolumes.Wanted(p.object) && s.want == nil {
			s.used = true
			e.set(s, s.have.Held(), s.have)
		}
	}
	e.report(p, &p.problem, warning{reason: failedMount, err: cause})
	e.setSeen(p, true)
}

// look returns a pod, or nil, and a copy that can be read without the lock.
func (e *Engine) look(uid types.UID) (p *pod, then pod) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.pods[uid] == nil {
		return nil, pod{}
	}
	return e.pods[uid], *e.pods[uid]
}

func (e *Engine) syncPod(ctx context.Context, uid types.UID) error {
	p, then := e.look(uid)
	if p == nil {
		return nil
	}
	object, name, source := then.object, then.name, then.source
	unprepared := podvolumes.Wanted(object) &&
		(then.prepared == nil || !reflect.DeepEqual(podvolumes.AccessOf(object), podvolumes.AccessOf(then.prepared)))

	var hostErr error
	if unprepared {
		hostErr = e.host.PreparePod(uid, podvolumes.AccessOf(object))
	}
	var progress podvolumes.Progress
	var unnamed bool
	e.cluster.Observe(uid, func(objects podvolumes.Objects) {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.populate(p, podvolumes.Resolver{Pod: object, Static: source == Manifests, Objects: objects}, hostErr == nil)
		progress, unnamed = e.progress(p, object), !p.named
	})

	switch {
	case hostErr != nil:
	case progress == podvolumes.Complete && unnamed:
		hostErr = e.host.NamePod(uid, name.Namespace, name.Name)
	case progress == podvolumes.Released:
		hostErr = e.host.RemovePod(uid, name.Namespace, name.Name)
	}
	e.conclude(p, object, progress, hostErr)
	if hostErr != nil || object == nil || source != API {
		return hostErr
	}
	err := e.cluster.Report(ctx, object, progress)
	if err != nil && !errors.Is(err, context.Canceled) {
		slog.Warn("cannot update the pod", "pod", name.String(), "error", err)
	}
	return err
}

// populate replaces the pod's wants. A pod whose directory is not prepared keeps those it has.
func (e *Engine) populate(p *pod, resolver podvolumes.Resolver, prepared bool) {
	uses := map[string]podvolumes.Use{}
	if podvolumes.Wanted(resolver.Pod) {
		for _, use := range podvolumes.Uses(resolver.Pod) {
			uses[use.Volume.Name] = use
			p.slot(use.Volume.Name)
		}
		if prepared {
			p.prepared = resolver.Pod
		}
	}
	for name, s := range p.slots {
		var want *podvolumes.Want
		var err error
		use, used := uses[name]
		s.used = used
		if used {
			want = s.have.Held()
		}
		if used && prepared {
			err = contain.Panic(func() (err error) {
				want, err = resolver.Resolve(use, s.have)
				return err
			})
		}
		e.report(p, &s.unresolved, warning{reason: failedMount, volume: name, err: err, observed: true})
		changed := !reflect.DeepEqual(want, s.want)
		e.set(s, want, s.have)
		if changed {
			for _, m := range s.mounts() {
				e.wake.Volume(m.Volume)
			}
		}
	}
	// A pod that came back while this ran has been woken again, and is still unseen.
	if resolver.Pod != nil || p.object == nil {
		e.setSeen(p, true)
	}
}

func (e *Engine) progress(p *pod, object *corev1.Pod) podvolumes.Progress {
	switch wanted := podvolumes.Wanted(object); {
	case wanted && p.complete():
		return podvolumes.Complete
	case wanted:
		return podvolumes.Incomplete
	case len(p.slots) == 0 && e.settled(p):
		return podvolumes.Released
	}
	return podvolumes.Unknown
}

// conclude notes how the work on the pod's directory went.
func (e *Engine) conclude(p *pod, object *corev1.Pod, progress podvolumes.Progress, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	defer e.notify(p.name)
	reason := failedMount
	if progress == podvolumes.Released {
		reason, p.prepared, p.named = failedUnmount, nil, false
	}
	e.report(p, &p.problem, warning{reason: reason, err: err})
	switch {
	case err != nil:
	case progress == podvolumes.Complete && !p.named:
		p.named = true
		if !p.arrived.IsZero() {
			e.metrics.podSeconds.Observe(time.Since(p.arrived).Seconds())
			p.arrived = time.Time{}
		}
		slog.Info("mounted the pod's volumes", "pod", p.name.String())
	case progress == podvolumes.Released && object == nil && p.object == nil:
		delete(e.pods, p.uid)
		e.setSeen(p, true)
	}
}
