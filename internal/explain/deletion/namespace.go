package deletion

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
)

// Namespace explains one that is being deleted, given the findings of the objects in it.
func Namespace(w *world.World, namespace *corev1.Namespace, inside []*report.Finding) *report.Finding {
	if namespace.DeletionTimestamp == nil {
		return nil
	}
	held := pick.All(inside, func(f *report.Finding) bool {
		return f.Object.Namespace == namespace.Name &&
			slices.Contains([]report.Cause{report.Terminating, report.UnmountHeld, report.NodeDown, report.Moving}, f.Cause)
	})
	var said []string
	for _, condition := range namespace.Status.Conditions {
		if condition.Status == corev1.ConditionTrue {
			said = append(said, strings.TrimSuffix(condition.Message, "."))
		}
	}
	if len(held) == 0 && w.Query.Target.Kind != input.KindNamespace && !ofStorage.MatchString(strings.Join(said, " ")) {
		w.NotChecked(namespace, "the deletion of", "no claim, snapshot or pod with volumes holds it")
		return nil
	}
	at := report.Focus{}
	slices.SortFunc(held, func(a, b *report.Finding) int { return a.Object.Compare(b.Object) })
	var names []string
	for _, finding := range held {
		names = append(names, finding.Object.String())
	}
	// The longest chain has the others in it, or reaches deepest.
	var root *report.Finding
	if len(held) > 0 {
		root = slices.MaxFunc(held, func(a, b *report.Finding) int {
			return cmp.Compare(strings.Count(a.Message, "In turn"), strings.Count(b.Message, "In turn"))
		})
		at = root.At
	}
	at.Extra = &report.Link{Role: report.RoleNamespace, Name: namespace.Name, State: "Terminating"}
	finding := report.New(report.Terminating, namespace, at, report.RoleNamespace, "the namespace is being deleted")
	if root != nil {
		finding.Message += ", and waits for " + prose.Join(names) + ". " + inTurn(root)
		return finding.Fix(root.Fixes...)
	}
	finding.Message += ", and no claim, snapshot or pod with volumes in view holds it"
	if len(said) > 0 {
		finding.Message += ". Its controller says: " + strings.Join(said, "; ")
	}
	return finding.Fix(remedy.Inspect(w, namespace, "clear what its conditions name, and the namespace controller lets it go").
		Warn("Do not remove the namespace's own finalizer: what is left in it would stay in the cluster, out of sight."))
}

var ofStorage = regexp.MustCompile(`(?i)volume|storage|stowage`)
