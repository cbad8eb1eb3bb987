//go:build linux

package e2e

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// TestExplainsFixes runs commands as explain prints them, against Kubernetes'
// own workload controllers, and reads the volumes afterwards.
func TestExplainsFixes(t *testing.T) {
	t.Parallel()
	b := newBox(t, root)
	b.stowage(t, "up")
	stories := map[string]func(patient){
		"a template's source needs a larger request": templateTooSmall,
		"a replica's own source needs a larger one":  replicaTooSmall,
		"a template's class is misspelt":             templateMisspelt,
		"a running replica's claim is deleted":       deletedWhileRunning,
		"a stopped replica's claim is deleted":       deletedWhileStopped,
		"a replica runs on a fresh claim":            freshClaim,
		"a replica's earlier volume is kept":         freshClaimBesideKept,
		"a Deployment's claim is deleted":            deletedUnderDeployment,
		"a Deployment's claim is gone":               goneUnderDeployment,
		"a vast request is refused or explained":     vastRequest,
		"up and explain read JSON as kubectl does":   oddJSON,
		"a template asks to share":                   templateShared,
		"a class says fsType":                        classSaysFSType,
		"a request has the unit m":                   requestInThousandths,
		"a process holds an unmount":                 unmountHeld,
		"a Deployment runs out of inodes":            outOfInodes,
		"a StatefulSet runs out of bytes":            outOfBytes,
		"a filesystem turns read-only":               turnsReadOnly,
	}
	for _, kind := range []string{"Pod", "Deployment", "StatefulSet"} {
		stories["the ephemeral claim of a "+kind] = func(p patient) { ephemeralTooSmall(p, kind) }
	}
	for _, kind := range []string{"DaemonSet", "Job"} {
		stories["a pending claim is held by a "+kind] = func(p patient) { heldTooSmall(p, kind) }
	}
	for _, kind := range []string{"Deployment", "StatefulSet", "DaemonSet"} {
		stories["a claim is misspelt in a "+kind] = func(p patient) { claimMisspelt(p, kind) }
	}
	count := 0
	for name, story := range stories {
		count++
		namespace := fmt.Sprint("story-", count)
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b.kubectl(t, "create", "namespace", namespace)
			story(patient{t, b, namespace})
		})
	}
}

// patient is a namespace of the shared sandbox, with one workload named db.
type patient struct {
	*testing.T
	box       *box
	namespace string
}

func (p patient) kubectl(args ...string) string {
	p.Helper()
	return p.box.kubectl(p.T, append([]string{"-n", p.namespace}, args...)...)
}

func (p patient) create(documents ...string) {
	p.Helper()
	// A pod is refused until its namespace has a service account.
	testenv.Eventually(p, "the objects to be applied", func() error {
		output, err := p.box.try("---\n"+strings.Join(documents, "\n---\n"), "kubectl", "apply", "-n", p.namespace, "-f", "-")
		if err != nil {
			return fmt.Errorf("%w: %s", err, output)
		}
		return nil
	})
}

// file waits for a pod whose name has the prefix to have its volume, and returns the path of a file there.
func (p patient) file(pod string) (path string) {
	p.Helper()
	testenv.Eventually(p, "the volume of pod "+pod, func() error {
		for _, v := range p.box.status(p.T).Volumes {
			if v.Namespace == p.namespace && strings.HasPrefix(v.Pod, pod) && v.Volume == "data" && v.State == "Mounted" {
				path = filepath.Join(v.Path, "rows")
				return nil
			}
		}
		found, _ := p.box.try("", "stowage", "explain", "-n", p.namespace)
		return fmt.Errorf("it is not mounted:\n%s", found)
	})
	return path
}

func (p patient) fill(pod string) {
	p.Helper()
	p.box.write(p.T, p.file(pod), "rows of "+p.namespace)
}

func (p patient) assertFilled(pod string) {
	p.Helper()
	p.box.assertHolds(p.T, p.file(pod), "rows of "+p.namespace)
}

// seed makes the claim "origin", of 64Mi, with data.
func (p patient) seed() {
	p.Helper()
	p.create(claimNamed("origin", "64Mi", ""), podsOf("Pod", "seeder", mounting("origin"), ""))
	p.fill("seeder")
}

