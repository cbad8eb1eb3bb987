//go:build linux

package filecopy

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/testkit/must"
)

func describe(t *testing.T, dir string) map[string]string {
	t.Helper()
	found := map[string]string{}
	must.Do(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		st := info.Sys().(*syscall.Stat_t)
		link, _ := os.Readlink(path)
		text := fmt.Sprint(info.Mode(), st.Uid, st.Gid, st.Nlink, link)
		if info.Mode().IsRegular() {
			var data []byte
			data, err = os.ReadFile(path)
			value := make([]byte, 8)
			_, _ = unix.Getxattr(path, "user.colour", value)
			text += fmt.Sprintf(" %x %v %q", sha256.Sum256(data), info.ModTime(), value)
		}
		found[path[len(dir):]] = text
		return err
	}))
	return found
}

func TestATreeIsCopiedFaithfully(t *testing.T) {
	from, to, outside := t.TempDir(), t.TempDir(), t.TempDir()
	sparse, err := os.Create(from + "/sparse")
	must.Do(t, err)
	_, err = sparse.WriteAt([]byte("middle"), 8<<20)
	must.Do(t, errors.Join(err, sparse.Truncate(16<<20), sparse.Close(),
		os.MkdirAll(from+"/a/b", 0o750),
		os.WriteFile(from+"/a/b/not utf-8 \xff", []byte("data"), 0o640),
		os.WriteFile(from+"/program", []byte("program"), 0o600),
		os.WriteFile(outside+"/secret", nil, 0o600),
		os.Link(from+"/program", from+"/a/hard"),
		os.Symlink(outside, from+"/out"),
		os.Symlink("nowhere", from+"/dangling"),
		unix.Mkfifo(from+"/pipe", 0o620),
	))
	if err := unix.Setxattr(from+"/program", "user.colour", []byte("red"), 0); !errors.Is(err, unix.ENOTSUP) {
		must.Do(t, err)
	}
	if os.Geteuid() == 0 {
		must.Do(t, errors.Join(os.Chown(from+"/program", 12, 34), os.Lchown(from+"/out", 56, 78)))
	}
	must.Do(t, errors.Join(os.Chmod(from+"/program", 0o555|fs.ModeSetuid), os.Chmod(from+"/a", 0o770|fs.ModeSetgid|fs.ModeSticky)))
	untouched := describe(t, outside)

	src, err := os.OpenRoot(from)
	must.Do(t, err)
	dst, err := os.OpenRoot(to)
	must.Do(t, err)
	must.Do(t, errors.Join(Tree(t.Context(), dst, src), src.Close(), dst.Close()))

	if diff := cmp.Diff(describe(t, from), describe(t, to)) + cmp.Diff(untouched, describe(t, outside)); diff != "" {
		t.Error(diff)
	}
	var st unix.Stat_t
	if must.Do(t, unix.Stat(to+"/sparse", &st)); st.Blocks*512 > 1<<20 {
		t.Errorf("the sparse file now takes %d blocks", st.Blocks)
	}
}
