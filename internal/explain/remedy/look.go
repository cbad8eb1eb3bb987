package remedy

import (
	"fmt"

	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
)

// FindPods is the fix that looks for the pods of a component that is silent.
func FindPods(w *world.World, description string, args ...string) report.Fix {
	return report.Fix{Description: description, Command: Command(w, append([]string{"get", "pods", "-A", "-o", "wide"}, args...)...)}
}

func CheckController(w *world.World) report.Fix {
	return FindPods(w, "if this lasts, check that kube-controller-manager or stowage controller is running",
		"-l", "component=kube-controller-manager")
}

func StartDriver(w *world.World, driver, node string) report.Fix {
	return FindPods(w, fmt.Sprintf("run the node plugin of %s on %s; "+
		"if its pod is not in this list, check its DaemonSet's tolerations and node selector", driver, node),
		"--field-selector", "spec.nodeName="+node)
}
