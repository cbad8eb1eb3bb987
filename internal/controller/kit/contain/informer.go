package contain

import (
	"fmt"
	"log/slog"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	toolscache "k8s.io/client-go/tools/cache"
)

// NewInformer is for cache.Options. An object over which something panics stays in the cache, as
// far as it was transformed. It is missing only from that one index, or for that one handler until
// it next changes.
func NewInformer(
	source toolscache.ListerWatcher, kind runtime.Object, resync time.Duration, indexers toolscache.Indexers,
) toolscache.SharedIndexInformer {
	return informer{toolscache.NewSharedIndexInformer(source, kind, resync, containIndexers(indexers))}
}

type informer struct{ toolscache.SharedIndexInformer }

type registration = toolscache.ResourceEventHandlerRegistration

func (i informer) AddEventHandler(h toolscache.ResourceEventHandler) (registration, error) {
	return i.SharedIndexInformer.AddEventHandler(handler{h})
}

func (i informer) AddEventHandlerWithResyncPeriod(h toolscache.ResourceEventHandler, period time.Duration) (registration, error) {
	return i.SharedIndexInformer.AddEventHandlerWithResyncPeriod(handler{h}, period)
}

func (i informer) AddEventHandlerWithOptions(h toolscache.ResourceEventHandler, options toolscache.HandlerOptions) (registration, error) {
	return i.SharedIndexInformer.AddEventHandlerWithOptions(handler{h}, options)
}

func (i informer) AddIndexers(indexers toolscache.Indexers) error {
	return i.SharedIndexInformer.AddIndexers(containIndexers(indexers))
}

func (i informer) SetTransform(transform toolscache.TransformFunc) error {
	if transform == nil {
		return i.SharedIndexInformer.SetTransform(nil)
	}
	return i.SharedIndexInformer.SetTransform(func(object any) (result any, err error) {
		result = object
		over(object, "the cache's transform", func() { result, err = transform(object) })
		return result, err
	})
}

func containIndexers(indexers toolscache.Indexers) toolscache.Indexers {
	contained := toolscache.Indexers{}
	for name, index := range indexers {
		step := "the index " + name
		contained[name] = func(object any) (values []string, err error) {
			over(object, step, func() { values, err = index(object) })
			return values, err
		}
	}
	return contained
}

type handler struct {
	next toolscache.ResourceEventHandler
}

func (h handler) OnAdd(object any, atStart bool) {
	over(object, "an event handler", func() { h.next.OnAdd(object, atStart) })
}

func (h handler) OnUpdate(before, after any) {
	over(after, "an event handler", func() { h.next.OnUpdate(before, after) })
}

func (h handler) OnDelete(object any) {
	over(object, "an event handler", func() { h.next.OnDelete(object) })
}

func over(object any, step string, work func()) {
	err := Panic(func() error {
		work()
		return nil
	})
	if err != nil {
		name, _ := toolscache.DeletionHandlingMetaNamespaceKeyFunc(object)
		slog.Error("skipped a step for one object", "step", step, "kind", fmt.Sprintf("%T", object), "object", name, "error", err)
	}
}
