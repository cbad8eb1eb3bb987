package tracker_test

import (
	"errors"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/testkit/must"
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

func TestCommandsAdviceForAStatefulSetWorks(t *testing.T) {
	t.Parallel()
	s := newSpace(t, testcluster.Shared(t))
	must.Do(t, s.cluster.Client.Create(t.Context(), &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: s.name, Name: "db-3", Labels: map[string]string{"app": "db", appsv1.PodIndexLabel: "3"}},
		Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "c", Image: "none"}}},
	}))
	args := []string{"track", "--kubeconfig", s.cluster.Kubeconfig, "-n", s.name, "-l", "app=db", "--annotation=a", "--duration=1ms"}
	output, err := exec.Command(testenv.Binary(t), args...).CombinedOutput()
	advice := regexp.MustCompile(`StatefulSet, add (.*)`).FindSubmatch(output)
	if err == nil || advice == nil {
		t.Fatalf("track ended with %v, and gave no advice:\n%s", err, output)
	}
	output, err = exec.Command(testenv.Binary(t), append(args, strings.Fields(string(advice[1]))...)...).CombinedOutput()
	if err != nil || !strings.Contains(string(output), "pod db-3: index 3") {
		t.Errorf("with the advice, track ended with %v:\n%s", err, output)
	}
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
