//go:build linux

package binder

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/testkit/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func fileIn(t *testing.T, dir string) string {
	t.Helper()
	check(t, os.MkdirAll(dir, 0o700))
	file := filepath.Join(dir, "data")
	check(t, os.WriteFile(file, nil, 0o600))
	return file
}

func TestRemovalFollowsNoLinkOutOfItsRoot(t *testing.T) {
	root, outside := t.TempDir(), t.TempDir()
	precious := fileIn(t, filepath.Join(outside, "volume"))
	check(t, os.Symlink(outside, filepath.Join(root, "link")))
	if err := removeUnder(root, filepath.Join(root, "link", "volume")); err == nil {
		t.Error("a path through a link was accepted")
	}
	check(t, removeUnder(root, filepath.Join(root, "link")))
	check(t, removeUnder(root, filepath.Join(root, "never", "made")))
	_, err := os.Stat(precious)
	check(t, err)
}

func TestRemovalRefusesATreeWithAMount(t *testing.T) {
	testenv.RequireRoot(t)
	root, outside := t.TempDir(), t.TempDir()
	precious := fileIn(t, outside)
	target := filepath.Join(root, "volume", "mounted")
	check(t, os.MkdirAll(target, 0o700))
	check(t, unix.Mount(outside, target, "", unix.MS_BIND, ""))
	t.Cleanup(func() { check(t, unix.Unmount(target, 0)) })
	if err := removeUnder(root, filepath.Join(root, "volume")); err == nil {
		t.Error("the tree was removed")
	}
	_, err := os.Stat(precious)
	check(t, err)
}
