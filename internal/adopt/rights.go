package adopt

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/stowage/stowage/internal/rules/stock"
)

const (
	core      = ""
	storage   = "storage.k8s.io"
	snapshots = "snapshot.storage.k8s.io"
	groups    = "groupsnapshot.storage.k8s.io"
)

// right is access to a resource, in one namespace or in all, and to one object or to all.
type right struct{ namespace, group, resource, name string }

func (r right) rule(verbs ...string) rbacv1.PolicyRule {
	return rbacv1.PolicyRule{
		APIGroups: []string{r.group}, Resources: []string{r.resource}, ResourceNames: strings.Fields(r.name), Verbs: verbs,
	}
}

// needs holds the verbs of each right.
type needs map[right][]string

func (n needs) add(r right, verbs string) { n[r] = append(n[r], strings.Fields(verbs)...) }

func (n needs) everywhere(group, resources, verbs string) {
	for resource := range strings.FieldsSeq(resources) {
		n.add(right{group: group, resource: resource}, verbs)
	}
}

func (p *plan) may(r right, verb string) bool {
	return p.in.grants.allow(p.namespace, p.account(), r, verb)
}

// needs leaves out Secrets. Stowage reads just those that the sidecars read, and no driver should get all of them unasked.
// PVs and PVCs need both update and patch, between which package write chooses by the cluster's release.
func (p *plan) needs() needs {
	n := needs{}
	if !slices.Equal(p.kinds(), []stock.Sidecar{stock.Attacher}) {
		n.everywhere(core, "events", "create patch")
	}
	if namespace, _ := p.leaseNamespace(); namespace != "" {
		n.add(right{namespace: namespace, group: "coordination.k8s.io", resource: "leases"}, "get create update")
	}
	if p.in.MetricsPort != 0 {
		n.everywhere("authentication.k8s.io", "tokenreviews", "create")
		n.everywhere("authorization.k8s.io", "subjectaccessreviews", "create")
	}
	if s := p.replaces(stock.Provisioner); s != nil {
		p.provisionerNeeds(n, s)
	}
	if p.replaces(stock.Attacher) != nil {
		n.everywhere(core, "persistentvolumes", "list watch update patch")
		n.everywhere(storage, "csinodes", "list watch")
		n.everywhere(storage, "volumeattachments", "get list watch patch")
		n.everywhere(storage, "volumeattachments/status", "patch")
	}
	if s := p.replaces(stock.Resizer); s != nil {
		p.resizerNeeds(n, s)
	}
	if s := p.replaces(stock.Snapshotter); s != nil {
		p.snapshotterNeeds(n, s)
	}
	return n
}

func (p *plan) provisionerNeeds(n needs, s *sidecar) {
	n.everywhere(core, "persistentvolumes", "get list watch create update patch delete")
	n.everywhere(core, "persistentvolumeclaims", "get list watch update patch")
	n.everywhere(storage, "storageclasses", "list watch")
	n.everywhere(storage, "volumeattributesclasses", "get")
	if p.perNode() {
		n.everywhere(core, "nodes", "get")
		n.add(right{namespace: p.namespace, resource: "configmaps"}, "get create update")
		p.notef("each node names its own journal, so the account may write every ConfigMap of the namespace %s", p.namespace)
	} else {
		n.everywhere(core, "nodes", "list watch")
		n.everywhere(storage, "csinodes", "list watch")
		n.add(right{namespace: p.namespace, resource: "configmaps", name: p.journalName()}, "get update")
	}
	if s.on("enable-capacity") {
		n.add(right{namespace: p.namespace, group: storage, resource: "csistoragecapacities"}, "list watch create patch delete")
	}
	if p.in.runs(stock.Attacher) {
		n.everywhere(storage, "volumeattachments", "list watch")
	}
	if p.in.runs(stock.Snapshotter) || p.may(right{group: snapshots, resource: "volumesnapshots"}, "get") {
		n.everywhere(snapshots, "volumesnapshots", "get list watch patch")
		n.everywhere(snapshots, "volumesnapshotcontents", "get")
	}
}

