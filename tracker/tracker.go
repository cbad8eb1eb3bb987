// Package tracker records an annotation across the pods of an indexed workload,
// such as an Indexed Job or a StatefulSet.
//
// For each index it keeps the value that each pod of that index carried, in the
// order in which the pods appeared. That shows, say, that a Job's failure count
// rose by one with each replacement, even after the failed pods are gone.
package tracker

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
)

// JobIndexAnnotation holds the index of a pod of an Indexed Job.
const JobIndexAnnotation = "batch.kubernetes.io/job-completion-index"

// Pods reads the pods of one namespace. clientset.CoreV1().Pods(namespace) is one.
type Pods interface {
	List(context.Context, metav1.ListOptions) (*corev1.PodList, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

// Options say what to track. Only Annotation is required.
type Options struct {
	// Selector is a label selector, such as "job-name=x". Empty selects every pod.
	Selector string
	// Annotation is the key of the annotation to record.
	Annotation string
	// IndexAnnotation is the annotation that holds a pod's index. It defaults to
	// JobIndexAnnotation.
	IndexAnnotation string
	// IndexLabel, if set, is a label to read the index from instead.
	IndexLabel string

	// OnPod is called for each pod as it is recorded. OnError is called for each
	// *Violation, and each time that the watch fails and is tried again. The calls
	// come one at a time and hold up the watch. They must not call Stop.
	OnPod   func(Pod)
	OnError func(error)
}

// Pod is a pod as it was recorded.
type Pod struct {
	Name  string    `json:"name"`
	UID   types.UID `json:"uid"`
	Index int       `json:"index"`
	Value string    `json:"value"`
}

// Tracker is a running watch and its record. Its methods are safe for concurrent use.
type Tracker struct {
	pods    Pods
	options Options
	cancel  context.CancelFunc
	done    chan struct{}

	// known belongs to the watch. It outlives a pod's deletion, since a pod also
	// seems deleted when it leaves the selector, and may come back.
	known map[types.UID]*knownPod

	mu         sync.Mutex
	values     map[int][]string
	violations []error
	watchErr   error
}

// Start records the pods that exist, oldest first, and returns. It watches for
// more until ctx ends or Stop is called.
func Start(ctx context.Context, pods Pods, options Options) (*Tracker, error) {
	if options.Annotation == "" {
		return nil, errors.New("no annotation to track")
	}
	if options.IndexAnnotation != "" && options.IndexLabel != "" {
		return nil, errors.New("the index comes from an annotation or from a label, not both")
	}
	if options.IndexAnnotation == "" {
		options.IndexAnnotation = JobIndexAnnotation
	}
	if _, err := labels.Parse(options.Selector); err != nil {
		return nil, fmt.Errorf("selector %q: %w", options.Selector, err)
	}
	ctx, cancel := context.WithCancel(ctx)
	t := &Tracker{
		pods: pods, options: options, cancel: cancel, done: make(chan struct{}), known: map[types.UID]*knownPod{},
		values: map[int][]string{},
	}
	events, version, err := t.open(ctx, "")
	if err != nil {
		cancel()
		return nil, err
	}
	go t.run(ctx, events, version)
	return t, nil
}

// Snapshot returns a deep copy of the values so far, by index.
func (t *Tracker) Snapshot() map[int][]string {
	t.mu.Lock()
	defer t.mu.Unlock()
	snapshot := make(map[int][]string, len(t.values))
	for index, values := range t.values {
		snapshot[index] = slices.Clone(values)
	}
	return snapshot
}

// Err joins every *Violation so far and, while the watch is broken, the error
// that broke it. Nil means that the record is sound and is being kept.
func (t *Tracker) Err() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return errors.Join(append(slices.Clone(t.violations), t.watchErr)...)
}

// Stop ends the watch, waits for it, and returns Err. The record no longer
// changes after that. Stop may be called more than once.
func (t *Tracker) Stop() error {
	t.cancel()
	<-t.done
	return t.Err()
}
