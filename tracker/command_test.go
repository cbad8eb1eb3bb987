package tracker_test

import (
	"errors"
	"os/exec"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func TestCommandSummarizesWhenItsDurationEnds(t *testing.T) {
	t.Parallel()
	s := newSpace(t, testcluster.Shared(t))
	s.create("a", "0", "first")
	s.create("b", "0", "\x1b[2J")
	binary := testenv.Binary(t)
	testscript.Run(t, testscript.Params{Dir: "testdata", Setup: func(env *testscript.Env) error {
		env.Vars = append(env.Vars, "STOWAGE="+binary, "KUBECONFIG="+s.cluster.Kubeconfig, "NS="+s.name, "KEY="+failures)
		return nil
	}})
}

func TestCommandSummarizesOnASignalAndExitsOneForAViolation(t *testing.T) {
	t.Parallel()
	s := newSpace(t, testcluster.Shared(t))
	s.create("a", "0", "first")
	process := testenv.Start(t, testenv.Binary(t), "track", "--kubeconfig", s.cluster.Kubeconfig, "-n", s.name, "--annotation", failures)
	await := func(text string) {
		testenv.Eventually(t, text, func() error {
			if !strings.Contains(process.Output(), text) {
				return errors.New(process.Output())
			}
			return nil
		})
	}
	await(`pod a: index 0, value "first"`)
	s.annotate("a", "second")
	await(`violation: pod a: annotation ` + failures + ` changed from "first" to "second"`)
	if exit, ok := errors.AsType[*exec.ExitError](process.Stop()); !ok || exit.ExitCode() != 1 {
		t.Errorf("ended with %v, want exit code 1", process.Wait())
	}
	await("INDEX   VALUES\n0       \"first\"\n")
}
