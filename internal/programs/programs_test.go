package programs_test

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/stowage/stowage/internal/programs"
	"github.com/stowage/stowage/internal/testkit/must"
)

const script = "#!/bin/sh\necho installed\n"

// release serves kube-scheduler as body, under the checksum of script.
func release(t *testing.T, version, body string) (programs.Finder, *httptest.Server) {
	t.Setenv("PATH", t.TempDir())
	path := "/v" + version + "/bin/" + runtime.GOOS + "/" + runtime.GOARCH + "/kube-scheduler"
	mux := http.NewServeMux()
	mux.HandleFunc(path, func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprint(w, body) })
	mux.HandleFunc(path+".sha256", func(w http.ResponseWriter, _ *http.Request) {
		_, _ = fmt.Fprintf(w, "%x", sha256.Sum256([]byte(script)))
	})
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	return programs.Finder{Cache: t.TempDir(), ReleaseURL: server.URL, Progress: new(strings.Builder)}, server
}

func TestADownloadRunsAndIsCached(t *testing.T) {
	finder, server := release(t, programs.Version, script)
	path, err := finder.Find(t.Context(), "kube-scheduler")
	if err != nil {
		t.Fatal(err)
	}
	if out, err := exec.Command(path).Output(); err != nil || string(out) != "installed\n" {
		t.Errorf("the program printed %q, error %v", out, err)
	}
	if progress := fmt.Sprint(finder.Progress); !strings.Contains(progress, "Downloading") {
		t.Errorf("progress is %q", progress)
	}
	server.Close()
	if again, err := finder.Find(t.Context(), "kube-scheduler"); err != nil || again != path {
		t.Errorf("with the server gone, got %q, %v", again, err)
	}
}

func TestABadDownloadLeavesNothing(t *testing.T) {
	finder, _ := release(t, programs.Version, script+"echo altered\n")
	for name, want := range map[string]string{"kube-scheduler": "SHA-256", "kube-apiserver": "404"} {
		if _, err := finder.Find(t.Context(), name); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error about %s", name, err, want)
		}
	}
	if left, _ := filepath.Glob(filepath.Join(finder.Cache, "*", "*")); len(left) > 0 {
		t.Errorf("left %v", left)
	}
}

func TestPathComesFirst(t *testing.T) {
	finder, _ := release(t, programs.Version, script)
	own := filepath.Join(os.Getenv("PATH"), "kube-scheduler")
	if err := os.WriteFile(own, []byte(script), 0o700); err != nil {
		t.Fatal(err)
	}
	if path, err := finder.Find(t.Context(), "kube-scheduler"); err != nil || path != own {
		t.Errorf("got %q, %v; want %s", path, err, own)
	}
}

func TestAChosenControlPlaneIsTheOnlySourceOfItsPrograms(t *testing.T) {
	finder, _ := release(t, "1.99.1", script)
	onPath, built := os.Getenv("PATH"), t.TempDir()
	for _, path := range []string{onPath + "/kube-scheduler", onPath + "/kubectl", built + "/kube-scheduler"} {
		must.Do(t, os.WriteFile(path, []byte(script), 0o700))
	}
	downloaded := filepath.Join(finder.Cache, "kubernetes-1.99.1")
	for choice, dir := range map[string]string{
		"1.99.1": downloaded, "v1.99.1": downloaded, built: built, t.TempDir(): "", "1.99": "", "1.98.0": "", "../1.99.1": "",
	} {
		finder.ControlPlane = choice
		path, err := finder.Find(t.Context(), "kube-scheduler")
		if dir == "" && (err == nil || !strings.Contains(err.Error(), "STOWAGE_KUBERNETES")) || dir != "" && filepath.Dir(path) != dir {
			t.Errorf("%s: got %q, %v; want it in %q", choice, path, err, dir)
		}
		if path, err := finder.Find(t.Context(), "kubectl"); filepath.Dir(path) != onPath {
			t.Errorf("%s: kubectl is %q, %v", choice, path, err)
		}
	}
}

func TestMicromambaInstallsThePinnedVersion(t *testing.T) {
	micromamba, err := exec.LookPath("micromamba")
	if err != nil {
		t.Skip("micromamba is not on PATH")
	}
	finder, _ := release(t, programs.Version, script)
	if err := os.Symlink(micromamba, filepath.Join(os.Getenv("PATH"), "micromamba")); err != nil {
		t.Fatal(err)
	}
	path, err := finder.Find(t.Context(), "kube-scheduler")
	if err != nil {
		t.Fatal(err)
	}
	if out, err := exec.Command(path, "--version").Output(); err != nil || !strings.Contains(string(out), programs.Version) {
		t.Errorf("--version printed %q, error %v", out, err)
	}
}
