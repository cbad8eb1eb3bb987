//go:build linux

package driver_test

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/testkit/must"
)

// rollBack takes a step of a rollback, and waits out the copy.
func (v *volume) rollBack(id, snapshot string, step control.Step) (control.Phase, error) {
	for {
		state, err := control.RollBack.Call(v.t.Context(), v.conn, control.Rollback{ID: id, Volume: v.id, Snapshot: snapshot, Step: step})
		if err != nil || state.Phase != control.Copying {
			return state.Phase, err
		}
	}
}

func (v *volume) wantRollback(id string, step control.Step, want control.Phase) {
	v.t.Helper()
	if phase := must.Get(v.rollBack(id, "snap", step))(v.t); phase != want {
		v.t.Fatalf("after %s the rollback is %s, want %s", step, phase, want)
	}
}

// changedSinceSnapshot returns a volume that a pod has, whose file read "first" in the snapshot "snap", and reads "later".
func changedSinceSnapshot(r *rig) *volume {
	r.t.Helper()
	v := r.claim("data", "", 16*mib)
	write(r.t, v.up()+"/file", []byte("first"))
	must.Do(r.t, v.snapshot("snap"))
	write(r.t, v.target("pod")+"/file", []byte("later"))
	return v
}

func (r *rig) wantNoDrafts() {
	r.t.Helper()
	if drafts := must.Get(os.ReadDir(filepath.Join(r.options.Store, "drafts")))(r.t); len(drafts) > 0 {
		r.t.Errorf("drafts are left: %v", drafts)
	}
}

func TestARollbackHappensOnceAndOnlyToAVolumeThatNoPodHas(t *testing.T) {
	inEachMode(t, func(t *testing.T, r *rig) {
		v := changedSinceSnapshot(r)
		v.wantRollback("one", control.Prepare, control.Prepared)
		v.wantRollback("one", control.Swap, control.InUse)
		must.Do(t, v.publish("second", false))
		wantContents(t, v.target("second")+"/file", []byte("later"))
		must.Do(t, errors.Join(v.unpublish("second"), v.expand(64*mib)))
		v.down()

		v.wantRollback("one", control.Swap, control.Done)
		r.wantNoDrafts()
		path := v.up()
		wantContents(t, path+"/file", []byte("first"))
		if size := filesystemSize(t, path+"/"); size < 48*mib {
			t.Errorf("the volume had grown to 64Mi, and now has %d bytes", size)
		}

		write(t, path+"/file", []byte("after"))
		v.down()
		v.wantRollback("one", control.Swap, control.Done)
		v.wantRollback("one", control.Abandon, control.Done)
		wantContents(t, v.up()+"/file", []byte("after"))
	})
}

// A kubelet does not unstage a volume between a StatefulSet's pod and its replacement.
func TestTheNextPodGetsTheRolledBackDataAcrossARestart(t *testing.T) {
	inEachMode(t, func(t *testing.T, r *rig) {
		v := changedSinceSnapshot(r)
		v.wantRollback("one", control.SwapWhenFree, control.InUse)
		r.stop()
		r.start()
		must.Do(t, errors.Join(v.stage(), v.publish("pod", false)))
		wantCode(t, v.publish("next", false), codes.FailedPrecondition, "about to be rolled back")
		wantContents(t, v.target("pod")+"/file", []byte("later"))

		must.Do(t, v.unpublish("pod"))
		must.Do(t, v.publish("next", false))
		wantContents(t, v.target("next")+"/file", []byte("first"))
		r.stop()
		r.start().wantNoDrafts()
		v.wantRollback("one", control.SwapWhenFree, control.Done)
	})
}

func TestARollbackThatIsAbandonedOrLapsesLeavesTheData(t *testing.T) {
	inEachMode(t, func(t *testing.T, r *rig) {
		v := changedSinceSnapshot(r)
		restart := func() {
			must.Do(t, v.unpublish("pod"))
			must.Do(t, v.publish("pod", false))
			wantContents(t, v.target("pod")+"/file", []byte("later"))
		}
		v.wantRollback("one", control.SwapWhenFree, control.InUse)
		v.wantRollback("one", control.Abandon, control.Abandoned)
		r.wantNoDrafts()
		restart()

		v.wantRollback("two", control.SwapWhenFree, control.InUse)
		record := must.Get(os.ReadFile(v.file("record.json")))(t)
		lapsed := regexp.MustCompile(`("awaitedUntil": ")\d{4}`).ReplaceAll(record, []byte("${1}2001"))
		must.Do(t, os.WriteFile(v.file("record.json"), lapsed, 0o600))
		restart()
	})
}

func TestABlockVolumeIsRolledBackWhileItStaysStaged(t *testing.T) {
	t.Parallel()
	v := start(t, driver.ModeLoop).claim("data", "block", mib)
	write(t, v.up(), []byte("first"))
	must.Do(t, v.snapshot("snap"))
	write(t, v.target("pod"), []byte("later"))
	must.Do(t, v.unpublish("pod"))
	v.wantRollback("one", control.Swap, control.Done)
	must.Do(t, v.publish("pod", false))
	wantContents(t, v.target("pod"), []byte("first"))
}

func TestASnapshotThatDoesNotFitTheVolumeIsRefused(t *testing.T) {
	t.Parallel()
	r := start(t, driver.ModeLoop)
	v := r.claim("data", "ext4", 16*mib)
	must.Do(t, v.create())
	for mentions, other := range map[string]*volume{
		"grow the volume first": r.claim("large", "ext4", 32*mib),
		"a block device":        r.claim("raw", "block", 16*mib),
		"directory back end":    r.claim("plain", "", 16*mib).with("backend", "directory"),
	} {
		must.Do(t, errors.Join(other.create(), other.snapshot(other.id)))
		if _, err := v.rollBack("one", other.id, control.Swap); err == nil || !strings.Contains(err.Error(), mentions) {
			t.Errorf("got %v, want %q", err, mentions)
		}
	}
	r.wantNoDrafts()
}
