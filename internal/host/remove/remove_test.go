//go:build linux

package remove_test

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/host/remove"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// inTree moves to a new directory that holds these files.
func inTree(t *testing.T, files ...string) {
	t.Helper()
	t.Chdir(t.TempDir())
	for _, name := range files {
		must.Do(t, os.MkdirAll(filepath.Dir(name), 0o755))
		must.Do(t, os.WriteFile(name, []byte("data"), 0o644))
	}
}

func wantPresent(t *testing.T, path string, want bool) {
	t.Helper()
	if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) == want {
		t.Errorf("%s should be present: %t, but Lstat gives %v", path, want, err)
	}
}

func bind(t *testing.T, source, target string) {
	t.Helper()
	target, err := filepath.Abs(target)
	must.Do(t, err)
	must.Do(t, unix.Mount(source, target, "", unix.MS_BIND, ""))
	t.Cleanup(func() { must.Do(t, unix.Unmount(target, 0)) })
}

func TestATreeGoesAndWhatItLinksToStays(t *testing.T) {
	inTree(t, "tree/a/b/file", "tree/tree/file", "other/file")
	must.Do(t, os.Symlink("../../other", "tree/a/link"))
	must.Do(t, os.Symlink("other", "link"))
	for _, path := range []string{"tree/", "link/", "tree", "absent/too"} {
		must.Do(t, remove.Tree(path))
		wantPresent(t, filepath.Clean(path), false)
	}
	wantPresent(t, "other/file", true)
}

func TestDirectoriesThatShutOutTheirOwnerGo(t *testing.T) {
	inTree(t, "tree/readonly/file", "tree/closed/inner/file")
	must.Do(t, os.Chmod("tree/readonly", 0o555))
	must.Do(t, os.Chmod("tree/closed", 0))
	done := make(chan error)
	go func() {
		// Without capabilities root is an ordinary owner. The thread ends with the goroutine.
		runtime.LockOSThread()
		var none [2]unix.CapUserData
		done <- errors.Join(unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &none[0]), remove.Tree("tree"))
	}()
	must.Do(t, <-done)
	wantPresent(t, "tree", false)
}

func TestANameDoesNotLeadOutOfItsDirectory(t *testing.T) {
	inTree(t, "top/real/inner/file", "outside/inner/file")
	must.Do(t, os.Symlink("../outside", "top/out"))
	must.Do(t, os.Symlink("real", "top/in"))
	for _, name := range []string{"", ".", "real/..", "..", "../outside", "out/inner"} {
		if err := remove.TreeIn("top", name); err == nil {
			t.Errorf("%q was accepted", name)
		}
	}
	if err := remove.Tree(""); err == nil {
		t.Error("an empty path was accepted")
	}
	wantPresent(t, "outside/inner/file", true)
	wantPresent(t, "top/real/inner/file", true)
	must.Do(t, remove.TreeIn("top", "in/inner"))
	wantPresent(t, "top/real/inner", false)
}

func TestNothingGoesAcrossABindMountOfTheSameFilesystem(t *testing.T) {
	testenv.RequireRoot(t)
	for target, source := range map[string]string{"tree": "volume", "tree/a/b": "volume", "tree/a/b/file": "volume/file"} {
		t.Run(target, func(t *testing.T) {
			inTree(t, "tree/a/b/file", "tree2/file", "volume/file")
			must.Do(t, os.Symlink(".", "link"))
			bind(t, source, target)
			for _, err := range []error{remove.RefuseMounts("link/tree"), remove.Tree("tree"), remove.MountPoint(target)} {
				if !errors.Is(err, remove.ErrMounted) {
					t.Errorf("got %v, want ErrMounted", err)
				}
			}
			wantPresent(t, "volume/file", true)
			must.Do(t, remove.RefuseMounts("tree2"))
		})
	}
}

func TestOnlyAnEmptyMountPointGoes(t *testing.T) {
	inTree(t, "full/file")
	must.Do(t, os.Mkdir("directory", 0o700))
	must.Do(t, os.WriteFile("file", nil, 0o600))
	must.Do(t, os.Symlink("directory", "link"))
	for _, path := range []string{"full", "full/file", "link"} {
		if err := remove.MountPoint(path); !errors.Is(err, remove.ErrOccupied) {
			t.Errorf("%s: got %v, want ErrOccupied", path, err)
		}
		wantPresent(t, path, true)
	}
	for _, path := range []string{"directory", "file", "absent"} {
		must.Do(t, remove.MountPoint(path))
		wantPresent(t, path, false)
	}
}
