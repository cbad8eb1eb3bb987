//go:build linux

package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/stowage/stowage/internal/programs"
	"github.com/stowage/stowage/internal/terminal"
)

const (
	// pace is how often a command looks again at what it waits for.
	pace       = 50 * time.Millisecond
	startLimit = 3 * time.Minute
)

// Programs are the paths of the control plane's programs.
type Programs struct {
	APIServer, Scheduler, ControllerManager string
}

// findPrograms returns the control plane's programs, installing any that is absent.
func findPrograms(ctx context.Context, progress io.Writer) (Programs, error) {
	finder, err := programs.NewFinder(progress)
	if err != nil {
		return Programs{}, err
	}
	var paths [3]string
	for i, name := range []string{"kube-apiserver", "kube-scheduler", "kube-controller-manager"} {
		if paths[i], err = finder.Find(ctx, name); err != nil {
			return Programs{}, err
		}
		if paths[i], err = filepath.Abs(paths[i]); err != nil {
			return Programs{}, err
		}
	}
	return Programs{paths[0], paths[1], paths[2]}, nil
}

func (s *Sandbox) withStartLimit(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, startLimit, fmt.Errorf("it is not ready after %s; see %s", startLimit, s.path(logsDir)))
}

// Start returns once the sandbox runs in the given shape, with all of its nodes.
func (s *Sandbox) Start(ctx context.Context, shape Shape, progress io.Writer) error {
	programs, err := findPrograms(ctx, progress)
	if err != nil {
		return err
	}
	ctx, cancel := s.withStartLimit(ctx)
	defer cancel()
	launched := false
	err = wait.PollUntilContextCancel(ctx, pace, true, func(ctx context.Context) (bool, error) {
		lock, err := s.lock()
		if errors.Is(err, errRunning) {
			_, err := s.processes(ctx)
			return err == nil, nil
		} else if err != nil {
			return false, err
		}
		defer func() { _ = lock.Close() }()
		if launched {
			return false, errors.New(strings.TrimPrefix(tail(s.logFile("supervisor"), 10), "stowage: "))
		}
		launched = true
		if _, err := s.reshape(shape); err != nil {
			return false, err
		}
		_, _ = fmt.Fprintf(progress, "Starting the cluster in %s\n", terminal.Safe(s.dir))
		return false, s.launchSupervisor(lock, programs)
	})
	if err == nil {
		err = s.startNodes(ctx, shape)
	}
	if err != nil {
		return fmt.Errorf("start the sandbox: %w", cmp.Or(context.Cause(ctx), err))
	}
	return nil
}

func (s *Sandbox) startNodes(ctx context.Context, shape Shape) error {
	recorded, markerErr := s.readMarker()
	repository, err := s.repository()
	switch err = errors.Join(markerErr, err); {
	case err != nil:
	case recorded.Version > oneNodeVersion:
		_, err = s.ask(ctx, &request{Up: &shape})
	case shape.Nodes > 1 || len(shape.Pools) > 0 || repository != "":
		err = errOldSupervisor
	}
	return err
}

func (s *Sandbox) launchSupervisor(lock *os.File, programs Programs) error {
	for _, name := range ownDirs {
		if err := os.MkdirAll(s.path(name), 0o700); err != nil {
			return err
		}
	}
	if err := s.emptyLogs(); err != nil {
		return err
	}
	executable, err := os.Executable()
	if err != nil {
		return err
	}
	log, err := s.openLog("supervisor")
	if err != nil {
		return err
	}
	defer func() { _ = log.Close() }()

	cmd := exec.Command(executable, "supervise", s.dir, programs.APIServer, programs.Scheduler, programs.ControllerManager)
	cmd.Dir = "/"
	cmd.Stdout, cmd.Stderr = log, log
	cmd.ExtraFiles = []*os.File{lock}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := cmd.Start(); err != nil {
		return err
	}
	return cmd.Process.Release()
}
