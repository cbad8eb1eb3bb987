package adopt_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"

	"github.com/stowage/stowage/internal/adopt"
	"github.com/stowage/stowage/internal/manifest"
	"github.com/stowage/stowage/internal/rules/stock"
	"github.com/stowage/stowage/internal/testkit/must"
)

// sample returns a file of testdata, with each old text replaced by the new one after it.
func sample(t *testing.T, name string, changes ...string) string {
	t.Helper()
	text := string(must.Get(os.ReadFile("testdata/" + name + ".yaml"))(t))
	for change := range slices.Chunk(changes, 2) {
		if !strings.Contains(text, change[0]) {
			t.Fatalf("%s has no %q", name, change[0])
		}
		text = strings.ReplaceAll(text, change[0], change[1])
	}
	return text
}

// printed is what a user gets, read back.
type printed struct {
	text    string
	objects []manifest.Object
	notes   string
}

func rewrite(input string, options adopt.Options) (printed, error) {
	objects, err := manifest.Parse("input", strings.NewReader(input))
	if err != nil {
		return printed{}, err
	}
	result, err := adopt.Rewrite(objects, options)
	if err != nil {
		return printed{}, err
	}
	text, err := result.YAML()
	if err != nil {
		return printed{}, err
	}
	objects, err = manifest.Parse("output", bytes.NewReader(text))
	return printed{string(text), objects, strings.Join(result.Notes, "\n")}, err
}

func (p printed) workload(t *testing.T) (spec appsv1.DeploymentSpec, names []string, stowage corev1.Container) {
	t.Helper()
	i := slices.IndexFunc(p.objects, func(o manifest.Object) bool { return o.GVK.Group == appsv1.GroupName })
	var workload appsv1.Deployment
	must.Do(t, p.objects[i].DecodeKnown(&workload))
	for _, c := range workload.Spec.Template.Spec.Containers {
		names, stowage = append(names, c.Name), c
	}
	return workload.Spec, names, stowage
}

// rights lists the rules of the roles that were added.
func (p printed) rights(t *testing.T) (rules []string) {
	t.Helper()
	for _, object := range p.objects {
		if strings.HasSuffix(object.GVK.Kind, "Role") && strings.HasPrefix(object.Name, "stowage:") {
			var role rbacv1.Role
			must.Do(t, object.Decode(&role))
			for _, rule := range role.Rules {
				rules = append(rules, fmt.Sprintf("%s %s%s %s", object.Namespace, rule.Resources, rule.ResourceNames, rule.Verbs))
			}
		}
	}
	return rules
}

func TestEachSidecarsFlagsKeepTheirMeaning(t *testing.T) {
	spec, names, c := must.Get(rewrite(sample(t, "central"), adopt.Options{Image: "stowage:test"}))(t).workload(t)
	want := strings.Fields(`controller --controllers= --csi-address=/csi/csi.sock --csi-sidecars=provisioner,attacher,resizer,snapshotter
		--csi-namespace=$(STOWAGE_NAMESPACE) --csi-journal=configmap/stowage-orders-disks
		--csi-sidecar-leases --leader-elect-resource-namespace=$(STOWAGE_NAMESPACE)
		--leader-elect-lease-duration=15s --leader-elect-renew-deadline=10s --leader-elect-retry-period=5s
		--csi-timeout=provisioner=20m --csi-timeout=attacher=6m --csi-workers=10 --csi-workers=provisioner=100 --csi-workers=resizer=50
		--retry-interval-start=1s --retry-interval-max=5m --extra-create-metadata=provisioner=true --kube-api-qps=300.5
		--volume-name-prefix=$(TEAM) --enable-capacity=true --snapshot-name-prefix=snap --v=3`)
	if !slices.Equal(c.Args, want) {
		t.Errorf("the arguments are\n%q, want\n%q", c.Args, want)
	}
	if !slices.Equal(names, []string{"driver", "stowage"}) || c.Image != "stowage:test" || spec.Strategy.RollingUpdate != nil {
		t.Errorf("the containers are %q, the image is %s and the strategy %v", names, c.Image, spec.Strategy)
	}
	if cpu := c.Resources.Requests.Cpu().String(); cpu != "20m" || len(c.Resources.Limits) > 0 {
		t.Errorf("the resources are %v, want the sum of the requests and no limit, which one sidecar alone had", c.Resources)
	}
	if len(c.Ports) > 0 || c.ReadinessProbe != nil {
		t.Errorf("a port was opened that no sidecar had: %v", c.Ports)
	}
}

