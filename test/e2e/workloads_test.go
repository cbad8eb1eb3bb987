//go:build linux

package e2e

import (
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func TestWorkloads(t *testing.T) {
	asEachUser(t, func(t *testing.T, b *box) {
		b.stowage(t, "up")
		for name, test := range map[string]func(*testing.T, *box){
			"a StatefulSet keeps data until its claim goes":  statefulSet,
			"a static hostPath volume binds and mounts":      staticVolume,
			"a Deployment and a Job get late-bound volumes":  deploymentAndJob,
			"a refused batch applies nothing":                refusedBatch,
			"a timeout says what each volume waits for":      timeout,
			"a snapshot or clone that is not taken says why": untakenCopies,
			"the API server's warnings are passed on":        serverWarnings,
		} {
			t.Run(name, func(t *testing.T) { test(t, b) })
		}
		if b.user == ordinary {
			t.Run("run needs no root", func(t *testing.T) { runWithoutRoot(t, b) })
		}
		t.Run("a killed server is started again", func(t *testing.T) { killedServers(t, b) })
		t.Run("a node is added, lost, deleted and registered again", func(t *testing.T) { addedNode(t, b) })
		t.Run("a pool is added, and purged of what the sandbox made", func(t *testing.T) { addedPool(t, b) })
	})
}

func statefulSet(t *testing.T, b *box) {
	b.up(t, `
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  replicas: 3
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec: {containers: [{name: c, image: none, volumeMounts: [{name: data, mountPath: /data}]}]}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 32Mi}}}
`)
	volumes := mountedNow(t, b, "db-", 3)
	for _, v := range volumes {
		b.write(t, filepath.Join(v.Path, "owner"), v.Pod)
	}
	b.kubectl(t, "delete", "pod", "db-1")
	for _, v := range volumes {
		b.assertHolds(t, filepath.Join(b.mounted(t, v.Pod, "data").Path, "owner"), v.Pod)
	}

	last := volumes[2]
	handle := b.kubectl(t, "get", "pv", last.PersistentVolume, "-o", "jsonpath={.spec.csi.volumeHandle}")
	if len(storeFiles(t, b, handle)) == 0 {
		t.Fatalf("the store has nothing named %s", handle)
	}
	b.kubectl(t, "scale", "statefulset", "db", "--replicas=2")
	b.kubectl(t, "delete", "pvc", last.Claim)
	b.kubectl(t, "wait", "--for=delete", "--timeout=2m", "pv/"+last.PersistentVolume)
	if left := storeFiles(t, b, handle); len(left) > 0 {
		t.Errorf("the deleted claim's disk is still there: %v", left)
	}
	if left := strings.Join(b.leftovers(t), "\n"); strings.Contains(left, handle) {
		t.Errorf("the deleted claim's disk is still in use:\n%s", left)
	}
}

func storeFiles(t *testing.T, b *box, handle string) (files []string) {
	t.Helper()
	must.Do(t, filepath.WalkDir(filepath.Join(b.dir, "store"), func(path string, _ fs.DirEntry, err error) error {
		if strings.Contains(path, handle) {
			files = append(files, path)
		}
		return err
	}))
	return files
}

func staticVolume(t *testing.T, b *box) {
	host := filepath.Join(b.home, "static")
	b.run(t, "", "mkdir", host)
	b.write(t, filepath.Join(host, "before"), "from the host")
	b.up(t, pod("static", "static")+claim("static", `storageClassName: ""`)+`
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: static}
spec: {accessModes: [ReadWriteOnce], capacity: {storage: 1Gi}, hostPath: {path: "`+host+`"}}
`)
	v := mountedNow(t, b, "static", 1)[0]
	if v.PersistentVolume != "static" || v.Capacity != "1Gi" {
		t.Errorf("the volume is %+v", v)
	}
	b.assertHolds(t, filepath.Join(v.Path, "before"), "from the host")
	b.write(t, filepath.Join(v.Path, "after"), "from the pod")
	b.kubectl(t, "delete", "pod", "static")
	b.assertHolds(t, filepath.Join(host, "after"), "from the pod")
}

func deploymentAndJob(t *testing.T, b *box) {
	b.up(t, claim("web", "storageClassName: late")+claim("batch", "storageClassName: late")+`
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: late}
provisioner: stowage.local
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 2
  selector: {matchLabels: {app: web}}
  template: {metadata: {labels: {app: web}}, spec: {`+podSpec("web")+`}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: batch}
spec: {template: {spec: {restartPolicy: Never, `+podSpec("batch")+`}}}
`)
	web := mountedNow(t, b, "web-", 2)
	b.write(t, filepath.Join(web[0].Path, "shared"), "one claim")
	b.assertHolds(t, filepath.Join(web[1].Path, "shared"), "one claim")

	worker := mountedNow(t, b, "batch-", 1)[0]
	b.kubectl(t, "patch", "pod", worker.Pod, "--subresource=status", "--patch", `{"status":{"phase":"Succeeded"}}`)
	b.kubectl(t, "wait", "--for=condition=Complete", "--timeout=2m", "job/batch")
}

func refusedBatch(t *testing.T, b *box) {
	const good = `
apiVersion: v1
kind: ConfigMap
metadata: {name: settings, namespace: new}
---
apiVersion: v1
kind: Namespace
metadata: {name: new}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {kind: Widget, plural: widgets}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, properties: {size: {type: integer}}}}
---
apiVersion: example.com/v1
kind: Widget
metadata: {name: good, namespace: new}
size: 1
`
	b.write(t, "bad.yaml", good+`
---
{apiVersion: example.com/v1, kind: Widget, metadata: {name: bad}, colour: red}
---
{apiVersion: example.org/v1, kind: Gadget, metadata: {name: unknown}}
---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: invalid, namespace: new}, spec: {accessModes: [ReadWriteTwice]}}
`)
	b.refuse(t, "", []string{"up", "-f", "bad.yaml"}, "nothing was applied",
		"bad.yaml: Widget bad:", "colour",
		"bad.yaml: Gadget unknown:", `no kind "Gadget"`,
		"bad.yaml: PersistentVolumeClaim new/invalid:", "spec.accessModes")
	if left := b.kubectl(t, "get", "namespace/new", "crd/widgets.example.com", "--ignore-not-found"); left != "" {
		t.Errorf("a refused batch left:\n%s", left)
	}

	b.up(t, good)
	b.kubectl(t, "get", "--namespace=new", "configmap/settings", "widgets.example.com/good")
}

func timeout(t *testing.T, b *box) {
	b.refuse(t, claim("typo", "storageClassName: stowgae")+pod("typo", "typo")+pod("orphan", "absent"),
		[]string{"up", "-f", "-", "--timeout", "2s"},
		"--timeout has passed", "pod default/typo", "pod default/orphan", "claim absent does not exist", "still running",
		// This is explain speaking.
		`did you mean "stowage"`)

	// The stuck pods do not hold up other manifests.
	b.up(t, claim("fine", "")+pod("fine", "fine"))
	mountedNow(t, b, "fine", 1)
}

func serverWarnings(t *testing.T, b *box) {
	output := b.up(t, strings.Replace(claim("doubtful", ""), "32Mi", "200m", 1))
	contains(t, output, "200Mi was probably meant", "\nWarning: spec.resources.requests[storage]")
	if strings.Count(output, "fractional byte value") != 1 {
		t.Errorf("the API server's warning is not given once:\n%s", output)
	}
	b.kubectl(t, "delete", "pvc/doubtful")
}

func untakenCopies(t *testing.T, b *box) {
	b.refuse(t, snapshot("early", "source")+claim("early", fromClaim("source")), []string{"up", "-f", "-", "--timeout", "2s"},
		"--timeout has passed", "snapshot default/early: ", "clone default/early: claim source does not exist")

	// Once there is a source they are taken, with no pod to wait for.
	b.up(t, claim("source", "")+snapshot("early", "source")+claim("early", fromClaim("source")))
	contains(t, b.field(t, "vs/early", ".status.readyToUse"), "true")
	contains(t, b.field(t, "pvc/early", ".spec.volumeName"), "pvc-")

	classless := strings.Replace(snapshot("classless", "source"), "spec: {", "spec: {volumeSnapshotClassName: absent, ", 1)
	b.run(t, classless, "kubectl", "apply", "-f", "-")
	b.kubectl(t, "wait", "vs/classless", "--for=jsonpath={.status.error.message}", "--timeout="+testenv.Patience.String())
	b.refuse(t, classless, []string{"up", "-f", "-", "--timeout", "2s"},
		"Waiting for snapshot default/classless: "+b.field(t, "vs/classless", ".status.error.message"))
}

func killedServers(t *testing.T, b *box) {
	killed := map[int]bool{0: true}
	for _, process := range b.status(t).Processes {
		if process.Node != "" || process.Name == "controller" {
			must.Do(t, syscall.Kill(process.PID, syscall.SIGKILL))
			killed[process.PID] = true
		}
	}
	testenv.Eventually(t, "the servers to start again", func() error {
		for _, process := range b.status(t).Processes {
			if killed[process.PID] {
				return fmt.Errorf("%s is down", process.Name)
			}
		}
		return nil
	})
	b.up(t, claim("later", "")+pod("later", "later"))
	mountedNow(t, b, "later", 1)
}
