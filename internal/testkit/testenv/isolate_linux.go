package testenv

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"
)

const isolatedVariable = "STOWAGE_TEST_ISOLATED"

func isolated() bool { return os.Geteuid() == 0 && os.Getenv(isolatedVariable) != "" }

// Isolate runs the test binary again in a private mount namespace and exits
// with its result. It returns in that second process, and wherever there is no
// privilege to make a namespace.
func Isolate() {
	if os.Geteuid() != 0 || isolated() {
		return
	}
	// The death signal follows the thread that started the child.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	cmd := exec.Command("/proc/self/exe")
	cmd.Args = os.Args
	cmd.Env = append(os.Environ(), isolatedVariable+"=1")
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	// With this flag Go also makes every mount private in the new namespace.
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS, Pdeathsig: syscall.SIGKILL}
	switch err := cmd.Run(); {
	case err == nil:
		os.Exit(0)
	case errors.Is(err, syscall.EPERM):
	default:
		fmt.Fprintln(os.Stderr, "tests in a private mount namespace:", err)
		os.Exit(1)
	}
}

func dieWithParent(cmd *exec.Cmd) {
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = new(syscall.SysProcAttr)
	}
	cmd.SysProcAttr.Pdeathsig = syscall.SIGKILL
}
