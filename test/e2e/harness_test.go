//go:build linux

package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/moby/sys/mountinfo"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func TestMain(m *testing.M) { testcluster.Main(m) }

var threeNodeScenarios = map[string]func(*testing.T, *box){}

// onThreeNodes adds a scenario to those that take turns on root's sandbox of three
// nodes. It must use names of its own, and leave every node up.
func onThreeNodes(name string, scenario func(*testing.T, *box)) { threeNodeScenarios[name] = scenario }

func TestThreeNodes(t *testing.T) {
	t.Parallel()
	b := newBox(t, root)
	b.stowage(t, "up", "--nodes=3")
	for _, name := range slices.Sorted(maps.Keys(threeNodeScenarios)) {
		t.Run(name, func(t *testing.T) { threeNodeScenarios[name](t, b) })
	}
}

// user is who runs the commands.
type user string

const (
	root     user = "root"
	ordinary user = "ordinary"
	nobody        = 65534
)

func asEachUser(t *testing.T, test func(*testing.T, *box)) {
	for _, u := range []user{root, ordinary} {
		t.Run(string(u), func(t *testing.T) {
			t.Parallel()
			test(t, newBox(t, u))
		})
	}
}

// box is a user's home with a sandbox in its default place.
type box struct {
	user           user
	home, bin, dir string
	credential     *syscall.Credential
	fills          int
	// pools has a pattern for the nodes' parts of each pool.
	pools []string
	// races holds the race detector's reports.
	races sync.Map
}

// newBox returns a box that is not up yet. When the test ends, its sandbox must
// go down and leave nothing behind.
func newBox(t *testing.T, u user) *box {
	t.Helper()
	testenv.SkipIfShort(t, "starts a sandbox")
	if u == root {
		testenv.RequireRoot(t)
	}
	// The name has a space because mountinfo escapes it and a shell splits at it.
	home, err := os.MkdirTemp("", "stowage e2e-")
	must.Do(t, err)
	b := &box{user: u, home: home, bin: filepath.Join(home, "bin"), dir: filepath.Join(home, ".local", "state", "stowage", "sandbox")}
	must.Do(t, os.Mkdir(b.bin, 0o755))
	if u == ordinary && os.Geteuid() == 0 {
		b.credential = &syscall.Credential{Uid: nobody, Gid: nobody}
		must.Do(t, os.Chown(home, nobody, nobody))
	}
	// The checkout and the cache may be closed to the user.
	install(t, binary(t), filepath.Join(b.bin, "stowage"))
	for _, name := range []string{"kube-apiserver", "kube-scheduler", "kube-controller-manager", "kubectl"} {
		install(t, testenv.Program(t, name), filepath.Join(b.bin, name))
	}

	t.Cleanup(func() {
		if t.Failed() {
			b.showLogs(t)
		}
		b.stowage(t, "down")
		b.stowage(t, "down", "--purge")
		for report := range b.races.Range {
			t.Error(report)
		}
		if b.assertNothingLeft(t) {
			must.Do(t, os.RemoveAll(home))
		}
	})
	return b
}

func binary(t *testing.T) string {
	if path := os.Getenv("STOWAGE_E2E_BINARY"); path != "" {
		return path
	}
	return testenv.Binary(t)
}

func install(t *testing.T, from, to string) {
	t.Helper()
	from, err := filepath.EvalSymlinks(from)
	must.Do(t, err)
	if os.Link(from, to) != nil {
		must.Do(t, exec.Command("cp", "--", from, to).Run())
	}
}

// command runs in the user's home, as the user.
func (b *box) command(program string, args ...string) *exec.Cmd {
	if _, err := os.Stat(filepath.Join(b.bin, program)); err == nil {
		program = filepath.Join(b.bin, program)
	}
	cmd := exec.Command(program, args...)
	cmd.Dir = b.home
	cmd.Env = []string{"HOME=" + b.home, "PATH=" + b.bin + ":/usr/sbin:/usr/bin:/sbin:/bin", "KUBECONFIG=" + b.kubeconfig()}
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: b.credential}
	return cmd
}

func (b *box) kubeconfig() string { return filepath.Join(b.dir, "kubeconfig") }

// try returns all that a program printed, and how it ended.
func (b *box) try(stdin, program string, args ...string) (string, error) {
	cmd := b.command(program, args...)
	cmd.Stdin = strings.NewReader(stdin)
	// A start empties the logs, and a purge deletes them.
	if program == "stowage" && len(args) > 0 && (args[0] == "up" || args[0] == "down") {
		b.collectRaces()
	}
	output, err := cmd.CombinedOutput()
	b.noteRace(program, string(output))
	return string(output), err
}

func (b *box) logs() []string {
	logs, _ := filepath.Glob(filepath.Join(b.dir, "logs", "*.log"))
	return logs
}

func (b *box) collectRaces() {
	for _, path := range b.logs() {
		log, _ := os.ReadFile(path)
		b.noteRace(filepath.Base(path), string(log))
	}
}

func (b *box) noteRace(source, text string) {
	if _, rest, found := strings.Cut(text, "DATA RACE"); found {
		report, _, _ := strings.Cut(rest, "==================")
		b.races.Store("a data race in "+source+":"+report, true)
	}
}

