//go:build linux

package mounts

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func memoryAt(t *testing.T, path string) string {
	must.Do(t, errors.Join(os.MkdirAll(path, 0o755), Memory(path, 1<<20)))
	return path
}

func TestAskingWhetherAMountIsBusyLeavesItInPlace(t *testing.T) {
	testenv.RequireRoot(t)
	path := memoryAt(t, t.TempDir())
	file := must.Get(os.Create(filepath.Join(path, "file")))(t)
	if !Busy(path) {
		t.Error("a mount with an open file is not busy")
	}
	must.Do(t, file.Close())
	for range 3 {
		if Busy(path) {
			t.Error("an idle mount is busy")
		}
	}
	must.Get(os.Stat(file.Name()))(t)
	must.Do(t, UnmountAll(path))
}

func TestUnmountBelowGoesPastABusyMountAndKeepsTheDirectorysOwn(t *testing.T) {
	testenv.RequireRoot(t)
	top := memoryAt(t, must.Get(filepath.EvalSymlinks(t.TempDir()))(t))
	for _, name := range []string{"a", "a", "a/inner", "z"} {
		memoryAt(t, filepath.Join(top, name))
	}
	held := must.Get(os.Open(filepath.Join(top, "z")))(t)
	if err := UnmountBelow(top); !errors.Is(err, unix.EBUSY) {
		t.Errorf("got %v", err)
	}
	if left := must.Get(Below(top))(t); !slices.Equal(left, []string{held.Name()}) {
		t.Errorf("%q are left", left)
	}
	must.Do(t, errors.Join(held.Close(), UnmountBelow(top), Unmount(top)))
}
