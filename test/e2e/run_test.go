//go:build linux

package e2e

import (
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testpostgres"
)

func exitCode(err error) int {
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exit.ExitCode()
	} else if err != nil {
		return -1
	}
	return 0
}

// inPod returns the arguments that run a command in a pod.
func inPod(pod string, command ...string) []string {
	return append([]string{"run", pod, "--"}, command...)
}

// launch starts a command in a pod, and returns once it has printed a text.
func (b *box) launch(t *testing.T, pod, ready string, command ...string) *testenv.Process {
	t.Helper()
	process := testenv.StartCommand(t, b.command("stowage", inPod(pod, command...)...))
	awaitOutput(t, process, ready)
	return process
}

func awaitOutput(t *testing.T, process *testenv.Process, text string) {
	t.Helper()
	testenv.Eventually(t, text, func() error {
		ended := hasEnded(process)
		switch output := process.Output(); {
		case strings.Contains(output, text):
			return nil
		case ended:
			t.Fatalf("it ended with %v before it printed %q:\n%s", process.Wait(), text, output)
		}
		return errors.New(process.Tail())
	})
}

func hasEnded(process *testenv.Process) bool {
	select {
	case <-process.Done():
		return true
	default:
		return false
	}
}

func assertExit(t *testing.T, process *testenv.Process, want int) {
	t.Helper()
	testenv.Eventually(t, "the command to end", func() error {
		if !hasEnded(process) {
			return errors.New(process.Tail())
		}
		return nil
	})
	if err := process.Wait(); exitCode(err) != want {
		t.Errorf("run ended with %v, want exit status %d:\n%s", err, want, process.Output())
	}
}

func runSeesVolumes(t *testing.T, b *box) {
	data := b.mounted(t, "db-1", "data").Path
	got := b.stowage(t, inPod("shop/db-1", "sh", "-ec", `
		id -u; id -G; id -un
		echo row >/e2e/data/file; echo line >/var/log/e2e/log; echo cached >/e2e/data/cache/entry; echo raw >/dev/e2e-raw
		cat /e2e/view/file /etc/e2e/password /etc/e2e/copies/motd; echo
		for path in /e2e/view/new /etc/e2e/new /etc/e2e/motd; do if (: >$path) 2>/dev/null; then echo wrote $path; fi; done
		echo "${KUBECONFIG:-no kubeconfig}"`)...)
	if want := "54321\n54322 54323 54324\npod54321\nrow\nsesamehello\nno kubeconfig\n"; got != want {
		t.Errorf("the command printed %q, want %q", got, want)
	}
	b.assertHolds(t, filepath.Join(data, "file"), "row\n")
	b.assertHolds(t, filepath.Join(data, "logs", "db-1", "log"), "line\n")
	b.assertHolds(t, filepath.Join(data, "..", "scratch", "cache", "entry"), "cached\n")
	assertChecksum(t, b.mounted(t, "db-1", "raw").Path, []byte("raw\n"))
	got = b.stowage(t, "run", "db-1", "-n", "shop", "-c", "metrics", "--", "sh", "-c", "id -u; ls . /e2e")
	if got != "54325\n.:\ndb-1\n\n/e2e:\nlogs\n" {
		t.Errorf("the second container saw %q", got)
	}
	b.refuse(t, "", []string{"run", "shop/db-1", "-c", "absent", "--", "true"}, `no container "absent", only server, metrics`)

	// This container does not cover the directory that holds the sandbox. Root may enter that, and finds it empty.
	inMetrics := []string{"run", "shop/db-1", "-c", "metrics"}
	output, err := b.try("", "stowage", append(inMetrics, "--", "cat", b.kubeconfig())...)
	if exitCode(err) != 1 || !strings.Contains(output, "Permission denied") {
		t.Errorf("the pod's user read the kubeconfig: %v\n%s", err, output)
	}
	const look = `cd "$0"; find cluster store node nodes; cat /proc/mounts`
	output = b.stowage(t, append(inMetrics, "--user=0", "--", "sh", "-c", look, b.dir)...)
	if !strings.HasPrefix(output, "cluster\nstore\nnode\nnodes\n") || strings.Contains(output, "/pods/") {
		t.Errorf("the sandbox's directories or other volumes are in sight:\n%s", output)
	}

	// A link in a volume has nothing made on the host, and leads no subPath out of the volume.
	bait := t.TempDir()
	b.up(t, claim("linked", "")+pod("linked", "linked"))
	must.Do(t, os.Symlink(bait, filepath.Join(b.mounted(t, "linked", "data").Path, "link")))
	mounting := func(name, mount string) string {
		return strings.Replace(pod(name, "linked"), "mountPath: /data}", "mountPath: /data}, {name: data, "+mount+"}", 1)
	}
	b.up(t, mounting("nested", "mountPath: /data/link/made"))
	b.stowage(t, inPod("nested", "test", "-L", filepath.Join(bait, "made", "link"))...)
	b.run(t, mounting("escaping", "mountPath: /out, subPath: link"), "kubectl", "apply", "-f", "-")
	b.awaitStatus(t, "leads out of")
	b.refuse(t, "", []string{"run", "escaping", "--timeout=1ms", "--", "true"}, "default/escaping are not mounted")
	b.kubectl(t, "delete", "pod/escaping", "--wait=false")
	for _, path := range []string{"/e2e", "/etc/e2e", "/var/log/e2e", "/dev/e2e-raw", filepath.Join(bait, "made")} {
		if _, err := os.Lstat(path); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("the host has %s: %v", path, err)
		}
	}
}