func (p patient) explain(args ...string) (found report.Report) {
	p.Helper()
	output, _ := p.box.try("", "stowage", append([]string{"explain", "-n", p.namespace, "-o", "json"}, args...)...)
	if err := json.Unmarshal([]byte(output), &found); err != nil {
		p.Fatalf("explain printed %s", output)
	}
	return found
}

func (p patient) await(cause report.Cause) (finding *report.Finding) {
	p.Helper()
	testenv.Eventually(p, string(cause), func() error {
		found := p.explain()
		for _, finding = range found.Findings {
			if finding.Cause == cause {
				return nil
			}
		}
		return fmt.Errorf("the report is %s", must.Get(json.Marshal(found))(p))
	})
	return finding
}

// follow waits for a finding, and runs its first fix.
func (p patient) follow(cause report.Cause) {
	p.Helper()
	p.choose(p.await(cause), "")
}

// choose runs the first fix whose description has a phrase, and answers yes to its question.
func (p patient) choose(finding *report.Finding, phrase string) {
	p.Helper()
	i := slices.IndexFunc(finding.Fixes, func(fix report.Fix) bool { return strings.Contains(fix.Description, phrase) })
	if i < 0 || finding.Fixes[i].Command == "" {
		p.Fatalf("no command to %q among %+v", phrase, finding.Fixes)
	}
	command := finding.Fixes[i].Command
	p.box.run(p.T, "y\n", "timeout", fmt.Sprint(testenv.Patience.Seconds()), "sh", "-c", command)
}

func (p patient) uid(object string) string {
	p.Helper()
	return p.kubectl("get", object, "-o", "jsonpath={.metadata.uid}")
}

// restart deletes a pod, and returns once its successor has taken its place.
func (p patient) restart(pod string) {
	p.Helper()
	old := p.uid("pod/" + pod)
	p.kubectl("delete", "pod/"+pod, "--wait=false")
	testenv.Eventually(p, "a new pod "+pod, func() error {
		state := p.kubectl("get", "pod/"+pod, "--ignore-not-found", "-o", "jsonpath={.metadata.uid} {.status.phase}")
		if strings.Contains(state, old) || !strings.Contains(state, "Running") {
			return fmt.Errorf("it is %q", state)
		}
		return nil
	})
}

func (p patient) retain(claim string) (volume string) {
	p.Helper()
	volume = p.kubectl("get", "pvc", claim, "-o", "jsonpath={.spec.volumeName}")
	p.kubectl("patch", "pv", volume, "-p", `{"spec":{"persistentVolumeReclaimPolicy":"Retain"}}`)
	return volume
}

const (
	fromOrigin    = "dataSource: {kind: PersistentVolumeClaim, name: origin}"
	deletesClaims = "persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Delete}"
)

func claimSpec(size, fields string) string {
	return fmt.Sprintf("spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: %s}}, %s}", size, fields)
}

func claimNamed(name, size, fields string) string {
	return fmt.Sprintf("{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: %s}, %s}", name, claimSpec(size, fields))
}

func mounting(claim string) string {
	return "volumes: [{name: data, persistentVolumeClaim: {claimName: " + claim + "}}]"
}

// podsOf returns a pod, or a workload of any kind, that mounts the volume "data".
func podsOf(kind, name, podFields, fields string) string {
	spec := "containers: [{name: c, image: none, volumeMounts: [{name: data, mountPath: /data}]}], " + podFields
	switch kind {
	case "Pod":
		return fmt.Sprintf("{apiVersion: v1, kind: Pod, metadata: {name: %s}, spec: {%s}}", name, spec)
	case "Job":
		return fmt.Sprintf(`{apiVersion: batch/v1, kind: Job, metadata: {name: %s},
  spec: {backoffLimit: 0, template: {spec: {restartPolicy: Never, %s}}}}`, name, spec)
	}
	return fmt.Sprintf(`{apiVersion: apps/v1, kind: %s, metadata: {name: %s},
  spec: {selector: {matchLabels: {app: %[2]s}}, template: {metadata: {labels: {app: %[2]s}}, spec: {%s}}, %s}}`, kind, name, spec, fields)
}

func database(size, claimFields, fields string) string {
	return podsOf("StatefulSet", "db", "", "volumeClaimTemplates: [{metadata: {name: data}, "+claimSpec(size, claimFields)+"}], "+fields)
}

