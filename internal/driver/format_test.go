//go:build linux

package driver_test

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"testing"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// The archives hold stores as the first release of format version 1 wrote them, and must never be made again.
// In each, the volume "files" read "first" when the snapshot "snap" was taken, and then "later".
func TestAStoreOfFormatVersion1Opens(t *testing.T) {
	inEachMode(t, func(t *testing.T, r *rig) {
		r.stop()
		must.Do(t, errors.Join(os.RemoveAll(r.options.Store), os.RemoveAll(r.options.Address+".pools")))
		command(t, "tar", "--no-same-owner", "-xzf", "testdata/store-v1-"+string(r.options.Mode)+".tar.gz", "-C", r.dir)
		r.start()
		wantContents(t, r.claim("files", "", 16*mib).up()+"/file", []byte("later"))
		wantContents(t, r.claim("restored", "", 32*mib).restoring("snap").up()+"/file", []byte("first"))
		wantContents(t, r.claim("Thin clone", "", 16*mib).thin().cloning("files").up()+"/file", []byte("later"))
		if r.options.Mode == driver.ModeLoop {
			wantContents(t, r.claim("raw", "block", mib).up(), []byte("raw"))
		}
	})
}

// manualSteps returns the first shell block under a heading of the driver's manual.
func manualSteps(t *testing.T, heading string) string {
	t.Helper()
	manual, err := os.ReadFile("../../docs/driver.md")
	must.Do(t, err)
	match := regexp.MustCompile("(?s)\n#+ " + heading + "\n.*?```sh\n(.*?)```").FindSubmatch(manual)
	if match == nil {
		t.Fatalf("the manual has no steps under %q", heading)
	}
	return string(match[1])
}

func TestTheManualGetsDataOutWithNoDriver(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		heading, kind string
		mode          driver.Mode
	}{
		{"From a filesystem volume", "ext4", driver.ModeLoop},
		{"From a filesystem volume", "xfs", driver.ModeLoop},
		{"From ext4, without mounting", "ext4", driver.ModeLoop},
		{"From a directory volume", "", driver.ModeDirectory},
	} {
		t.Run(c.heading+" "+c.kind, func(t *testing.T) {
			t.Parallel()
			r := start(t, c.mode)
			v, data := r.claim("pvc-1234", c.kind, 16*mib), random(mib)
			v.request.Parameters = map[string]string{"csi.storage.k8s.io/pvc/namespace": "shop", "csi.storage.k8s.io/pvc/name": "orders"}
			// The volume stays mounted, so its image is as a power cut would leave it: the file is only in the journal.
			write(t, v.up()+"/file", data)
			r.stop()

			work := r.path("mnt", "work")
			must.Do(t, os.Mkdir(work, 0o700))
			cmd := exec.Command("sh", "-ec", manualSteps(t, "Find the volume")+manualSteps(t, c.heading))
			cmd.Dir, cmd.Env = work, slices.Concat(os.Environ(), []string{"STORE=" + r.options.Store, "CLAIM=shop/orders"})
			p := testenv.StartCommand(t, cmd)
			must.Do(t, p.Wait())
			wantContents(t, filepath.Join(work, "rescued", "file"), data)
		})
	}
}