func runPassesThrough(t *testing.T, b *box) {
	for want, command := range map[int][]string{
		0: {"grep", "-q", "piped"}, 7: {"sh", "-c", "exit 7"},
		126: {"/etc/passwd"}, 127: {"no-such-program"}, 143: {"sh", "-c", "kill $$"},
	} {
		if output, err := b.try("piped", "stowage", inPod("shop/db-0", command...)...); exitCode(err) != want {
			t.Errorf("%q ended with %v, want exit status %d:\n%s", command, err, want, output)
		}
	}
	process := b.launch(t, "shop/db-0", "ready", "sh", "-c",
		`for s in TERM INT; do trap "echo got $s" $s; done; trap "exit 9" USR1; echo ready; while :; do sleep 600 & wait; done`)
	for name, signal := range map[string]syscall.Signal{"TERM": syscall.SIGTERM, "INT": syscall.SIGINT} {
		must.Do(t, syscall.Kill(process.Pid(), signal))
		awaitOutput(t, process, "got "+name)
	}
	must.Do(t, syscall.Kill(process.Pid(), syscall.SIGUSR1))
	assertExit(t, process, 9)

	// A killed run takes its program along, and a child that has left the program's session too.
	witness := b.home + "/witness"
	b.launch(t, "shop/db-0", "ready", "setsid", "--wait", "sh", "-c", "echo ready; sleep 600; :", witness).Kill()
	testenv.Eventually(t, "the program to die", func() error {
		if left := strings.Join(b.leftovers(t), "\n"); strings.Contains(left, witness) {
			return errors.New(left)
		}
		return nil
	})
}

func runHoldsVolumes(t *testing.T, b *box) {
	b.up(t, claim("held", "")+pod("held", "held")+claim("other", "")+pod("other", "other"))
	process := b.launch(t, "held", "ready", "sh", "-c",
		`trap "echo last >/data/words; echo stays" TERM; echo ready; while :; do sleep 600 & wait; done`)
	data := b.mounted(t, "held", "data").Path

	// The namespace has no hold on another pod's volume, which was mounted before it was made.
	other := b.mounted(t, "other", "data").PersistentVolume
	b.kubectl(t, "delete", "pod/other", "pvc/other", "--timeout="+testenv.Patience.String())
	b.kubectl(t, "wait", "--for=delete", "pv/"+other, "--timeout="+testenv.Patience.String())

	b.kubectl(t, "delete", "pod/held", "--grace-period=600", "--wait=false")
	awaitOutput(t, process, "stays")
	testenv.Eventually(t, "the agent to see the lock", func() error {
		events := b.kubectl(t, "get", "events", "--field-selector=involvedObject.name=held")
		if !strings.Contains(events, "still running") {
			return errors.New(events)
		}
		return nil
	})
	b.assertHolds(t, filepath.Join(data, "words"), "last\n")
	b.kubectl(t, "delete", "pod/held", "--grace-period=1", "--timeout="+testenv.Patience.String())
	assertExit(t, process, 128+int(syscall.SIGKILL))
}

func runPostgres(t *testing.T, b *box) {
	const pod, data = "shop/db-1", "/e2e/data/pg"
	programs := testpostgres.Require(t)
	serve := func() *testenv.Process {
		return b.launch(t, pod, "ready to accept", programs+"/postgres", "-D", data, "-k", "/tmp", "-c", "listen_addresses=")
	}
	query := func(sql string) string {
		return b.stowage(t, inPod(pod, programs+"/psql", "-XqtA", "-h", "/tmp", "-d", "postgres", "-c", sql)...)
	}
	b.stowage(t, inPod(pod, programs+"/initdb", "--no-sync", "--no-locale", "--auth=trust", data)...)
	server := serve()
	query("create table t (n int); insert into t values (1)")
	b.kubectl(t, "delete", "pod/db-1", "-n", "shop", "--timeout="+testenv.Patience.String())
	assertExit(t, server, 0)
	contains(t, server.Output(), "its pod is being deleted", "database system is shut down")

	server = serve()
	query("insert into t values (2)")
	b.cutPower(t, b.mounted(t, "db-1", "data").Node)
	assertExit(t, server, 128+int(syscall.SIGKILL))

	b.stowage(t, "up")
	server = serve()
	contains(t, server.Output(), "automatic recovery")
	if got := query("select sum(n) from t"); got != "3\n" {
		t.Errorf("the rows add up to %q, want 3", got)
	}
	must.Do(t, server.Stop())
}

func downStopsRun(t *testing.T, b *box) {
	process := b.launch(t, "shop/db-0", "ready", "sh", "-c", `trap "exit 5" TERM; echo ready; sleep 600 & wait`)
	b.stowage(t, "down")
	assertExit(t, process, 5)
	b.assertNothingLeft(t)
}

func runWithoutRoot(t *testing.T, b *box) {
	if output, err := b.try("", "unshare", "--user", "--map-root-user", "--mount", "--pid", "--fork", "--mount-proc", "true"); err != nil {
		t.Skipf("needs user namespaces: %v: %s", err, output)
	}
	manifest := strings.NewReplacer(
		"spec: {", "spec: {securityContext: {runAsUser: 54321}, ",
		"mountPath: /data}", "mountPath: /e2e/data}, {name: data, mountPath: /e2e/view, readOnly: true}",
	).Replace(pod("runner", "runner"))
	b.up(t, claim("runner", "")+manifest)
	got := b.stowage(t, inPod("runner", "sh", "-ec", `id -un; echo row >/e2e/data/file; cat /e2e/view/file; test ! -w /e2e/view/file`)...)
	if got != "pod54321\nrow\n" {
		t.Errorf("the command printed %q", got)
	}
	b.assertHolds(t, filepath.Join(b.mounted(t, "runner", "data").Path, "file"), "row\n")
}