func templateTooSmall(p patient) {
	p.seed()
	p.create(database("32Mi", fromOrigin, "replicas: 2"))
	p.follow(report.SourceUnusable)
	p.assertFilled("db-0")
	p.assertFilled("db-1")
}

// The template has no source here, so its claim would be empty. Replica 0 must not notice the fix.
func replicaTooSmall(p patient) {
	p.seed()
	p.create(claimNamed("data-db-1", "32Mi", fromOrigin), database("32Mi", "", "replicas: 2, "+deletesClaims))
	p.fill("db-0")
	p.kubectl("wait", "--for=create", "--timeout=2m", "pod/db-1")
	before := p.uid("pod/db-0") + p.uid("pvc/data-db-0")
	p.follow(report.SourceUnusable)
	p.assertFilled("db-1")
	p.assertFilled("db-0")
	if p.uid("pod/db-0")+p.uid("pvc/data-db-0") != before || len(p.explain().Findings) > 0 {
		p.Errorf("replica 0 was disturbed, or something is stuck: %s", p.kubectl("get", "pods,pvc"))
	}
}

func templateMisspelt(p patient) {
	p.seed()
	p.create(database("64Mi", "storageClassName: stowgae, "+fromOrigin, ""))
	p.follow(report.ClassMissing)
	p.assertFilled("db-0")
}

func ephemeralTooSmall(p patient, kind string) {
	p.seed()
	p.create(podsOf(kind, "db", "volumes: [{name: data, ephemeral: {volumeClaimTemplate: {"+claimSpec("32Mi", fromOrigin)+"}}}]", ""))
	p.follow(report.SourceUnusable)
	p.assertFilled("db")
}

// A pod with nodeName holds a claim that is still Pending, and so would its successor.
func heldTooSmall(p patient, kind string) {
	p.seed()
	p.create(claimNamed("data", "32Mi", fromOrigin), podsOf(kind, "db", "nodeName: stowage, "+mounting("data"), ""))
	testenv.Eventually(p, "the pod", func() error {
		if len(p.await(report.SourceUnusable).Waiting) == 0 {
			return fmt.Errorf("no pod of the %s waits", kind)
		}
		return nil
	})
	p.follow(report.SourceUnusable)
	p.assertFilled("db")
}

func claimMisspelt(p patient, kind string) {
	p.seed()
	p.kubectl("delete", "pod/seeder")
	p.create(podsOf(kind, "db", mounting("orgin"), ""))
	p.follow(report.ClaimMissing)
	p.assertFilled("db")
}

func deletedWhileRunning(p patient) {
	p.create(database("32Mi", "", deletesClaims))
	p.fill("db-0")
	p.kubectl("wait", "--for=jsonpath={.status.phase}=Running", "--timeout=2m", "pod/db-0")
	pod := p.uid("pod/db-0")
	p.kubectl("delete", "pvc/data-db-0", "--wait=false")
	for _, other := range p.await(report.Terminating).Fixes[1:] {
		if other.Command != "" {
			p.Errorf("%q would end on an empty volume", other.Command)
		}
	}
	p.follow(report.Terminating)
	p.kubectl("wait", "--for=jsonpath={.status.phase}=Bound", "--timeout=2m", "pvc/data-db-0")
	if p.uid("pod/db-0") != pod {
		p.Error("the pod was restarted")
	}
	p.assertFilled("db-0")
	p.restart("db-0")
	p.assertFilled("db-0")
}

// With the pod gone, the StatefulSet makes an empty claim the moment that the finalizer lets this one go.
func deletedWhileStopped(p patient) {
	p.create(database("32Mi", "", deletesClaims))
	p.fill("db-0")
	p.kubectl("patch", "pvc/data-db-0", "-p", `{"metadata":{"finalizers":["example.com/backup"]}}`)
	p.kubectl("delete", "pvc/data-db-0", "--wait=false")
	p.kubectl("delete", "pod/db-0")
	p.follow(report.Terminating)
	p.kubectl("wait", "--for=create", "--timeout=2m", "pod/db-0")
	p.assertFilled("db-0")
}

