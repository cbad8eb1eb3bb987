//go:build linux

package driver_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/host/mounts"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func TestACrashDuringGrowthIsMadeGood(t *testing.T) {
	t.Parallel()
	for name, crash := range map[string]func(v *volume){
		"the record is ahead of the file": func(v *volume) {
			must.Do(v.t, v.expand(48*mib))
			v.stop()
			must.Do(v.t, os.Truncate(v.file("disk.img"), 16*mib))
		},
		"the file is ahead of the record": func(v *volume) {
			v.stop()
			must.Do(v.t, os.Truncate(v.file("disk.img"), 48*mib))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			v, data := start(t, driver.ModeLoop).claim("data", "ext4", 16*mib), random(mib)
			write(t, v.up()+"/file", data)
			v.down()
			crash(v)
			v.start()
			must.Do(t, v.expand(48*mib))
			wantContents(t, v.up()+"/file", data)
			if size, held := filesystemSize(t, v.target("pod")), allocated(t, v.file("disk.img")); size < 36*mib || held < 48*mib {
				t.Errorf("the filesystem has %d bytes, and %d are reserved", size, held)
			}
		})
	}
}

func TestACrashDuringMkfsLeavesNoVolume(t *testing.T) {
	t.Parallel()
	r := newRig(t, driver.ModeLoop)
	// This mkfs writes the superblock and nothing else, and then the driver dies.
	script := "#!/bin/sh\nfor last; do :; done\nprintf '\\123\\357' | dd of=\"$last\" bs=1 seek=1080 conv=notrunc\nkill -9 $PPID\n"
	command(t, "sh", "-c", `printf %s "$1" >"$2" && chmod +x "$2"`, "-", script, r.path("mkfs.ext4"))
	p := r.startProcess(func(cmd *exec.Cmd) { cmd.Env = []string{"PATH=" + r.dir + ":" + os.Getenv("PATH")} })
	v := r.claim("data", "ext4", 16*mib)
	wantCode(t, v.create(), codes.Unavailable, "")
	<-p.Done()
	drafts := func() []string {
		found, err := filepath.Glob(r.path("store", "scratch", "*", "disk.img"))
		must.Do(t, err)
		return found
	}
	if len(drafts()) != 1 {
		t.Fatal("the driver did not die in mkfs")
	}

	r.start()
	wantCode(t, v.stage(), codes.NotFound, "data")
	write(t, v.up()+"/file", random(mib))
	if left := drafts(); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}

func TestAVolumeThatLooksEmptyIsNeverFormatted(t *testing.T) {
	t.Parallel()
	r := start(t, driver.ModeLoop)
	v, data := r.claim("data", "ext4", 16*mib), random(4096)
	write(t, v.up()+"/file", data)
	v.down()
	write(t, v.file("disk.img"), make([]byte, 8192))
	before, err := os.ReadFile(v.file("disk.img"))
	must.Do(t, err)
	if !bytes.Contains(before, data) {
		t.Fatal("the data is not in the image")
	}
	must.Do(t, v.create())
	wantCode(t, v.stage(), codes.Internal, "repair by hand")
	wantContents(t, v.file("disk.img"), before)

	raw := r.claim("raw", "block", 16*mib)
	write(t, raw.up(), data)
	raw.down()
	wantCode(t, r.claim("raw", "ext4", 16*mib).stage(), codes.FailedPrecondition, "is a block device")
	wantCode(t, r.claim("copy", "ext4", 16*mib).cloning("raw").create(), codes.InvalidArgument, "is a block device")
	wantContents(t, raw.up(), data)
}

// mount(8) prints a source that anyone can choose, and does not quote odd paths.
func TestMountsAreKnownByDeviceNumber(t *testing.T) {
	t.Parallel()
	r := start(t, driver.ModeLoop)
	v := r.claim("data", "ext4", 16*mib)
	const pod = "on x type ext4 (rw)\n\\040\t"
	must.Do(t, errors.Join(v.create(), v.stage(), v.publish(pod, false), v.publish(pod, false)))
	must.Do(t, errors.Join(os.Mkdir(v.target("impostor"), 0o700), unix.Mount("/dev/"+r.devices()[0], v.target("impostor"), "tmpfs", 0, "")))

	wantCode(t, v.publish("impostor", false), codes.FailedPrecondition, "something else")
	must.Do(t, errors.Join(v.unpublish(pod), v.unstage()))
	if _, mounted, err := mounts.At(v.target("impostor")); !mounted || len(r.devices()) > 0 {
		t.Errorf("the other mount: %v, %v; devices: %v", mounted, err, r.devices())
	}
}

func TestAMountInAnotherNamespaceKeepsTheVolume(t *testing.T) {
	// Not parallel: the new namespace would hold the mounts of other tests too.
	v, data := start(t, driver.ModeLoop).claim("data", "ext4", 16*mib), random(100)
	must.Do(t, errors.Join(v.create(), v.stage()))
	cmd := exec.Command("sleep", "600")
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNS}
	p := testenv.StartCommand(t, cmd)
	must.Do(t, v.unstage())
	wantCode(t, v.delete(), codes.FailedPrecondition, "mounted or open")

	must.Do(t, os.WriteFile(fmt.Sprintf("/proc/%d/root%s/file", p.Pid(), v.staging()), data, 0o600))
	wantContents(t, v.claim("clone", "", 16*mib).cloning(v.id).up()+"/file", data)
	p.Kill()
	testenv.Eventually(t, "delete", v.delete)
}

func TestHealthShowsWhatIsWrong(t *testing.T) {
	t.Parallel()
	r := start(t, driver.ModeLoop)
	want := func(v *volume, reasons ...string) {
		t.Helper()
		if got := v.problems(); !slices.Equal(got, reasons) {
			t.Errorf("volume %s has problems %v, want %v", v.id, got, reasons)
		}
	}
	ext4 := r.claim("ext4", "ext4", 16*mib, "errors=continue")
	ext4.up()
	want(ext4)
	must.Do(t, os.WriteFile("/sys/fs/ext4/"+r.devices()[0]+"/trigger_fs_error", []byte("test"), 0))
	testenv.Eventually(t, "the error is counted", func() error {
		if len(ext4.problems()) == 0 {
			return errors.New("healthy")
		}
		return nil
	})
	want(ext4, "FilesystemErrors")
	ext4.down()
	ext4.up()
	want(ext4)

	xfs := r.claim("xfs", "xfs", 300*mib)
	command(t, "xfs_io", "-x", "-c", "shutdown", xfs.up())
	want(xfs, "FilesystemShutDown")
	xfs.down()
	must.Do(t, os.Remove(xfs.file("disk.img")))
	want(xfs, "DataMissing")
}
