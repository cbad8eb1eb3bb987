package world

import (
	"cmp"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/explain/input"
)

// LastEvent returns the newest event of an object that matches, or nil. Events
// of an earlier object of the same name do not count.
func (w *World) LastEvent(object metav1.Object, matches func(*corev1.Event) bool) *corev1.Event {
	return w.LastEventOf(input.RefOf(object), func(event *corev1.Event) bool {
		uid := event.InvolvedObject.UID
		return (uid == "" || uid == object.GetUID()) && matches(event)
	})
}

// LastEventOf is LastEvent for an object that is known only by name.
func (w *World) LastEventOf(object input.Ref, matches func(*corev1.Event) bool) (last *corev1.Event) {
	for _, event := range w.Events[object] {
		if matches(event) && (last == nil || !When(event).Before(When(last))) {
			last = event
		}
	}
	return last
}

// Because matches events by their reason.
func Because(reasons ...string) func(*corev1.Event) bool {
	return func(event *corev1.Event) bool { return slices.Contains(reasons, event.Reason) }
}

// When returns the last time that an event happened.
func When(event *corev1.Event) time.Time {
	if event.Series != nil {
		return event.Series.LastObservedTime.Time
	}
	return cmp.Or(event.LastTimestamp.Time, event.EventTime.Time, event.CreationTimestamp.Time)
}
