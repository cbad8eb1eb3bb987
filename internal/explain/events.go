package explain

import (
	"cmp"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// lastEvent returns the newest event of an object that matches, or nil. Events
// of an earlier object of the same name do not count.
func (w *world) lastEvent(object metav1.Object, matches func(*corev1.Event) bool) (last *corev1.Event) {
	for _, event := range w.events[refOf(object)] {
		uid := event.InvolvedObject.UID
		itsOwn := uid == "" || uid == object.GetUID()
		if itsOwn && matches(event) && (last == nil || !when(event).Before(when(last))) {
			last = event
		}
	}
	return last
}

func because(reasons ...string) func(*corev1.Event) bool {
	return func(event *corev1.Event) bool { return slices.Contains(reasons, event.Reason) }
}

func when(event *corev1.Event) time.Time {
	if event.Series != nil {
		return event.Series.LastObservedTime.Time
	}
	return cmp.Or(event.LastTimestamp.Time, event.EventTime.Time, event.CreationTimestamp.Time)
}
