//go:build linux

package driver_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// dieAt has the kernel kill this process as it makes an ioctl request, before that takes effect.
func dieAt(request uint32) error {
	// The offsets are those of struct seccomp_data on a little-endian machine.
	const call, secondArgument = 0, 24
	const load, ifEqual, give = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ, unix.BPF_RET
	filter := []unix.SockFilter{
		{Code: load, K: call}, {Code: ifEqual, K: unix.SYS_IOCTL, Jf: 3},
		{Code: load, K: secondArgument}, {Code: ifEqual, K: request, Jf: 1},
		{Code: give, K: unix.SECCOMP_RET_KILL_PROCESS}, {Code: give, K: unix.SECCOMP_RET_ALLOW},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	_, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC,
		uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return errno
	}
	return unix.Setrlimit(unix.RLIMIT_CORE, &unix.Rlimit{})
}

// crashAt takes a volume up and down with a driver that dies at a request, and returns the device that it noted.
func (v *volume) crashAt(request uint32) (device string) {
	v.t.Helper()
	p := v.startProcess(func(cmd *exec.Cmd) { cmd.Args = append(cmd.Args, fmt.Sprint(request)) })
	must.Do(v.t, v.create())
	err := v.stage()
	if err == nil {
		err = v.unstage()
	}
	wantCode(v.t, err, codes.Unavailable, "")
	<-p.Done()
	note, err := os.Readlink(v.file("disk.img.loop"))
	must.Do(v.t, err)
	_, index, _ := strings.Cut(note, ":")
	return "loop" + index
}

func exists(device string) bool {
	_, err := os.Lstat("/sys/block/" + device)
	return err == nil
}

// These tests are not parallel: the losetup of another could be handed their device while it has no file.

func TestADeviceThatACrashLeftWithNoFileIsRemoved(t *testing.T) {
	moments := map[string]uint32{"before it is attached": unix.LOOP_CONFIGURE, "after it is detached": unix.LOOP_CTL_REMOVE}
	for moment, request := range moments {
		for by, sweep := range map[string]func(*volume){
			"the next driver": func(v *volume) { v.start() },
			"Release":         func(v *volume) { must.Do(v.t, driver.Release(v.options.Store)) },
		} {
			t.Run(moment+", by "+by, func(t *testing.T) {
				v := newRig(t, driver.ModeLoop).claim("data", "block", mib)
				device := v.crashAt(request)
				if !exists(device) || len(v.devices()) > 0 {
					t.Fatalf("the crash did not leave %s with no file", device)
				}
				sweep(v)
				if exists(device) {
					t.Errorf("%s is left", device)
				}
			})
		}
	}
}

func TestANotedDeviceThatMayBeAnothersIsLeft(t *testing.T) {
	for name, meanwhile := range map[string]func(v *volume, device string) (undo func()){
		"it was given another file": func(v *volume, device string) func() {
			write(v.t, v.path("theirs"), random(mib))
			command(v.t, "losetup", "/dev/"+device, v.path("theirs"))
			return func() { command(v.t, "losetup", "--detach", "/dev/"+device) }
		},
		"the note is of another boot": func(v *volume, device string) func() {
			note := v.file("disk.img.loop")
			must.Do(v.t, errors.Join(os.Remove(note), os.Symlink("another-boot:"+strings.TrimPrefix(device, "loop"), note)))
			return func() {}
		},
	} {
		t.Run(name, func(t *testing.T) {
			v := newRig(t, driver.ModeLoop).claim("data", "block", mib)
			device := v.crashAt(unix.LOOP_CONFIGURE)
			defer removeDevice(t, device)
			undo := meanwhile(v, device)
			v.start()
			undo()
			v.up()
			v.down()
			must.Do(t, v.delete())
			if !exists(device) {
				t.Errorf("%s was removed", device)
			}
		})
	}
}

func removeDevice(t *testing.T, device string) {
	index, err := strconv.Atoi(strings.TrimPrefix(device, "loop"))
	must.Do(t, err)
	control, err := os.Open("/dev/loop-control")
	must.Do(t, err)
	testenv.Eventually(t, "remove "+device, func() error {
		if !exists(device) {
			return nil
		}
		return unix.IoctlSetInt(int(control.Fd()), unix.LOOP_CTL_REMOVE, index)
	})
	must.Do(t, control.Close())
}
