//go:build linux

package statedir

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/stowage/stowage/internal/rules/podvolumes"
	"github.com/stowage/stowage/internal/testkit/must"
)

var mount = podvolumes.Mount{
	Pod: "pod-1", Namespace: "shop", PodName: "db", Name: "data", Volume: podvolumes.IDOf("disk"),
	Kind: podvolumes.CSI, Driver: "disk.example.com", Handle: "disk", SubPaths: []podvolumes.SubPath{{Container: "db", Path: "wal"}},
}

func open(t *testing.T) *Dir {
	d, err := Open(t.TempDir(), "node")
	must.Do(t, err)
	t.Cleanup(func() { must.Do(t, d.Close()) })
	return d
}

func TestARecordCutAtAnyByteIsDamagedButStillNamesItsVolume(t *testing.T) {
	d := open(t)
	must.Do(t, d.Record(mount))
	info, err := os.Stat(d.RecordFile(mount))
	must.Do(t, err)
	for size := info.Size(); size >= 0; size-- {
		must.Do(t, os.Truncate(d.RecordFile(mount), size))
		entries, err := d.Records()
		must.Do(t, err)
		want, whole := mount, size == info.Size()
		if !whole {
			want = podvolumes.Mount{Pod: mount.Pod, Name: mount.Name, Volume: mount.Volume}
		}
		if len(entries) != 1 || !reflect.DeepEqual(entries[0].Mount, want) || (entries[0].Damage == nil) != whole {
			t.Fatalf("at %d bytes: %+v", size, entries)
		}
	}
}

func TestADirectoryThatIsNotOursIsRefused(t *testing.T) {
	for text, file := range map[string]string{"format version 2": "state.json", "another program's": "pods"} {
		root := t.TempDir()
		must.Do(t, os.WriteFile(filepath.Join(root, file), []byte(`{"version":2,"node":"node"}`), 0o600))
		if _, err := Open(root, "node"); !strings.Contains(fmt.Sprint(err), text) {
			t.Errorf("want %q, got %v", text, err)
		}
	}
}

func TestANameLeadsToOnePodUntilThatLetsGo(t *testing.T) {
	d := open(t)
	must.Do(t, d.NamePod("old", "shop", "db"))
	if err := d.NamePod("new", "shop", "db"); !podvolumes.IsWaiting(err) {
		t.Errorf("taking a name that is held: %v", err)
	}
	d.HideName("old", "shop", "db")
	if err := d.NamePod("new", "shop", "db"); !podvolumes.IsWaiting(err) {
		t.Errorf("taking a name that is hidden: %v", err)
	}
	if name := must.Get(d.Pods())(t)["old"]; name.String() != "shop/db" {
		t.Errorf("a hidden name is found as %q", name)
	}
	must.Do(t, d.Unname("old", "shop", "db"))
	must.Do(t, d.NamePod("new", "shop", "db"))
	must.Do(t, d.RemovePod("old", "shop", "db"))
	if holder := holderOf(d.Named("shop", "db")); holder != "new" {
		t.Errorf("the name leads to %q", holder)
	}
}

func TestFilesWithNoRecordAreNeverDeleted(t *testing.T) {
	d := open(t)
	must.Do(t, d.PreparePod(mount.Pod, podvolumes.Access{}))
	must.Do(t, os.WriteFile(d.Target(mount), []byte("data"), 0o600))
	if err := d.RemovePod(mount.Pod, "shop", "db"); !strings.Contains(fmt.Sprint(err), "deletes none of it") {
		t.Errorf("got %v", err)
	}
	_, err := os.Stat(d.Target(mount))
	must.Do(t, err)
}

func FuzzARecordLeadsNowhereOutsideItsPod(f *testing.F) {
	text, err := json.Marshal(record{Version, mount})
	if err != nil {
		f.Fatal(err)
	}
	f.Add(text)
	f.Add([]byte(strings.Replace(string(text), `"container":"db"`, `"container":"/../../x"`, 1)))
	d := &Dir{root: "/state"}
	f.Fuzz(func(t *testing.T, text []byte) {
		m, err := parseRecord(text, mount)
		if err != nil {
			return
		}
		for _, sub := range m.SubPaths {
			if target := filepath.Clean(d.SubPathTarget(m, sub)); filepath.Dir(target) != d.Volumes(mount.Pod) {
				t.Errorf("a subPath is at %s", target)
			}
		}
		if link := d.Named(m.Namespace, m.PodName); filepath.Dir(filepath.Dir(link)) != "/state/volumes" {
			t.Errorf("the pod's name is at %s", link)
		}
	})
}

func FuzzOnlyThisNodesHeaderIsAccepted(f *testing.F) {
	f.Add([]byte(`{"version":1,"node":"a"}`), "a")
	f.Add([]byte(`null`), "")
	f.Fuzz(func(t *testing.T, text []byte, node string) {
		if matchHeader("state.json", text, node) == nil &&
			(matchHeader("state.json", text, node+"x") == nil || !json.Valid(text) || !strings.Contains(string(text), "1")) {
			t.Errorf("accepted %q for node %q", text, node)
		}
	})
}
