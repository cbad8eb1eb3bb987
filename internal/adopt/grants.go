package adopt

import (
	"cmp"
	"slices"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/auth/rbac/validation"

	"github.com/stowage/stowage/internal/manifest"
)

// grants are the roles and bindings of the input. A role that only the cluster has counts as empty.
type grants []grant

// grant has the fields of all four kinds.
type grant struct {
	Kind     string              `json:"kind"`
	Meta     metav1.ObjectMeta   `json:"metadata"`
	Rules    []rbacv1.PolicyRule `json:"rules"`
	RoleRef  rbacv1.RoleRef      `json:"roleRef"`
	Subjects []rbacv1.Subject    `json:"subjects"`
}

func (g *grants) read(object manifest.Object) error {
	if object.GVK.Group != rbacv1.GroupName {
		return nil
	}
	one := grant{Kind: object.GVK.Kind}
	err := object.DecodeKnown(&one)
	*g = append(*g, one)
	return err
}

// namespaceOf returns the one namespace in which bindings name an account, or nothing.
func (g grants) namespaceOf(account string) (found string) {
	for _, binding := range g {
		for _, subject := range binding.Subjects {
			if subject.Kind != rbacv1.ServiceAccountKind || subject.Name != account || subject.Namespace == "" {
				continue
			}
			if found != "" && found != subject.Namespace {
				return ""
			}
			found = subject.Namespace
		}
	}
	return found
}

// allow reports whether an account of the namespace home may do one verb of a right. What names no namespace goes to home.
func (g grants) allow(home, account string, r right, verb string) bool {
	var rules []rbacv1.PolicyRule
	for _, binding := range g {
		scope := cmp.Or(binding.Meta.Namespace, home)
		bound := slices.ContainsFunc(binding.Subjects, func(s rbacv1.Subject) bool {
			return s.Kind == rbacv1.ServiceAccountKind && s.Name == account && cmp.Or(s.Namespace, scope) == home
		})
		if !bound || binding.Kind == "RoleBinding" && scope != r.namespace {
			continue
		}
		for _, role := range g {
			near := role.Kind == "ClusterRole" || cmp.Or(role.Meta.Namespace, home) == scope
			if role.Kind == binding.RoleRef.Kind && role.Meta.Name == binding.RoleRef.Name && near {
				rules = append(rules, role.Rules...)
			}
		}
	}
	covered, _ := validation.Covers(rules, []rbacv1.PolicyRule{r.rule(verb)})
	return covered
}
