package testenv

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gofrs/flock"

	"github.com/stowage/stowage/internal/testkit/must"
)

// CondaProgram returns a program from PATH, else has micromamba install its package, such as etcd=3.6.0, in the user's cache.
func CondaProgram(tb testing.TB, program, pkg string) string {
	tb.Helper()
	if path, err := exec.LookPath(program); err == nil {
		return path
	}
	prefix := filepath.Join(must.Get(os.UserCacheDir())(tb), "stowage", strings.ReplaceAll(pkg, "=", "-"))
	path, complete := filepath.Join(prefix, "bin", program), filepath.Join(prefix, "complete")

	must.Do(tb, os.MkdirAll(filepath.Dir(prefix), 0o755))
	lock := flock.New(prefix + ".lock")
	must.Do(tb, lock.Lock())
	defer func() { must.Do(tb, lock.Unlock()) }()
	if _, err := os.Stat(complete); err == nil {
		return path
	}
	install := exec.Command("micromamba", "create", "--yes", "--quiet", "--prefix", prefix,
		"--override-channels", "--channel", "conda-forge", pkg)
	must.Do(tb, os.RemoveAll(prefix))
	if output, err := install.CombinedOutput(); err != nil {
		tb.Fatalf("%s is not on PATH, and installing it failed: %s: %v\n%s", program, install, err, output)
	}
	must.Do(tb, os.WriteFile(complete, nil, 0o644))
	return path
}
