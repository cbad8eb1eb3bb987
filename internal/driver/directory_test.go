//go:build linux

package driver_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func (v *volume) usedBytes() int64 {
	v.t.Helper()
	request := &csi.NodeGetVolumeStatsRequest{VolumeId: v.id, VolumePath: v.target("pod")}
	return must.Get(v.NodeGetVolumeStats(v.t.Context(), request))(v.t).GetUsage()[0].GetUsed()
}

func (v *volume) wantProblems(reasons ...string) {
	v.t.Helper()
	if got := v.problems(); !slices.Equal(got, reasons) {
		v.t.Fatalf("the problems are %v, want %v", got, reasons)
	}
}

// keepUnsettled makes a file that every pass of a copy finds busy, as no writer could on a loaded machine: it holds a lease.
func keepUnsettled(t *testing.T, path string) (release func()) {
	t.Helper()
	f := must.Get(os.Create(path))(t)
	must.Get(unix.FcntlInt(f.Fd(), unix.F_SETLEASE, unix.F_WRLCK))(t)
	return func() { must.Do(t, errors.Join(f.Close(), os.Remove(path))) }
}

func wantNoDrafts(t *testing.T, r *rig) {
	t.Helper()
	if left := must.Get(filepath.Glob(filepath.Join(r.options.Store, "drafts", "*")))(t); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}

func TestADirectoryPastItsSizeIsReportedUntilItGrows(t *testing.T) {
	t.Parallel()
	r := newRig(t, driver.ModeDirectory)
	testenv.RequireRoot(t)
	v := r.onDisk("ext4", 128*mib, 512).start().claim("data", "", 2*mib)
	write(t, v.up()+"/first", random(mib))
	v.wantProblems()
	write(t, v.target("pod")+"/second", random(2*mib))
	v.wantProblems("SizeExceeded")

	// A driver looks for problems as it starts.
	r.stop()
	r.start()
	notices := must.Get(control.TakeNotices.Call(t.Context(), r.conn, struct{}{}))(t)
	if len(notices) != 1 || notices[0].Volume != v.id || notices[0].Reason != "SizeExceeded" {
		t.Errorf("the notices are %+v", notices)
	}
	must.Do(t, v.expand(4*mib))
	v.wantProblems()
}

func TestACopyByFilesThatCannotFitOrSettleFailsAndLeavesNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t, driver.ModeDirectory)
	testenv.RequireRoot(t)
	v := r.onDisk("ext4", 96*mib, 512).start().claim("data", "", 64*mib)
	write(t, v.up()+"/large", random(32*mib))
	wantCode(t, v.snapshot("snap"), codes.ResourceExhausted, "32Mi is needed")
	wantNoDrafts(t, r)

	must.Do(t, os.Remove(v.target("pod")+"/large"))
	release := keepUnsettled(t, v.target("pod")+"/busy")
	wantCode(t, v.snapshot("snap"), codes.FailedPrecondition, `in 12 passes, the last of which found "busy" changed: pause the writer`)
	wantNoDrafts(t, r)
	release()
	must.Do(t, v.snapshot("snap"))
}

func TestACopyByReflinksNeedsNoRoom(t *testing.T) {
	t.Parallel()
	r := newRig(t, driver.ModeDirectory)
	testenv.RequireRoot(t)
	v, data := r.onDisk("xfs", 300*mib, 512).start().claim("data", "", 200*mib), random(mib)
	write(t, v.up()+"/large", slices.Repeat(data, 120))
	wantContents(t, r.claim("clone", "", 200*mib).cloning(v.id).up()+"/large", data)
}

func TestACopyByFilesLetsItsSourceGrowAndGoesOnAfterARestart(t *testing.T) {
	t.Parallel()
	r := newRig(t, driver.ModeDirectory)
	testenv.RequireRoot(t)
	v, data := r.onDisk("ext4", 128*mib, 512).start().claim("data", "", 8*mib), random(4*mib)
	write(t, v.up()+"/file", data)
	release := keepUnsettled(t, v.target("pod")+"/busy")

	size := int64(8 * mib)
	var drafted []string
	testenv.Eventually(t, "stop the driver during a copy", func() error {
		ended, client := make(chan error, 1), r.ControllerClient
		go func() {
			_, err := client.CreateSnapshot(t.Context(), &csi.CreateSnapshotRequest{Name: "snap", SourceVolumeId: v.id})
			ended <- err
		}()
		testenv.Eventually(t, "the file is copied", func() error {
			jobs := must.Get(control.ListJobs.Call(t.Context(), r.conn, struct{}{}))(t)
			if len(ended) == 0 && (len(jobs) == 0 || jobs[0].DoneBytes < 4*mib || jobs[0].TotalBytes < jobs[0].DoneBytes) {
				return fmt.Errorf("the jobs are %+v", jobs)
			}
			return nil
		})
		size += mib
		must.Do(t, v.expand(size))
		r.stop()
		<-ended
		drafted = must.Get(filepath.Glob(filepath.Join(r.options.Store, "drafts", "*", "data", "file")))(t)
		if r.start(); len(drafted) == 0 {
			return errors.New("the copy had given up")
		}
		return nil
	})
	// While it is open, its inode's number is not given to another file.
	kept := must.Get(os.Open(drafted[0]))(t)
	defer func() { must.Do(t, kept.Close()) }()

	release()
	copy(data, "changed while the driver was down")
	write(t, v.target("pod")+"/file", data)
	must.Do(t, v.snapshot("snap"))
	made := filepath.Join(r.options.Store, "snapshots", "snap", "data", "file")
	wantContents(t, made, data)
	if !os.SameFile(must.Get(kept.Stat())(t), must.Get(os.Stat(made))(t)) {
		t.Error("the copy began afresh")
	}
}
