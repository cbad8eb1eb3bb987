package explain

import (
	"context"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/controller/csi/sidecar"
	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/manifest"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

var show = flag.Bool("show", false, "print each finding as the command would")

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	testcluster.Main(m)
}

// scene is one namespace of the shared cluster. In all text given to its
// methods, @ stands for the namespace, which keeps cluster-wide names apart.
type scene struct {
	*testing.T
	cluster *testcluster.Cluster
	name    string
	home    string
	met     *sync.Map
}

func (s scene) expand(text string) string { return strings.ReplaceAll(text, "@", s.name) }

func (s scene) create(documents ...string) {
	s.Helper()
	objects, err := manifest.Parse("scene", strings.NewReader(s.expand(strings.Join(documents, "\n---\n"))))
	must.Do(s, err)
	for _, object := range objects {
		u := new(unstructured.Unstructured)
		must.Do(s, u.UnmarshalJSON(object.JSON))
		u.SetNamespace(s.name)
		must.Do(s, s.cluster.Client.Create(s.Context(), u, client.FieldValidation("Strict")))
	}
}

// object returns a handle on KIND/NAME, for the kinds that scenes change.
func (s scene) object(target string) *unstructured.Unstructured {
	kind, name, _ := strings.Cut(s.expand(target), "/")
	u := new(unstructured.Unstructured)
	u.SetAPIVersion("v1")
	u.SetKind(map[string]string{"pvc": input.KindClaim, "pv": input.KindVolume, "pod": input.KindPod, "node": input.KindNode}[kind])
	u.SetNamespace(s.name)
	u.SetName(name)
	return u
}

func (s scene) patch(target, patch string) {
	s.Helper()
	must.Do(s, s.cluster.Client.Patch(s.Context(), s.object(target), client.RawPatch(types.MergePatchType, []byte(s.expand(patch)))))
}

func (s scene) status(target, status string) {
	s.Helper()
	patch := client.RawPatch(types.MergePatchType, []byte(`{"status":`+s.expand(status)+`}`))
	must.Do(s, s.cluster.Client.Status().Patch(s.Context(), s.object(target), patch))
}

func (s scene) delete(target string) {
	s.Helper()
	must.Do(s, s.cluster.Client.Delete(s.Context(), s.object(target)))
}

func (s scene) field(target string, path ...string) string {
	u := s.object(target)
	if err := s.cluster.Client.Get(s.Context(), client.ObjectKeyFromObject(u), u); err != nil {
		return err.Error()
	}
	value, _, _ := unstructured.NestedString(u.Object, path...)
	return value
}

func (s scene) await(target, want string, path ...string) {
	s.Helper()
	testenv.Eventually(s, fmt.Sprintf("%s to have %v %s", target, path, want), func() error {
		if got := s.field(target, path...); !strings.Contains(got, s.expand(want)) {
			return fmt.Errorf("it is %q", got)
		}
		return nil
	})
}

func (s scene) bound(claim string) {
	s.Helper()
	s.await("pvc/"+claim, string(corev1.ClaimBound), "status", "phase")
}

func (s scene) query(target string) input.Query {
	query := input.Query{Namespace: s.name, KubectlFlags: []string{"--kubeconfig=" + s.cluster.Kubeconfig}}
	if target != "" {
		var err error
		query.Target, err = input.ParseTarget(s.expand(target))
		must.Do(s, err)
	}
	return query
}

func text(result *report.Report) string {
	var out strings.Builder
	if err := result.Render(&out, report.Style{}); err != nil {
		return err.Error()
	}
	return out.String()
}

// poll explains the target after a pause. Each try lists every kind, and without
// the pause the tries would starve the controllers that they wait for.
func (s scene) poll(target string) (*report.Report, error) {
	time.Sleep(250 * time.Millisecond)
	return Cluster(s.Context(), s.cluster.Config, s.query(target))
}

