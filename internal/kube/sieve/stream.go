package sieve

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
)

const (
	// A fetch holds up the events behind it.
	fetchTimeout = 5 * time.Second
	fetchPause   = time.Second
)

// stream is one watch, as the reflector sees it. Its channel has no buffer, so the sieve knows
// what the reflector has taken, and the next stream resumes exactly there.
type stream[T Object] struct {
	*Sieve[T]
	source cache.ListerWithContext
	out    chan watch.Event
	stop   context.CancelFunc
	ended  chan struct{}
}

func (s *Sieve[T]) follow(ctx context.Context, source cache.ListerWithContext, events watch.Interface, initial bool) watch.Interface {
	ctx, stop := context.WithCancel(ctx)
	w := &stream[T]{s, source, make(chan watch.Event), stop, make(chan struct{})}
	go func() {
		defer close(w.ended)
		defer close(w.out)
		defer events.Stop()
		w.run(ctx, events.ResultChan(), initial)
	}()
	return w
}

func (w *stream[T]) ResultChan() <-chan watch.Event { return w.out }

func (w *stream[T]) Stop() {
	w.stop()
	<-w.ended
}

// run fetches nothing among the initial events, which may yet bring the object.
func (w *stream[T]) run(ctx context.Context, events <-chan watch.Event, initial bool) {
	var pause <-chan time.Time
	for {
		wake := w.wake
		if initial || pause != nil {
			wake = nil
		}
		select {
		case <-ctx.Done():
			return
		case <-pause:
			pause = nil
		case <-wake:
			if key, found := w.nextWanted(); found && !w.fetch(ctx, key) {
				w.Fetch(key)
				pause = time.After(fetchPause)
			}
		case event, open := <-events:
			if !open {
				return
			}
			if event.Type == watch.Error {
				w.send(ctx, event)
				return
			}
			// Once sent, the object is the reflector's to change.
			object := event.Object.(T)
			version := object.GetResourceVersion()
			if event.Type == watch.Bookmark && object.GetAnnotations()[metav1.InitialEventsAnnotationKey] == "true" {
				initial = false
				w.finishReading()
			}
			if !w.pass(ctx, event.Type, object) {
				return
			}
			w.reach(version)
		}
	}
}

// pass tells the reflector what an event means for it, and reports whether the stream goes on.
func (w *stream[T]) pass(ctx context.Context, change watch.EventType, object T) bool {
	if change == watch.Bookmark {
		return w.send(ctx, watch.Event{Type: change, Object: object})
	}
	held, has := w.keptAt(KeyOf(object))
	// A fetch can be ahead of the events.
	if order, err := resourceversion.CompareResourceVersion(object.GetResourceVersion(), held); err == nil && order < 0 {
		return true
	}
	switch keep := change != watch.Deleted && w.keep(object); {
	case keep && has:
		return w.deliver(ctx, watch.Modified, object)
	case keep:
		return w.deliver(ctx, watch.Added, object)
	case has:
		return w.deliver(ctx, watch.Deleted, object)
	}
	return true
}

// fetch reports whether it is done with the key. It lists, since a node may have no right to get, and
// since the API server answers from memory a list that need only be as new as the events are.
func (w *stream[T]) fetch(ctx context.Context, key types.NamespacedName) bool {
	timed, cancel := context.WithTimeout(ctx, fetchTimeout)
	defer cancel()
	named := fields.Set{"metadata.name": key.Name}
	if key.Namespace != "" {
		named["metadata.namespace"] = key.Namespace
	}
	list, err := w.source.ListWithContext(timed, metav1.ListOptions{
		FieldSelector:   fields.SelectorFromSet(named).String(),
		ResourceVersion: w.reached(), ResourceVersionMatch: metav1.ResourceVersionMatchNotOlderThan,
	})
	var items []runtime.Object
	if err == nil {
		items, err = meta.ExtractList(list)
	}
	if len(items) == 1 && w.keep(items[0].(T)) {
		return w.deliver(ctx, watch.Added, items[0].(T))
	}
	if ctx.Err() != nil {
		return false
	}
	w.missed(key, err)
	return err == nil
}

// deliver records an event first, so that Has is never behind the reflector's store.
func (w *stream[T]) deliver(ctx context.Context, change watch.EventType, object T) bool {
	key, version := KeyOf(object), object.GetResourceVersion()
	if change == watch.Deleted {
		version = ""
	}
	before := w.swap(key, version)
	if !w.send(ctx, watch.Event{Type: change, Object: object}) {
		w.swap(key, before)
		return false
	}
	return true
}

func (w *stream[T]) send(ctx context.Context, event watch.Event) bool {
	select {
	case w.out <- event:
		return true
	case <-ctx.Done():
		return false
	}
}
