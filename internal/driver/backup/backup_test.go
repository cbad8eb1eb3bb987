//go:build linux

package backup

import (
	"bytes"
	"context"
	"errors"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kopia/kopia/repo/blob"
	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/driver/filecopy"
	"github.com/stowage/stowage/internal/driver/peer"
	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/tests3"
)

func locate(t *testing.T, url string, changes map[string]string) Location {
	settings := tests3.Settings()
	maps.Copy(settings, changes)
	return must.Get(Locate(url, tests3.Secret(t, settings)))(t)
}

func opened(t *testing.T, url string, now func() time.Time) *Repository {
	r := must.Get(Open(t.Context(), locate(t, url, nil), Options{Work: t.TempDir(), Create: true, Now: now}))(t)
	t.Cleanup(func() { must.Do(t, r.Close()) })
	return r
}

func saveTree(t *testing.T, r *Repository, id, dir string, parent *Backup) *Backup {
	t.Helper()
	b := &Backup{ID: id, Volume: "data", Shape: peer.Shape{Backend: store.DirectoryBackend, Size: 1 << 30}}
	must.Do(t, r.SaveTree(t.Context(), b, Tree{Path: dir, Progress: func(int64) {}}, parent))
	return b
}

func restoreTree(t *testing.T, r *Repository, id string) string {
	t.Helper()
	inbox := &filecopy.Inbox{To: t.TempDir(), Room: func(int64) error { return nil }}
	must.Do(t, r.RestoreTree(t.Context(), must.Get(r.Find(t.Context(), id))(t), inbox.Apply, func(int64) {}))
	return inbox.To
}

func noise(size int, seed byte) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

// archive is all that tar knows of a tree: names, types, links, owners, modes, times, attributes and contents.
func archive(t *testing.T, dir string) []byte {
	tar := exec.Command("tar", "--sort=name", "--xattrs", "--pax-option=delete=atime,delete=ctime,exthdr.name=x", "-C", dir, "-c", ".")
	return must.Get(tar.Output())(t)
}

func TestTheKopiaProgramsSettingsAreIgnored(t *testing.T) {
	url, dir, cache := t.TempDir(), t.TempDir(), t.TempDir()
	must.Do(t, os.WriteFile(dir+"/file", noise(4096, 1), 0o600))
	saveTree(t, opened(t, url, nil), "first", dir, nil)
	t.Setenv("KOPIA_CACHE_DIRECTORY", cache)
	if !bytes.Equal(archive(t, restoreTree(t, opened(t, url, nil), "first")), archive(t, dir)) {
		t.Error("the restored tree differs")
	}
	if left := must.Get(os.ReadDir(cache))(t); len(left) > 0 {
		t.Errorf("the kopia program's cache got %v", left)
	}
}

func TestATreeComesBackAsItWas(t *testing.T) {
	t.Parallel()
	r, dir := opened(t, t.TempDir(), nil), t.TempDir()
	must.Do(t, errors.Join(
		os.MkdirAll(dir+"/a/empty", 0o750),
		os.WriteFile(dir+"/a/not utf-8 \xff", []byte("data"), 0o640),
		os.WriteFile(dir+"/large", noise(3<<20+1, 1), 0o600),
		os.WriteFile(dir+"/sparse", nil, 0o600),
		os.Truncate(dir+"/sparse", 16<<20),
		os.WriteFile(dir+"/.kopiaignore", []byte("*"), 0o600),
		os.Link(dir+"/large", dir+"/a/hard"),
		os.Symlink("/etc/passwd", dir+"/out"),
		unix.Mkfifo(dir+"/pipe", 0o620),
		unix.Setxattr(dir+"/large", "user.colour", []byte("red"), 0),
		unix.Setxattr(dir, "user.colour", []byte("blue"), 0),
		os.Chmod(dir+"/a", 0o770|fs.ModeSetgid|fs.ModeSticky),
	))
	if os.Geteuid() == 0 {
		must.Do(t, os.Chown(dir+"/large", 12, 34))
	}
	first, want := saveTree(t, r, "first", dir, nil), archive(t, dir)

	// This keeps the file's size and its time.
	was := must.Get(os.Stat(dir + "/large"))(t).ModTime()
	must.Do(t, errors.Join(os.WriteFile(dir+"/large", noise(3<<20+1, 2), 0), os.Chtimes(dir+"/large", was, was)))
	must.Do(t, errors.Join(os.Remove(dir+"/out"), os.Mkdir(dir+"/out", 0o700), os.Rename(dir+"/a", dir+"/b")))
	saveTree(t, r, "second", dir, first)

	for id, want := range map[string][]byte{"first": want, "second": archive(t, dir)} {
		restored := restoreTree(t, r, id)
		if !bytes.Equal(archive(t, restored), want) {
			t.Errorf("the %s backup is not the tree", id)
		}
		if size := must.Get(filecopy.Measure(t.Context(), restored))(t); size.Bytes > 4<<20 {
			t.Errorf("the restored tree takes %d bytes", size.Bytes)
		}
	}
}

