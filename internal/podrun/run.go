//go:build linux

package podrun

import (
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/terminal"
)

// InitCommand is the hidden command that must call Init.
const InitCommand = "run-init"

// Stop asks the program to end, with SIGTERM, and with SIGKILL after Grace. A later one can only shorten the wait.
type Stop struct {
	Reason string
	Grace  time.Duration
}

// passedOn are the signals that the program gets in our place.
var passedOn = []os.Signal{unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGUSR1, unix.SIGUSR2, unix.SIGWINCH}

// Run runs the program on this process's standard streams, and returns its exit status once none of its processes is
// left. The lock stays open until then, even if this process is killed. ctx only keeps it from starting.
func Run(ctx context.Context, plan Plan, lock *os.File, stops <-chan Stop) (int, error) {
	signals := make(chan os.Signal, 16)
	for _, s := range passedOn {
		if !signal.Ignored(s) {
			signal.Notify(signals, s)
		}
	}
	defer signal.Stop(signals)
	// While suspended, we could not stop the program.
	signal.Ignore(unix.SIGTSTP)
	if ctx.Err() != nil {
		return 0, context.Cause(ctx)
	}
	plan.nameUser()
	first, orders, err := startInit(plan, lock)
	if err != nil {
		return 0, err
	}
	defer func() { _ = orders.Close() }()
	ended := make(chan error, 1)
	go func() { ended <- first.Wait() }()
	// A write fails only if the process has ended, which Wait reports.
	send := gob.NewEncoder(orders)
	_ = send.Encode(plan)

	var deadline time.Time
	var overdue <-chan time.Time
	for {
		select {
		case s := <-signals:
			_ = send.Encode(s.(syscall.Signal))
		case stop := <-stops:
			if deadline.IsZero() {
				fmt.Fprintln(os.Stderr, "stowage: stopping the command:", terminal.Safe(stop.Reason))
			}
			if deadline.IsZero() && stop.Grace > 0 {
				_ = send.Encode(unix.SIGTERM)
			}
			if next := time.Now().Add(stop.Grace); deadline.IsZero() || next.Before(deadline) {
				deadline, overdue = next, time.After(stop.Grace)
			}
		case <-overdue:
			// The kernel kills the rest of its namespace, and Wait returns after that.
			_ = first.Process.Kill()
		case err := <-ended:
			if first.ProcessState == nil {
				return 0, err
			}
			return exitStatus(first.ProcessState.Sys().(syscall.WaitStatus)), nil
		}
	}
}

func startInit(plan Plan, lock *os.File) (_ *exec.Cmd, orders *os.File, _ error) {
	received, orders, err := os.Pipe()
	if err != nil {
		return nil, nil, err
	}
	defer func() { _ = received.Close() }()
	cmd := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{"stowage", InitCommand}, Dir: "/", Env: environment(),
		Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr, ExtraFiles: []*os.File{received, lock},
		// In a session of its own, the program gets each signal once, and cannot type into the caller's terminal.
		SysProcAttr: &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWPID, Setsid: true},
	}
	needs := "CAP_SYS_ADMIN"
	if attributes := cmd.SysProcAttr; plan.Unprivileged {
		needs = "root, or user namespaces"
		attributes.Cloneflags |= unix.CLONE_NEWUSER
		attributes.UidMappings = []syscall.SysProcIDMap{{ContainerID: plan.UID, HostID: os.Geteuid(), Size: 1}}
		attributes.GidMappings = []syscall.SysProcIDMap{{ContainerID: plan.GID, HostID: os.Getegid(), Size: 1}}
		attributes.AmbientCaps = []uintptr{unix.CAP_SYS_ADMIN, unix.CAP_SYS_CHROOT, unix.CAP_DAC_OVERRIDE}
	}
	if err := cmd.Start(); err != nil {
		return nil, nil, errors.Join(fmt.Errorf("make the command's namespaces, which takes %s: %w", needs, err), orders.Close())
	}
	return cmd, orders, nil
}

// environment leaves out the caller's secrets, which the pod's user could read.
func environment() []string {
	kept := []string{"HOME=/"}
	for _, variable := range os.Environ() {
		switch name, _, _ := strings.Cut(variable, "="); {
		case name == "PATH", name == "TERM", name == "TZ", name == "LANG", strings.HasPrefix(name, "LC_"):
			kept = append(kept, variable)
		}
	}
	return kept
}

// exitStatus counts as a shell does.
func exitStatus(status syscall.WaitStatus) int {
	if status.Signaled() {
		return 128 + int(status.Signal())
	}
	return status.ExitStatus()
}
