//go:build linux

package release

import (
	"encoding/json"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

var (
	dist  = flag.Bool("dist", false, "try the archive that goreleaser left in dist")
	clone = flag.Bool("clone", false, "try a binary built from a clone of HEAD")
)

func TestMain(m *testing.M) { testenv.Main(m) }

// The linker ignores -X for a variable that does not exist.
func TestBuildsStampTheirVersion(t *testing.T) {
	testenv.SkipIfShort(t, "links programs")
	for _, name := range []string{".goreleaser.yaml", "Dockerfile"} {
		content, err := os.ReadFile(filepath.Join(testenv.Root(t), name))
		must.Do(t, err)
		stamp := regexp.MustCompile(`-X \S+=`).Find(content)
		if got := run(t, ".", "go", "run", "-ldflags="+string(stamp)+"v1.2.3", "./testdata/version"); got != "v1.2.3" {
			t.Errorf("with the flags of %s the version is %q, want v1.2.3", name, got)
		}
	}
}

func TestArchiveRunsTheQuickStart(t *testing.T) {
	if !*dist {
		t.Skip("needs goreleaser's output, and -dist")
	}
	dir := filepath.Join(testenv.Root(t), "dist")
	content, err := os.ReadFile(filepath.Join(dir, "metadata.json"))
	must.Do(t, err)
	var release struct{ Version string }
	must.Do(t, json.Unmarshal(content, &release))

	unpacked := t.TempDir()
	run(t, unpacked, "tar", "-xzf", filepath.Join(dir, "stowage_"+release.Version+"_linux_"+runtime.GOARCH+".tar.gz"))
	for _, name := range []string{"LICENSE", "docs/install.md", "deploy/stowage/templates/_shared.tpl", "examples/quickstart.yaml"} {
		if _, err := os.Stat(filepath.Join(unpacked, name)); err != nil {
			t.Errorf("the archive lacks a file: %v", err)
		}
	}
	binary := filepath.Join(unpacked, "stowage")
	if got := run(t, unpacked, binary, "version"); !strings.HasPrefix(got, "stowage v"+release.Version+" ") {
		t.Errorf("it calls itself %q, want version %s", got, release.Version)
	}
	quickStart(t, binary)
}

func TestCloneRunsTheQuickStart(t *testing.T) {
	if !*clone {
		t.Skip("compiles everything again, so it needs -clone")
	}
	source, binary := t.TempDir(), filepath.Join(t.TempDir(), "stowage")
	run(t, source, "git", "clone", "--quiet", "file://"+testenv.Root(t), ".")
	run(t, source, "go", "build", "-o", binary, "./cmd/stowage")
	must.Do(t, os.RemoveAll(source))
	quickStart(t, binary)
}

func quickStart(t *testing.T, binary string) {
	if os.Geteuid() == 0 {
		testenv.RequireRoot(t)
	}
	empty, sandbox := t.TempDir(), filepath.Join(t.TempDir(), "sandbox")
	t.Cleanup(func() {
		run(t, empty, binary, "down", "--purge", "--dir", sandbox)
		if _, err := os.Stat(sandbox); !os.IsNotExist(err) {
			t.Errorf("the sandbox outlived its purge: %v", err)
		}
	})
	t.Log(run(t, empty, binary, "up", "--example", "--dir", sandbox))

	var status struct {
		Volumes []struct{ State, Path string }
	}
	must.Do(t, json.Unmarshal([]byte(run(t, empty, binary, "status", "-o", "json", "--dir", sandbox)), &status))
	if len(status.Volumes) != 1 || status.Volumes[0].State != "Mounted" {
		t.Fatalf("the volumes are %+v, want one that is mounted", status.Volumes)
	}
	must.Do(t, os.WriteFile(filepath.Join(status.Volumes[0].Path, "hello"), []byte("hello"), 0o600))
}

func run(t *testing.T, dir, program string, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	output, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", cmd, err, output, stderr.String())
	}
	return string(output)
}