func packBytes(t *testing.T, r *Repository) int64 {
	return blob.TotalLength(must.Get(blob.ListAllBlobs(t.Context(), r.storage, "p"))(t))
}

// cutOff fails every change to a storage after the first few, as if its process had been killed.
type cutOff struct {
	blob.Storage
	left *atomic.Int64
	now  func() time.Time
}

var errKilled = errors.New("killed")

func (c cutOff) PutBlob(ctx context.Context, id blob.ID, data blob.Bytes, options blob.PutOptions) error {
	if c.left.Add(-1) < 0 {
		return errKilled
	}
	options.SetModTime = c.now()
	return c.Storage.PutBlob(ctx, id, data, options)
}

func (c cutOff) DeleteBlob(ctx context.Context, id blob.ID) error {
	if c.left.Add(-1) < 0 {
		return errKilled
	}
	return c.Storage.DeleteBlob(ctx, id)
}

func TestMaintenanceThatIsCutOffHarmsNothingAndInTheEndFreesDeletedBackups(t *testing.T) {
	t.Parallel()
	testenv.SkipIfShort(t, "it derives the repository's key many times")
	place, dir := t.TempDir(), t.TempDir()
	r := opened(t, place, nil)
	must.Do(t, errors.Join(os.WriteFile(dir+"/kept", noise(1<<20, 1), 0o600), os.WriteFile(dir+"/gone", noise(44<<20, 2), 0o600)))
	first := saveTree(t, r, "first", dir, nil)
	must.Do(t, os.Remove(dir+"/gone"))
	saveTree(t, r, "second", dir, first)
	must.Do(t, r.Delete(t.Context(), "first"))

	for day, changes := range []int64{1, 3, 5, 7, 9, 12, 1000, 1000, 1000, 1000} {
		now := func() time.Time { return time.Now().Add(time.Duration(day+1) * 25 * time.Hour) }
		m, left := opened(t, place, now), new(atomic.Int64)
		left.Store(changes)
		m.storage.Storage = cutOff{m.storage.Storage, left, now}
		if err := m.Maintain(t.Context()); err != nil && left.Load() >= 0 {
			t.Fatalf("day %d: %v", day, err)
		}
		must.Do(t, r.Refresh(t.Context()))
		if !bytes.Equal(archive(t, restoreTree(t, r, "second")), archive(t, dir)) {
			t.Fatalf("day %d: the backup is not the tree", day)
		}
	}
	// Kopia leaves the last pack that is mostly unused as it is.
	if size := packBytes(t, r); size > 24<<20 {
		t.Errorf("the packs still take %d bytes", size)
	}
}

