//go:build linux

package driver_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/testkit/must"
)

func TestANameIsOnlyData(t *testing.T) {
	inEachMode(t, func(t *testing.T, r *rig) {
		names := []string{"../../escaped", r.path("escaped"), "-F", ".", "..", "a\nb", "$(true)", "Data", "data", strings.Repeat("é", 500)}
		for _, name := range names {
			v := r.claim(name, "", 16*mib)
			must.Do(t, v.create())
			must.Do(t, v.snapshot(name))
		}
		for _, kind := range []string{"volumes", "snapshots"} {
			if entries, err := os.ReadDir(r.path("store", kind)); len(entries) != len(names) {
				t.Errorf("%d names gave %d %s: %v", len(names), len(entries), kind, err)
			}
		}
		if _, err := os.Lstat(r.path("escaped")); err == nil {
			t.Error("a name reached outside the store")
		}
	})
}

func TestAnIDReachesNothingOutsideTheStore(t *testing.T) {
	inEachMode(t, func(t *testing.T, r *rig) {
		// What lies outside looks just like a volume.
		genuine := r.claim("genuine", "", 16*mib)
		must.Do(t, errors.Join(genuine.create(), os.Rename(genuine.file(""), r.path("outside"))))
		for _, id := range []string{"../../outside", r.path("outside"), "..", "."} {
			v := r.claim("other", "", 16*mib)
			v.id = id
			must.Do(t, v.delete())
			wantCode(t, v.expand(32*mib), codes.NotFound, "not found")
			wantCode(t, v.snapshot("snap"), codes.NotFound, "not found")
			wantCode(t, r.claim("copy", "", 16*mib).cloning(id).create(), codes.NotFound, "not found")
			wantCode(t, r.claim("copy", "", 16*mib).restoring(id).create(), codes.NotFound, "not found")
		}

		must.Do(t, os.Symlink(r.path("outside"), genuine.file("")))
		wantCode(t, genuine.stage(), codes.Internal, "not a directory")
		wantCode(t, genuine.delete(), codes.Internal, "not a directory")
		must.Do(t, os.Remove(genuine.file("")))

		data := map[driver.Mode]string{driver.ModeLoop: "disk.img", driver.ModeDirectory: "data"}[r.options.Mode]
		must.Do(t, errors.Join(genuine.create(), os.Remove(genuine.file(data)), os.Symlink(r.path("outside", data), genuine.file(data))))
		if genuine.stage() == nil || genuine.snapshot("snap") == nil {
			t.Error("the driver followed a symlink to a volume's data")
		}
		must.Do(t, genuine.delete())
		if left, _ := filepath.Glob(r.path("outside", "*")); len(left) != 2 {
			t.Errorf("outside the store, %v are left", left)
		}
	})
}

func TestBadRequestsAreNamed(t *testing.T) {
	t.Parallel()
	r := start(t, driver.ModeDirectory)
	for mention, spoil := range map[string]func(*volume){
		`"thinn"`:       func(v *volume) { v.request.Parameters = map[string]string{"thinn": "true"} },
		`"yes"`:         func(v *volume) { v.request.Parameters = map[string]string{"thin": "yes"} },
		`"iops"`:        func(v *volume) { v.request.MutableParameters = map[string]string{"iops": "9"} },
		`"../../sh"`:    func(v *volume) { v.capability().GetMount().FsType = "../../sh" },
		"request of -1": func(v *volume) { v.request.CapacityRange.RequiredBytes = -1 },
		"ReadWriteOnce": func(v *volume) {
			v.capability().AccessMode.Mode = csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER
		},
	} {
		v := r.claim("data", "", mib)
		spoil(v)
		wantCode(t, v.create(), codes.InvalidArgument, mention)
	}
	v := r.claim("data", "", mib, "noatime,journal_path="+r.path("outside"))
	must.Do(t, v.create())
	wantCode(t, v.stage(), codes.InvalidArgument, "journal_path")

	v = r.claim("elsewhere", "", mib)
	v.request.AccessibilityRequirements = &csi.TopologyRequirement{
		Requisite: []*csi.Topology{{Segments: map[string]string{driver.TopologyKey: "node-b"}}},
	}
	wantCode(t, v.create(), codes.ResourceExhausted, nodeName)
}

func TestDeletingNeverCrossesAMount(t *testing.T) {
	t.Parallel()
	r := newRig(t, driver.ModeLoop)
	r.options.Mode = driver.ModeDirectory
	v := r.start().claim("data", "", mib)
	inner := v.file("data/inner")
	must.Do(t, errors.Join(v.create(), os.Mkdir(inner, 0o700), unix.Mount("other", inner, "tmpfs", 0, "")))
	write(t, inner+"/file", []byte("kept"))
	wantCode(t, v.delete(), codes.FailedPrecondition, "is a mount point")
	wantContents(t, inner+"/file", []byte("kept"))
}
