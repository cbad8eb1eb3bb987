//go:build linux

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func init() {
	onThreeNodes("a node is refused the volume of another", confinedNodes)
	onThreeNodes("a busy mount is never forced", busyNode)
	onThreeNodes("the sandbox does not shrink", func(t *testing.T, b *box) {
		b.refuse(t, "", []string{"up", "--nodes=2"}, "has 3 nodes and cannot shrink")
		b.refuse(t, "", []string{"down", "--node=stowage-4"}, `no node "stowage-4", only stowage, stowage-2, stowage-3`)
		b.assertNodes(t, true, true, true)
	})
}

// assertNodes checks which of the nodes run.
func (b *box) assertNodes(t *testing.T, running ...bool) {
	t.Helper()
	want := []boxNode{{"stowage", running[0]}}
	for i := 1; i < len(running); i++ {
		want = append(want, boxNode{fmt.Sprint("stowage-", i+1), running[i]})
	}
	if got := b.status(t).Nodes; !slices.Equal(got, want) {
		t.Errorf("the nodes are %+v, want %+v", got, want)
	}
}

// asSecondNode runs kubectl with the credentials of that node's controller.
func (b *box) asSecondNode(args ...string) (string, error) {
	return b.try("", "kubectl", append(args, "--kubeconfig="+filepath.Join(b.dir, "run", "csi-controller-2.kubeconfig"))...)
}

func confinedNodes(t *testing.T, b *box) {
	b.up(t, claim("own", waits)+podOn("stowage-2", "own", "own")+claim("foreign", waits)+podOn("stowage-3", "foreign", "foreign"))
	own, foreign := "pv/"+b.mounted(t, "own", "data").PersistentVolume, "pv/"+b.mounted(t, "foreign", "data").PersistentVolume
	if output, err := b.asSecondNode("annotate", own, "touched=yes"); err != nil {
		t.Errorf("a node may not write its own volume: %v\n%s", err, output)
	}
	// The API server takes a moment to enforce a new policy.
	const refusal = "a node may write only volumes of stowage.local that are on that node"
	testenv.Eventually(t, "the refusal", func() error {
		if output, _ := b.asSecondNode("annotate", foreign, "touched=yes", "--dry-run=server"); !strings.Contains(output, refusal) {
			return fmt.Errorf("kubectl printed %q", output)
		}
		return nil
	})
	output, _ := b.asSecondNode("delete", foreign, "--wait=false")
	contains(t, output, refusal)
	output, _ = b.asSecondNode("get", "secrets", "--all-namespaces")
	contains(t, output, "forbidden")
}

func busyNode(t *testing.T, b *box) {
	b.up(t, claim("held", waits)+podOn("stowage", "held", "held"))
	data := b.fill(t, "held")
	open, err := os.Open(b.mounted(t, "held", "data").Path)
	must.Do(t, err)
	b.refuse(t, "", []string{"down", "--node=stowage"}, "busy", "its data is kept")
	b.assertNodes(t, false, true, true)
	must.Do(t, open.Close())
	b.stowage(t, "down", "--node=stowage")
	b.stowage(t, "up")
	b.assertData(t, "held", data)
}

// cutPower takes away a node other than the first, and checks that it is gone as after a power cut.
func (b *box) cutPower(t *testing.T, node string) {
	t.Helper()
	var processes []boxProcess
	for _, process := range b.status(t).Processes {
		if process.Node == node {
			processes = append(processes, process)
		}
	}
	if len(processes) != 3 {
		t.Fatalf("node %s runs %+v, want a driver, an agent and a controller", node, processes)
	}
	b.stowage(t, "down", "--node="+node)

	for _, process := range processes {
		if syscall.Kill(process.PID, 0) == nil {
			t.Errorf("%s still runs", process.Name)
		}
	}
	// The agent removes its socket unless it is killed.
	if _, err := os.Stat(filepath.Join(b.dir, "nodes", node, "node", "agent.sock")); err != nil {
		t.Errorf("the agent stopped gracefully: %v", err)
	}
	for _, left := range b.leftovers(t) {
		if strings.Contains(left, "/"+node+"/") {
			t.Errorf("the lost node left %s", left)
		}
	}
	contains(t, b.field(t, "node/"+node, `.status.conditions[?(@.type=="Ready")].status`), "Unknown")
	contains(t, b.field(t, "node/"+node, ".spec.taints"), "node.kubernetes.io/unreachable", "NoSchedule")
}

func addedNode(t *testing.T, b *box) {
	b.run(t, claim("added", waits)+podOn("stowage-2", "added", "added"), "stowage", "up", "--nodes=2", "-f", "-")
	data := b.fill(t, "added")

	b.cutPower(t, "stowage-2")
	b.assertNodes(t, true, false)
	contains(t, b.stowage(t, "status"), "Node stowage-2 is down", "(Pending: node stowage-2 is down)")
	b.kubectl(t, "delete", "node", "stowage-2")

	b.up(t, claim("after", waits)+podOn("stowage-2", "after", "after"))
	b.assertNodes(t, true, true)
	b.assertData(t, "added", data)

	// A running node registers again by itself, and its controller needs a token for the new object.
	b.kubectl(t, "delete", "node", "stowage-2", "--wait=false")
	testenv.Eventually(t, "a token for the new Node", func() error {
		uid, _ := b.try("", "kubectl", "get", "node/stowage-2", "-o", "jsonpath={.metadata.uid}")
		if user, err := b.asSecondNode("auth", "whoami"); err != nil || !strings.Contains(user, uid) {
			return fmt.Errorf("the Node is %s, and the token gives %s", uid, user)
		}
		return nil
	})
}
