// Package testenv gives tests real things to run: the stowage binary, the
// Kubernetes programs, and a mount namespace of their own.
package testenv

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gofrs/flock"

	"github.com/stowage/stowage/internal/programs"
)

// Patience is how long a test waits for a condition. It is generous because it
// only bounds a failure.
const Patience = 2 * time.Minute

// Main runs a package's tests, as root in a private mount namespace.
func Main(m *testing.M) {
	Isolate()
	os.Exit(m.Run())
}

// RequireRoot skips a test that cannot mount. Where STOWAGE_TEST_ROOT is set,
// as in CI, it fails the test instead.
func RequireRoot(tb testing.TB) {
	tb.Helper()
	if isolated() {
		return
	}
	const reason = "needs root, to mount in a private mount namespace (and a TestMain that calls testenv.Main)"
	if os.Getenv("STOWAGE_TEST_ROOT") != "" {
		tb.Fatal(reason)
	}
	tb.Skip(reason)
}

// SkipIfShort skips a slow test under -short. Whatever builds the binary or starts a cluster calls it.
func SkipIfShort(tb testing.TB, reason string) {
	tb.Helper()
	if testing.Short() {
		tb.Skip("too slow for -short: it " + reason)
	}
}

// Eventually waits until check returns nil, and fails the test with its last
// error if it never does.
func Eventually(tb testing.TB, what string, check func() error) {
	tb.Helper()
	deadline := time.Now().Add(Patience)
	for pause := 2 * time.Millisecond; ; pause = min(2*pause, 200*time.Millisecond) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			tb.Fatalf("gave up waiting for %s: %v", what, err)
		}
		time.Sleep(pause)
	}
}

var moduleRoot = sync.OnceValues(func() (string, error) {
	goMod, err := exec.Command("go", "env", "GOMOD").Output()
	return filepath.Dir(strings.TrimSpace(string(goMod))), err
})

// Root returns the top directory of the repository.
func Root(tb testing.TB) string {
	tb.Helper()
	root, err := moduleRoot()
	if err != nil {
		tb.Fatalf("find the module: %v", err)
	}
	return root
}

// The test binaries of all packages build to one path, so only the first links.
var binary = sync.OnceValues(func() (path string, err error) {
	root, err := moduleRoot()
	if err != nil {
		return "", err
	}
	path = filepath.Join(root, "bin", "stowage")
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return "", err
	}
	lock := flock.New(path + ".lock")
	if err := lock.Lock(); err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, lock.Unlock()) }()
	build := exec.Command("go", "build", "-ldflags=-s -w", "-o", path, "./cmd/stowage")
	build.Dir = root
	if output, err := build.CombinedOutput(); err != nil {
		return "", fmt.Errorf("%w\n%s", err, output)
	}
	return path, nil
})

// Binary returns the path of stowage, built from this checkout.
func Binary(tb testing.TB) string {
	tb.Helper()
	SkipIfShort(tb, "builds and runs stowage")
	path, err := binary()
	if err != nil {
		tb.Fatalf("build stowage: %v", err)
	}
	return path
}

// Program returns the path of a program of the Kubernetes release, and installs
// it if need be.
func Program(tb testing.TB, name string) string {
	tb.Helper()
	SkipIfShort(tb, "runs "+name)
	finder, err := programs.NewFinder(os.Stderr)
	if err != nil {
		tb.Fatal(err)
	}
	path, err := finder.Find(context.Background(), name)
	if err != nil {
		tb.Fatal(err)
	}
	return path
}
