//go:build linux

package sandbox

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/host/remove"
	agent "github.com/stowage/stowage/internal/node"
)

const (
	// killAfter is how long the supervisor has to stop by itself. Its children
	// die with it.
	killAfter   = time.Minute
	giveUpAfter = killAfter + 30*time.Second
)

// Down stops every process and releases every mount and loop device. With
// purge it then deletes the sandbox and its data.
func (s *Sandbox) Down(ctx context.Context, purge bool) error {
	lock, err := s.stop(ctx)
	if err != nil {
		return fmt.Errorf("stop the sandbox: %w", err)
	}
	defer func() { _ = lock.Close() }()
	if err := s.release(); err != nil {
		return fmt.Errorf("%w\nthe sandbox is stopped and its data is kept; run down again once nothing uses the volumes", err)
	}
	if purge {
		return s.purge()
	}
	return nil
}

// CutPower takes one node away until the next Start: its processes are killed,
// and its mounts and loop devices released.
func (s *Sandbox) CutPower(ctx context.Context, name string) error {
	recorded, err := s.readMarker()
	if err != nil {
		return err
	}
	if _, err := s.nodeNamed(recorded, name); err != nil {
		return err
	}
	_, err = s.processes(ctx)
	switch {
	case notRunning(err):
		err = errors.New("the sandbox is not running")
	case err != nil:
	case recorded.Version == oneNodeVersion:
		err = errOldSupervisor
	default:
		_, err = s.ask(ctx, &request{Cut: name})
	}
	if err != nil {
		return fmt.Errorf("take node %s away: %w", name, err)
	}
	return nil
}

// stop returns the lock, once no process of the sandbox is left.
func (s *Sandbox) stop(ctx context.Context) (lock *os.File, err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, giveUpAfter, fmt.Errorf("a process still holds the lock on %s", s.dir))
	defer cancel()
	var supervisor *os.Process
	began := time.Now()
	err = wait.PollUntilContextCancel(ctx, pace, true, func(ctx context.Context) (bool, error) {
		lock, err = s.lock()
		if !errors.Is(err, errRunning) {
			return true, err
		}
		// The supervisor may not be listening yet, or be gone before the signal.
		if supervisor == nil {
			supervisor, err = s.supervisorProcess(ctx)
			if err == nil {
				_ = supervisor.Signal(syscall.SIGTERM)
			}
		} else if time.Since(began) > killAfter {
			_ = supervisor.Kill()
		}
		return false, nil
	})
	if wait.Interrupted(err) {
		return nil, context.Cause(ctx)
	}
	return lock, err
}

func (s *Sandbox) release() error {
	recorded, err := s.readMarker()
	for _, n := range s.nodes(recorded) {
		err = errors.Join(err, n.release())
	}
	return err
}

// release undoes the mounts and loop devices. To the node agent this is a
// reboot. A busy mount is reported, never forced.
func (n node) release() error {
	if !EnforcesSizes() {
		return nil
	}
	err := agent.Release(n.dir(agentDir))
	if err != nil {
		return err
	}
	for _, store := range n.stores() {
		err = errors.Join(err, driver.Release(store))
	}
	return err
}

// purge deletes what the sandbox made, and the marker last, so that it can be
// repeated. Files of the user's that share the directory stay.
func (s *Sandbox) purge() error {
	recorded, err := s.readMarker()
	if err != nil {
		return err
	}
	made := append(s.paths(recorded.entries()), slices.Collect(maps.Values(recorded.Pools))...)
	for _, path := range made {
		if err := remove.RefuseMounts(path); err != nil {
			return fmt.Errorf("delete the sandbox: %w\nnothing was deleted", err)
		}
	}
	for _, path := range append(made, s.path(markerFile)) {
		if err := remove.Tree(path); err != nil {
			return fmt.Errorf("delete the sandbox: %w", err)
		}
	}
	_ = os.Remove(s.dir) // This fails if it holds files of the user's.
	return nil
}
