//go:build linux

package chart

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testhost"
)

const namespace = "stowage-system"

// The names are too long for a label, and alike in all that fits one. The second is as long as a name can be.
// The sandbox's tests run the same policies on short names.
var nodes = []string{strings.Repeat("node.", 12) + "is-a", strings.Repeat("node.", 50) + "0-b"}

// site is a cluster on which the chart is installed. Stowage's own agent mounts
// the volumes of each node.
type site struct {
	*testcluster.Cluster
	// owner is the test that processes last for.
	owner    *testing.T
	dir      string
	auditLog string
	audited  int
	drivers  map[string]*pod
	replicas []*pod
}

const auditPolicy = `
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  - level: Metadata
    userGroups: ["system:serviceaccounts", "system:nodes"]
`

func newSite(t *testing.T) *site {
	testenv.Binary(t)
	s := &site{owner: t, dir: t.TempDir(), drivers: map[string]*pod{}}
	policy := filepath.Join(s.dir, "audit.yaml")
	s.auditLog = filepath.Join(s.dir, "audit.log")
	must.Do(t, os.WriteFile(policy, []byte(auditPolicy), 0o600))
	s.Cluster = testcluster.Start(t, testcluster.Options{APIServerArgs: []string{
		"--audit-policy-file=" + policy, "--audit-log-path=" + s.auditLog,
	}})
	t.Cleanup(func() {
		for _, node := range nodes {
			must.Do(t, testhost.PowerOff(s.onNode(node, "/"), s.onNode(node, "/var/lib/stowage")))
		}
	})
	return s
}

func (s *site) onNode(node, path string) string {
	return filepath.Join(s.dir, fmt.Sprint("node-", slices.Index(nodes, node)), path)
}

func (s *site) stateDir(node string) string { return s.onNode(node, "/var/lib/kubelet") }

func (s *site) helm(t *testing.T, args ...string) {
	t.Helper()
	if output, err := helm(t, append(args, "--namespace="+namespace, "--kubeconfig="+s.Kubeconfig)...); err != nil {
		t.Fatalf("helm %s: %v\n%s", args[0], err, output)
	}
}

// upgrade adds values to the release and replaces its pods.
func (s *site) upgrade(t *testing.T, values string) {
	t.Helper()
	s.stopPods(t)
	s.helm(t, "upgrade", "stowage", chartDir, "--reuse-values", "--set="+values)
	s.startPods(t)
}

func (s *site) stopPods(t *testing.T) {
	for _, p := range s.pods() {
		p.stop(t)
	}
	s.drivers, s.replicas = map[string]*pod{}, nil
}

func (s *site) startPods(t *testing.T) {
	var daemons appsv1.DaemonSet
	must.Do(t, s.Client.Get(t.Context(), client.ObjectKey{Namespace: namespace, Name: "stowage-driver"}, &daemons))
	for _, node := range nodes {
		s.drivers[node] = s.run(t, daemons.Spec.Template, node)
	}
	var deployments appsv1.DeploymentList
	must.Do(t, s.Client.List(t.Context(), &deployments, client.InNamespace(namespace)))
	for _, deployment := range deployments.Items {
		for i := range *deployment.Spec.Replicas {
			s.replicas = append(s.replicas, s.run(t, deployment.Spec.Template, nodes[i]))
		}
	}
	for _, p := range s.pods() {
		p.awaitReady(t, s)
	}
}

func (s *site) pods() []*pod {
	all := append([]*pod(nil), s.replicas...)
	for _, p := range s.drivers {
		all = append(all, p)
	}
	return all
}

// startAgents lets each agent find its driver as a kubelet would, through registration.
func (s *site) startAgents(t *testing.T) {
	for _, node := range nodes {
		kubeconfig := s.WriteKubeconfig(s.owner, s.ConfigFor(t, "system:node:"+node, "system:nodes"))
		testenv.Start(s.owner, testenv.Binary(t), "node", "--kubeconfig="+kubeconfig, "--node-name="+node,
			"--state-dir="+s.stateDir(node), "--allow-host-path=none")
	}
}

// refusals returns the requests that the API server has forbidden since the last call.
func (s *site) refusals(t *testing.T) []string {
	log, err := os.ReadFile(s.auditLog)
	must.Do(t, err)
	log = log[s.audited : bytes.LastIndexByte(log, '\n')+1]
	s.audited += len(log)
	var refused []string
	for line := range bytes.Lines(log) {
		var event struct {
			Verb, RequestURI string
			User             struct{ Username string }
			ResponseStatus   struct {
				Code    int
				Message string
			}
		}
		must.Do(t, json.Unmarshal(line, &event))
		if event.ResponseStatus.Code == http.StatusForbidden {
			refused = append(refused, fmt.Sprintln(event.User.Username, event.Verb, event.RequestURI, event.ResponseStatus.Message))
		}
	}
	return refused
}

// eventually also fails as soon as a request is forbidden.
func (s *site) eventually(t *testing.T, what string, condition func() error) {
	t.Helper()
	testenv.Eventually(t, what, func() error {
		if refused := s.refusals(t); len(refused) > 0 {
			t.Fatalf("while waiting for %s, the API server refused:\n%s", what, strings.Join(refused, ""))
		}
		return condition()
	})
}

// await reads object again until done holds.
func (s *site) await(t *testing.T, object client.Object, what string, done func() bool) {
	t.Helper()
	s.eventually(t, object.GetName()+" to "+what, func() error {
		if err := s.Client.Get(t.Context(), client.ObjectKeyFromObject(object), object); err != nil || done() {
			return err
		}
		return fmt.Errorf("it is %+v", object)
	})
}

func (s *site) create(t *testing.T, objects ...client.Object) {
	t.Helper()
	for _, object := range objects {
		must.Do(t, s.Client.Create(t.Context(), object))
	}
}

// remove deletes the objects and waits until they are gone.
func (s *site) remove(t *testing.T, objects ...client.Object) {
	t.Helper()
	for _, object := range objects {
		must.Do(t, s.Client.Delete(t.Context(), object))
	}
	s.awaitGone(t, objects...)
}

func (s *site) awaitGone(t *testing.T, objects ...client.Object) {
	t.Helper()
	for _, object := range objects {
		s.eventually(t, object.GetName()+" to go", func() error {
			if err := s.Client.Get(t.Context(), client.ObjectKeyFromObject(object), object); err != nil {
				return client.IgnoreNotFound(err)
			}
			return fmt.Errorf("it is %+v", object)
		})
	}
}
