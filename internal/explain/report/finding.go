package report

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/explain/input"
)

// Focus is the objects along one chain. Any of them can be absent.
type Focus struct {
	Pod       *corev1.Pod
	ClaimName string
	Claim     *corev1.PersistentVolumeClaim
	Volume    *corev1.PersistentVolume
	Broken    Role
	// Node is set where that is not the pod's.
	Node string
	// Extra is a link that chains usually lack, and is then the broken one.
	Extra *Link
}

// New returns a finding with no fixes yet.
func New(cause Cause, object metav1.Object, at Focus, broken Role, format string, args ...any) *Finding {
	at.Broken = broken
	return &Finding{Cause: cause, Object: input.RefOf(object), Message: fmt.Sprintf(format, args...), Fixes: []Fix{}, At: at}
}

// Fix adds alternatives.
func (f *Finding) Fix(fixes ...Fix) *Finding {
	f.Fixes = append(f.Fixes, fixes...)
	return f
}

// Warn puts a warning before those that the fix has.
func (f Fix) Warn(warning string) Fix {
	f.Warning = strings.TrimSpace(warning + " " + f.Warning)
	return f
}
