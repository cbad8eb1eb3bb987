//go:build linux

package chart

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

const (
	chartDir    = "../../deploy/stowage"
	helmVersion = "4.2.0"
)

func TestMain(m *testing.M) { testcluster.Main(m) }

// helm runs away from the user's own settings and cluster.
func helm(t *testing.T, args ...string) (string, error) {
	t.Helper()
	home := t.TempDir()
	cmd := exec.Command(testenv.CondaProgram(t, "helm", "kubernetes-helm="+helmVersion), args...)
	cmd.Env = []string{"HOME=" + home, "KUBECONFIG=" + filepath.Join(home, "none")}
	output, err := cmd.CombinedOutput()
	return string(output), err
}