func freshClaim(p patient) {
	p.create(database("32Mi", "", ""))
	p.fill("db-0")
	earlier := p.retain("data-db-0")
	p.kubectl("delete", "pvc/data-db-0", "--wait=false")
	p.restart("db-0")
	p.box.write(p.T, p.file("db-0"), "written since")
	fresh := p.kubectl("get", "pvc/data-db-0", "-o", "jsonpath={.spec.volumeName}")
	p.await(report.ClaimReplaced)
	for _, target := range []string{"pod/db-0", "pvc/data-db-0", "statefulset/db", "pv/" + earlier, "pv/" + fresh} {
		if found := p.explain(target); len(found.Findings) != 1 || found.Findings[0].Cause != report.ClaimReplaced {
			p.Errorf("%s gives %s", target, must.Get(json.Marshal(found))(p))
		}
	}

	p.follow(report.ClaimReplaced)
	p.kubectl("wait", "--for=create", "--timeout=2m", "pod/db-0")
	p.kubectl("wait", "--for=jsonpath={.status.phase}=Running", "--timeout=2m", "pod/db-0")
	p.assertFilled("db-0")
	if found := p.explain("statefulset/db"); len(found.Findings) > 0 {
		p.Errorf("after the fix: %+v", found.Findings[0])
	}

	p.kubectl("patch", "pv", fresh, "--type=json", "-p", `[{"op":"remove","path":"/spec/claimRef/uid"},
		{"op":"add","path":"/spec/claimRef/name","value":"since"}]`)
	p.create(claimNamed("since", "32Mi", "volumeName: "+fresh), podsOf("Pod", "reader", mounting("since"), ""))
	p.box.assertHolds(p.T, p.file("reader"), "written since")
}

func freshClaimBesideKept(p patient) {
	p.create(class(p.namespace, "keepDeleted: 1h"), database("32Mi", "storageClassName: "+p.namespace, ""))
	p.fill("db-0")
	p.kubectl("delete", "pvc/data-db-0", "--wait=false")
	p.restart("db-0")
	p.follow(report.ClaimReplaced)
	p.kubectl("wait", "--for=create", "--timeout=2m", "pod/db-0")
	p.kubectl("wait", "--for=jsonpath={.status.phase}=Running", "--timeout=2m", "pod/db-0")
	p.assertFilled("db-0")
	if found := p.explain("statefulset/db"); len(found.Findings) > 0 {
		p.Errorf("after the fix: %+v", found.Findings[0])
	}
}

func deletedUnderDeployment(p patient) {
	p.create(claimNamed("data", "32Mi", ""), podsOf("Deployment", "db", mounting("data"), ""))
	p.fill("db")
	p.kubectl("delete", "pvc/data", "--wait=false")
	p.follow(report.Terminating)
	p.kubectl("delete", "deployment/db", "--cascade=foreground")
	p.create(podsOf("Pod", "reader", mounting("data"), ""))
	p.assertFilled("reader")
}

func goneUnderDeployment(p patient) {
	p.seed()
	p.retain("origin")
	p.kubectl("delete", "pod/seeder", "pvc/origin")
	p.await(report.Released)
	p.create(podsOf("Deployment", "db", mounting("origin"), ""))
	p.follow(report.ClaimMissing)
	p.assertFilled("db")
}

func vastRequest(p patient) {
	class := "storageClassName: " + p.namespace
	volume := func(name, size string) string {
		return fmt.Sprintf(`{apiVersion: v1, kind: PersistentVolume, metadata: {name: %s-%s},
  spec: {%s, accessModes: [ReadOnlyMany], capacity: {storage: %s}, hostPath: {path: /nonexistent}}}`, p.namespace, name, class, size)
	}
	file := "---\n" + volume("small", "1.5Gi") + "\n---\n" + claimNamed("data", "1e999999999", class)
	for _, command := range []string{"up", "explain"} {
		p.box.refuse(p.T, file, []string{command, "-f", "-"},
			`standard input: PersistentVolumeClaim data: field "spec.resources.requests.storage"`, "out of range")
	}

	// The API server's own validation spins on that request, so the cluster gets a smaller one.
	p.create(volume("small", "1.5Gi"), claimNamed("data", "'1e3000'", class))
	contains(p.T, string(must.Get(json.Marshal(p.await(report.NoVolumeFits)))(p)), "1e3000")
}

