//go:build linux

package node_test

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/node/status"
	"github.com/stowage/stowage/internal/socket"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func (r *rig) registered(drivers int) {
	r.Helper()
	r.eventually("the Node, its Lease and its CSINode are true", func() error {
		node, csiNode, lease := &corev1.Node{}, &storagev1.CSINode{}, &coordinationv1.Lease{}
		read := func(namespace string, object client.Object) error {
			return r.cluster.Client.Get(r.Context(), client.ObjectKey{Namespace: namespace, Name: r.node}, object)
		}
		if err := errors.Join(read("", node), read("", csiNode), read(corev1.NamespaceNodeLease, lease)); err != nil {
			return err
		}
		listed := csiNode.Spec.Drivers
		return errors.Join(
			expect(len(node.Status.Conditions) == 1 && node.Status.Conditions[0].Status == corev1.ConditionTrue,
				"conditions %+v", node.Status.Conditions),
			expect(node.Status.Allocatable.Pods().Value() >= 250 && !node.Status.Allocatable.Memory().IsZero(),
				"allocatable %v", node.Status.Allocatable),
			expect(node.Labels["rack"] == "7" && len(node.Spec.Taints) == 1, "labels %v, taints %v", node.Labels, node.Spec.Taints),
			expect(len(listed) == drivers && csiNode.OwnerReferences[0].UID == node.UID, "CSINode %+v", csiNode),
			expect(drivers == 0 || len(listed) == 1 && listed[0].TopologyKeys[0] == driver.TopologyKey &&
				node.Labels[driver.TopologyKey] == r.node, "topology"),
		)
	})
}

func TestADriverRegistersAndTheNodeIsKeptTrue(t *testing.T) {
	r := newRig(t, anyUser).start("--node-labels", "rack=7", "--register-with-taints", "edge=yes:NoSchedule")
	r.registered(0)
	r.pod("app", `volumes: [{name: data, csi: {driver: stowage.local, volumeAttributes: {size: 16Mi}}}]`)
	r.stuck("app", "data", "waiting for CSI driver stowage.local to register")
	r.driverArgs = []string{"--registration-dir", filepath.Join(r.state, "plugins_registry")}
	r.startDriver()
	r.mounted("app")
	r.registered(1)

	r.patchStatus(r.nodeObject(), `{"conditions":[{"type":"Ready","status":"Unknown"}]}`)
	r.patch(r.nodeObject(), `{"metadata":{"labels":{"`+driver.TopologyKey+`":null}}}`)
	r.registered(1)
	r.delete(r.nodeObject())
	r.registered(1)

	must.Do(r, r.driver.Stop())
	r.registered(0)
	r.startDriver()
	r.agent.Kill()
	r.start().finish()
}

func TestTheAgentRefusesWhatIsNotItsOwn(t *testing.T) {
	r := newRig(t, anyUser)
	refuses := func(text string, args ...string) {
		t.Helper()
		agent := testenv.StartCommand(t, r.agentCommand(args...))
		r.check(agent.Wait() != nil && strings.Contains(agent.Output(), text), "want %q, got %s", text, agent.Output())
	}
	node := r.nodeObject()
	node.Status.NodeInfo.KubeletVersion = "v1.34.3"
	r.create(node)
	refuses("belongs to a kubelet")
	r.delete(node)
	refuses(`it belongs to node "`+r.node+`", not "other"`, "--node-name", "other")
	refuses("watch the manifest directory", "--pod-manifest-path", r.path("missing"))
	r.start()
	refuses("another agent is using it")
}