// expect waits until the target has a finding of the cause, drawn with each of the phrases.
func (s scene) expect(target string, cause report.Cause, phrases ...string) (finding *report.Finding) {
	s.Helper()
	testenv.Eventually(s, string(cause), func() error {
		result, err := s.poll(target)
		if err != nil {
			return err
		}
		finding = pick.First(result.Findings, func(f *report.Finding) bool { return f.Cause == cause })
		if finding == nil {
			return fmt.Errorf("got\n%s", text(result))
		}
		drawn := text(&report.Report{Findings: []*report.Finding{finding}, Targeted: true})
		for _, phrase := range phrases {
			if !strings.Contains(drawn, s.expand(phrase)) {
				return fmt.Errorf("no %q in\n%s", phrase, drawn)
			}
		}
		if *show {
			fmt.Print(strings.ReplaceAll(drawn, " --kubeconfig="+s.cluster.Kubeconfig, ""))
		}
		return nil
	})
	if broken := pick.All(finding.Chain, func(l report.Link) bool { return l.Broken }); len(broken) != 1 || len(finding.Fixes) == 0 {
		s.Errorf("%s has %d broken links and %d fixes", cause, len(broken), len(finding.Fixes))
	}
	assertBounded(s.T, finding)
	s.met.Store(cause, true)
	return finding
}

// assertBounded checks that no fix opens an editor, or waits without a limit.
func assertBounded(t *testing.T, finding *report.Finding) {
	t.Helper()
	for _, fix := range finding.Fixes {
		for line := range strings.Lines(fix.Command) {
			waits := strings.Contains(line, " delete ") || strings.Contains(line, " wait ")
			bounded := strings.Contains(line, "--timeout=") || strings.Contains(line, "--wait=false")
			if strings.Contains(line, " edit ") || waits && !bounded {
				t.Errorf("a fix of %s can hang at %q", finding.Cause, line)
			}
		}
	}
}

// shell runs a command as a user would paste it.
func (s scene) shell(command string) (string, error) {
	ctx, cancel := context.WithTimeout(s.Context(), testenv.Patience)
	defer cancel()
	cmd := exec.CommandContext(ctx, "sh", "-c", command)
	cmd.WaitDelay = time.Second
	path := filepath.Dir(testenv.Program(s, "kubectl")) + string(os.PathListSeparator) + os.Getenv("PATH")
	cmd.Env = []string{"HOME=" + s.home, "TMPDIR=" + s.home, "KUBECONFIG=" + s.cluster.Kubeconfig, "PATH=" + path}
	output, err := cmd.CombinedOutput()
	return string(output), err
}

// command returns the command of the fix whose description has the phrase.
func (s scene) command(finding *report.Finding, phrase string) string {
	s.Helper()
	i := slices.IndexFunc(finding.Fixes, func(fix report.Fix) bool { return strings.Contains(fix.Description, s.expand(phrase)) })
	if i < 0 || finding.Fixes[i].Command == "" {
		s.Fatalf("no command to %q among %+v", phrase, finding.Fixes)
	}
	return finding.Fixes[i].Command
}

func (s scene) apply(finding *report.Finding, phrase string) {
	s.Helper()
	command := s.command(finding, phrase)
	if output, err := s.shell(command); err != nil {
		s.Fatalf("%s\n%v\n%s", command, err, output)
	}
}

// clear waits until the target, or with none the namespace, has no finding.
func (s scene) clear(target string) {
	s.Helper()
	testenv.Eventually(s, "the findings to go", func() error {
		result, err := s.poll(target)
		if err == nil && len(result.Findings) > 0 {
			return fmt.Errorf("got\n%s", text(result))
		}
		return err
	})
}

// cure applies a fix and sees the claim "data" bound, with nothing else stuck.
func (s scene) cure(finding *report.Finding, phrase string) {
	s.Helper()
	s.apply(finding, phrase)
	s.bound("data")
	s.clear("")
}