func oddJSON(p patient) {
	const (
		written = `\u001b[0m a\/b \ud83d\ude00\t` + "\x7f \u0085 \u009b \u2028"
		meant   = "\x1b[0m a/b \U0001F600\t\x7f \u0085 \u009b \u2028"
	)
	long := strings.Repeat("k", 2000)
	claim := func(name string) string {
		return fmt.Sprintf("{\n\t"+`"apiVersion":"v1","kind":"PersistentVolumeClaim",
			"metadata":{"namespace":%q,"name":%q,"annotations":{"note":"%s"}},
			"spec":{"accessModes":["ReadWriteOnce"],"resources":{"requests":{"storage":"32Mi"}}}}`, p.namespace, name, written)
	}
	input := claim("one") + claim("two") + fmt.Sprintf(`{"apiVersion":"storage.k8s.io/v1","kind":"StorageClass",
		"metadata":{"name":"stowage-odd"},"provisioner":"example.com/none","parameters":{%q:"%s"}}`, long, written)
	p.box.up(p.T, input)
	paths := map[string]string{"pvc/two": ".metadata.annotations.note", "storageclass/stowage-odd": ".parameters." + long}
	for object, path := range paths {
		if got := p.kubectl("get", object, "-o", "jsonpath={"+path+"}"); got != meant {
			p.Errorf("%s has %q, want %q", object, got, meant)
		}
	}
	output, _ := p.box.try(input, "stowage", "explain", "-f", "-")
	contains(p.T, output, "among 2 claims")
}

func templateShared(p patient) {
	p.create(strings.Replace(database("32Mi", "", ""), "ReadWriteOnce", "ReadWriteMany", 1))
	p.follow(report.ProvisioningFailed)
	p.fill("db-0")
	p.assertFilled("db-0")
}

func classSaysFSType(p patient) {
	p.create(class(p.namespace, "fsType: xfs"), database("32Mi", "storageClassName: "+p.namespace, ""))
	p.follow(report.ProvisioningFailed)
	contains(p.T, p.box.run(p.T, "", "stat", "-f", "-c", "%T", filepath.Dir(p.file("db-0"))), "xfs")
}

// grow follows the advice for a volume that is too small, and then any to finish the expansion, and checks the data.
func (p patient) grow(cause report.Cause, pod, claim, size string) {
	p.Helper()
	p.follow(cause)
	testenv.Eventually(p, "the claim to grow", func() error {
		for _, finding := range p.explain().Findings {
			if strings.Contains(finding.Message, "waiting does not help") {
				p.choose(finding, "")
			}
		}
		if have := p.kubectl("get", "pvc", claim, "-o", "jsonpath={.status.capacity.storage}"); have != size {
			return fmt.Errorf("it has %s", have)
		}
		return nil
	})
	p.assertFilled(pod)
	p.box.write(p.T, p.file(pod)+"-more", strings.Repeat("x", 1<<20))
	p.assertSound(claim)
}

func (p patient) assertSound(claim string) {
	p.Helper()
	testenv.Eventually(p, "a sound claim", func() error {
		if output, _ := p.box.try("", "stowage", "explain", "-n", p.namespace, "pvc/"+claim); !strings.Contains(output, "✓") {
			return errors.New(output)
		}
		return nil
	})
}

func requestInThousandths(p patient) {
	p.create(class(p.namespace, "csi.storage.k8s.io/fstype: ext4"), database("40m", "storageClassName: "+p.namespace, ""))
	p.fill("db-0")
	p.kubectl("patch", "storageclass", p.namespace, "-p", `{"allowVolumeExpansion":false}`)
	p.grow(report.DoubtfulSize, "db-0", "data-db-0", "40Mi")
}

func outOfInodes(p patient) {
	p.create(claimNamed("data", "32Mi", ""), podsOf("Deployment", "db", mounting("data"), ""))
	p.fill("db")
	output, _ := p.box.try("", "sh", "-c", `cd "$0" && seq 40000 | xargs touch 2>&1 | tail -1`, filepath.Dir(p.file("db")))
	contains(p.T, output, "No space left")
	contains(p.T, p.await(report.OutOfInodes).Message, "inodes ran out")
	p.grow(report.OutOfInodes, "db", "data", "160Mi")
}

