//go:build linux

package chart

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/gofrs/flock"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
)

const (
	chartDir    = "../../deploy/stowage"
	helmVersion = "4.2.0"
)

func TestMain(m *testing.M) { testcluster.Main(m) }

// findHelm returns the helm on PATH, else has micromamba install one in the user's cache.
func findHelm(t *testing.T) string {
	if path, err := exec.LookPath("helm"); err == nil {
		return path
	}
	cache, err := os.UserCacheDir()
	must.Do(t, err)
	prefix := filepath.Join(cache, "stowage", "helm-"+helmVersion)
	path, complete := filepath.Join(prefix, "bin", "helm"), filepath.Join(prefix, "complete")

	must.Do(t, os.MkdirAll(filepath.Dir(prefix), 0o755))
	lock := flock.New(prefix + ".lock")
	must.Do(t, lock.Lock())
	defer func() { must.Do(t, lock.Unlock()) }()
	if _, err := os.Stat(complete); err == nil {
		return path
	}
	install := exec.Command("micromamba", "create", "--yes", "--quiet", "--prefix", prefix,
		"--override-channels", "--channel", "conda-forge", "kubernetes-helm="+helmVersion)
	must.Do(t, os.RemoveAll(prefix))
	if output, err := install.CombinedOutput(); err != nil {
		t.Fatalf("helm is not on PATH, and installing it failed: %s: %v\n%s", install, err, output)
	}
	must.Do(t, os.WriteFile(complete, nil, 0o644))
	return path
}

// helm runs away from the user's own settings and cluster.
func helm(t *testing.T, args ...string) (string, error) {
	t.Helper()
	home := t.TempDir()
	cmd := exec.Command(findHelm(t), args...)
	cmd.Env = []string{"HOME=" + home, "KUBECONFIG=" + filepath.Join(home, "none")}
	output, err := cmd.CombinedOutput()
	return string(output), err
}
