// Package sieve lets a process on one node watch a kind without holding every other node's objects.
// The API server cannot select claims or volumes by node, so the choice is made as they arrive.
package sieve

import (
	"context"
	"maps"
	"sync"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/ptr"
)

// page bounds what a list holds of the objects that are not kept.
const page = 500

// Object is a pointer to an API type.
type Object interface {
	metav1.Object
	runtime.Object
}

// Sieve stands between one reflector and the API server. To the reflector, an object that is not kept
// does not exist: it is added when it comes to be kept, and deleted when it ceases to be.
type Sieve[T Object] struct {
	keep   func(T) bool
	missed func(types.NamespacedName, error)
	wake   chan struct{}

	mu sync.Mutex
	// kept has the resource version of each object that the reflector holds.
	kept map[types.NamespacedName]string
	// former is what it still holds while everything is being read again.
	former map[types.NamespacedName]string
	wanted map[types.NamespacedName]bool
	// version is how far the API server's events have been followed. The reflector's own is of no use:
	// it misses the events that were dropped, and takes in the version of an object that was fetched.
	version string
}

// New returns a sieve that asks keep about an object whenever it is listed, changed or fetched.
// missed, if set, hears of each Fetch that brings nothing: with nil if no such object is to be kept,
// or with an error, after which the sieve tries again. Both may call any sieve's methods.
func New[T Object](keep func(T) bool, missed func(types.NamespacedName, error)) *Sieve[T] {
	if missed == nil {
		missed = func(types.NamespacedName, error) {}
	}
	return &Sieve[T]{
		keep: keep, missed: missed, wake: make(chan struct{}, 1),
		kept: map[types.NamespacedName]string{}, former: map[types.NamespacedName]string{}, wanted: map[types.NamespacedName]bool{},
	}
}

// Has reports whether an object has been let through.
func (s *Sieve[T]) Has(key types.NamespacedName) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.kept[key] != "" || s.former[key] != ""
}

// Fetch has an object judged again without waiting for it to change. Call it once keep would accept
// what it may have refused. It does not block.
func (s *Sieve[T]) Fetch(key types.NamespacedName) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.wanted[key] = true
	s.signal()
}

// Over returns what the reflector is to read in place of source, which must have no field selector.
func (s *Sieve[T]) Over(source cache.ListerWatcherWithContext) *cache.ListWatch {
	return &cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			return s.list(ctx, source, options)
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			initial := ptr.Deref(options.SendInitialEvents, false)
			if initial {
				s.startAfresh()
			}
			options.ResourceVersion = s.reached()
			events, err := source.WatchWithContext(ctx, options)
			if err != nil {
				return nil, err
			}
			return s.follow(ctx, source, events, initial), nil
		},
	}
}

func (s *Sieve[T]) list(ctx context.Context, source cache.ListerWithContext, options metav1.ListOptions) (runtime.Object, error) {
	if options.Continue == "" {
		s.startAfresh()
	}
	// Older servers ignore the limit of a list that names a version.
	options.ResourceVersion, options.ResourceVersionMatch, options.Limit = "", "", page
	list, err := source.ListWithContext(ctx, options)
	if err != nil {
		return nil, err
	}
	var items []runtime.Object
	kept := map[types.NamespacedName]string{}
	if err := meta.EachListItem(list, func(item runtime.Object) error {
		if object := item.(T); s.keep(object) {
			items, kept[KeyOf(object)] = append(items, item), object.GetResourceVersion()
		}
		return nil
	}); err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.Copy(s.kept, kept)
	read := list.(metav1.ListInterface)
	s.version = read.GetResourceVersion()
	if read.GetContinue() == "" {
		clear(s.former)
	}
	return list, meta.SetList(list, items)
}

// KeyOf returns the key by which a sieve knows an object.
func KeyOf(object metav1.Object) types.NamespacedName {
	return types.NamespacedName{Namespace: object.GetNamespace(), Name: object.GetName()}
}

func (s *Sieve[T]) startAfresh() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.version = ""
	maps.Copy(s.former, s.kept)
	clear(s.kept)
}

func (s *Sieve[T]) finishReading() {
	s.mu.Lock()
	defer s.mu.Unlock()
	clear(s.former)
}

func (s *Sieve[T]) reached() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.version
}

func (s *Sieve[T]) reach(version string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.version = version
}

func (s *Sieve[T]) keptAt(key types.NamespacedName) (version string, _ bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	version, has := s.kept[key]
	return version, has
}

// swap records the version at which an object is kept, with "" for not at all.
func (s *Sieve[T]) swap(key types.NamespacedName, version string) (before string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	before, s.kept[key] = s.kept[key], version
	if version == "" {
		delete(s.kept, key)
	}
	return before
}

// nextWanted takes one key that is wanted and not kept.
func (s *Sieve[T]) nextWanted() (_ types.NamespacedName, found bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for key := range s.wanted {
		delete(s.wanted, key)
		if _, has := s.kept[key]; !has {
			s.signal()
			return key, true
		}
	}
	return types.NamespacedName{}, false
}

func (s *Sieve[T]) signal() {
	select {
	case s.wake <- struct{}{}:
	default:
	}
}