func outOfBytes(p patient) {
	p.create(database("32Mi", "", ""))
	p.fill("db-0")
	output, _ := p.box.try("", "dd", "if=/dev/zero", "bs=4k", "of="+p.file("db-0")+"-bulk")
	contains(p.T, output, "No space left")
	p.grow(report.VolumeFull, "db-0", "data-db-0", "64Mi")
}

func turnsReadOnly(p patient) {
	p.create(claimNamed("data", "32Mi", ""), podsOf("DaemonSet", "db", mounting("data"), ""))
	p.fill("db")
	p.box.run(p.T, "", "mount", "-o", "remount,ro", filepath.Dir(must.Get(filepath.EvalSymlinks(p.file("db")))(p)))
	p.follow(report.VolumeUnhealthy)
	p.assertFilled("db")
	p.fill("db")
	p.assertSound("data")
}

func unmountHeld(p patient) {
	p.create(database("32Mi", "", ""))
	p.fill("db-0")
	holder := exec.Command("sleep", "600")
	holder.Dir = filepath.Dir(p.file("db-0"))
	must.Do(p, holder.Start())
	end := sync.OnceFunc(func() { _, _ = holder.Process.Kill(), holder.Wait() })
	defer end()
	p.kubectl("delete", "pod/db-0", "--wait=false")
	finding := p.await(report.UnmountHeld)
	contains(p.T, finding.Message, fmt.Sprintf("process %d (sleep)", holder.Process.Pid))
	p.choose(finding, "end the process")
	end()
	p.assertSound("data-db-0")
	p.assertFilled("db-0")
}

var explainWays = flag.Bool("explain-ways", false, "follow explain's ways off a crowded node and a lost one")

func init() { onThreeNodes("explain's ways off a node work", waysOffANode) }

func waysOffANode(t *testing.T, b *box) {
	if !*explainWays {
		t.Skip("it takes a node down and up again; run it with -explain-ways")
	}
	const lost = "stowage-3"
	b.useRepository(t)
	standby, backup, crowded := patient{t, b, "way-standby"}, patient{t, b, "way-backup"}, patient{t, b, "way-crowded"}
	b.kubectl(t, "cordon", "stowage", "stowage-2")
	for _, p := range []patient{standby, backup, crowded} {
		b.kubectl(t, "create", "namespace", p.namespace)
		p.create(class(p.namespace, ""),
			strings.Replace(database("32Mi", "storageClassName: "+p.namespace, ""), "image: none",
				"image: none, resources: {requests: {cpu: 1m}}", 1))
		p.fill("db-0")
	}
	b.kubectl(t, "uncordon", "stowage", "stowage-2")
	standby.kubectl("annotate", "pvc/data-db-0", "stowage.local/standby=1s")
	b.stowage(t, "backup", "pvc/data-db-0", "-n", backup.namespace)

	crowded.create(fmt.Sprintf("{apiVersion: v1, kind: Pod, metadata: {name: hog}, spec: {nodeName: %s, "+
		"containers: [{name: c, image: none, resources: {requests: {cpu: %s}}}]}}", lost,
		b.field(t, "node/"+lost, ".status.allocatable.cpu")))
	crowded.kubectl("delete", "pod/db-0")
	crowded.follow(report.NodeLimit)
	crowded.assertFilled("db-0")
	crowded.kubectl("delete", "pod/hog")

	itsTransfers := []string{"volumetransfers", "-l", api.NamespaceLabel + "=" + standby.namespace}
	b.kubectl(t, append([]string{"wait", "--for=jsonpath={.status.target.asOf}", "--timeout=2m"}, itsTransfers...)...)
	b.stowage(t, "down", "--node="+lost)
	standby.choose(standby.await(report.NodeDown), "standby")
	backup.choose(backup.await(report.NodeDown), "from backup")
	for _, p := range []patient{standby, backup} {
		p.assertSound("data-db-0")
		p.assertFilled("db-0")
	}

	standby.kubectl("annotate", "pvc/data-db-0", "stowage.local/standby-")
	b.stowage(t, "up")
	standby.follow(report.StaleCopy)
	for _, p := range []patient{standby, backup, crowded} {
		p.kubectl("delete", "statefulset/db", "--cascade=foreground")
	}
}
