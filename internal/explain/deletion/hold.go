// Package deletion explains what does not go: an object that a finalizer holds, and a volume whose claim is gone.
package deletion

import (
	"fmt"
	"slices"
	"strings"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
)

// grace is how long a deletion may take, with no error, before it counts as held up.
const grace = time.Minute

const (
	volumeController   = "kube-controller-manager or stowage controller"
	snapshotController = "the snapshot controller"
	provisioner        = "the driver's provisioner"
)

// hold is what stands behind one finalizer.
type hold struct {
	// remover should take the finalizer off, once what waitsFor says has happened.
	remover, waitsFor string
	// root is the finding of the object that is waited for, if that is stuck too.
	root  *report.Finding
	fixes []report.Fix
}

// heldBy completes the finding of a deleted object with the hold of each finalizer, and follows each to its root.
func heldBy(finding *report.Finding, finalizers []string, holdOf func(i int) hold) *report.Finding {
	var waits, sentences []string
	for i, finalizer := range finalizers {
		h := holdOf(i)
		waits = append(waits, fmt.Sprintf("%s (finalizer %s)", h.waitsFor, finalizer))
		if len(finalizers) == 1 {
			finalizer = "that finalizer"
		}
		sentences = append(sentences, fmt.Sprintf("It is for %s to remove %s", h.remover, finalizer))
		if h.root != nil {
			sentences = append(sentences, inTurn(h.root))
		}
		finding.Fix(h.fixes...)
	}
	if len(waits) > 0 {
		finding.Message += ", and waits for " + strings.Join(waits, " and for ") + ". " + strings.Join(pick.Distinct(sentences), ". ")
	}
	if len(finding.Fixes) == 0 {
		finding.Fix(report.Fix{Description: "wait a moment: no finalizer holds it"})
	}
	return strippingLast(finding)
}

func inTurn(root *report.Finding) string {
	return fmt.Sprintf("In turn, for %s: %s", root.Object, strings.TrimSuffix(root.Message, "."))
}

func strippingLast(finding *report.Finding) *report.Finding {
	fixes := pick.Distinct(finding.Fixes)
	finding.Fixes = slices.Concat(
		pick.All(fixes, func(fix report.Fix) bool { return !fix.Strips }), pick.All(fixes, func(fix report.Fix) bool { return fix.Strips }))
	return finding
}

// behind is the hold of a finalizer that waits for another object. Only that object's finalizer may be stripped.
func behind(remover, waitsFor string, root *report.Finding, fixes ...report.Fix) hold {
	if root != nil {
		fixes = append(slices.Clone(root.Fixes), fixes...)
	}
	return hold{remover: remover, waitsFor: waitsFor, root: root, fixes: fixes}
}

// foreign is the hold of a finalizer that is not one of storage.
func foreign(w *world.World, object metav1.Object, i int) hold {
	finalizer := object.GetFinalizers()[i]
	h := hold{remover: "the controller that added it", waitsFor: "a controller to clean up"}
	switch domain, _, qualified := strings.Cut(finalizer, "/"); {
	case finalizer == metav1.FinalizerDeleteDependents, finalizer == metav1.FinalizerOrphanDependents:
		h.remover, h.waitsFor = "the garbage collector", "the objects that it owns"
	case finalizer == batchv1.JobTrackingFinalizer:
		h.remover = "the Job controller"
	case qualified:
		h.remover = "the controller of " + domain
	}
	h.fixes = []report.Fix{
		remedy.Inspect(w, object, "check that "+h.remover+" is running, and read its log"),
		strip(w, object, i, "if the controller behind "+finalizer+" is gone for good",
			"Whatever the finalizer was guarding, such as a backup or a disk to delete, is skipped."),
	}
	return h
}

// strip is the fix that removes the i-th finalizer of an object, and no other.
func strip(w *world.World, object metav1.Object, i int, condition, warning string) report.Fix {
	return report.Fix{
		Description: "remove the finalizer, " + condition,
		Command:     remedy.Patch(w, object, without(object, i)...),
		Warning:     warning,
		Strips:      true,
	}
}

func without(object metav1.Object, i int) (ops []remedy.Op) {
	if object.GetUID() != "" {
		ops = append(ops, remedy.Provided(remedy.UIDPath, object.GetUID()))
	}
	path := fmt.Sprintf("/metadata/finalizers/%d", i)
	return append(ops, remedy.Provided(path, object.GetFinalizers()[i]), remedy.Remove(path))
}

// knowsAll reports whether no object of a kind is out of view. A dump is taken at its word, and the report says what it lacks.
func knowsAll(w *world.World, kind string) bool { return w.Sees(kind) || w.Offline }