func (p *plan) resizerNeeds(n needs, s *sidecar) {
	n.everywhere(core, "persistentvolumes", "get list watch update patch")
	n.everywhere(core, "persistentvolumeclaims", "get list watch")
	n.everywhere(core, "persistentvolumeclaims/status", "update patch")
	if !s.off("handle-volume-inuse-error") {
		n.everywhere(core, "pods", "list watch")
		n.everywhere(storage, "volumeattachments", "list watch")
	}
	if p.modifies() {
		n.everywhere(storage, "volumeattributesclasses", "list watch")
	}
}

func (p *plan) snapshotterNeeds(n needs, s *sidecar) {
	n.everywhere(snapshots, "volumesnapshotclasses", "get")
	n.everywhere(snapshots, "volumesnapshotcontents", "get list watch patch")
	n.everywhere(snapshots, "volumesnapshotcontents/status", "patch")
	if p.perNode() {
		n.everywhere(snapshots, "volumesnapshots", "get")
		n.everywhere(core, "persistentvolumes persistentvolumeclaims", "get")
	}
	// Stowage takes group snapshots as soon as it may list them, so that right must bring the others.
	asked := s.on("CSIVolumeGroupSnapshot") || s.on("enable-volume-group-snapshots")
	if asked || p.may(right{group: groups, resource: "volumegroupsnapshotcontents"}, "list") {
		n.everywhere(groups, "volumegroupsnapshotclasses", "get")
		n.everywhere(groups, "volumegroupsnapshotcontents", "get list watch patch")
		n.everywhere(groups, "volumegroupsnapshotcontents/status", "patch")
		if p.perNode() {
			n.everywhere(core, "persistentvolumes", "list watch")
		}
	}
}

// lackingRights returns a role and its binding for the cluster and for each namespace where the input grants too little.
func (p *plan) lackingRights() (objects []runtime.Object) {
	n, lacking := p.needs(), map[string][]rbacv1.PolicyRule{}
	rights := slices.SortedFunc(maps.Keys(n), func(a, b right) int {
		return cmp.Or(cmp.Compare(a.group, b.group), cmp.Compare(a.resource, b.resource))
	})
	var words []string
	for _, r := range rights {
		verbs := slices.Compact(slices.Sorted(slices.Values(n[r])))
		verbs = slices.DeleteFunc(verbs, func(verb string) bool { return p.may(r, verb) })
		if len(verbs) > 0 {
			lacking[r.namespace] = append(lacking[r.namespace], r.rule(verbs...))
			words = append(words, strings.TrimSpace(strings.Join(verbs, ",")+" "+r.resource+" "+r.name))
		}
	}
	if len(words) > 0 {
		p.notef("the account %s is also given: %s", p.account(), strings.Join(words, "; "))
	}

	for _, namespace := range slices.Sorted(maps.Keys(lacking)) {
		// A Role and a ClusterRole have the same fields, and so have their bindings.
		kind, meta := "Role", metav1.ObjectMeta{Namespace: namespace, Name: "stowage:" + p.namespace + ":" + p.Name}
		if namespace == "" {
			kind = "ClusterRole"
		}
		version := rbacv1.SchemeGroupVersion.String()
		objects = append(objects,
			&rbacv1.Role{TypeMeta: metav1.TypeMeta{APIVersion: version, Kind: kind}, ObjectMeta: meta, Rules: lacking[namespace]},
			&rbacv1.RoleBinding{
				TypeMeta: metav1.TypeMeta{APIVersion: version, Kind: kind + "Binding"}, ObjectMeta: meta,
				RoleRef:  rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: kind, Name: meta.Name},
				Subjects: []rbacv1.Subject{{Kind: rbacv1.ServiceAccountKind, Namespace: p.namespace, Name: p.account()}},
			})
	}
	return objects
}
