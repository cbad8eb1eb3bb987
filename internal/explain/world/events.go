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
func (w *World) LastEvent(object metav1.Object, matches func(*corev1.Event) bool) (last *corev1.Event) {
	for _, event := range w.Events[input.RefOf(object)] {
		uid := event.InvolvedObject.UID
		itsOwn := uid == "" || uid == object.GetUID()
		if itsOwn && matches(event) && (last == nil || !when(event).Before(when(last))) {
			last = event
		}
	}
	return last
}

func Because(reasons ...string) func(*corev1.Event) bool {
	return func(event *corev1.Event) bool { return slices.Contains(reasons, event.Reason) }
}

func when(event *corev1.Event) time.Time {
	if event.Series != nil {
		return event.Series.LastObservedTime.Time
	}
	return cmp.Or(event.LastTimestamp.Time, event.EventTime.Time, event.CreationTimestamp.Time)
}
