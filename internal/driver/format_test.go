//go:build linux

package driver_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// The archives hold stores as the first release of format version 1 wrote them, and must never be made again.
// In each, the volume "files" read "first" when the snapshot "snap" was taken, and then "later".
func TestAStoreOfFormatVersion1Opens(t *testing.T) {
	inEachMode(t, func(t *testing.T, r *rig) {
		r.stop()
		r.unpackVersion1()
		r.start()
		wantContents(t, r.claim("files", "", 16*mib).up()+"/file", []byte("later"))
		wantContents(t, r.claim("restored", "", 32*mib).restoring("snap").up()+"/file", []byte("first"))
		wantContents(t, r.claim("Thin clone", "", 16*mib).thin().cloning("files").up()+"/file", []byte("later"))
		if r.options.Mode == driver.ModeLoop {
			wantContents(t, r.claim("raw", "block", mib).up(), []byte("raw"))
		}
	})
}

func (r *rig) unpackVersion1() {
	r.t.Helper()
	must.Do(r.t, errors.Join(os.RemoveAll(r.options.Store), os.RemoveAll(r.options.Address+".pools")))
	command(r.t, "tar", "--no-same-owner", "-xzf", "testdata/store-v1-"+string(r.options.Mode)+".tar.gz", "-C", r.dir)
}

// A migration is one atomic write for the header and then one for each record, so a kill leaves the first few of those done.
// The volume is mounted throughout, as it is during an upgrade.
func TestAMigrationGoesOnFromAnyStepWithAVolumeMounted(t *testing.T) {
	inEachMode(t, func(t *testing.T, r *rig) {
		r.stop()
		r.unpackVersion1()
		files := slices.Concat([]string{r.path("store", "store.json")},
			must.Get(filepath.Glob(r.path("store", "volumes", "*", "record.json")))(t),
			must.Get(filepath.Glob(r.path("store", "snapshots", "*", "record.json")))(t))
		released := map[string][]byte{}
		for _, file := range files {
			released[file] = must.Get(os.ReadFile(file))(t)
		}
		v := r.start().claim("files", "", 16*mib)
		held := must.Get(os.OpenFile(v.up()+"/log", os.O_WRONLY|os.O_CREATE|os.O_SYNC, 0o600))(t)
		// The released driver records a publication in the same way.
		var record map[string]json.RawMessage
		must.Do(t, json.Unmarshal(must.Get(os.ReadFile(v.file("record.json")))(t), &record))
		delete(record, "backend")
		record["version"] = json.RawMessage("1")
		released[v.file("record.json")] = must.Get(json.Marshal(record))(t)

		var written []byte
		for done := range len(files) + 1 {
			r.stop()
			for _, file := range files[done:] {
				must.Do(t, os.WriteFile(file, released[file], 0o600))
			}
			if done <= 1 {
				// The identity is recorded last.
				must.Do(t, os.RemoveAll(r.options.Address+".pools"))
			}
			r.start()
			for _, file := range files {
				if data := must.Get(os.ReadFile(file))(t); !bytes.Contains(data, []byte(`"version": 2`)) {
					t.Fatalf("after %d steps and a restart, %s is %s", done, file, data)
				}
			}
			wantCode(t, v.delete(), codes.FailedPrecondition, "published")
			written = append(written, byte(done))
			must.Get(held.Write([]byte{byte(done)}))(t)
		}
		must.Do(t, held.Close())
		v.down()
		wantContents(t, v.up()+"/log", written)
		wantContents(t, r.claim("restored", "", 16*mib).restoring("snap").up()+"/file", []byte("first"))
	})
}

// manualSteps returns the first shell block under a heading of the manual's page on rescuing data.
func manualSteps(t *testing.T, heading string) string {
	t.Helper()
	return stepsIn(t, "rescue.md", heading)
}

func stepsIn(t *testing.T, page, heading string) string {
	t.Helper()
	manual, err := os.ReadFile("../../docs/" + page)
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
