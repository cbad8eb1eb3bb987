package input

import (
	"cmp"
	"fmt"
	"strings"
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

// Covers reports whether a namespace is to be explained.
func (q Query) Covers(namespace string) bool { return q.AllNamespaces || namespace == q.Namespace }

// Ref names an object.
type Ref struct {
	Kind      string `json:"kind"`
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name"`
}

// String returns the form that kubectl takes, without the namespace.
func (r Ref) String() string {
	switch r.Kind {
	case KindClaim:
		return "pvc/" + r.Name
	case KindVolume:
		return "pv/" + r.Name
	}
	return strings.ToLower(r.Kind) + "/" + r.Name
}

// Compare orders by namespace, kind and name.
func (r Ref) Compare(other Ref) int {
	return cmp.Or(cmp.Compare(r.Namespace, other.Namespace), cmp.Compare(r.Kind, other.Kind), cmp.Compare(r.Name, other.Name))
}

// ParseTarget reads KIND/NAME, with the kind spelt in any way that kubectl takes.
func ParseTarget(text string) (Ref, error) {
	kind, name, _ := strings.Cut(text, "/")
	ref := Ref{Name: name}
	kind, _, _ = strings.Cut(strings.ToLower(kind), ".")
	switch kind {
	case "pvc", "pvcs", "claim", "persistentvolumeclaim", "persistentvolumeclaims":
		ref.Kind = KindClaim
	case "pv", "pvs", "volume", "persistentvolume", "persistentvolumes":
		ref.Kind = KindVolume
	case "po", "pod", "pods":
		ref.Kind = KindPod
	case "vs", "snapshot", "volumesnapshot", "volumesnapshots":
		ref.Kind = KindSnapshot
	case "sts", "statefulset", "statefulsets":
		ref.Kind = KindStatefulSet
	case "deploy", "deployment", "deployments":
		ref.Kind = KindDeployment
	case "ds", "daemonset", "daemonsets":
		ref.Kind = KindDaemonSet
	case "job", "jobs":
		ref.Kind = KindJob
	case "ns", "namespace", "namespaces":
		ref.Kind = KindNamespace
	case "no", "node", "nodes":
		ref.Kind = KindNode
	}
	if ref.Kind == "" || name == "" || strings.Contains(name, "/") {
		return Ref{}, fmt.Errorf("%q is not pvc/NAME, pv/NAME, pod/NAME, or the same for a "+
			"deployment, statefulset, daemonset, job, volumesnapshot, namespace or node", text)
	}
	return ref, nil
}
