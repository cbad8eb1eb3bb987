//go:build linux

package chart

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func TestHelmRunsAdoptAsAPostRenderer(t *testing.T) {
	bin, home := filepath.Dir(testenv.Binary(t)), t.TempDir()
	program := testenv.CondaProgram(t, "helm", "kubernetes-helm="+helmVersion)
	run := func(args ...string) string {
		cmd := exec.Command(program, args...)
		cmd.Env = []string{"HOME=" + home, "KUBECONFIG=" + filepath.Join(home, "none"), "PATH=" + bin}
		output, err := cmd.CombinedOutput()
		if err != nil {
			t.Fatalf("helm %q: %v\n%s", args, err, output)
		}
		return string(output)
	}
	chart := filepath.Join(home, "disks")
	must.Do(t, os.CopyFS(filepath.Join(chart, "templates"), os.DirFS("../../internal/adopt/testdata")))
	must.Do(t, os.WriteFile(filepath.Join(chart, "Chart.yaml"), []byte("{apiVersion: v2, name: disks, version: 1.0.0}"), 0o600))

	renderer := []string{"--post-renderer=stowage-adopt"}
	if strings.HasPrefix(run("version", "--short"), "v3.") {
		renderer = []string{"--post-renderer=stowage", "--post-renderer-args=adopt", "--post-renderer-args=--filename=-"}
	} else {
		run("plugin", "install", "../../deploy/helm-plugin")
	}
	output := run(append(append([]string{"template", chart}, renderer...), "--post-renderer-args=--image=example.com/stowage:v1")...)
	if strings.Count(output, "image: example.com/stowage:v1") != 2 || strings.Count(output, "kind: ClusterRoleBinding") != 2 ||
		strings.Contains(output, "csi-provisioner") {
		t.Errorf("helm rendered:\n%s", output)
	}
}
