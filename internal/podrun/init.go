//go:build linux

package podrun

import (
	"cmp"
	"encoding/gob"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/host/mounts"
	"github.com/stowage/stowage/internal/node/status"
	"github.com/stowage/stowage/internal/terminal"
)

// The descriptors that Run passes on.
const ordersDescriptor, lockDescriptor = 3, 4

// What a shell exits with for a program that it cannot start, or cannot find.
const cannotStart, notFound = 126, 127

// Init is the first process of the program's PID namespace. It returns the program's exit status.
func Init() (int, error) {
	if os.Getpid() != 1 {
		return 0, errors.New("only stowage run can start this")
	}
	unix.CloseOnExec(ordersDescriptor)
	unix.CloseOnExec(lockDescriptor)
	// A signal that is caught, unlike one that is ignored, has its default action in the program.
	signal.Notify(make(chan os.Signal, 1), unix.SIGTSTP)
	orders := gob.NewDecoder(os.NewFile(ordersDescriptor, "orders"))
	var plan Plan
	if err := orders.Decode(&plan); err != nil {
		return 0, fmt.Errorf("read the plan: %w", err)
	}
	if err := plan.enter(); err != nil {
		return 0, err
	}
	pid, err := plan.start()
	if err != nil {
		fmt.Fprintln(os.Stderr, "stowage:", terminal.Safe(err.Error()))
		if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
			return notFound, nil
		}
		return cannotStart, nil
	}
	go passSignals(orders, pid)
	return reap(pid), nil
}

// enter ties the calling goroutine to a thread whose children see the plan's tree, and can gain no privilege.
func (p *Plan) enter() error {
	unix.Umask(0o022)
	points, err := mounts.Unshare()
	if err != nil {
		return err
	}
	p.Hidden = append(p.Hidden, agentDirs(points)...)
	if err := p.Enter(); err != nil {
		return err
	}
	return errors.Join(
		unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0),
		unix.Prctl(unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0),
	)
}

// agentDirs finds the state directory of each agent that has a mount, in whichever sandbox. While this
// namespace has a copy of such a mount, the volume cannot be released.
func agentDirs(points []string) (dirs []string) {
	tried := map[string]bool{"/": true}
	for _, point := range points {
		for dir := filepath.Dir(point); !tried[dir]; dir = filepath.Dir(dir) {
			tried[dir] = true
			if exists(status.Socket(dir)) && exists(filepath.Join(dir, "records")) {
				dirs = append(dirs, dir)
			}
		}
	}
	return dirs
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// start enters the working directory as the pod's user, so that it gives no way past a directory that is closed to that user.
func (p *Plan) start() (pid int, first error) {
	attributes := &syscall.SysProcAttr{Setpgid: true}
	if !p.Unprivileged {
		attributes.Credential = &syscall.Credential{Uid: uint32(p.UID), Gid: uint32(p.GID), Groups: p.Groups}
	}
	for _, dir := range p.Dirs {
		if !exists(dir) {
			continue
		}
		cmd := exec.Command(p.Command[0], p.Command[1:]...)
		cmd.Dir, cmd.SysProcAttr, cmd.Stdin, cmd.Stdout, cmd.Stderr = dir, attributes, os.Stdin, os.Stdout, os.Stderr
		err := cmd.Start()
		if err == nil {
			return cmd.Process.Pid, nil
		}
		first = cmp.Or(first, fmt.Errorf("start the command as user %d in %s: %w", p.UID, dir, err))
	}
	return 0, first
}

// passSignals kills everything once the caller is gone.
func passSignals(orders *gob.Decoder, pid int) {
	for s := syscall.Signal(0); orders.Decode(&s) == nil; {
		switch s {
		case unix.SIGINT, unix.SIGQUIT, unix.SIGWINCH:
			// A terminal sends these to a whole job.
			_ = unix.Kill(-pid, s)
		default:
			_ = unix.Kill(pid, s)
		}
	}
	killNamespace()
}

// killNamespace spares only the caller, which Init has seen to be the first process of a PID namespace.
func killNamespace() { _ = unix.Kill(-1, unix.SIGKILL) }

// reap returns the program's exit status when no other process is left, so that the lock outlasts them all.
func reap(program int) (code int) {
	for {
		var status syscall.WaitStatus
		switch pid, err := syscall.Wait4(-1, &status, 0, nil); {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return code
		case pid == program:
			code = exitStatus(status)
			killNamespace()
		}
	}
}
