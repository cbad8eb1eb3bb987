//go:build linux

package driver_test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// importing starts a driver that may import from the host's /data, and returns where it sees that.
func importing(t *testing.T, mode driver.Mode) (r *rig, data string) {
	r = newRig(t, mode)
	r.options.ImportRoot, r.options.ImportPaths = r.dir, []string{"/data", "/store"}
	must.Do(t, os.MkdirAll(r.path("data", "old"), 0o755))
	return r.start(), r.path("data")
}

func (r *rig) importUntil(in control.Importing, phase control.Phase) (refusal error) {
	r.t.Helper()
	testenv.Eventually(r.t, string(in.Step), func() error {
		var state control.Transfer
		state, refusal = control.Import.Call(r.t.Context(), r.conn, in)
		if refusal == nil && state.Phase != phase {
			return fmt.Errorf("it stands at %+v", state)
		}
		return nil
	})
	return refusal
}

func TestAnImportTakesTheFilesAsTheyAreWhenThePodHasStopped(t *testing.T) {
	t.Parallel()
	for _, mode := range []driver.Mode{driver.ModeLoop, driver.ModeDirectory} {
		t.Run(string(mode), func(t *testing.T) {
			t.Parallel()
			r, host := importing(t, mode)
			old, data := host+"/old", random(2*mib)
			write(t, old+"/file", data)
			write(t, old+"/gone", nil)
			in := control.Importing{Copy: "new", Step: control.Follow, Path: "/data/old", Size: 32 * mib}
			must.Do(t, r.importUntil(in, control.CaughtUp))
			v := r.claim("new", "", 0)
			wantCode(t, v.stage(), codes.Unavailable, "being moved here")

			r.stop()
			must.Do(t, errors.Join(os.Remove(old+"/gone"), os.Link(old+"/file", old+"/twin"), os.Chmod(old, 0o750)))
			in.Step = control.HandOver
			must.Do(t, r.start().importUntil(in, control.HandedOver))
			path := v.mount()
			wantContents(t, path+"/twin", data)
			stat := func(name string) fs.FileInfo { return must.Get(os.Stat(path + "/" + name))(t) }
			if len(must.Get(os.ReadDir(path))(t)) != 2 || !os.SameFile(stat("file"), stat("twin")) || stat(".").Mode().Perm() != 0o750 {
				t.Error("the volume is not as the directory was")
			}
			wantContents(t, old+"/file", data)

			// Asking again must not undo what the pod has done since.
			write(t, path+"/since", []byte("since"))
			r.stop()
			must.Do(t, r.start().importUntil(in, control.HandedOver))
			in.Step = control.Abandon
			must.Do(t, r.importUntil(in, control.Live))
			wantContents(t, path+"/since", []byte("since"))
		})
	}
}

func TestAnImportThatDoesNotFitNamesASizeThatDoes(t *testing.T) {
	t.Parallel()
	r, host := importing(t, driver.ModeLoop)
	// The second fits in the claim's bytes, but not beside the filesystem's own.
	for i, size := range []int{20 * mib, 15 * mib} {
		must.Do(t, os.WriteFile(host+"/old/file", random(size), 0o600))
		in := control.Importing{Copy: fmt.Sprint("new", i), Step: control.Follow, Path: "/data/old", Size: 16 * mib}
		err := r.importUntil(in, control.CaughtUp)
		wantCode(t, err, codes.OutOfRange, "it needs")
		in.Step = control.Abandon
		must.Do(t, r.importUntil(in, control.Abandoned))
		if left := r.devices(); len(left) > i {
			t.Errorf("loop devices are left: %v", left)
		}

		_, text, _ := strings.Cut(status.Convert(err).Message(), "it needs ")
		in.Step, in.Size = control.Follow, new(resource.MustParse(text)).Value()
		must.Do(t, r.importUntil(in, control.CaughtUp))
	}
	r.stop()
	r.unmountAll(r.options.Store)
}

func TestAnImportReadsOnlyTheNamedDirectory(t *testing.T) {
	t.Parallel()
	r, host := importing(t, driver.ModeDirectory)
	must.Do(t, errors.Join(os.Mkdir(r.path("private"), 0o700), os.Symlink("../private", host+"/link")))
	for path, mentions := range map[string]string{
		"/private":         "allows only",
		"/data/../private": "allows only",
		"/data/link":       "symlink",
		"/data/missing":    "no such file",
		"/store/volumes":   "overlaps the pool",
	} {
		in := control.Importing{Copy: "new", Step: control.Follow, Path: path, Size: 16 * mib}
		wantCode(t, r.importUntil(in, control.CaughtUp), codes.FailedPrecondition, mentions)
	}
	in := control.Importing{Copy: "new", Step: control.Follow, Path: host + "/old", Size: 16 * mib}
	wantCode(t, start(t, driver.ModeDirectory).importUntil(in, control.CaughtUp), codes.FailedPrecondition, "--import-root")
}