func (b *box) run(t *testing.T, stdin, program string, args ...string) string {
	t.Helper()
	output, err := b.try(stdin, program, args...)
	if err != nil {
		t.Fatalf("%s %s: %v\n%s", program, strings.Join(args, " "), err, output)
	}
	return output
}

func (b *box) stowage(t *testing.T, args ...string) string {
	t.Helper()
	return b.run(t, "", "stowage", args...)
}

func (b *box) kubectl(t *testing.T, args ...string) string {
	t.Helper()
	return b.run(t, "", "kubectl", args...)
}

// up applies a manifest and returns once its volumes are mounted.
func (b *box) up(t *testing.T, manifest string) string {
	t.Helper()
	return b.run(t, manifest, "stowage", "up", "-f", "-")
}

// refuse runs stowage, which must fail and print each of want.
func (b *box) refuse(t *testing.T, stdin string, args []string, want ...string) {
	t.Helper()
	output, err := b.try(stdin, "stowage", args...)
	if exit := new(exec.ExitError); !errors.As(err, &exit) || exit.ExitCode() != 2 {
		t.Errorf("stowage %s ended with %v, want exit code 2\n%s", strings.Join(args, " "), err, output)
	}
	contains(t, output, want...)
}

// These repeat the documented JSON, so that a change to it fails here.
type (
	boxStatus struct {
		Running   bool         `json:"running"`
		Volumes   []boxVolume  `json:"volumes"`
		Kept      []boxKept    `json:"kept"`
		Nodes     []boxNode    `json:"nodes"`
		Processes []boxProcess `json:"processes"`
	}
	boxKept struct {
		Namespace        string    `json:"namespace"`
		Claim            string    `json:"claim"`
		PersistentVolume string    `json:"persistentVolume"`
		Capacity         string    `json:"capacity"`
		Node             string    `json:"node"`
		Until            time.Time `json:"until"`
	}
	boxNode struct {
		Name    string `json:"name"`
		Running bool   `json:"running"`
	}
	boxVolume struct {
		Namespace        string `json:"namespace"`
		Pod              string `json:"pod"`
		Volume           string `json:"volume"`
		Claim            string `json:"claim"`
		PersistentVolume string `json:"persistentVolume"`
		Capacity         string `json:"capacity"`
		Node             string `json:"node"`
		State            string `json:"state"`
		Path             string `json:"path"`
	}
	boxProcess struct {
		Name string `json:"name"`
		Node string `json:"node"`
		PID  int    `json:"pid"`
	}
)

func (b *box) status(t *testing.T) boxStatus {
	t.Helper()
	var status boxStatus
	must.Do(t, json.Unmarshal([]byte(b.stowage(t, "status", "-o", "json")), &status))
	return status
}

// mounted waits for a pod's volume to be usable.
func (b *box) mounted(t *testing.T, pod, volume string) (found boxVolume) {
	t.Helper()
	testenv.Eventually(t, "volume "+volume+" of pod "+pod, func() error {
		volumes := b.status(t).Volumes
		for _, found = range volumes {
			if found.Pod == pod && found.Volume == volume && found.State == "Mounted" {
				return nil
			}
		}
		return fmt.Errorf("the volumes are %+v", volumes)
	})
	return found
}

func (b *box) write(t *testing.T, path, content string) {
	t.Helper()
	b.run(t, content, "dd", "status=none", "conv=fsync", "of="+path)
}

func (b *box) assertHolds(t *testing.T, path, want string) {
	t.Helper()
	if got := b.run(t, "", "cat", path); got != want {
		t.Errorf("%s holds %q, want %q", path, got, want)
	}
}

// leftovers lists the processes, mounts and loop devices of the sandbox.
func (b *box) leftovers(t *testing.T) []string {
	t.Helper()
	var left []string
	for _, pattern := range []string{"/proc/[0-9]*/cmdline", "/sys/block/loop*/loop/backing_file"} {
		files, err := filepath.Glob(pattern)
		must.Do(t, err)
		for _, file := range files {
			if text, _ := os.ReadFile(file); strings.Contains(string(text), b.home+"/") {
				left = append(left, fmt.Sprintf("%s: %q", file, text))
			}
		}
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(b.home))
	must.Do(t, err)
	for _, mount := range mounts {
		left = append(left, "mount "+mount.Mountpoint)
	}
	return left
}

func (b *box) assertNothingLeft(t *testing.T) bool {
	t.Helper()
	left := b.leftovers(t)
	if len(left) > 0 {
		t.Errorf("left after down:\n%s", strings.Join(left, "\n"))
	}
	return len(left) == 0
}

func (b *box) showLogs(t *testing.T) {
	for _, path := range b.logs() {
		log, _ := os.ReadFile(path)
		if name := filepath.Base(path); len(log) > 0 && !strings.HasPrefix(name, "kube-") {
			t.Logf("%s:\n%s", name, log[max(0, len(log)-2000):])
		}
	}
}

func contains(t *testing.T, text string, want ...string) {
	t.Helper()
	for _, part := range want {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in:\n%s", part, text)
		}
	}
}
