//go:build linux

package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"time"
)

const (
	restartDelay = time.Second
	// stopGrace is how long one of Stowage's servers has to finish its step.
	stopGrace = 10 * time.Second
	// This path works even after the binary is deleted, as go run does.
	self = "/proc/self/exe"
)

// family is the children of the supervisor that stop together: the control
// plane, or one node. One that exits is started again.
type family struct {
	sandbox *Sandbox
	lock    *os.File
	node    string
	// life ends when the family has been stopped or killed.
	life context.Context
	end  context.CancelCauseFunc
	// unbroken ends, with the reason, when a child first ends by itself.
	unbroken context.Context
	exited   context.CancelCauseFunc

	mu       sync.Mutex
	children []*child
}

var errPowerCut = errors.New("the power was cut")

func newFamily(s *Sandbox, lock *os.File, node string) *family {
	f := &family{sandbox: s, lock: lock, node: node}
	f.life, f.end = context.WithCancelCause(context.Background())
	f.unbroken, f.exited = context.WithCancelCause(context.Background())
	return f
}

// unlessOneExits ends work early, with the reason, if a child ends by itself.
func (f *family) unlessOneExits(ctx context.Context, work func(context.Context) error) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	defer context.AfterFunc(f.unbroken, func() { fail(context.Cause(f.unbroken)) })()
	if err := work(ctx); err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	return nil
}

type child struct {
	Process
	stop context.CancelFunc
	done chan struct{}
}

func (f *family) startSelf(name string, args ...string) { f.start(name, self, args...) }

func (f *family) start(name, path string, args ...string) {
	ctx, stop := context.WithCancel(f.life)
	c := &child{Process{Name: name, Node: f.node, Log: f.sandbox.logFile(name)}, stop, make(chan struct{})}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.children = append(f.children, c)

	go func() {
		defer close(c.done)
		// A child gets its death signal when the thread that started it ends.
		runtime.LockOSThread()
		for ctx.Err() == nil {
			if err := f.run(ctx, c, path, args); ctx.Err() == nil {
				f.exited(fmt.Errorf("%s stopped (%w); %s ends with:\n%s", name, err, c.Log, tail(c.Log, 5)))
			}
			select {
			case <-ctx.Done():
			case <-time.After(restartDelay):
			}
		}
	}()
}

// run returns why the child ended, which is never nil.
func (f *family) run(ctx context.Context, c *child, path string, args []string) error {
	log, err := f.sandbox.openLog(c.Name)
	if err != nil {
		return err
	}
	defer func() { _ = log.Close() }()

	cmd := exec.CommandContext(ctx, path, args...)
	cmd.Stdout, cmd.Stderr = log, log
	cmd.ExtraFiles = []*os.File{f.lock}
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
	// The Kubernetes programs keep no state, and are simply killed.
	if path == self {
		cmd.Args[0] = "stowage"
		cmd.WaitDelay = stopGrace
		cmd.Cancel = func() error {
			if errors.Is(context.Cause(ctx), errPowerCut) {
				// The group has the tools that it runs, such as mkfs.
				return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
			}
			return cmd.Process.Signal(syscall.SIGTERM)
		}
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	f.mu.Lock()
	c.PID = cmd.Process.Pid
	f.mu.Unlock()

	err = cmd.Wait()

	f.mu.Lock()
	defer f.mu.Unlock()
	c.PID, c.Restarts = 0, c.Restarts+1
	return cmp.Or(err, errors.New("exit status 0"))
}

func (f *family) list() []Process {
	f.mu.Lock()
	defer f.mu.Unlock()
	var processes []Process
	for _, c := range f.children {
		processes = append(processes, c.Process)
	}
	return processes
}

// stop ends the children, the last started first.
func (f *family) stop() {
	f.mu.Lock()
	children := slices.Clone(f.children)
	f.mu.Unlock()
	for _, c := range slices.Backward(children) {
		c.stop()
		<-c.done
	}
	f.end(nil)
}

// kill ends all the children at once.
func (f *family) kill() {
	f.end(errPowerCut)
	f.stop()
}
