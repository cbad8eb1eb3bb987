//go:build linux

package filecopy

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testdisk"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// describe uses none of the code under test.
func describe(t *testing.T, dir string) map[string]string {
	t.Helper()
	found, firstNames := map[string]string{}, map[uint64]string{}
	must.Do(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		st, name := info.Sys().(*syscall.Stat_t), path[len(dir):]
		if firstNames[st.Ino] == "" {
			firstNames[st.Ino] = name
		}
		link, _ := os.Readlink(path)
		text := fmt.Sprintln(info.Mode(), st.Uid, st.Gid, info.ModTime(), firstNames[st.Ino], link)
		for _, attribute := range []string{"user.colour", "trusted.colour", "system.posix_acl_access", "system.posix_acl_default"} {
			value := make([]byte, 64)
			if n, err := unix.Lgetxattr(path, attribute, value); err == nil {
				text += fmt.Sprintf("%s=%q ", attribute, value[:n])
			}
		}
		if info.Mode().IsRegular() {
			text += fmt.Sprintf("%x", sha256.Sum256(must.Get(os.ReadFile(path))(t)))
		}
		found[name] = text
		return nil
	}))
	return found
}

func newMirror(t *testing.T, dir string) *Mirror {
	t.Helper()
	return &Mirror{From: must.Get(os.MkdirTemp(dir, "from"))(t), To: must.Get(os.MkdirTemp(dir, "to"))(t)}
}

func settle(t *testing.T, m *Mirror) {
	t.Helper()
	must.Get(m.Settle(t.Context()))(t)
	if diff := cmp.Diff(describe(t, m.From), describe(t, m.To)); diff != "" {
		t.Fatal(diff)
	}
}

func writeAt(path string, data []byte, offset int64) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0o644)
	if err != nil {
		return err
	}
	_, err = f.WriteAt(data, offset)
	return errors.Join(err, f.Close())
}

