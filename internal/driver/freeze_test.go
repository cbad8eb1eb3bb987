//go:build linux

package driver_test

import (
	"bytes"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// frozen asks the kernel, and leaves the filesystem as it was.
func frozen(t *testing.T, dir string) bool {
	t.Helper()
	output, err := exec.Command("fsfreeze", "--freeze", dir).CombinedOutput()
	if err == nil {
		command(t, "fsfreeze", "--unfreeze", dir)
	} else if !bytes.Contains(output, []byte("busy")) {
		t.Fatalf("fsfreeze: %v: %s", err, output)
	}
	return err != nil
}

func (v *volume) marked() bool {
	_, err := os.Lstat(v.file("frozen"))
	return err == nil
}

// stopWhileFrozen starts a snapshot, and keeps the driver from going on once it has frozen the volume.
func (v *volume) stopWhileFrozen(p *testenv.Process) (*gate, <-chan error) {
	v.t.Helper()
	g := newGate(v.t, p)
	g.stopAtRead(v, v.marked)
	done := inBackground(func() error { return v.snapshot("snap") })
	g.await(done)
	return g, done
}

// guardian returns the process that has the volume frozen.
func (v *volume) guardian() int {
	v.t.Helper()
	for _, file := range must.Get(filepath.Glob("/proc/[0-9]*/cmdline"))(v.t) {
		if args, _ := os.ReadFile(file); string(args) == "stowage-freeze\x00"+v.file("frozen")+"\x00" {
			return must.Get(strconv.Atoi(filepath.Base(filepath.Dir(file))))(v.t)
		}
	}
	v.t.Fatal("the freeze has no guardian")
	return 0
}

func (v *volume) awaitThaw() {
	v.t.Helper()
	testenv.Eventually(v.t, "the guardian thaws", func() error {
		if v.marked() {
			return errors.New("the marker is still there")
		}
		return nil
	})
	if frozen(v.t, v.staging()) {
		v.t.Fatal("it is still frozen")
	}
}

func TestAVolumeThawsWithoutADriver(t *testing.T) {
	t.Parallel()
	r := newRig(t, driver.ModeLoop).onDisk("ext4", 128*mib, 512)
	p := r.startProcess(func(cmd *exec.Cmd) { cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} })
	v := r.claim("data", "ext4", 16*mib)
	v.up()
	g, done := v.stopWhileFrozen(p)
	if !frozen(t, v.staging()) {
		t.Fatal("the last pass runs without a freeze")
	}
	must.Do(t, syscall.Kill(-p.Pid(), syscall.SIGKILL))
	<-done
	g.open()
	v.awaitThaw()
}

func TestADriverThatHangsLosesItsFreezeAndNoData(t *testing.T) {
	t.Parallel()
	r := newRig(t, driver.ModeLoop).onDisk("ext4", 128*mib, 512)
	p := r.startProcess(nil)
	v, data := r.claim("data", "ext4", 16*mib), random(mib)
	v.up()
	g, done := v.stopWhileFrozen(p)
	must.Do(t, syscall.Kill(p.Pid(), syscall.SIGSTOP))
	v.awaitThaw()
	write(t, v.target("pod")+"/file", data)
	must.Do(t, syscall.Kill(p.Pid(), syscall.SIGCONT))
	g.open()
	must.Do(t, <-done)
	wantContents(t, r.claim("restored", "", 16*mib).restoring("snap").up()+"/file", data)
}

func TestADriverThawsForAGuardianThatWasKilled(t *testing.T) {
	t.Parallel()
	r := newRig(t, driver.ModeLoop).onDisk("ext4", 128*mib, 512)
	p := r.startProcess(nil)
	v := r.claim("data", "ext4", 16*mib)
	v.up()
	g, done := v.stopWhileFrozen(p)
	must.Do(t, syscall.Kill(v.guardian(), syscall.SIGKILL))
	g.open()
	must.Do(t, <-done)
	if frozen(t, v.staging()) {
		t.Error("it is still frozen")
	}
}

func TestAVolumeIsThawedAfterItsDriversContainerIsKilled(t *testing.T) {
	t.Parallel()
	r := newRig(t, driver.ModeLoop).onDisk("ext4", 128*mib, 512)
	p := r.startProcess(nil)
	v, data := r.claim("data", "ext4", 16*mib), random(mib)
	write(t, v.up()+"/file", data)
	killBoth := func() {
		t.Helper()
		g, done := v.stopWhileFrozen(p)
		must.Do(t, syscall.Kill(v.guardian(), syscall.SIGKILL))
		p.Kill()
		<-done
		g.open()
		if !frozen(t, v.staging()) {
			t.Fatal("the kill came too late")
		}
	}

	guard := testenv.Start(t, testenv.Binary(t), "driver", "guard", "--store", r.options.Store)
	g, done := v.stopWhileFrozen(p)
	must.Do(t, syscall.Kill(v.guardian(), syscall.SIGKILL))
	p.Kill()
	<-done
	g.open()
	v.awaitThaw()
	must.Do(t, guard.Stop())
	p = r.startProcess(nil)

	killBoth()
	p = r.startProcess(nil)
	if frozen(t, v.staging()) {
		t.Fatal("the next driver left it frozen")
	}

	killBoth()
	command(t, "env", "STORE="+r.options.Store, "sh", "-ec", manualSteps(t, "Thaw by hand"))
	if frozen(t, v.staging()) {
		t.Fatal("the manual's steps left it frozen")
	}
	p = r.startProcess(nil)

	// Neither a damaged record nor a second device on its file keeps a volume frozen.
	killBoth()
	record := v.file("record.json")
	device := command(t, "losetup", "--find", "--show", "--read-only", v.file("disk.img"))
	must.Do(t, os.Rename(record, record+".away"))
	p = r.startProcess(nil)
	command(t, "losetup", "--detach", device)
	must.Do(t, os.Rename(record+".away", record))
	if frozen(t, v.staging()) {
		t.Fatal("the next driver left it frozen")
	}

	// A filesystem that is unmounted while frozen lives on in the kernel, and holds its device.
	killBoth()
	r.unmountAll(r.path("mnt"))
	must.Do(t, driver.Release(r.options.Store))
	r.start()
	wantContents(t, v.up()+"/file", data)
}

func TestAThawThatFailedIsMadeUpForByTheNextSnapshot(t *testing.T) {
	t.Parallel()
	v := start(t, driver.ModeLoop).claim("data", "ext4", 16*mib)
	command(t, "fsfreeze", "--freeze", v.up())
	write(t, v.file("frozen"), nil)
	must.Do(t, v.snapshot("snap"))
	if frozen(t, v.staging()) {
		command(t, "fsfreeze", "--unfreeze", v.staging())
		t.Error("the driver took its own freeze for someone else's")
	}
}

func TestSomeoneElsesFreezeIsLeftInPlace(t *testing.T) {
	t.Parallel()
	v := start(t, driver.ModeLoop).claim("data", "ext4", 16*mib)
	command(t, "fsfreeze", "--freeze", v.up())
	defer command(t, "fsfreeze", "--unfreeze", v.staging())
	must.Do(t, v.snapshot("snap"))
	v.stop()
	v.start()
	if !frozen(t, v.staging()) {
		t.Error("the driver thawed it")
	}
}
