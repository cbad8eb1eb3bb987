// Package events gives reconcilers their recorder of Kubernetes events.
package events

import (
	"k8s.io/client-go/tools/record"
	"sigs.k8s.io/controller-runtime/pkg/manager"
)

// Recorder returns a recorder whose events come from the named component.
// Recording never blocks: events queue behind the controller's other writes, and
// are dropped once a thousand are waiting.
func Recorder(mgr manager.Manager, component string) record.EventRecorder {
	//nolint:staticcheck // Alerts on volume events read source and count, which only core/v1 events fill.
	return mgr.GetEventRecorderFor(component)
}