func punchAt(path string, offset, length int64) error {
	f, err := os.OpenFile(path, os.O_WRONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	return errors.Join(punch(f, offset, length), f.Close())
}

func blocksOf(t *testing.T, path string) int64 {
	return must.Get(os.Stat(path))(t).Sys().(*syscall.Stat_t).Blocks * 512
}

// accessList lets user 7 read.
const accessList = "\x02\x00\x00\x00" + "\x01\x00\x07\x00\xff\xff\xff\xff" + "\x02\x00\x04\x00\x07\x00\x00\x00" +
	"\x04\x00\x05\x00\xff\xff\xff\xff" + "\x10\x00\x05\x00\xff\xff\xff\xff" + "\x20\x00\x00\x00\xff\xff\xff\xff"

func setAttribute(t *testing.T, path, name, value string) {
	t.Helper()
	if err := unix.Lsetxattr(path, name, []byte(value), 0); !errors.Is(err, unix.ENOTSUP) {
		must.Do(t, err)
	}
}

func TestATreeIsCopiedFaithfully(t *testing.T) {
	m, outside := newMirror(t, t.TempDir()), t.TempDir()
	from := m.From
	must.Do(t, errors.Join(
		writeAt(from+"/sparse", []byte("middle"), 8<<20),
		os.Truncate(from+"/sparse", 16<<20),
		os.MkdirAll(from+"/a/b", 0o750),
		os.WriteFile(from+"/a/b/not utf-8 \xff", []byte("data"), 0o640),
		os.WriteFile(from+"/program", []byte("program"), 0o600),
		os.WriteFile(outside+"/secret", nil, 0o600),
		os.Link(from+"/program", from+"/a/hard"),
		os.Symlink(outside, from+"/out"),
		os.Symlink("nowhere", from+"/dangling"),
		unix.Mkfifo(from+"/pipe", 0o620),
	))
	setAttribute(t, from+"/program", "user.colour", "red")
	setAttribute(t, from+"/a/b", "system.posix_acl_default", accessList)
	if os.Geteuid() == 0 {
		must.Do(t, errors.Join(os.Chown(from+"/program", 12, 34), os.Lchown(from+"/out", 56, 78)))
		must.Do(t, unix.Mknod(from+"/whiteout", unix.S_IFCHR, 0))
	}
	must.Do(t, errors.Join(os.Chmod(from+"/program", 0o555|fs.ModeSetuid), os.Chmod(from+"/a", 0o770|fs.ModeSetgid|fs.ModeSticky)))
	untouched := describe(t, outside)
	settle(t, m)

	// The copy of this file is made in a directory that hands down an access list.
	must.Do(t, os.Rename(from+"/sparse", from+"/a/b/sparse"))
	settle(t, m)
	if diff := cmp.Diff(untouched, describe(t, outside)); diff != "" {
		t.Error(diff)
	}
	if used := blocksOf(t, m.To+"/a/b/sparse"); used > 1<<20 {
		t.Errorf("the sparse file now takes %d bytes", used)
	}
}

// scramble makes one change. Many cannot be made to the tree as it is, and do nothing.
func scramble(dir string, random *rand.Rand) {
	pick := func() string {
		path := dir
		for range 1 + random.IntN(2) {
			path += "/" + string(rune('a'+random.IntN(3)))
		}
		return path
	}
	path, offset := pick(), random.Int64N(3*chunk)
	switch random.IntN(14) {
	case 0, 1, 2, 3:
		_ = writeAt(path, bytes.Repeat([]byte{byte(random.IntN(3))}, random.IntN(2*chunk)), offset)
	case 4:
		_ = os.Truncate(path, offset)
	case 5:
		_ = punchAt(path, offset, 1+random.Int64N(2*chunk))
	case 6:
		_ = os.Mkdir(path, 0o755)
	case 7:
		_ = os.RemoveAll(path)
	case 8:
		_ = unix.Renameat2(unix.AT_FDCWD, path, unix.AT_FDCWD, pick(), uint(random.IntN(2))*unix.RENAME_EXCHANGE)
	case 9, 10:
		_ = os.Link(path, pick())
	case 11:
		_ = os.Symlink(fmt.Sprint("nowhere/", offset), path)
	case 12:
		_ = os.Chmod(path, 0o700|fs.FileMode(random.IntN(0o100)))
		_ = unix.Lremovexattr(path, "user.colour")
	case 13:
		_ = unix.Lsetxattr(path, "user.colour", fmt.Append(nil, offset), 0)
	}
}

// inEachFilesystem runs a test without reflinks, with them, and with a clock that ticks once a second.
func inEachFilesystem(t *testing.T, test func(t *testing.T, dir string)) {
	t.Parallel()
	t.Run("host", func(t *testing.T) { test(t, t.TempDir()) })
	if testing.Short() {
		return
	}
	t.Run("xfs", func(t *testing.T) { test(t, testdisk.Mount(t, "xfs", 300<<20)) })
	t.Run("coarse", func(t *testing.T) { test(t, testdisk.Mount(t, "ext4", 300<<20, "-I", "128")) })
}

func TestEveryKindOfChangeIsCaughtUpWith(t *testing.T) {
	inEachFilesystem(t, func(t *testing.T, dir string) {
		random, m := rand.New(rand.NewPCG(1, 2)), newMirror(t, dir)
		for round := range 150 {
			for range 1 + random.IntN(5) {
				scramble(m.From, random)
			}
			if round%10 == 0 {
				// As after a crash, nothing is known of the copy, and it is not what was written.
				m = &Mirror{From: m.From, To: m.To}
				scramble(m.To, random)
			}
			must.Get(m.Pass(t.Context()))(t)
			if diff := cmp.Diff(describe(t, m.From), describe(t, m.To)); diff != "" {
				t.Fatalf("round %d: %s", round, diff)
			}
			if outcome := must.Get(m.Pass(t.Context()))(t); outcome.Changed != "" {
				t.Fatalf("round %d: %q is said to have changed in a tree at rest", round, outcome.Changed)
			}
		}
	})
}

func TestChangesDuringAPassFailNothingAndAreCaughtUpWith(t *testing.T) {
	inEachFilesystem(t, func(t *testing.T, dir string) {
		random, m := rand.New(rand.NewPCG(3, 4)), newMirror(t, dir)
		for range 10 {
			var writer sync.WaitGroup
			done, finish := context.WithCancel(t.Context())
			writer.Go(func() {
				defer finish()
				for range 300 {
					scramble(m.From, random)
				}
			})
			var err error
			for done.Err() == nil && err == nil {
				_, err = m.Pass(t.Context())
			}
			writer.Wait()
			must.Do(t, err)
			settle(t, m)
		}
	})
}

func TestAWriteWithinTheClocksTickIsAChange(t *testing.T) {
	t.Parallel()
	m := newMirror(t, testdisk.Mount(t, "ext4", 16<<20, "-I", "128"))
	for n := range byte(5) {
		must.Do(t, writeAt(m.From+"/file", []byte{n}, 0))
		if outcome := must.Get(m.Pass(t.Context()))(t); outcome.Changed != "file" {
			t.Fatalf("write %d: the change is said to be %q", n, outcome.Changed)
		}
	}
	settle(t, m)
}

// age waits until the file's stamp alone is trusted.
func age(t *testing.T, path string) {
	testenv.Eventually(t, "the file is old", func() error {
		var st unix.Stat_t
		if must.Do(t, unix.Stat(path, &st)); !stampOf(&st).settled(time.Now(), false) {
			return errors.New("it is not")
		}
		return nil
	})
}

func TestAnOldFileIsReadOnceUnlessItIsWrittenByAnyMeans(t *testing.T) {
	if testing.Short() {
		t.Skip("waits for files to age")
	}
	t.Parallel()
	m := newMirror(t, testdisk.Mount(t, "ext4", 16<<20))
	for _, name := range []string{"/idle", "/mapped", "/backdated"} {
		must.Do(t, os.WriteFile(m.From+name, bytes.Repeat([]byte{1}, 4096), 0o600))
	}
	f := must.Get(os.OpenFile(m.From+"/mapped", os.O_RDWR, 0))(t)
	page := must.Get(unix.Mmap(int(f.Fd()), 0, 4096, unix.PROT_WRITE, unix.MAP_SHARED))(t)
	defer func() { must.Do(t, errors.Join(unix.Munmap(page), f.Close())) }()
	page[0] = 2
	age(t, f.Name())

	var read int64
	m.Progress = func(bytes int64) { read += bytes }
	must.Get(m.Pass(t.Context()))(t)
	if outcome := must.Get(m.Pass(t.Context()))(t); outcome.Changed != "" || read != 3*4096 {
		t.Errorf("two passes read %d bytes, and found %q changed", read, outcome.Changed)
	}
	page[0] = 3
	modified := must.Get(os.Stat(m.From + "/backdated"))(t).ModTime()
	must.Do(t, errors.Join(writeAt(m.From+"/backdated", []byte{3}, 0), os.Chtimes(m.From+"/backdated", modified, modified)))
	settle(t, m)
}

func TestAHolePunchedInTheSourceIsPunchedInTheCopy(t *testing.T) {
	m := newMirror(t, t.TempDir())
	must.Do(t, os.WriteFile(m.From+"/file", bytes.Repeat([]byte{1}, 4<<20), 0o600))
	settle(t, m)
	must.Do(t, punchAt(m.From+"/file", 4096, 4<<20-8192))
	settle(t, m)
	if used := blocksOf(t, m.To+"/file"); used > 1<<20 {
		t.Errorf("the copy still takes %d bytes", used)
	}
}

func TestSwappingInSymlinksLeadsNowhereOutside(t *testing.T) {
	t.Parallel()
	m, outside := newMirror(t, t.TempDir()), t.TempDir()
	must.Do(t, errors.Join(
		os.WriteFile(outside+"/file", []byte("outside"), 0o600),
		os.Mkdir(m.From+"/dir", 0o700), os.WriteFile(m.From+"/dir/file", []byte("inside"), 0o600),
		os.WriteFile(m.From+"/file", []byte("inside"), 0o600),
		os.Symlink(outside, m.From+"/dir.link"), os.Symlink(outside+"/file", m.From+"/file.link"),
	))
	untouched := describe(t, outside)
	ctx, stop := context.WithCancel(t.Context())
	var swapper sync.WaitGroup
	defer swapper.Wait()
	defer stop()
	swapper.Go(func() {
		for ctx.Err() == nil {
			for _, name := range []string{m.From + "/dir", m.From + "/file"} {
				if err := unix.Renameat2(unix.AT_FDCWD, name, unix.AT_FDCWD, name+".link", unix.RENAME_EXCHANGE); err != nil {
					t.Error(err)
				}
			}
		}
	})
	for range 500 {
		must.Get(m.Pass(ctx))(t)
		for name, text := range describe(t, m.To) {
			if strings.Contains(text, fmt.Sprintf("%x", sha256.Sum256([]byte("outside")))) {
				t.Fatalf("%s came from outside", name)
			}
		}
	}
	if diff := cmp.Diff(untouched, describe(t, outside)); diff != "" {
		t.Error(diff)
	}
}

func TestWhatIsMountedInTheSourceIsNeitherCopiedNorCounted(t *testing.T) {
	testenv.RequireRoot(t)
	m, outside := newMirror(t, t.TempDir()), t.TempDir()
	must.Do(t, errors.Join(os.WriteFile(outside+"/file", make([]byte, 1<<20), 0o600), os.Mkdir(m.From+"/mnt", 0o700)))
	must.Do(t, unix.Mount(outside, m.From+"/mnt", "", unix.MS_BIND, ""))
	defer func() { must.Do(t, unix.Unmount(m.From+"/mnt", unix.MNT_DETACH)) }()
	if _, err := m.Pass(t.Context()); !errors.Is(err, errMounted) {
		t.Errorf("got %v", err)
	}
	if size := must.Get(Measure(t.Context(), m.From))(t); size.Bytes >= 1<<20 {
		t.Errorf("counted %d bytes", size.Bytes)
	}
}

func TestAWriterThatNeverPausesEndsTheCopy(t *testing.T) {
	if testing.Short() {
		t.Skip("waits for the writer")
	}
	t.Parallel()
	m := newMirror(t, t.TempDir())
	var writes int64
	m.Progress = func(int64) {
		writes++
		must.Do(t, writeAt(m.From+"/log", []byte{1}, writes))
	}
	m.Progress(0)
	_, err := m.Settle(t.Context())
	if !errors.Is(err, ErrBusy) || !strings.Contains(err.Error(), `"log"`) || writes != 1+MaxPasses {
		t.Errorf("after %d writes: %v", writes, err)
	}
}

func TestACancelledOrRefusedCopyStopsAndCanBeResumed(t *testing.T) {
	m := newMirror(t, testdisk.Mount(t, "ext4", 32<<20))
	must.Do(t, os.WriteFile(m.From+"/file", bytes.Repeat([]byte{1}, 8*chunk), 0o600))
	m.Room = func(int64) error { return unix.ENOSPC }
	if _, err := m.Settle(t.Context()); !errors.Is(err, unix.ENOSPC) || blocksOf(t, m.To+"/file") > 0 {
		t.Errorf("with no room: %v", err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	m.Room, m.Progress = nil, func(int64) { cancel() }
	if _, err := m.Settle(ctx); !errors.Is(err, context.Canceled) || blocksOf(t, m.To+"/file") > 2*chunk {
		t.Errorf("when cancelled: %v", err)
	}
	var asked []int64
	settle(t, &Mirror{From: m.From, To: m.To, Room: func(bytes int64) error {
		asked = append(asked, bytes)
		return nil
	}})
	if !slices.Equal(asked, []int64{7 * chunk}) {
		t.Errorf("the rest asked for %v bytes", asked)
	}
}

func TestMeasuringCountsALinkedFileOnceAndNoHoles(t *testing.T) {
	dir := t.TempDir()
	must.Do(t, errors.Join(
		os.Mkdir(dir+"/a", 0o700), writeAt(dir+"/a/file", bytes.Repeat([]byte{1}, 1<<20), 64<<20),
		os.Link(dir+"/a/file", dir+"/hard"), os.Symlink("a/file", dir+"/soft"),
	))
	if size := must.Get(Measure(t.Context(), dir))(t); size.Files != 4 || size.Bytes < 1<<20 || size.Bytes >= 2<<20 {
		t.Errorf("got %+v", size)
	}
}
