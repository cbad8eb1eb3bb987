package chart

import (
	"fmt"
	"io/fs"
	"path"
	"strings"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/yaml"

	"github.com/stowage/stowage/deploy"
)

// confinedTo names the roles that hold in one namespace only.
var confinedTo = map[string]string{"driver-records": Namespace, "lease": Namespace, "recycler": metav1.NamespaceDefault}

// holderOf returns who gets a role. The sandbox serves no metrics.
func holderOf(role string) (_ rbacv1.Subject, granted bool) {
	switch {
	case strings.HasPrefix(role, "metrics-"):
		return rbacv1.Subject{}, false
	case role == "agent":
		return rbacv1.Subject{APIGroup: rbacv1.GroupName, Kind: rbacv1.GroupKind, Name: "system:nodes"}, true
	case strings.HasPrefix(role, "driver"):
		return rbacv1.Subject{Kind: rbacv1.ServiceAccountKind, Namespace: Namespace, Name: DriverAccount}, true
	default:
		return rbacv1.Subject{Kind: rbacv1.ServiceAccountKind, Namespace: Namespace, Name: ControllerAccount}, true
	}
}

func permissions() ([]runtime.Object, error) {
	files, err := fs.Glob(deploy.Files, filesDir+"permissions/*.yaml")
	if err != nil {
		return nil, err
	}
	objects := []runtime.Object{
		&corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: Namespace, Name: DriverAccount}},
		&corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: Namespace, Name: ControllerAccount}},
	}
	for _, file := range files {
		role := strings.TrimSuffix(path.Base(file), ".yaml")
		holder, granted := holderOf(role)
		if !granted {
			continue
		}
		var rules []rbacv1.PolicyRule
		if err := decode(file, &rules); err != nil {
			return nil, err
		}
		objects = append(objects, grant(metav1.ObjectMeta{Namespace: confinedTo[role], Name: "stowage-" + role}, rules, holder)...)
	}
	return objects, nil
}

func grant(name metav1.ObjectMeta, rules []rbacv1.PolicyRule, holders ...rbacv1.Subject) []runtime.Object {
	ref := rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "Role", Name: name.Name}
	if name.Namespace != "" {
		return []runtime.Object{
			&rbacv1.Role{ObjectMeta: name, Rules: rules},
			&rbacv1.RoleBinding{ObjectMeta: name, RoleRef: ref, Subjects: holders},
		}
	}
	ref.Kind = "ClusterRole"
	return []runtime.Object{
		&rbacv1.ClusterRole{ObjectMeta: name, Rules: rules},
		&rbacv1.ClusterRoleBinding{ObjectMeta: name, RoleRef: ref, Subjects: holders},
	}
}

// decode is strict, so that a field which the chart's templates have learnt is not dropped here in silence.
func decode[T any](file string, into *T) error {
	text, err := deploy.Files.ReadFile(file)
	if err != nil {
		return err
	}
	if err := yaml.UnmarshalStrict(text, into); err != nil {
		return fmt.Errorf("read the chart's %s: %w", file, err)
	}
	return nil
}
