// Package explain says why a claim, volume, pod or snapshot is stuck, and what
// to do about it.
//
// Cluster and Files each take in a set of objects, once. All that follows is a
// pure function of that set. Wherever the controller or the node agent has a
// rule, the reason comes from that rule; this package adds the evidence that
// only an onlooker needs (events, near misses, the scheduler's view) and the fixes.
package explain

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/rules/protection"
)

// Query says what to explain.
type Query struct {
	Namespace     string
	AllNamespaces bool
	// Target, if set, narrows the report to one object. Its namespace is Namespace.
	Target Ref
	// KubectlFlags go into each suggested command, to aim it at the cluster that was read.
	KubectlFlags []string
}

func (q Query) covers(namespace string) bool { return q.AllNamespaces || namespace == q.Namespace }

func (w *world) explain() (*Report, error) {
	w.index()
	report := &Report{Findings: []*Finding{}, Unseen: []Unseen{}, targeted: w.query.Target != Ref{}}
	if report.targeted {
		if err := w.explainTarget(report); err != nil {
			return nil, err
		}
	} else {
		w.explainAll(report)
	}
	for _, finding := range report.Findings {
		if finding.Chain == nil {
			finding.Chain = w.chain(finding.at)
		}
	}
	slices.SortStableFunc(report.Findings, func(a, b *Finding) int {
		return cmp.Or(cmp.Compare(a.Cause, b.Cause), a.Object.compare(b.Object))
	})
	for _, kind := range kinds {
		if reason, hidden := w.unseen[kind.name]; hidden && (!w.offline || w.missed[kind.name]) {
			report.Unseen = append(report.Unseen, Unseen{Resource: kind.resource, Reason: reason})
		}
	}
	return report, nil
}

func (w *world) explainAll(report *Report) {
	if !w.query.AllNamespaces {
		report.namespace = w.query.Namespace
	}
	for _, claim := range w.claims {
		if w.query.covers(claim.Namespace) {
			report.Checked.Claims++
			report.add(w.forClaim(claim))
		}
	}
	for _, volume := range w.volumes {
		if ref := volume.Spec.ClaimRef; w.query.AllNamespaces || ref != nil && w.query.covers(ref.Namespace) {
			report.Checked.Volumes++
			report.add(w.forVolume(volume))
		}
	}
	for _, pod := range w.pods {
		if w.query.covers(pod.Namespace) {
			report.Checked.Pods++
			report.add(w.forPod(pod)...)
		}
	}
	for _, snapshot := range w.snapshots {
		if w.query.covers(snapshot.Namespace) {
			report.add(w.forSnapshot(snapshot))
		}
	}
	for _, schedule := range w.schedules {
		if w.query.covers(schedule.Namespace) {
			report.add(w.forSchedule(schedule))
		}
	}
	for _, set := range w.sets {
		if w.query.covers(set.Namespace) {
			report.add(w.forStatefulSet(set))
		}
	}
}

func (w *world) explainTarget(report *Report) error {
	target := w.query.Target
	name := key{Namespace: w.query.Namespace, Name: target.Name}
	var views []focus
	switch {
	case target.Kind == kindPod && w.pods[name] != nil:
		pod := w.pods[name]
		report.add(w.forPod(pod)...)
		for _, claimName := range slices.Compact(slices.Sorted(slices.Values(protection.ClaimsOf(pod)))) {
			at := w.around(w.claim(pod.Namespace, claimName))
			at.pod, at.claimName = pod, claimName
			views = append(views, at)
		}
		if len(views) == 0 {
			views = []focus{{pod: pod}}
		}
	case target.Kind == kindClaim && w.claims[name] != nil:
		views = []focus{w.around(w.claims[name])}
		for _, pod := range w.users[name] {
			ofAnother := func(f *Finding) bool { return f.at.claimName != name.Name && f.at.claimName != "" }
			report.add(slices.DeleteFunc(w.forPod(pod), ofAnother)...)
		}
	case target.Kind == kindVolume && w.volumes[target.Name] != nil:
		views = []focus{w.aroundVolume(w.volumes[target.Name])}
	case target.Kind == kindSnapshot && w.snapshots[name] != nil:
		report.add(w.forSnapshot(w.snapshots[name]))
	case target.Kind == kindStatefulSet && w.sets[name] != nil:
		report.add(w.forStatefulSet(w.sets[name]))
		views = w.ofStatefulSet(w.sets[name], report)
	default:
		return w.notFound(target)
	}

	for _, at := range views {
		found := []*Finding{w.forClaim(at.claim), w.forVolume(at.volume)}
		for _, finding := range found {
			if finding != nil && target.Kind == kindPod {
				finding.at.pod = at.pod
			}
		}
		report.add(found...)
		if !slices.ContainsFunc(report.Findings, func(f *Finding) bool { return f.at.claimName == at.claimName }) {
			report.Healthy = append(report.Healthy, w.chain(at))
		}
	}
	return nil
}

func (w *world) notFound(target Ref) error {
	if reason, hidden := w.unseen[target.Kind]; hidden {
		return fmt.Errorf("find %s: %s", target, reason)
	}
	if target.Kind == kindVolume {
		return fmt.Errorf("%s does not exist%s", target, didYouMean(target.Name, slices.Collect(maps.Keys(w.volumes))))
	}
	names := map[string][]string{
		kindPod: namesIn(w.pods, w.query.Namespace), kindClaim: namesIn(w.claims, w.query.Namespace),
		kindSnapshot: namesIn(w.snapshots, w.query.Namespace), kindStatefulSet: namesIn(w.sets, w.query.Namespace),
	}
	return fmt.Errorf("%s does not exist in namespace %s%s", target, w.query.Namespace, didYouMean(target.Name, names[target.Kind]))
}

func namesIn[T metav1.Object](objects map[key]T, namespace string) (names []string) {
	for name := range objects {
		if name.Namespace == namespace {
			names = append(names, name.Name)
		}
	}
	return names
}