func (s scene) runController(options controller.Options) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- controller.Run(ctx, s.cluster.Config, options) }()
	s.Cleanup(func() {
		cancel()
		if err := <-done; err != nil {
			s.Error(err)
		}
	})
}

// driver runs the CSI driver csi.@ with its sidecars, and gives it the class @.
func (s scene) driver(options faultdriver.Options, classFields string) *faultdriver.Driver {
	options.Name = s.expand("csi.@")
	driver := faultdriver.Start(s, options)
	s.create(class("@", "csi.@", "allowVolumeExpansion: true, "+classFields))
	s.serve(driver)
	return driver
}

func (s scene) serve(driver *faultdriver.Driver) {
	s.runController(controller.Options{Controllers: []string{}, CSI: sidecar.Options{Addresses: []string{driver.Address}}})
}

// node adds the Ready node @-NAME, on which the drivers are registered. No kubelet runs.
func (s scene) node(name string, drivers ...string) {
	s.Helper()
	var list []string
	for _, driver := range drivers {
		list = append(list, fmt.Sprintf("{name: '%s', nodeID: '@-%s'}", driver, name))
	}
	s.create(fmt.Sprintf(`{apiVersion: storage.k8s.io/v1, kind: CSINode, metadata: {name: '@-%s'}, spec: {drivers: [%s]}}`,
		name, strings.Join(list, ", ")),
		fmt.Sprintf(`{apiVersion: v1, kind: Node,
  metadata: {name: '@-%[1]s', labels: {scene: '@', kubernetes.io/hostname: '@-%[1]s'},
  annotations: {volumes.kubernetes.io/controller-managed-attach-detach: 'true'}},
  status: {allocatable: {pods: 100}, conditions: [{type: Ready, status: 'True'}]}}`, name))
}

// The builders below take more fields in YAML's flow style, which replace those of the same name.
func flow(defaults, more string) string {
	var fields []string
	for field := range strings.SplitSeq(defaults, "; ") {
		if name, _, _ := strings.Cut(field, ":"); !strings.Contains(more, name+":") {
			fields = append(fields, field)
		}
	}
	return strings.Join(append(fields, more), ", ")
}

func claim(name, spec string) string {
	return fmt.Sprintf("{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: '%s'}, spec: {%s}}",
		name, flow("storageClassName: '@'; accessModes: [ReadWriteOnce]; resources: {requests: {storage: 1Gi}}", spec))
}

func volume(name, spec string) string {
	defaults := "storageClassName: '@'; accessModes: [ReadWriteOnce]; capacity: {storage: 1Gi}"
	if !strings.Contains(spec, "csi:") {
		defaults += "; local: {path: /nonexistent}; nodeAffinity: " + affinity("scene", "@")
	}
	return fmt.Sprintf("{apiVersion: v1, kind: PersistentVolume, metadata: {name: '%s'}, spec: {%s}}", name, flow(defaults, spec))
}

func affinity(label, value string) string {
	return fmt.Sprintf("{required: {nodeSelectorTerms: [{matchExpressions: [{key: %s, operator: In, values: ['%s']}]}]}}", label, value)
}

func class(name, provisioner, fields string) string {
	return fmt.Sprintf("{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: '%s'}, provisioner: '%s', %s}",
		name, provisioner, fields)
}

func podSpec(spec string) string {
	return flow("terminationGracePeriodSeconds: 0; nodeSelector: {scene: '@'}; "+
		"volumes: [{name: v, persistentVolumeClaim: {claimName: data}}]; "+
		"containers: [{name: c, image: none, volumeMounts: [{name: v, mountPath: /v}]}]", spec)
}

func pod(name, spec string) string {
	return fmt.Sprintf("{apiVersion: v1, kind: Pod, metadata: {name: '%s'}, spec: {%s}}", name, podSpec(spec))
}

const (
	late   = "volumeBindingMode: WaitForFirstConsumer"
	byHand = "kubernetes.io/no-provisioner"
)
