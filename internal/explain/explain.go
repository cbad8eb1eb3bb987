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
	"fmt"
	"maps"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	"k8s.io/client-go/rest"

	"github.com/stowage/stowage/internal/explain/deletion"
	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/explain/quota"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/snapshots"
	"github.com/stowage/stowage/internal/explain/startup"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/manifest"
	"github.com/stowage/stowage/internal/rules/protection"
)

// Query says what to explain.
type Query = input.Query

// ParseTarget reads KIND/NAME.
func ParseTarget(text string) (input.Ref, error) { return input.ParseTarget(text) }

// Cluster explains the objects of a cluster.
func Cluster(ctx context.Context, config *rest.Config, query input.Query) (*report.Report, error) {
	in, err := input.FromCluster(ctx, config, query)
	if err != nil {
		return nil, err
	}
	return explain(world.New(in))
}

// Files explains a dump of a cluster, manifests that are yet to be applied, or a mix.
func Files(documents []manifest.Object, query input.Query) (*report.Report, error) {
	in, err := input.FromFiles(documents, query)
	if err != nil {
		return nil, err
	}
	return explain(world.New(in))
}

func explain(w *world.World) (*report.Report, error) {
	result := &report.Report{Findings: []*report.Finding{}, Unseen: []report.Unseen{}, Targeted: w.Query.Target != input.Ref{}}
	if result.Targeted {
		if err := explainTarget(w, result); err != nil {
			return nil, err
		}
	} else {
		explainAll(w, result)
	}
	for _, finding := range result.Findings {
		if finding.Chain == nil {
			finding.Chain = chainOf(w, finding.At)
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
	return result, nil
}

func explainAll(w *world.World, result *report.Report) {
	if !w.Query.AllNamespaces {
		result.Namespace = w.Query.Namespace
	}
	for _, claim := range w.Claims {
		if w.Query.Covers(claim.Namespace) {
			result.Checked.Claims++
			result.Add(forClaim(w, claim))
		}
	}
	for _, volume := range w.Volumes {
		if ref := volume.Spec.ClaimRef; w.Query.AllNamespaces || ref != nil && w.Query.Covers(ref.Namespace) {
			result.Checked.Volumes++
			result.Add(deletion.Volume(w, volume))
		}
	}
	for _, pod := range w.Pods {
		if w.Query.Covers(pod.Namespace) {
			result.Checked.Pods++
			result.Add(startup.Pod(w, pod)...)
		}
	}
	for _, snapshot := range w.Snapshots {
		if w.Query.Covers(snapshot.Namespace) {
			result.Add(snapshots.Snapshot(w, snapshot))
		}
	}
	for _, schedule := range w.Schedules {
		if w.Query.Covers(schedule.Namespace) {
			result.Add(snapshots.Schedule(w, schedule))
		}
	}
	for _, set := range w.Sets {
		if w.Query.Covers(set.Namespace) {
			result.Add(quota.StatefulSet(w, set))
		}
	}
}

func explainTarget(w *world.World, result *report.Report) error {
	target := w.Query.Target
	name := input.Key{Namespace: w.Query.Namespace, Name: target.Name}
	var views []report.Focus
	switch {
	case target.Kind == input.KindPod && w.Pods[name] != nil:
		pod := w.Pods[name]
		result.Add(startup.Pod(w, pod)...)
		for _, claimName := range slices.Compact(slices.Sorted(slices.Values(protection.ClaimsOf(pod)))) {
			at := w.Around(w.Claim(pod.Namespace, claimName))
			at.Pod, at.ClaimName = pod, claimName
			views = append(views, at)
		}
		if len(views) == 0 {
			views = []report.Focus{{Pod: pod}}
		}
	case target.Kind == input.KindClaim && w.Claims[name] != nil:
		views = []report.Focus{w.Around(w.Claims[name])}
		for _, pod := range w.Users[name] {
			ofAnother := func(f *report.Finding) bool { return f.At.ClaimName != name.Name && f.At.ClaimName != "" }
			result.Add(slices.DeleteFunc(startup.Pod(w, pod), ofAnother)...)
		}
	case target.Kind == input.KindVolume && w.Volumes[target.Name] != nil:
		views = []report.Focus{w.AroundVolume(w.Volumes[target.Name])}
	case target.Kind == input.KindSnapshot && w.Snapshots[name] != nil:
		result.Add(snapshots.Snapshot(w, w.Snapshots[name]))
	case target.Kind == input.KindStatefulSet && w.Sets[name] != nil:
		result.Add(quota.StatefulSet(w, w.Sets[name]))
		views = ofStatefulSet(w, w.Sets[name], result)
	default:
		return notFound(w, target)
	}

	for _, at := range views {
		found := []*report.Finding{forClaim(w, at.Claim), deletion.Volume(w, at.Volume)}
		for _, finding := range found {
			if finding != nil && target.Kind == input.KindPod {
				finding.At.Pod = at.Pod
			}
		}
		result.Add(found...)
		if !slices.ContainsFunc(result.Findings, func(f *report.Finding) bool { return f.At.ClaimName == at.ClaimName }) {
			result.Healthy = append(result.Healthy, chainOf(w, at))
		}
	}
	return nil
}

func notFound(w *world.World, target input.Ref) error {
	if reason, hidden := w.Unseen[target.Kind]; hidden {
		return fmt.Errorf("find %s: %s", target, reason)
	}
	if target.Kind == input.KindVolume {
		return fmt.Errorf("%s does not exist%s", target, prose.DidYouMean(target.Name, slices.Collect(maps.Keys(w.Volumes))))
	}
	names := map[string][]string{
		input.KindPod: pick.NamesIn(w.Pods, w.Query.Namespace), input.KindClaim: pick.NamesIn(w.Claims, w.Query.Namespace),
		input.KindSnapshot: pick.NamesIn(w.Snapshots, w.Query.Namespace), input.KindStatefulSet: pick.NamesIn(w.Sets, w.Query.Namespace),
	}
	return fmt.Errorf("%s does not exist in namespace %s%s", target, w.Query.Namespace, prose.DidYouMean(target.Name, names[target.Kind]))
}

// ofStatefulSet adds the findings of a StatefulSet's pods to a report, and returns the chains through its claims.
func ofStatefulSet(w *world.World, set *appsv1.StatefulSet, result *report.Report) (views []report.Focus) {
	for name := range input.ReplicasOf(set) {
		if pod := w.Pods[input.Key{Namespace: set.Namespace, Name: name}]; pod != nil {
			result.Add(startup.Pod(w, pod)...)
		}
		for _, template := range set.Spec.VolumeClaimTemplates {
			if claim := w.Claim(set.Namespace, template.Name+"-"+name); claim != nil {
				views = append(views, w.Around(claim))
			}
		}
	}
	return views
}
