package explain

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/manifest"
)

func offline(documents ...string) (*report.Report, error) {
	return offlineFor(Query{Namespace: "default", AllNamespaces: true}, documents...)
}

func offlineFor(query Query, documents ...string) (*report.Report, error) {
	objects, err := manifest.Parse("in.yaml", strings.NewReader(strings.ReplaceAll(strings.Join(documents, "\n---\n"), "@", "x")))
	if err != nil {
		return nil, err
	}
	return Files(objects, query)
}

// dumped makes a manifest look as a cluster would return it.
func dumped(object, metadata, status string) string {
	object = strings.Replace(object, "metadata: {", "metadata: {resourceVersion: '1', "+metadata, 1)
	return strings.TrimSuffix(object, "}") + ", status: {" + status + "}}"
}

const (
	defaultClass = `{apiVersion: storage.k8s.io/v1, kind: StorageClass, provisioner: csi.x,
  metadata: {name: standard, annotations: {storageclass.kubernetes.io/is-default-class: "true"}}}`
	completed = "uid: u, annotations: {pv.kubernetes.io/bind-completed: 'yes'}, "
)

func statefulSet(replicas int) string {
	return workload(input.KindStatefulSet, "volumes: []", fmt.Sprintf("replicas: %d, volumeClaimTemplates: [%s]", replicas, claim("v", "")))
}

var offlineCases = map[string]struct {
	documents []string
	want      []string
}{
	"a claim that will bind":           {[]string{volume("a", ""), claim("data", ""), pod("web", "")}, nil},
	"a claim that will be provisioned": {[]string{class("@", "csi.x", late), claim("data", ""), pod("web", "")}, nil},
	"the default class is filled in":   {[]string{defaultClass, claim("data", "storageClassName: null")}, nil},
	"the default comes before a match": {
		[]string{defaultClass, volume("a", "storageClassName: ''"), claim("data", "storageClassName: null, volumeName: a")},
		[]string{"VolumeMismatch pvc/data"}},
	"volumeMode defaults to Filesystem": {[]string{volume("a", "volumeMode: Filesystem"), claim("data", "")}, nil},
	"two claims cannot share a volume":  {[]string{volume("a", ""), claim("one", ""), claim("two", "")}, []string{"VolumeTaken pvc/two"}},
	"a StatefulSet needs more volumes":  {[]string{volume("a", ""), statefulSet(2)}, []string{"VolumeTaken pvc/v-db-1"}},
	"a StatefulSet needs more local volumes": {
		[]string{class("@", byHand, late), volume("a", ""), volume("b", ""), statefulSet(3)}, []string{"NoVolumeFits pvc/v-db-2"}},
	"a StatefulSet passes a quota": {
		[]string{class("@", "csi.x", ""), statefulSet(3),
			"{apiVersion: v1, kind: ResourceQuota, metadata: {name: q}, " +
				"spec: {hard: {x.storageclass.storage.k8s.io/persistentvolumeclaims: 2}}}"},
		[]string{"QuotaExceeded statefulset/db"}},
	"a Deployment is a consumer": {
		[]string{class("@", "csi.x", late), claim("data", ""), workload(input.KindDeployment, "", "")}, nil},
	"an ephemeral claim is looked at": {[]string{defaultClass, pod("web", ephemeralVolume)}, []string{"ClassMissing pvc/web-v"}},
	"a class has a bad parameter": {
		[]string{class("@", "csi.x", "parameters: {csi.storage.k8s.io/fs-type: xfs}"), claim("data", "")},
		[]string{"ProvisioningFailed pvc/data"}},
	"an in-tree provisioner is gone": {
		[]string{class("@", "kubernetes.io/glusterfs", ""), claim("data", "")}, []string{"ProvisionerAbsent pvc/data"}},
	"a class allows no node": {
		[]string{class("@", "csi.x", late+", allowedTopologies: [{matchLabelExpressions: [{key: zone, values: [b]}]}]"),
			claim("data", ""), pod("web", ""),
			"{apiVersion: v1, kind: Node, metadata: {name: a, labels: {scene: x, zone: a}}}"}, []string{"NodeAffinity pvc/data"}},
	"a volume admits one pod": {
		[]string{volume("a", "accessModes: [ReadWriteOncePod], claimRef: {namespace: default, name: data}"),
			claim("data", "volumeName: a"), pod("one", ""), pod("two", "")},
		[]string{"ReadWriteOncePodInUse pod/two"}},
	"kinds with no bearing are passed over": {
		[]string{volume("a", ""), "{apiVersion: v1, kind: Service}", "{apiVersion: example.com/v1, kind: Pod}",
			"{apiVersion: events.k8s.io/v1, kind: Event}", "{apiVersion: storage.k8s.io/v1, kind: Future, metadata: {uid: u}}"}, nil},
	"a dump of claims alone":  {[]string{dumped(claim("data", "volumeName: a"), completed, "phase: Bound, capacity: {storage: 1Gi}")}, nil},
	"a dump of volumes alone": {[]string{dumped(volume("a", "claimRef: {namespace: app, name: data, uid: u}"), "", "phase: Bound")}, nil},
	"a dump of pods alone":    {[]string{dumped(pod("web", "nodeName: a"), "", "phase: Pending")}, nil},
	"a dump from a newer API": {[]string{dumped(volume("a", "future: true"), "", "phase: Available")}, nil},
	"a manifest of a claim that exists": {
		[]string{dumped(claim("data", "volumeName: a"), completed, "phase: Bound, capacity: {storage: 1Gi}"), claim("data", "")}, nil},
}

