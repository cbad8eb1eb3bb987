package adopt

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/stowage/stowage/internal/rules/stock"
)

// plan is the sidecars of one workload that are replaced.
type plan struct {
	*workload
	in        *input
	namespace string
	// sidecars are in the order of stock.Sidecars. The first lends the new container what they need not agree on.
	sidecars []*sidecar
}

// plan returns nil if every sidecar stays.
func (in *input) plan(w *workload) (*plan, error) {
	p := &plan{workload: w, in: in, namespace: cmp.Or(w.Namespace, in.Namespace, in.grants.namespaceOf(w.account()))}
	if p.namespace == "" {
		return nil, w.Errorf("it names no namespace, and its rights need one: give --namespace")
	}
	for _, kind := range stock.Sidecars() {
		all := slices.DeleteFunc(slices.Clone(w.found), func(s *sidecar) bool { return s.kind != kind })
		switch {
		case len(all) == 0:
		case slices.Contains(in.Keep, kind):
			w.notef("the %s stays, as asked", kind)
		case len(all) > 1:
			return nil, w.Errorf("%s and %s are both the %s, and one pod is adopted for one driver", all[0].Name, all[1].Name, kind)
		case kind == stock.Resizer && slices.ContainsFunc(w.pod.Containers, followsResizer):
			w.notef("the resizer stays, because volume-modifier-for-k8s works only while the stock one holds its lease")
		default:
			p.sidecars = append(p.sidecars, all[0])
		}
	}

	var problems []error
	for _, s := range p.sidecars {
		for _, problem := range s.read(p.namespace, in.Drop) {
			problems = append(problems, w.Errorf("container %s: %w", s.Name, problem))
		}
	}
	if len(problems) > 0 {
		advice := errors.New("--drop NAME leaves out a flag or a gate, and --keep SIDECAR leaves a sidecar in place")
		return nil, errors.Join(append(problems, advice)...)
	}
	if p.perNode() {
		p.sidecars = slices.DeleteFunc(p.sidecars, func(s *sidecar) bool {
			if !s.on("node-deployment") {
				w.notef("the %s stays, because it serves all nodes and Stowage here serves one", s.kind)
			}
			return !s.on("node-deployment")
		})
	}
	if len(p.sidecars) == 0 {
		return nil, nil
	}
	return p, nil
}

func followsResizer(c corev1.Container) bool {
	return strings.Contains(c.Image, "volume-modifier-for-k8s")
}

func (p *plan) kinds() (kinds []stock.Sidecar) {
	for _, s := range p.sidecars {
		kinds = append(kinds, s.kind)
	}
	return kinds
}

// replaces returns nil for a sidecar that stays or that the pod lacks.
func (p *plan) replaces(kind stock.Sidecar) *sidecar {
	if i := slices.Index(p.kinds(), kind); i >= 0 {
		return p.sidecars[i]
	}
	return nil
}

func (p *plan) some(flag string) bool {
	return slices.ContainsFunc(p.sidecars, func(s *sidecar) bool { return s.on(flag) })
}

func (p *plan) all(flag string) bool {
	return !slices.ContainsFunc(p.sidecars, func(s *sidecar) bool { return !s.on(flag) })
}

func (p *plan) perNode() bool { return p.some("node-deployment") }

func (p *plan) modifies() bool {
	resizer := p.replaces(stock.Resizer)
	return resizer != nil && !resizer.off("VolumeAttributesClass")
}

// leaseNamespace returns where the sidecars elect their leaders, or nothing if none does.
func (p *plan) leaseNamespace() (found string, _ error) {
	for _, s := range p.sidecars {
		if !s.on("leader-election") {
			continue
		}
		own := cmp.Or(s.values["leader-election-namespace"], s.env.known["POD_NAMESPACE"], p.namespace)
		switch {
		case p.perNode():
			return "", fmt.Errorf("container %s: with --leader-election, --node-deployment would serve one node only", s.Name)
		case len(references(own)) > 0:
			return "", fmt.Errorf("container %s: the rights need the namespace of its lease, which %s does not tell", s.Name, own)
		case found != "" && own != found:
			return "", fmt.Errorf("the sidecars have their leases in two namespaces, %s and %s", found, own)
		}
		found = own
	}
	return found, nil
}

// journalName is empty unless one journal serves the whole workload.
func (p *plan) journalName() string {
	if p.replaces(stock.Provisioner) == nil || p.perNode() {
		return ""
	}
	return "stowage-orders-" + p.Name
}

// journal returns the empty journal. As it exists and has a name, the account needs no right to any other ConfigMap.
func (p *plan) journal() []runtime.Object {
	if p.journalName() == "" {
		return nil
	}
	return []runtime.Object{&corev1.ConfigMap{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "ConfigMap"},
		ObjectMeta: metav1.ObjectMeta{Namespace: p.namespace, Name: p.journalName()},
	}}
}
