//go:build linux

package e2e

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

var threeNodes = []string{"stowage", "stowage-2", "stowage-3"}

func nodeAfter(node string) string {
	return threeNodes[(slices.Index(threeNodes, node)+1)%len(threeNodes)]
}

// app is a StatefulSet of one pod, whose application appends numbered entries to a ledger wherever the volume is mounted.
type app struct {
	*box
	name, pod, claim string
	bulk             []byte
	// ledgers has the ledger's path on each node.
	ledgers      []string
	acknowledged atomic.Int64
	stop         func()
}

const entrySize = 8

func entry(n int64) []byte { return fmt.Appendf(nil, "%7d\n", n) }

// deploy takes the manifest of a StatefulSet with the volume "data", and removes it with its claims when the test ends.
func (b *box) deploy(t *testing.T, name, manifest string) *app {
	t.Helper()
	a := &app{box: b, name: name, pod: name + "-0", claim: "data-" + name + "-0", bulk: noise(name, 6*mebibyte)}
	b.up(t, manifest)
	path := b.mounted(t, a.pod, "data").Path
	b.write(t, filepath.Join(path, "bulk"), string(a.bulk))
	b.write(t, filepath.Join(path, "ledger"), "")
	inAgent := must.Get(filepath.Rel(b.agentDir(a.node(t)), path))(t)
	for _, node := range threeNodes {
		a.ledgers = append(a.ledgers, filepath.Join(b.agentDir(node), inAgent, "ledger"))
	}
	a.start(t)
	t.Cleanup(func() {
		a.stop()
		b.kubectl(t, "delete", "statefulset,pvc", "--selector=app="+name, "--wait=false")
		b.kubectl(t, "delete", "statefulset", name, "--ignore-not-found")
		if !t.Failed() {
			b.awaitCopies(t, 0)
		}
	})
	return a
}

func (b *box) agentDir(node string) string {
	if node == threeNodes[0] {
		return filepath.Join(b.dir, "node")
	}
	return filepath.Join(b.dir, "nodes", node, "node")
}

func (a *app) start(t *testing.T) {
	ctx, cancel := context.WithCancel(context.Background())
	var writing sync.WaitGroup
	a.stop = func() { cancel(); writing.Wait() }
	writing.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
			if err := a.append(); err != nil {
				t.Error(err)
				return
			}
		}
	})
}

// append fails only for a broken promise. A ledger that cannot be opened or written is one that is not mounted.
func (a *app) append() error {
	var open []*os.File
	for _, path := range a.ledgers {
		if file, err := os.OpenFile(path, os.O_WRONLY, 0); err == nil {
			defer func() { _ = file.Close() }()
			open = append(open, file)
		}
	}
	if len(open) > 1 {
		return fmt.Errorf("%s and %s can both be written", open[0].Name(), open[1].Name())
	}
	for _, file := range open {
		next := a.acknowledged.Load()
		if info, err := file.Stat(); err == nil && info.Size() < next*entrySize {
			return fmt.Errorf("%s has %d of %d acknowledged entries", file.Name(), info.Size()/entrySize, next)
		}
		_, err := file.WriteAt(entry(next), next*entrySize)
		if errors.Join(err, file.Sync()) == nil {
			a.acknowledged.Add(1)
		}
	}
	return nil
}

func (a *app) node(t *testing.T) string { return a.mounted(t, a.pod, "data").Node }

// entries checks the volume's files, and returns the length of its ledger.
func (a *app) entries(t *testing.T) int64 {
	t.Helper()
	path := a.mounted(t, a.pod, "data").Path
	assertChecksum(t, filepath.Join(path, "bulk"), a.bulk)
	ledger := must.Get(os.ReadFile(filepath.Join(path, "ledger")))(t)
	var want []byte
	for n := range len(ledger) / entrySize {
		want = append(want, entry(int64(n))...)
	}
	if !bytes.HasPrefix(ledger, want) {
		t.Fatalf("the ledger of %s is damaged", a.pod)
	}
	return int64(len(want) / entrySize)
}

// assertRunsOn waits for the application to write on a node, and checks all that it has been promised.
func (a *app) assertRunsOn(t *testing.T, node string) {
	t.Helper()
	before := a.acknowledged.Load()
	testenv.Eventually(t, a.pod+" to write on "+node, func() error {
		if at := a.node(t); at != node || a.acknowledged.Load() == before {
			return fmt.Errorf("it is on %s, with %d entries", at, a.acknowledged.Load())
		}
		return nil
	})
	if promised, got := a.acknowledged.Load(), a.entries(t); got < promised {
		t.Fatalf("the ledger has %d of %d acknowledged entries", got, promised)
	}
	volume := "pv/" + a.field(t, "pvc/"+a.claim, ".spec.volumeName")
	a.awaitField(t, volume, ".spec.persistentVolumeReclaimPolicy", "Delete")
	a.awaitField(t, "pvc/"+a.claim, ".status.phase", "Bound")
}

// awaitCopies waits until the nodes hold a number of volumes, and only transfers in the given stages are left.
func (b *box) awaitCopies(t *testing.T, want int, transfers ...string) {
	t.Helper()
	testenv.Eventually(t, fmt.Sprint(want, " volumes on the nodes' disks"), func() error {
		var found []string
		for _, pattern := range append([]string{b.dir + "/store", b.dir + "/nodes/*/store"}, b.pools...) {
			found = append(found, must.Get(filepath.Glob(pattern+"/volumes/*"))(t)...)
		}
		left := strings.Fields(b.kubectl(t, "get", "volumetransfers", "-o", "jsonpath={.items[*].spec.stage}"))
		if len(found) != want || !slices.Equal(left, transfers) {
			return fmt.Errorf("they have %q, and the transfers are %s", found, b.kubectl(t, "get", "volumetransfers", "-o", "yaml"))
		}
		return nil
	})
}

// moveInBackground returns a function that waits for the command, and gives its output and whether it succeeded.
func (a *app) moveInBackground(t *testing.T, args ...string) func() (string, bool) {
	process := testenv.StartCommand(t, a.command("stowage", append([]string{"move", "pvc/" + a.claim}, args...)...))
	return func() (string, bool) {
		t.Helper()
		select {
		case <-process.Done():
		case <-time.After(2 * testenv.Patience):
			t.Fatalf("the move has not ended:\n%s%s", process.Output(), a.kubectl(t, "get", "volumetransfers", "-o", "yaml"))
		}
		return process.Output(), process.Wait() == nil
	}
}

// move runs the command, which must succeed.
func (a *app) move(t *testing.T, args ...string) string {
	t.Helper()
	output, moved := a.moveInBackground(t, args...)()
	if !moved {
		t.Fatalf("stowage move %s failed:\n%s", strings.Join(args, " "), output)
	}
	return output
}

// awaitNews waits for the move's status to say something.
func (a *app) awaitNews(t *testing.T, want string) {
	t.Helper()
	testenv.Eventually(t, "the move to say "+want, func() error {
		if news, _ := a.try("", "kubectl", "get", "volumemove", a.claim); !strings.Contains(news, want) {
			return errors.New(news)
		}
		return nil
	})
}