func TestTheUserIsRootOnlyWhereTheSidecarsWere(t *testing.T) {
	for context, want := range map[string]string{"{}": `{"runAsUser":0}`, "{runAsUser: 1000}": "{}", "{runAsNonRoot: true}": "{}"} {
		input := sample(t, "central", "      containers:", "      securityContext: "+context+"\n      containers:")
		_, _, c := must.Get(rewrite(input, adopt.Options{}))(t).workload(t)
		if got := string(must.Get(json.Marshal(c.SecurityContext))(t)); got != want {
			t.Errorf("in a pod with %s the container has %s, want %s", context, got, want)
		}
	}
}

func TestProbesMoveToStowagesPathsOnASidecarsPort(t *testing.T) {
	input := sample(t, "central", "--workers=50]", `--http-endpoint=:8090]
          ports: [{name: http, containerPort: 8090}]
          livenessProbe: {httpGet: {path: /healthz/leader-election, port: http}, periodSeconds: 20}`)
	output := must.Get(rewrite(input, adopt.Options{MetricsPort: 9000}))(t)
	_, _, c := output.workload(t)
	live, ready := c.LivenessProbe, c.ReadinessProbe
	if live.HTTPGet.Path != "/healthz" || live.HTTPGet.Port.IntVal != 8090 || live.PeriodSeconds != 20 || ready.HTTPGet.Path != "/readyz" {
		t.Errorf("the probes are %v and %v", live, ready)
	}
	if !slices.Contains(c.Args, "--health-address=:8090") || !slices.Contains(c.Args, "--metrics-address=:9000") || len(c.Ports) != 2 {
		t.Errorf("the arguments are %q and the ports %v", c.Args, c.Ports)
	}
	if rights := output.rights(t); !slices.Contains(rights, " [tokenreviews][] [create]") {
		t.Errorf("callers of /metrics cannot be checked with %q", rights)
	}
}

func TestWithoutALeaseOldAndNewPodsDoNotOverlap(t *testing.T) {
	spec, _, _ := must.Get(rewrite(sample(t, "central", "-leader-election=true", "-leader-election=false"), adopt.Options{}))(t).workload(t)
	if update := spec.Strategy.RollingUpdate; update == nil || update.MaxSurge.String() != "0" {
		t.Errorf("the strategy is %v", spec.Strategy)
	}
}

func TestASidecarStaysWhereStowageCannotStandIn(t *testing.T) {
	follower := sample(t, "central", "image: example.com/disks:v1\n          volumeM", "image: volume-modifier-for-k8s\n          volumeM")
	for _, test := range []struct {
		input       string
		keep        []stock.Sidecar
		stays, runs string
	}{
		{sample(t, "per-node"), nil, "resizer", "provisioner,snapshotter"},
		{sample(t, "central"), []stock.Sidecar{stock.Attacher}, "attach", "provisioner,resizer,snapshotter"},
		{follower, nil, "grow", "provisioner,attacher,snapshotter"},
	} {
		output := must.Get(rewrite(test.input, adopt.Options{Keep: test.keep}))(t)
		_, names, c := output.workload(t)
		if !slices.Equal(names, []string{"driver", test.stays, "stowage"}) || !slices.Contains(c.Args, "--csi-sidecars="+test.runs) ||
			!strings.Contains(output.notes, " stays, ") {
			t.Errorf("%s must stay, and the pod has %q with %q, and the notes\n%s", test.stays, names, c.Args, output.notes)
		}
	}
}

func TestWhatCannotBeCarriedOverIsRefusedByName(t *testing.T) {
	for _, test := range []struct{ old, new, says, drop string }{
		{"Topology=true", "Topology=false", "container make: the feature gate Topology: it can only be true", "Topology"},
		{"Topology=true", "CrossNamespaceVolumeDataSource=true", "in its claim's namespace", "CrossNamespaceVolumeDataSource"},
		{"-v=2", "--prevent-volume-mode-conversion=false", "allow-volume-mode-change", "prevent-volume-mode-conversion"},
		{"-v=2", "--master=https://example.com", "--master: give", "master"},
		{"-v=3", "--turbo, high", "container attach: --turbo: the stock sidecars", "turbo"},
		{"-v=2", "--volume-name-uuid-length=4", "8 to 32 digits", "volume-name-uuid-length"},
		{"- 20m", "- soon", "--timeout: want a duration", "timeout"},
		{"--enable-capacity", "--enable-capacity=$(TEAM)", "--enable-capacity: its value is needed now", "enable-capacity"},
		{"=$(TEAM)", "=$(NOBODY)", "no variable NOBODY", "volume-name-prefix"},
		{"=$(HOME_NAMESPACE)", "=other", "two namespaces", "leader-election-namespace"},
		{"-v=3", "--strict-topology, never", `"never" is not a flag`, ""},
		{"--kube-api-qps=100.5", "--timeout", "--timeout has no value", ""},
		{"/run/plugin/csi.sock", "/run/plugin/other.sock", "different sockets", ""},
		{"mirrored-csi-attacher", "csi-provisioner", "both the provisioner", ""},
		{"args: [-csi-address", "command: [sh, -c]\n          args: [-csi-address", "started through sh", ""},
		{"      containers:", "      initContainers:", "among the initContainers", ""},
		{", namespace: disk-system", "", "give --namespace", ""},
		{"kind: Deployment", "kind: ReplicaSet", "no Deployment, StatefulSet or DaemonSet", ""},
	} {
		input := sample(t, "central", test.old, test.new)
		if _, err := rewrite(input, adopt.Options{}); err == nil || !strings.Contains(err.Error(), test.says) {
			t.Errorf("with %s the error is %v, want %q", test.new, err, test.says)
		}
		if _, err := rewrite(input, adopt.Options{Drop: []string{test.drop}}); (err == nil) != (test.drop != "") {
			t.Errorf("with %s, dropping %q gives %v", test.new, test.drop, err)
		}
	}
}