func TestAnIdleAgentOnlyWatchesAndRenewsItsLease(t *testing.T) {
	r := newRig(t, anyUser).withDriver()
	var mu sync.Mutex
	var requests []string
	r.config = r.cluster.ProxyFor(t, r.config, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
			mu.Lock()
			requests = append(requests, request.Method+" "+request.URL.String())
			mu.Unlock()
			next.ServeHTTP(w, request)
		})
	})
	r.start()
	r.disk("data")
	r.create(&corev1.Secret{ObjectMeta: r.meta("secret")})
	r.pod("app", `volumes: [{name: data, persistentVolumeClaim: {claimName: data}}, {name: secret, secret: {secretName: secret}}]`)
	r.pod("waiting", `volumes: [{name: data, persistentVolumeClaim: {claimName: missing}}, {name: secret, secret: {secretName: missing}}]`)
	r.mounted("app")
	r.eventually("two heartbeats pass with no request between them", func() error {
		mu.Lock()
		defer mu.Unlock()
		heartbeat := func(i int) bool { return strings.HasPrefix(requests[i], "PUT /apis/coordination.k8s.io/") }
		for i := 1; i < len(requests); i++ {
			if heartbeat(i-1) && heartbeat(i) {
				return nil
			}
		}
		return errors.New(strings.Join(requests, "\n"))
	})
	r.finish()
}

func (r *rig) served(path string) (int, string) {
	transport := &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return socket.Dial(ctx, status.Socket(r.state))
	}}
	response, err := (&http.Client{Transport: transport, Timeout: testenv.Patience}).Get("http://agent" + path)
	must.Do(r, err)
	body, err := io.ReadAll(response.Body)
	must.Do(r, errors.Join(err, response.Body.Close()))
	return response.StatusCode, string(body)
}

func TestProbesAndTheKubeletsMetrics(t *testing.T) {
	r := newRig(t).withDriver()
	cut, _ := r.cuttable()
	cut.Store(true)
	r.start()
	alive, _ := r.served("/healthz")
	ready, _ := r.served("/readyz")
	r.check(alive == http.StatusOK && ready == http.StatusServiceUnavailable,
		"with no API server, the probes answer %d and %d", alive, ready)
	cut.Store(false)
	r.disk("data")
	r.podWith("first", "data")
	r.podWith("second", "data")
	r.mounted("first")
	r.mounted("second")
	ready, _ = r.served("/readyz")
	r.check(ready == http.StatusOK, "the readiness probe answers %d", ready)

	r.fill(r.at("first", "data", "file"))
	claim := `{namespace="` + r.ns + `",persistentvolumeclaim="data"} `
	r.eventually("the metrics are there", func() (err error) {
		_, metrics := r.served("/metrics")
		for _, line := range []string{
			"kubelet_volume_stats_capacity_bytes" + claim + "1.", "kubelet_volume_stats_used_bytes" + claim + "1.0",
			"kubelet_volume_stats_available_bytes" + claim, "kubelet_volume_stats_inodes" + claim,
			"kubelet_volume_stats_inodes_free" + claim, "kubelet_volume_stats_inodes_used" + claim,
			`volume_manager_total_volumes{plugin_name="kubernetes.io/csi:stowage.local",state="actual_state_of_world"} 2`,
			`volume_manager_total_volumes{plugin_name="kubernetes.io/csi:stowage.local",state="desired_state_of_world"} 2`,
			"stowage_pod_mount_seconds_count 2",
		} {
			err = errors.Join(err, expect(strings.Contains(metrics, "\n"+line), "no %s", line))
		}
		return err
	})
	r.finish()
}

func TestWaitPrintsTheDirectoryOrSaysWhyNot(t *testing.T) {
	r := newRig(t, anyUser)
	wait := func(timeout time.Duration) *exec.Cmd {
		return r.command("wait", r.ns+"/app", "--state-dir", r.state, "--timeout", timeout.String())
	}
	says := func(text string) {
		t.Helper()
		r.eventually("wait says "+text, func() error {
			cmd := wait(300 * time.Millisecond)
			out, _ := cmd.CombinedOutput()
			return expect(cmd.ProcessState.ExitCode() == 1 && strings.Contains(string(out), text), "%v: %s", cmd.ProcessState, out)
		})
	}
	patient := testenv.StartCommand(t, wait(0))
	says("reach the node agent")
	r.start()
	says("no such pod is assigned to node " + r.node)
	r.podWith("app", "data")
	says("volume data: claim data does not exist")
	r.agent.Kill()
	r.start()
	r.bind("data", `hostPath: {path: %s/data}`, r.dir)
	must.Do(r, patient.Wait())
	r.check(patient.Output() == r.at("app")+"\n", "wait printed %q", patient.Output())
	r.finish()
}

