// Package explain says why a claim, volume, pod or snapshot is stuck, and what to do about it.
//
// Package input reads the objects, once, and world indexes them. All that follows is a pure function of
// that world: a package for each subject finds the causes, remedy writes the fixes, and report draws them.
// Wherever the controller or the node agent has a rule, the reason comes from that rule. The subjects add
// the evidence that only an onlooker needs: events, near misses and the scheduler's view.
package explain

import (
	"cmp"
	"context"
	"slices"

	"k8s.io/client-go/rest"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/placement"
	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/manifest"
	"github.com/stowage/stowage/internal/usage"
)

// Query says what to explain.
type Query = input.Query

// ParseTarget reads KIND/NAME.
func ParseTarget(text string) (input.Ref, error) { return input.ParseTarget(text) }

// Cluster explains the objects of a cluster.
func Cluster(ctx context.Context, config *rest.Config, query input.Query) (*report.Report, error) {
	in, err := input.FromCluster(ctx, config, aim(query))
	if err != nil {
		return nil, err
	}
	w := world.New(in)
	s, err := scopeOf(w)
	if err != nil {
		return nil, err
	}
	if err := askNodes(ctx, config, w, s); err != nil {
		return nil, err
	}
	return explain(w, s), nil
}

// askNodes reads what only the scope can say is needed: the statistics of its nodes, and the pods that fill them.
func askNodes(ctx context.Context, config *rest.Config, w *world.World, s *scope) error {
	reader, err := usage.NewReader(config)
	if err != nil {
		return err
	}
	w.Usage = reader.Read(ctx, s.nodes(w))
	if w.Query.AllNamespaces {
		return nil
	}
	loads, err := input.LoadsOf(ctx, config, placement.Homes(w, s.pods))
	for node, load := range loads {
		w.Loads[node], w.Tallied[node] = load, true
	}
	return err
}

// Files explains a dump of a cluster, manifests that are yet to be applied, or a mix.
func Files(documents []manifest.Object, query input.Query) (*report.Report, error) {
	in, err := input.FromFiles(documents, aim(query))
	if err != nil {
		return nil, err
	}
	w := world.New(in)
	s, err := scopeOf(w)
	if err != nil {
		return nil, err
	}
	return explain(w, s), nil
}

func explain(w *world.World, s *scope) *report.Report {
	result := &report.Report{Findings: []*report.Finding{}, Unseen: []report.Unseen{}}
	result.Targeted = w.Query.Target != input.Ref{} && w.Query.Target.Kind != input.KindNamespace && w.Query.Target.Kind != input.KindNode
	if !result.Targeted {
		result.Checked = report.Counts{Claims: len(s.claims), Volumes: len(s.volumes), Pods: len(s.pods)}
	}
	if !result.Targeted && !w.Query.AllNamespaces {
		result.Namespace = w.Query.Namespace
	}
	find(w, s, result)
	troubled := map[string]bool{}
	for _, finding := range result.Findings {
		finding.Message, finding.Chain = prose.Readable(finding.Message), chainOf(w, finding.At)
		troubled[finding.At.ClaimName] = true
	}
	for _, at := range s.views {
		if !troubled[at.ClaimName] {
			result.Healthy = append(result.Healthy, chainOf(w, at))
		}
	}
	slices.SortStableFunc(result.Findings, func(a, b *report.Finding) int {
		return cmp.Or(cmp.Compare(a.Cause, b.Cause), a.Object.Compare(b.Object))
	})
	for _, kind := range input.Kinds {
		if reason, hidden := w.Unseen[kind.Name]; hidden && w.Missed[kind.Name] {
			result.Unseen = append(result.Unseen, report.Unseen{Resource: kind.Resource, Reason: reason})
		}
	}
	result.Unchecked = w.Unchecked()
	return result
}
