//go:build linux

package e2e

import (
	"errors"
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// It runs before the parallel tests, because the namespace of a stowage run keeps a copy of their mounts.
func TestApplications(t *testing.T) {
	b := newBox(t, root)
	if !t.Run("a chart mounts as it was rendered", func(t *testing.T) { renderedChart(t, b) }) {
		return
	}
	t.Run("claims that exceed the free space are thin", func(t *testing.T) { largeClaims(t, b) })
	t.Run("wait finds a pod on any node", func(t *testing.T) { waitInSandbox(t, b) })
	t.Run("run shows a container's volumes and no others", func(t *testing.T) { runSeesVolumes(t, b) })
	t.Run("run passes signals and the exit status", func(t *testing.T) { runPassesThrough(t, b) })
	t.Run("run holds the volumes through the grace period", func(t *testing.T) { runHoldsVolumes(t, b) })
	t.Run("PostgreSQL keeps its rows through a deletion and a power cut", func(t *testing.T) { runPostgres(t, b) })
	t.Run("a user's driver is driven", func(t *testing.T) { usersDriver(t, b) })
	t.Run("down stops what runs", func(t *testing.T) { downStopsRun(t, b) })
}

// databaseChart has what well-known charts have, in one database of two replicas.
const databaseChart = `
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  replicas: 2
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec:
      terminationGracePeriodSeconds: 600
      securityContext:
        {runAsUser: 54321, runAsGroup: 54322, fsGroup: 54323, supplementalGroups: [54324], fsGroupChangePolicy: OnRootMismatch}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: db}}}
      containers:
        - name: server
          image: none
          resources: {requests: {cpu: 500, memory: 8Ti, ephemeral-storage: 2Gi}}
          env: [{name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]
          volumeDevices: [{name: raw, devicePath: /dev/e2e-raw}]
          volumeMounts:
            - {name: scratch, mountPath: /e2e/data/cache, subPath: cache}
            - {name: data, mountPath: /e2e/data}
            - {name: data, mountPath: /var/log/e2e, subPathExpr: logs/$(POD)}
            - {name: data, mountPath: /e2e/view, readOnly: true}
            - {name: scratch, mountPath: /tmp, subPath: tmp}
            - {name: settings, mountPath: /etc/e2e}
            - {name: settings, mountPath: /etc/e2e/copies/motd, subPath: motd}
        - name: metrics
          image: none
          workingDir: /e2e/logs
          securityContext: {runAsUser: 54325}
          volumeMounts: [{name: data, mountPath: /e2e/logs, subPath: logs}]
      volumes:
        - {name: scratch, emptyDir: {}}
        - {name: settings, projected: {sources: [{configMap: {name: db}}, {secret: {name: db}}]}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 128Mi}}}
    - metadata: {name: raw}
      spec: {accessModes: [ReadWriteOnce], volumeMode: Block, resources: {requests: {storage: 1Mi}}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: db, namespace: shop}, data: {motd: hello}}
---
apiVersion: v1
kind: Secret
metadata: {name: db, annotations: {helm.sh/hook: "pre-upgrade, pre-install"}}
stringData: {password: sesame}
---
apiVersion: v1
kind: Pod
metadata: {name: db-test, annotations: {helm.sh/hook: test}}
spec: {containers: [{name: c, image: none}]}
---
apiVersion: batch/v1
kind: Job
metadata: {name: db-migrate, annotations: {helm.sh/hook: post-install}}
spec: {template: {spec: {restartPolicy: Never, containers: [{name: c, image: none}]}}}
---
{apiVersion: monitoring.example.com/v1, kind: ServiceMonitor, metadata: {name: db}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: db}
webhooks:
  - name: db.example.com
    sideEffects: None
    admissionReviewVersions: [v1]
    clientConfig: {service: {namespace: shop, name: absent}}
    rules: [{operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}]
`

// renderedChart follows each piece of advice in turn.
func renderedChart(t *testing.T, b *box) {
	args := []string{"up", "-f", "-", "-n", "shop"}
	b.refuse(t, databaseChart, args, "nothing was applied", "--create-namespace makes it", "give --skip-unknown-kinds")
	args = append(args, "--create-namespace", "--skip-unknown-kinds")
	b.refuse(t, databaseChart, append(args, "--timeout=1ms"),
		"Left out Pod db-test", "Left out Job db-migrate", "Left out ServiceMonitor db",
		"Left out ValidatingWebhookConfiguration db", "The claims of StatefulSet db get the class stowage-wait")
	b.awaitStatus(t, "repeat up with more --nodes")
	b.run(t, databaseChart, "stowage", append(args, "--nodes=2")...)

	volumes := mountedNow(t, b, "db-", 8)
	if first, last := volumes[0], volumes[7]; first.Namespace != "shop" || first.Node == last.Node {
		t.Errorf("the volumes are %+v, want them in shop, on two nodes", volumes)
	}
	if got := b.kubectl(t, "get", "pods,jobs,validatingwebhookconfigurations", "-A", "-o", "name"); got != "pod/db-0\npod/db-1\n" {
		t.Errorf("the cluster has:\n%s", got)
	}
}

func (b *box) awaitStatus(t *testing.T, text string) {
	t.Helper()
	testenv.Eventually(t, text, func() error {
		if status := b.stowage(t, "status"); !strings.Contains(status, text) {
			return errors.New(status)
		}
		return nil
	})
}

func largeClaims(t *testing.T, b *box) {
	var disk syscall.Statfs_t
	must.Do(t, syscall.Statfs(b.dir, &disk))
	output := b.up(t, fmt.Sprintf(`
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: large}
spec:
  replicas: 2
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: large}}
  template:
    metadata: {labels: {app: large}}
    spec: {containers: [{name: c, image: none, volumeDevices: [{name: raw, devicePath: /raw}]}]}
  volumeClaimTemplates:
    - metadata: {name: raw}
      spec: {accessModes: [ReadWriteOnce], volumeMode: Block, resources: {requests: {storage: %d}}}
`, disk.Bavail*uint64(disk.Bsize)/10*9))
	contains(t, output, "get the class stowage-thin", "writes fail if the disk fills")
	mountedNow(t, b, "large-", 2)
}

func waitInSandbox(t *testing.T, b *box) {
	for _, pod := range []string{"db-0", "db-1"} {
		dir := strings.TrimSpace(b.stowage(t, "wait", "pod/"+pod, "-n", "shop", "--dir", b.dir))
		if want := b.mounted(t, pod, "data").Path; dir+"/data" != want {
			t.Errorf("wait printed %q, and the volume is at %s", dir, want)
		}
	}
	output, err := b.try("", "stowage", "wait", "pod/absent", "--dir", b.dir, "--timeout=1ms")
	if exitCode(err) != 1 || !strings.Contains(output, "default/absent are not mounted") {
		t.Errorf("wait for no pod ended with %v:\n%s", err, output)
	}
}
