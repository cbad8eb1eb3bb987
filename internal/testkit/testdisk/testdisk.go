//go:build linux

// Package testdisk gives a test a filesystem of its own.
package testdisk

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// Mount makes a filesystem with these options to mkfs, and returns where it is mounted until the test ends. It needs root.
func Mount(tb testing.TB, filesystem string, size int64, options ...string) string {
	tb.Helper()
	testenv.RequireRoot(tb)
	top := tb.TempDir()
	file, dir := filepath.Join(top, "disk"), filepath.Join(top, "mnt")
	must.Do(tb, errors.Join(os.WriteFile(file, nil, 0o600), os.Truncate(file, size), os.Mkdir(dir, 0o700)))
	for _, args := range [][]string{
		slices.Concat([]string{"mkfs." + filesystem, "-q"}, options, []string{file}),
		{"mount", "-o", "loop", file, dir},
	} {
		if output, err := exec.Command(args[0], args[1:]...).CombinedOutput(); err != nil {
			tb.Fatalf("%q: %v\n%s", args, err, output)
		}
	}
	// The loop device goes with the mount.
	tb.Cleanup(func() { testenv.Eventually(tb, "unmount "+dir, func() error { return unix.Unmount(dir, 0) }) })
	return dir
}