func TestAStaticPodNeedsNoAPIServerAndOutlivesABrokenManifest(t *testing.T) {
	r := newRig(t, anyUser)
	cut, _ := r.cuttable()
	cut.Store(true)
	file := r.path("manifests", "app.yaml")
	text := `apiVersion: v1
kind: Pod
metadata: {name: app, namespace: ` + r.ns + `}
spec:
  containers: [{name: app, volumeMounts: [{name: scratch, mountPath: /a}, {name: host, mountPath: /b}]}]
  volumes:
  - {name: scratch, emptyDir: {}}
  - name: host
    hostPath:
      path: ` + r.path("host-one") + "\n"
	save := func(text string) { must.Do(r, os.WriteFile(file, []byte(text), 0o644)) }
	complains := func(text string) {
		t.Helper()
		r.eventually("the agent says "+text, func() error {
			return expect(strings.Contains(strings.Join(r.fetch().Problems, "\n"), text), "%q", r.fetch().Problems)
		})
	}
	must.Do(r, os.Mkdir(r.path("manifests"), 0o755))
	r.start("--pod-manifest-path", r.path("manifests"))
	save(text)
	r.check(r.mounted("app").Static, "the pod is not shown as static")
	inScratch, onHost := r.fill(r.at("app", "scratch", "file")), r.fill(r.at("app", "host", "file"))
	cut.Store(false)
	r.ready()

	save(strings.TrimSuffix(text, "-one\n"))
	complains("looks half saved")
	save(text[:100])
	complains("yaml")
	r.agent.Kill()
	r.start().ready()
	complains("its last good pods are kept")
	r.mounted("app")
	onHost(r.at("app", "host", "file"))

	must.Do(r, os.Mkdir(r.path("host-two"), 0o755))
	must.Do(r, os.WriteFile(r.path("host-two", "which"), []byte("two"), 0o644))
	save(strings.Replace(text, "host-one", "host-two", 1))
	r.holds(r.at("app", "host", "which"), "two")
	inScratch(r.at("app", "scratch", "file"))

	must.Do(r, os.Remove(file))
	r.finish()
	onHost(r.path("host-one", "file"))
}

// An agent that cannot read what an earlier release wrote would leak its mounts, or lose track of them.
func TestAStateDirectoryOfFormatVersion1IsUnderstood(t *testing.T) {
	r := newRig(t, anyUser)
	must.Do(r, os.CopyFS(r.state, os.DirFS("testdata/state-v1")))
	must.Do(r, os.Mkdir(r.path("manifests"), 0o755))
	r.node = "node-v1"
	r.config = r.cluster.ConfigFor(t, "system:node:"+r.node, "system:nodes")
	must.Do(r, os.WriteFile(r.path("manifests", "logger.yaml"), nil, 0o644))
	r.start("--pod-manifest-path", r.path("manifests")).ready()

	// The static pod has its saved manifest, and keeps its emptyDir.
	r.ns = "default"
	r.mounted("logger")
	r.holds(r.at("logger", "spool", "entry"), "kept\n")

	// The other pod is gone from the cluster, and its volume waits for the driver that mounted it.
	volume := r.stuck("db", "data", "waiting for CSI driver stowage.local")
	r.check(volume.Claim == "data" && volume.PersistentVolume == "pv-data" && !volume.Wanted, "got %+v", volume)
	r.check(len(r.fetch().Problems) == 1, "only the emptied manifest is at fault: %q", r.fetch().Problems)
	r.agent.Kill()
	must.Do(r, os.Remove(r.path("manifests", "logger.yaml")))
	r.withDriver().start()
	r.eventually("nothing is left", r.leaks)
	r.check(r.tap.count("NodeUnpublishVolume", "disk-1") > 0 && r.tap.count("NodeUnstageVolume", "disk-1") > 0, "the driver was not told")
}
