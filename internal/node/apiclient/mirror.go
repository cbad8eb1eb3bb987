package apiclient

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math"
	"reflect"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"github.com/stowage/stowage/internal/kube/sieve"
	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// patience is how long a first read may fail before that is an error. The API server learns a little
// after the node does that a new pod entitles the node to a secret.
const patience = 2 * time.Second

// object is a pointer to an API type.
type object interface {
	comparable
	sieve.Object
}

// mirror holds the objects of one watch. Unlike an informer it has no queue between the watch and
// its callbacks, and nothing polls to learn that it is filled.
type mirror[T object] struct {
	resource string
	// sieve, if set, lets in only the objects that are worth their memory.
	sieve *sieve.Sieve[T]
	// changed is called for each change, with nil for an object that was not or is no longer there.
	changed func(before, after T)
	// loaded is called when the first list has been taken in, and once before that if it keeps failing.
	loaded func(ok bool)

	mu      sync.Mutex
	objects map[types.NamespacedName]T
	failure error
	// sought, if set, makes seek fetch what the sieve kept out. It says why each is still not there, with nil if it does not exist.
	sought map[types.NamespacedName]error
}

// get returns nil for an object that does not exist, or that the sieve has kept out.
func (m *mirror[T]) get(namespace, name string) (T, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.read(types.NamespacedName{Namespace: namespace, Name: name})
}

func (m *mirror[T]) read(key types.NamespacedName) (found T, _ error) {
	switch {
	case m.objects != nil:
		return m.objects[key], nil
	case m.failure != nil:
		return found, m.failure
	}
	return found, m.waiting()
}

func (m *mirror[T]) waiting() error {
	return podvolumes.Waiting("waiting to read " + m.resource + " from the API server")
}

// seek returns nil only for an object that does not exist. The sieve must let that key in from now
// until forget is called.
func (m *mirror[T]) seek(key types.NamespacedName) (T, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	var none T
	found, err := m.read(key)
	if found != none || err != nil || m.sought == nil {
		return found, err
	}
	if _, asked := m.sought[key]; !asked {
		m.sought[key] = m.waiting()
		m.sieve.Fetch(key)
	}
	return none, m.sought[key]
}

// missed records the outcome of a fetch that brought nothing.
func (m *mirror[T]) missed(key types.NamespacedName, err error) {
	if err != nil {
		err = fmt.Errorf("read %s: %w", m.resource, err)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if _, asked := m.sought[key]; asked {
		m.sought[key] = err
	}
}

func (m *mirror[T]) forget(key types.NamespacedName) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.sought, key)
}

// run watches until ctx ends.
func (m *mirror[T]) run(ctx context.Context, client rest.Interface, namespace, fieldSelector string) {
	source := cache.NewFilteredListWatchFromClient(client, m.resource, namespace, func(options *metav1.ListOptions) {
		options.FieldSelector = cmp.Or(fieldSelector, options.FieldSelector)
		// Version 0 may come from a replica that lags, and a pod missing from the list is torn down.
		if options.ResourceVersion == "0" {
			options.ResourceVersion = ""
		}
	})
	if m.sieve != nil {
		source = m.sieve.Over(source)
	}
	started := time.Now()
	observed := &cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			list, err := source.ListWithContext(ctx, options)
			m.fail(err, started)
			return list, err
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			events, err := source.WatchWithContext(ctx, options)
			m.fail(err, started)
			return events, err
		},
	}
	cache.NewReflectorWithOptions(observed, reflect.New(reflect.TypeFor[T]().Elem()).Interface(), m, cache.ReflectorOptions{
		Name:    m.resource,
		Backoff: &wait.Backoff{Duration: 25 * time.Millisecond, Factor: 2, Jitter: 0.5, Steps: math.MaxInt, Cap: 5 * time.Second},
	}).RunWithContext(ctx)
}

func (m *mirror[T]) fail(err error, started time.Time) {
	if err == nil || time.Since(started) < patience {
		return
	}
	m.mu.Lock()
	news := m.objects == nil && m.failure == nil
	if news {
		m.failure = fmt.Errorf("read %s: %w", m.resource, err)
	}
	m.mu.Unlock()
	if news {
		m.loaded(false)
	}
}

// Transformer trims objects while a list is still streaming in.
func (m *mirror[T]) Transformer() cache.TransformFunc {
	return func(item any) (any, error) {
		item.(T).SetManagedFields(nil)
		return item, nil
	}
}

// The rest implements cache.ReflectorStore, which one goroutine calls.

func (m *mirror[T]) Add(item any) error { return m.Update(item) }

func (m *mirror[T]) Update(item any) error {
	after := item.(T)
	after.SetManagedFields(nil)
	m.mu.Lock()
	before := m.objects[sieve.KeyOf(after)]
	m.objects[sieve.KeyOf(after)] = after
	delete(m.sought, sieve.KeyOf(after))
	m.mu.Unlock()
	m.changed(before, after)
	return nil
}

func (m *mirror[T]) Delete(item any) error {
	var none T
	key := sieve.KeyOf(item.(T))
	m.mu.Lock()
	before := m.objects[key]
	delete(m.objects, key)
	m.mu.Unlock()
	if before != none {
		m.changed(before, none)
	}
	return nil
}

func (m *mirror[T]) Replace(items []any, _ string) error {
	var none T
	after := make(map[types.NamespacedName]T, len(items))
	for _, item := range items {
		o := item.(T)
		o.SetManagedFields(nil)
		after[sieve.KeyOf(o)] = o
	}
	m.mu.Lock()
	before := m.objects
	m.objects = after
	maps.DeleteFunc(m.sought, func(key types.NamespacedName, _ error) bool { return after[key] != none })
	m.mu.Unlock()
	for key, o := range before {
		if after[key] == none {
			m.changed(o, none)
		}
	}
	for key, o := range after {
		if old := before[key]; old == none || old.GetResourceVersion() != o.GetResourceVersion() {
			m.changed(old, o)
		}
	}
	if before == nil {
		m.loaded(true)
	}
	return nil
}

func (m *mirror[T]) Resync() error { return nil }
