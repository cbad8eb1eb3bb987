package staticpods

import (
	"errors"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/rules/podvolumes"
)

const sample = `apiVersion: v1
kind: Pod
metadata:
  name: web
spec:
  volumes:
  - name: site
    hostPath:
      path: /srv/site
  - name: cache
    emptyDir: {}
  containers:
  - name: web
    volumeMounts:
    - name: site
      mountPath: /site
      readOnly: true
    - name: cache
      mountPath: /cache
`

// archive stands in for the state directory, so that saving can fail.
type archive struct {
	texts map[string][]byte
	full  bool
}

func (a *archive) Manifests() (map[string][]byte, error) { return maps.Clone(a.texts), nil }

func (a *archive) SaveManifest(name string, text []byte) error {
	if a.full {
		return errors.New("no space left")
	}
	a.texts[name] = text
	return nil
}

func (a *archive) ForgetManifest(name string) error {
	delete(a.texts, name)
	return nil
}

// folder scans a directory when told to, on a clock of its own.
type folder struct {
	*testing.T
	source  *Source
	archive *archive
	pods    map[types.UID]*corev1.Pod
	read    bool
	now     time.Time
}

func newFolder(t *testing.T, saved map[string][]byte) *folder {
	f := &folder{T: t, archive: &archive{texts: saved}, pods: map[types.UID]*corev1.Pod{}, now: time.Now()}
	f.source = &Source{
		Directory: t.TempDir(), Node: "node", Archive: f.archive,
		SetPod:    func(pod *corev1.Pod) { f.pods[pod.UID] = pod },
		DeletePod: func(uid types.UID) { delete(f.pods, uid) },
		Read:      func() { f.read = true },
	}
	f.after(f.source.restore())
	return f
}

// after scans once a change has been made.
func (f *folder) after(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
	f.source.scan(f.now, nil)
}

func (f *folder) path(name string) string { return filepath.Join(f.source.Directory, name) }

func (f *folder) save(name, text string) { f.after(os.WriteFile(f.path(name), []byte(text), 0o644)) }

func (f *folder) wait() {
	f.now = f.now.Add(absence)
	f.after(nil)
}

// expect checks the host path of the only pod, which is "" for no pod, and the problems.
func (f *folder) expect(hostPath, problem string) {
	f.Helper()
	got, problems := "", strings.Join(f.source.Problems(), "\n")
	for _, pod := range f.pods {
		got += pod.Spec.Volumes[0].HostPath.Path
	}
	if got != hostPath || !strings.Contains(problems, problem) || (problem == "") != (problems == "") {
		f.Errorf("got %q with problems %q, want %q with %q", got, problems, hostPath, problem)
	}
}

func TestAManifestCutAtAnyByteChangesNothing(t *testing.T) {
	f := newFolder(t, map[string][]byte{})
	text := sample + "---\n" + strings.Replace(sample, "name: web", "name: other", 1)
	f.save("web.yaml", text)
	whole := maps.Clone(f.pods)
	for length := range len(text) {
		f.save("web.yaml", text[:length])
		if len(whole) != 2 || !equality.Semantic.DeepEqual(f.pods, whole) {
			t.Fatalf("the pods changed with %q", text[:length])
		}
	}
	f.save("web.yaml", sample+"# The other pod is gone.\n")
	f.expect("/srv/site", "")
}

func TestAPodOutlivesTheWaysInWhichEditorsSave(t *testing.T) {
	f := newFolder(t, map[string][]byte{})
	f.save("web.yaml", sample)
	f.after(os.Rename(f.path("web.yaml"), f.path("web.yaml~")))
	f.expect("/srv/site", "")
	f.save("web.yaml", strings.Replace(sample, "/srv/site", "/srv/new", 1))
	f.wait()
	f.expect("/srv/new", "")

	f.save("copy of web.yaml", sample)
	f.expect("/srv/new", "defined twice")
	f.after(os.Rename(f.path("copy of web.yaml"), f.path(".web.yaml.swp")))
	f.after(os.Rename(f.path("web.yaml"), f.path("z.yaml")))
	f.wait()
	f.expect("/srv/new", "")

	f.after(os.Remove(f.path("z.yaml")))
	f.wait()
	f.expect("", "")
	if len(f.archive.texts) > 0 {
		t.Errorf("the archive still has %q", f.archive.texts)
	}
}

func TestPodsAreKeptWhileTheDirectoryOrTheArchiveFails(t *testing.T) {
	f := newFolder(t, map[string][]byte{})
	f.save("web.yaml", sample)
	f.archive.full = true
	f.save("web.yaml", strings.Replace(sample, "/srv/site", "/srv/new", 1))
	f.expect("/srv/site", "no space left")
	f.after(os.RemoveAll(f.source.Directory))
	f.wait()
	f.expect("/srv/site", "whose pods are kept")
}

func TestTheDirectoryIsNotReadWhileAPodIsUnknown(t *testing.T) {
	f := newFolder(t, map[string][]byte{"web.yaml": []byte(sample[:40])})
	f.save("web.yaml", "{")
	f.wait()
	if f.read {
		t.Error("with both a manifest and its copy damaged, teardown was allowed")
	}
	f.save("web.yaml", sample)
	if !f.read {
		t.Error("a mended manifest did not end the wait")
	}
}

func TestABadManifestNamesItsFileAndField(t *testing.T) {
	for _, c := range [][3]string{
		{"kind: Pod", "kind: Deployment", "only pods"},
		{"name: web", "name: ../web", "metadata.name"},
		{"- name: site", "- name: ../site", "spec.volumes[0].name"},
		{"- name: cache", "- name: site", "spec.volumes[1].name"},
		{"- name: cache", "- name: other", "volumeMounts[1].name"},
		{"/srv/site", "srv/site", "spec.volumes[0].hostPath.path"},
		{"emptyDir: {}", "emptyDir: {}\n    nfs: {server: a, path: /}", "one kind"},
		{"readOnly: true", "subPath: a/../../b", "volumeMounts[0].subPath"},
		{"readOnly", "readonly", "readonly"},
		{"spec:", "spec:\n  nodeName: other", "spec.nodeName"},
		{"spec:", "spec:\n  securityContext: {runAsUser: -1}", "securityContext"},
	} {
		_, err := parse("web.yaml", []byte(strings.Replace(sample, c[0], c[1], 1)), "node")
		if err == nil || !strings.Contains(err.Error(), "web.yaml") || !strings.Contains(err.Error(), c[2]) {
			t.Errorf("%q: got %v", c[1], err)
		}
	}
}

func FuzzAdmittedNamesAreSafeAsPaths(f *testing.F) {
	f.Add([]byte(sample))
	f.Add([]byte(`{"apiVersion":"v1","kind":"Pod","metadata":{"name":"a","namespace":".."}}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		pods, _ := parse("pod.yaml", text, "node")
		for _, pod := range pods {
			names := []string{pod.Namespace, pod.Name, string(pod.UID)}
			for _, use := range podvolumes.Uses(pod) {
				names = append(names, use.Volume.Name)
			}
			for _, container := range pod.Spec.Containers {
				names = append(names, container.Name)
			}
			for _, name := range names {
				if !filepath.IsLocal(name) || strings.ContainsAny(name, "/_\x00") || name == "." {
					t.Errorf("%q was admitted", name)
				}
			}
		}
	})
}