func TestFiles(t *testing.T) {
	for name, c := range offlineCases {
		t.Run(name, func(t *testing.T) {
			result, err := offline(c.documents...)
			if err != nil {
				t.Fatal(err)
			}
			var got []string
			for _, finding := range result.Findings {
				got = append(got, fmt.Sprint(finding.Cause, " ", finding.Object))
				for _, fix := range finding.Fixes {
					if fix.Command != "" && !strings.HasPrefix(fix.Command, "kubectl get ") {
						t.Errorf("%q acts on an object that is not applied", fix.Command)
					}
				}
			}
			if !slices.Equal(got, c.want) {
				t.Errorf("findings are %v, want %v\n%s", got, c.want, text(result))
			}
		})
	}
}

func TestAMisspeltKindDoesNotHideAnObject(t *testing.T) {
	for header, want := range map[string]string{
		"apiVersion: apps/v1, kind: Deployement":   "did you mean apiVersion apps/v1, kind Deployment?",
		"apiVersion: v1, kind: Job":                "did you mean apiVersion batch/v1, kind Job?",
		"apiVersion: batch/v1beta1, kind: CronJob": "did you mean apiVersion batch/v1, kind CronJob?",
		"apiVersion: v1, kind: PVC":                "v1 has no such kind",
	} {
		if _, err := offline(volume("a", ""), "{"+header+", metadata: {name: n1}}"); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: error is %v, want %q", header, err, want)
		}
	}
}

func TestTextFromObjectsStaysText(t *testing.T) {
	const odd = `it's $(echo run) "},{"op": ; ` + "`echo run`"
	quoted, err := json.Marshal(odd)
	if err != nil {
		t.Fatal(err)
	}
	result, err := offline(
		strings.Replace(dumped(claim("NAME", ""), "", "phase: Pending"), "'NAME'", string(quoted), 1),
		dumped(volume("a", "claimRef: {namespace: default, name: "+string(quoted)+", uid: old}"), "", "phase: Bound"),
		dumped(claim("b", `storageClassName: "\e[2J\u202e\nFix: x"`), "", "phase: Pending"))
	if err != nil {
		t.Fatal(err)
	}
	if drawn := text(result); strings.ContainsAny(drawn, "\x1b\u202e") || strings.Contains(drawn, "\nFix: x") {
		t.Errorf("control characters got through:\n%q", drawn)
	}

	// A shell function stands in for kubectl, and prints the words that it is given.
	finding := pick.First(result.Findings, func(f *report.Finding) bool { return f.Cause == report.ReservedForOldClaim })
	output, err := exec.Command("sh", "-c", `kubectl() { printf '%s\0' "$@"; }; `+finding.Fixes[0].Command).Output()
	if err != nil {
		t.Fatal(err)
	}
	words := strings.Split(strings.TrimSuffix(string(output), "\x00"), "\x00")
	var ops []remedy.Op
	if err := json.Unmarshal([]byte(words[len(words)-1]), &ops); err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(`{"namespace":"default","name":`+string(quoted)+`}`, string(ops[len(ops)-1].Value)); diff != "" || len(words) != 5 {
		t.Errorf("kubectl gets %q\n%s", words, diff)
	}
}

func TestStyleColorsAndWrapsProseButNotCommands(t *testing.T) {
	result, err := offline(dumped(claim("data", ""), "", "phase: Pending"),
		dumped(volume("a", "capacity: {storage: 1M}"), "", "phase: Available"))
	if err != nil {
		t.Fatal(err)
	}
	var out strings.Builder
	if err := result.Render(&out, report.Style{Color: true, Width: 40}); err != nil {
		t.Fatal(err)
	}
	command, _, _ := strings.Cut(result.Findings[0].Fixes[0].Command, "\n")
	if !strings.Contains(out.String(), "\x1b[36m"+command+"\x1b[0m\n") ||
		!strings.Contains(out.String(), "No volume fits the claim, and none\n") {
		t.Errorf("drawn as\n%s", &out)
	}
}

func FuzzFiles(f *testing.F) {
	for _, c := range offlineCases {
		f.Add(strings.Join(c.documents, "\n---\n"))
	}
	f.Fuzz(func(t *testing.T, source string) {
		if result, err := offline(source); err == nil && strings.ContainsRune(text(result), '\x1b') {
			t.Error("an escape got through")
		}
	})
}
