package world

import (
	"cmp"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/report"
)

// lastSign returns the latest time in a dump, which stands for when it was taken.
func (w *World) lastSign() (last time.Time) {
	note := func(t time.Time) {
		if t.After(last) {
			last = t
		}
	}
	for _, events := range w.Events {
		for _, event := range events {
			note(When(event))
		}
	}
	for _, node := range w.Nodes {
		for _, condition := range node.Status.Conditions {
			note(condition.LastHeartbeatTime.Time)
		}
	}
	for _, pod := range w.Pods {
		for _, condition := range pod.Status.Conditions {
			note(condition.LastTransitionTime.Time)
		}
	}
	return last
}

// Overdue reports whether more than grace has passed since a time, which may be nil.
func (w *World) Overdue(since *metav1.Time, grace time.Duration) bool {
	return !since.IsZero() && w.AsOf.Sub(since.Time) > grace
}

// NotChecked notes what the report cannot vouch for. The check completes "Not checked: … pvc/data".
func (w *World) NotChecked(object metav1.Object, check, reason string) {
	gap := [2]string{check, reason}
	w.gaps[gap] = append(w.gaps[gap], input.RefOf(object))
}

// Unchecked returns what NotChecked has noted, in order.
func (w *World) Unchecked() (all []report.Unchecked) {
	for gap, objects := range w.gaps {
		slices.SortFunc(objects, input.Ref.Compare)
		all = append(all, report.Unchecked{Check: gap[0], Reason: gap[1], Objects: slices.Compact(objects)})
	}
	slices.SortFunc(all, func(a, b report.Unchecked) int {
		return cmp.Or(cmp.Compare(a.Check, b.Check), cmp.Compare(a.Reason, b.Reason))
	})
	return all
}
