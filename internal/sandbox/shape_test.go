//go:build linux

package sandbox

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/stowage/stowage/internal/testkit/must"
)

func newSandbox(t *testing.T) *Sandbox {
	s, err := Create(filepath.Join(t.TempDir(), "sandbox"))
	must.Do(t, err)
	return s
}

func pool(t *testing.T, name, dir string) (shape Shape) {
	must.Do(t, shape.AddPool(name+"="+dir))
	return shape
}

func assertRefused(t *testing.T, s *Sandbox, shape Shape, want string) {
	t.Helper()
	before, err := s.readMarker()
	must.Do(t, err)
	if _, err := s.reshape(shape); err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("the shape %+v gave %v, want %q", shape, err, want)
	}
	if after, _ := s.readMarker(); !reflect.DeepEqual(before, after) {
		t.Errorf("a refused shape changed %+v to %+v", before, after)
	}
}

func TestAShapeThatWouldLoseSightOfVolumesIsRefused(t *testing.T) {
	s, disk := newSandbox(t), t.TempDir()
	shape := pool(t, "fast", disk)
	shape.Nodes = 2
	made, err := s.reshape(shape)
	must.Do(t, err)
	for _, same := range []Shape{shape, {}} {
		if again, err := s.reshape(same); err != nil || !reflect.DeepEqual(again, made) {
			t.Errorf("the shape %+v changed %+v to %+v (error %v)", same, made, again, err)
		}
	}

	assertRefused(t, s, Shape{Nodes: 1}, "cannot shrink")
	assertRefused(t, s, pool(t, "fast", t.TempDir()), "cannot move")
	assertRefused(t, s, pool(t, "inner", made.Pools["fast"]), "inside the sandbox's own")
	must.Do(t, os.Mkdir(s.path(storeDir), 0o700))
	assertRefused(t, s, pool(t, "inner", s.path(storeDir)), "inside the sandbox's own")
	must.Do(t, os.Remove(made.Pools["fast"]))
	assertRefused(t, s, Shape{Nodes: 3}, "mount the disk of pool fast")
}

func TestSandboxesThatShareADiskPurgeOnlyTheirOwn(t *testing.T) {
	first, second, disk := newSandbox(t), newSandbox(t), t.TempDir()
	_, err := first.reshape(pool(t, "fast", disk))
	must.Do(t, err)
	stays, err := second.reshape(pool(t, "fast", disk))
	must.Do(t, err)
	must.Do(t, first.Down(t.Context(), true))
	if left, _ := os.ReadDir(disk); len(left) != 1 || left[0].Name() != filepath.Base(stays.Pools["fast"]) {
		t.Errorf("the disk holds %v, want only %s", left, stays.Pools["fast"])
	}
}

func TestTheMigrationTakesOverNothingOfTheUsers(t *testing.T) {
	s := newSandbox(t)
	must.Do(t, os.WriteFile(s.path(markerFile), []byte(`{"version":1}`), 0o600))
	must.Do(t, os.Mkdir(s.path(nodesDir), 0o700))
	assertRefused(t, s, Shape{}, "move it away")

	must.Do(t, os.Remove(s.path(nodesDir)))
	_, err := s.reshape(Shape{})
	must.Do(t, err)
	if m, err := s.readMarker(); err != nil || m.Version != formatVersion || m.Nodes != 1 {
		t.Errorf("the marker is %+v (error %v), want one node in the current format", m, err)
	}
}
