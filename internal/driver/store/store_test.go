//go:build linux || darwin

package store

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stowage/stowage/internal/testkit/must"
)

func open(t *testing.T, dir string) *Store {
	t.Helper()
	s, err := Open(dir, Options{Mode: Directory, Node: "node"})
	must.Do(t, err)
	t.Cleanup(func() { must.Do(t, s.Close()) })
	return s
}

func TestOthersCanPassThroughANewStoreAndReachNothingInIt(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0o022))
	s := open(t, filepath.Join(t.TempDir(), "store"))
	must.Do(t, s.KeepSpare())
	must.Do(t, filepath.Walk(s.Root, func(path string, info fs.FileInfo, err error) error {
		want := fs.FileMode(0)
		if path == s.Root {
			want = 0o011
		}
		if err == nil && info.Mode()&0o077 != want {
			t.Errorf("%s has mode %s", path, info.Mode())
		}
		return err
	}))
}

func TestADirectoryThatIsNotOursIsRefusedAndKept(t *testing.T) {
	for want, prepare := range map[string]func(dir string) error{
		"choose an empty directory": func(string) error { return nil },
		"chmod o-w":                 func(dir string) error { return os.Chmod(dir, 0o777) },
		"format version 3":          header(`{"version":3,"shape":"new"}`),
		"id: missing":               header(`{"version":2,"mode":"loop"}`),
		`unknown field "shape"`:     header(`{"version":1,"mode":"directory","shape":"new"}`),
		"unexpected end":            header(``),
	} {
		dir := t.TempDir()
		precious := filepath.Join(dir, scratchDir, "precious")
		must.Do(t, errors.Join(os.MkdirAll(precious, 0o700), prepare(dir)))
		if _, err := Open(dir, Options{Mode: Directory, Node: "node"}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		if _, err := os.Stat(precious); err != nil {
			t.Errorf("%s: %v", want, err)
		}
	}
}

func header(text string) func(string) error {
	return func(dir string) error { return os.WriteFile(filepath.Join(dir, headerFile), []byte(text), 0o600) }
}

func TestADamagedEntryIsNeitherAbsentNorReplaced(t *testing.T) {
	s := open(t, t.TempDir())
	create := func(name string) (*Entry, error) {
		record := Record{Name: name, Backend: DirectoryBackend, Size: 1}
		return s.Create(Volume, record, func(e *Entry) error { return os.Mkdir(e.Tree(), 0o700) })
	}
	_, err := create("sound")
	must.Do(t, err)
	e, err := create("damaged")
	must.Do(t, errors.Join(err, os.Remove(filepath.Join(e.Dir, recordFile))))

	if _, err := s.Get(Volume, e.ID); err == nil || errors.Is(err, ErrNotFound) {
		t.Errorf("Get: %v", err)
	}
	if _, err := create("damaged"); err == nil {
		t.Error("it was replaced")
	}
	if entries, damaged, err := s.List(Volume); err != nil || len(entries) != 1 || len(damaged) != 1 {
		t.Errorf("List: %v, %v, %v", entries, damaged, err)
	}
}

func TestAStoreThatIsGoneDoesNotCallItsVolumesDeleted(t *testing.T) {
	s := open(t, t.TempDir())
	must.Do(t, os.RemoveAll(s.Root))
	if _, err := s.Get(Volume, "data"); err == nil || errors.Is(err, ErrNotFound) {
		t.Errorf("Get: %v", err)
	}
}

func FuzzRecord(f *testing.F) {
	f.Add([]byte(`{"version":1,"name":"a","size":4096,"source":{"kind":"snapshots","id":"b"},"targets":[{"path":"/p"}]}`))
	f.Add([]byte(`{"version":2,"backend":"image","size":4096,"filesystem":"xfs"}`))
	f.Add([]byte(`{"version":3}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		r, err := parseRecord(data, Loop)
		if err != nil {
			return
		}
		if r.Version > Version || r.Size <= 0 {
			t.Errorf("accepted %+v", r)
		}
		if saved, err := json.Marshal(r); err == nil {
			if again, err := parseRecord(saved, Loop); err != nil || again.Size != r.Size || again.Name != r.Name {
				t.Errorf("%s came back as %+v, %v", saved, again, err)
			}
		}
	})
}

func FuzzHeader(f *testing.F) {
	f.Add([]byte(`{"version":1,"mode":"loop","node":"a"}`))
	f.Add([]byte(`{"version":1,"mode":"lvm"}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		if h, err := parseHeader(data); err == nil && (h.Version > Version || h.Mode != Loop && h.Mode != Directory) {
			t.Errorf("accepted %+v", h)
		}
	})
}

func FuzzID(f *testing.F) {
	for _, seed := range []string{"pvc-1234", "../x", "-rf", "a\n", "", IDFor("A")} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, name string) {
		id := IDFor(name)
		if !ValidID(id) || !filepath.IsLocal(id) || strings.ContainsAny(id, "/.\n") || id[0] == '-' || len(id) > 128 {
			t.Errorf("%q has the ID %q", name, id)
		}
		if name != id && IDFor(id) == id {
			t.Errorf("the names %q and %q share an ID", name, id)
		}
	})
}
