package explain

import (
	"cmp"
	"fmt"
	"strings"
)

// Ref names an object.
type Ref struct {
	Kind      string `json:"kind"`
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name"`
}

// String returns the form that kubectl takes, without the namespace.
func (r Ref) String() string {
	switch r.Kind {
	case kindClaim:
		return "pvc/" + r.Name
	case kindVolume:
		return "pv/" + r.Name
	}
	return strings.ToLower(r.Kind) + "/" + r.Name
}

func (r Ref) compare(other Ref) int {
	return cmp.Or(cmp.Compare(r.Namespace, other.Namespace), cmp.Compare(r.Kind, other.Kind), cmp.Compare(r.Name, other.Name))
}

// ParseTarget reads KIND/NAME, with the kind spelt in any way that kubectl takes.
func ParseTarget(text string) (Ref, error) {
	kind, name, _ := strings.Cut(text, "/")
	ref := Ref{Name: name}
	kind, _, _ = strings.Cut(strings.ToLower(kind), ".")
	switch kind {
	case "pvc", "pvcs", "claim", "persistentvolumeclaim", "persistentvolumeclaims":
		ref.Kind = kindClaim
	case "pv", "pvs", "volume", "persistentvolume", "persistentvolumes":
		ref.Kind = kindVolume
	case "po", "pod", "pods":
		ref.Kind = kindPod
	case "vs", "snapshot", "volumesnapshot", "volumesnapshots":
		ref.Kind = kindSnapshot
	case "sts", "statefulset", "statefulsets":
		ref.Kind = kindStatefulSet
	}
	if ref.Kind == "" || name == "" || strings.Contains(name, "/") {
		return Ref{}, fmt.Errorf("%q is not pvc/NAME, pv/NAME, pod/NAME, statefulset/NAME or volumesnapshot/NAME", text)
	}
	return ref, nil
}