func TestOnlyTheRightsThatTheAccountLacksArePrinted(t *testing.T) {
	const roles = `
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: most}, rules: [
  {apiGroups: [storage.k8s.io, snapshot.storage.k8s.io], resources: ["*"], verbs: ["*"]},
  {apiGroups: [""], resources: [events, nodes, persistentvolumes, persistentvolumeclaims/status], verbs: ["*"]},
  {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update]},
  {apiGroups: [""], resources: [configmaps], resourceNames: [settings], verbs: [get, update]}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: most}, roleRef: {kind: ClusterRole, name: most},
  subjects: [{kind: ServiceAccount, name: disks, namespace: disk-system}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: near}, rules: [
  {apiGroups: ["", coordination.k8s.io], resources: [leases, pods], verbs: ["*"]}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {name: near}, roleRef: {kind: Role, name: near},
  subjects: [{kind: ServiceAccount, name: disks}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: all}, rules: [
  {apiGroups: ["*"], resources: ["*"], verbs: ["*"]}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: all}, roleRef: {kind: ClusterRole, name: all},
  subjects: [{kind: ServiceAccount, name: other, namespace: disk-system}]}
`
	// The namespace is found in the binding.
	input := sample(t, "central", ", namespace: disk-system", "") + roles
	want := []string{
		" [persistentvolumeclaims][] [patch]", " [pods][] [list watch]", "disk-system [configmaps][stowage-orders-disks] [get update]",
	}
	if got := must.Get(rewrite(input, adopt.Options{}))(t).rights(t); !slices.Equal(got, want) {
		t.Errorf("the rights are %q, want %q", got, want)
	}
}

func TestASecondPassChangesNothing(t *testing.T) {
	for _, name := range []string{"central", "per-node"} {
		once := must.Get(rewrite(sample(t, name), adopt.Options{}))(t)
		if twice := must.Get(rewrite(once.text, adopt.Options{}))(t); twice.text != once.text {
			t.Errorf("%s became\n%s\nand then\n%s", name, once.text, twice.text)
		}
	}
}

func TestOtherObjectsAndUnknownFieldsPassThrough(t *testing.T) {
	base := sample(t, "central", "replicas: 2", "novel: 9007199254740993", "- name: driver", "- name: driver\n          novel: [a]")
	pieces := []string{
		"", " ", "\t", "\n", "\r", "yes", "off", "~", "null", "010", "1e3", "1:30", "2026-01-01", "<<", "=", "#", ": ", "- ", "---", "|",
		`"`, "'", `\`, "\x00", "\x1b", "\u00a0", "\u2028", "é", "😀", "a\nb",
	}
	var others []map[string]any
	var input bytes.Buffer
	for _, first := range pieces {
		for _, second := range pieces {
			text := first + second
			others = append(others, map[string]any{
				"apiVersion": "example.com/v1", "kind": "Thing", "empty": map[string]any{}, "nothing": nil, "share": 0.5,
				"spec": []any{text, map[string]any{"value": text, "k" + text: true}},
			})
			must.Do(t, json.NewEncoder(&input).Encode(others[len(others)-1]))
		}
	}
	output := must.Get(rewrite(input.String()+"---\n"+base, adopt.Options{}))(t)
	for i, other := range others {
		var got map[string]any
		if err := json.Unmarshal(output.objects[i].JSON, &got); err != nil || !reflect.DeepEqual(got, other) {
			t.Errorf("%q became %s (%v)", other["spec"], output.objects[i].JSON, err)
		}
	}
	if !strings.Contains(output.text, "novel: 9007199254740993\n") || !strings.Contains(output.text, "novel:\n        - a\n") {
		t.Error("the workload lost a field")
	}
	if strings.Contains(output.text, "\x1b") {
		t.Error("a control character was printed raw")
	}
}
