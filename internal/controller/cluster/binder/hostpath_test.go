//go:build linux

package binder

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func fileIn(t *testing.T, dir string) string {
	t.Helper()
	must.Do(t, os.MkdirAll(dir, 0o700))
	file := filepath.Join(dir, "data")
	must.Do(t, os.WriteFile(file, nil, 0o600))
	return file
}

func TestRemovalFollowsNoLinkOutOfItsRoot(t *testing.T) {
	root, outside := t.TempDir(), t.TempDir()
	precious := fileIn(t, filepath.Join(outside, "volume"))
	must.Do(t, os.Symlink(outside, filepath.Join(root, "link")))
	if err := removeUnder(root, filepath.Join(root, "link", "volume")); err == nil {
		t.Error("a path through a link was accepted")
	}
	must.Do(t, removeUnder(root, filepath.Join(root, "link")))
	must.Do(t, removeUnder(root, filepath.Join(root, "never", "made")))
	_, err := os.Stat(precious)
	must.Do(t, err)
}

func TestRemovalRefusesATreeWithAMount(t *testing.T) {
	testenv.RequireRoot(t)
	root, outside := t.TempDir(), t.TempDir()
	precious := fileIn(t, outside)
	target := filepath.Join(root, "volume", "mounted")
	must.Do(t, os.MkdirAll(target, 0o700))
	must.Do(t, unix.Mount(outside, target, "", unix.MS_BIND, ""))
	t.Cleanup(func() { must.Do(t, unix.Unmount(target, 0)) })
	if err := removeUnder(root, filepath.Join(root, "volume")); err == nil {
		t.Error("the tree was removed")
	}
	_, err := os.Stat(precious)
	must.Do(t, err)
}