func TestOnlyOneHasTheTurn(t *testing.T) {
	t.Parallel()
	r := opened(t, t.TempDir(), nil)
	nothing := func(context.Context) error { return nil }
	must.Do(t, r.inTurn(t.Context(), "test", time.Hour, func(ctx context.Context) error {
		if err := r.inTurn(ctx, "test", time.Hour, nothing); !errors.Is(err, errTaken) {
			t.Errorf("a second got %v", err)
		}
		return nil
	}))
	must.Do(t, r.inTurn(t.Context(), "test", time.Hour, nothing))
}

func TestARepositoryThatWasReplacedTakesNoBackup(t *testing.T) {
	t.Parallel()
	place := t.TempDir()
	r := opened(t, place, nil)
	must.Do(t, errors.Join(os.RemoveAll(place), os.Mkdir(place, 0o700)))
	opened(t, place, nil)
	err := r.SaveTree(t.Context(), &Backup{ID: "lost"}, Tree{Path: t.TempDir()}, nil)
	if !errors.Is(err, ErrReplaced) {
		t.Errorf("got %v", err)
	}
}

func TestSettingsAreExplicitAndNeverQuoted(t *testing.T) {
	t.Parallel()
	password := map[string]string{PasswordSetting: "word\r\n"}
	for _, c := range []struct {
		url, want string
		settings  map[string]string
	}{
		{"/backups", PasswordSetting, nil},
		{"s3://bucket", AccessKeySetting, password},
		{"s3://me:hidden@bucket", AccessKeySetting, tests3.Settings()},
		{"s3://bucket?secret=hidden", AccessKeySetting, tests3.Settings()},
		{"s3://bucket?endpoint=hidden", "https://HOST:PORT", tests3.Settings()},
		{"ftp://hidden", "a repository is a directory", tests3.Settings()},
	} {
		_, err := Locate(c.url, tests3.Secret(t, c.settings))
		if err == nil || !strings.Contains(err.Error(), c.want) || strings.Contains(err.Error(), "hidden") {
			t.Errorf("%s: got %v, want %q", c.url, err, c.want)
		}
	}
	if l := locate(t, "/backups", password); l.password != "word" {
		t.Errorf("the password is %q", l.password)
	}
}

func TestEachFaultOfABucketHasItsOwnError(t *testing.T) {
	t.Parallel()
	server, work := tests3.Start(t), Options{Work: t.TempDir()}
	secure := "s3://" + tests3.Bucket + "/made?endpoint=https://" + server.TLSEndpoint
	made := opened(t, server.URL("made"), nil)
	must.Do(t, must.Get(Open(t.Context(), locate(t, secure, map[string]string{CASetting: string(server.CA)}), work))(t).Close())
	var group sync.WaitGroup
	try := func(l Location, want error) {
		group.Go(func() {
			if _, err := Open(t.Context(), l, work); !errors.Is(err, want) {
				t.Errorf("%s: got %v, want %v", l.URL, err, want)
			}
		})
	}
	try(locate(t, server.URL("made"), map[string]string{PasswordSetting: "guess"}), ErrPassword)
	try(locate(t, server.URL("made"), map[string]string{SecretKeySetting: "guess"}), ErrRefused)
	try(locate(t, server.URL("other"), nil), ErrNoRepository)
	try(locate(t, "s3://absent?endpoint=http://"+server.Endpoint, nil), ErrMissing)
	try(locate(t, t.TempDir()+"/absent", nil), ErrMissing)
	try(locate(t, secure, nil), ErrUnreachable)
	group.Wait()

	t.Log("the server goes in the middle of a backup")
	dir := t.TempDir()
	must.Do(t, os.WriteFile(dir+"/file", noise(2<<20, 1), 0o600))
	made.storage.silence = time.Second
	kill := sync.OnceFunc(server.Kill)
	err := made.SaveTree(t.Context(), &Backup{ID: "lost"}, Tree{Path: dir, Progress: func(int64) { kill() }}, nil)
	if !errors.Is(err, ErrUnreachable) || !strings.Contains(err.Error(), "has not answered") {
		t.Errorf("got %v", err)
	}
	kill()
	try(locate(t, server.URL("made"), nil), ErrUnreachable)
	group.Wait()
}
