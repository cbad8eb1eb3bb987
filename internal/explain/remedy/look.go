package remedy

import (
	"cmp"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
)

// Inspect is the fix for what no command can mend. Its command shows the object and its events.
func Inspect(w *world.World, object metav1.Object, description string) report.Fix {
	return report.Fix{Description: description, Command: Kubectl(w, "describe", object)}
}

// CheckController is the fix for an object that the volume controller has not acted on.
func CheckController(w *world.World, object metav1.Object) report.Fix {
	return Inspect(w, object, "if this lasts, check that kube-controller-manager or stowage controller is running")
}

// InspectNode is Inspect for a node that may be out of view.
func InspectNode(w *world.World, node, description string) report.Fix {
	return Inspect(w, cmp.Or(w.Nodes[node], &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node}}), description)
}

// StartDriver is the fix for a node that lacks a driver.
func StartDriver(w *world.World, driver, node string) report.Fix {
	return InspectNode(w, node, fmt.Sprintf("run the node plugin of %s on %s; "+
		"if its pod is not among the node's, check its DaemonSet's tolerations and node selector", driver, node))
}

// Repair returns the fixes for a filesystem that its driver cannot mend.
func Repair() []report.Fix {
	return []report.Fix{{
		Description: "stop the pods, take a snapshot or a copy of the disk, and run e2fsck or xfs_repair on it while it is unmounted",
		Warning:     "A repair can drop damaged files. Never format the disk.",
	}, {
		Description: "restore a snapshot or a backup to a new claim",
	}}
}
