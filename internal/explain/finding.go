package explain

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func newFinding(cause Cause, object metav1.Object, at focus, broken Role, format string, args ...any) *Finding {
	at.broken = broken
	return &Finding{Cause: cause, Object: refOf(object), Message: fmt.Sprintf(format, args...), Fixes: []Fix{}, at: at}
}

func (w *world) claimFinding(cause Cause, claim *corev1.PersistentVolumeClaim, broken Role, format string, args ...any) *Finding {
	return newFinding(cause, claim, w.around(claim), broken, format, args...)
}

func (f *Finding) fix(fixes ...Fix) *Finding {
	f.Fixes = append(f.Fixes, fixes...)
	return f
}

// warn puts a warning before those that the fix has.
func (f Fix) warn(warning string) Fix {
	f.Warning = strings.TrimSpace(warning + " " + f.Warning)
	return f
}

// findPods is the fix that looks for the pods of a component that is silent.
func (w *world) findPods(description string, args ...string) Fix {
	return Fix{Description: description, Command: w.command(append([]string{"get", "pods", "-A", "-o", "wide"}, args...)...)}
}

func (w *world) checkController() Fix {
	return w.findPods("if this lasts, check that kube-controller-manager or stowage controller is running",
		"-l", "component=kube-controller-manager")
}
