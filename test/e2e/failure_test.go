//go:build linux

package e2e

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func TestDownCleansUpAfterAnUpThatDidNotFinish(t *testing.T) {
	asEachUser(t, func(t *testing.T, b *box) {
		// Each file appears at a later stage of the start.
		for _, stage := range []struct {
			file   string
			signal syscall.Signal
		}{
			{"logs/supervisor.log", syscall.SIGKILL},
			{"logs/kube-apiserver.log", syscall.SIGINT},
			{"store/volumes/*", syscall.SIGINT},
		} {
			up := testenv.StartCommand(t, b.command("stowage", "up", "--example"))
			testenv.Eventually(t, stage.file, func() error {
				if found, _ := filepath.Glob(filepath.Join(b.dir, stage.file)); len(found) == 0 {
					return os.ErrNotExist
				}
				return nil
			})
			_ = syscall.Kill(up.Pid(), stage.signal) // It may have finished.
			_ = up.Wait()
			b.stowage(t, "down")
			b.assertNothingLeft(t)
		}

		scheduler := filepath.Join(b.bin, "kube-scheduler")
		must.Do(t, os.Rename(scheduler, scheduler+".real"))
		must.Do(t, os.WriteFile(scheduler, []byte("#!/bin/sh\necho out of order\nexit 1\n"), 0o755))
		b.refuse(t, "", []string{"up", "--example"}, "kube-scheduler stopped", "out of order")
		b.stowage(t, "down")
		b.assertNothingLeft(t)

		must.Do(t, os.Rename(scheduler+".real", scheduler))
		b.stowage(t, "up", "--example")
		mountedNow(t, b, "app", 1)
	})
}
