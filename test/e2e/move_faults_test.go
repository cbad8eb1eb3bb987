//go:build linux

package e2e

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/kube"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

var everyMoveFault = flag.Bool("every-move-fault", false, "have each fault hit each stage of a move, not only one of each kind")

// server returns the process ID of one of Stowage's servers. The central controller has no node.
func (b *box) server(t *testing.T, node, name string) (pid int) {
	t.Helper()
	testenv.Eventually(t, name+" to run", func() error {
		for _, process := range b.status(t).Processes {
			if pid = process.PID; process.Node == node && strings.HasPrefix(process.Name, name) && pid != 0 {
				return nil
			}
		}
		return fmt.Errorf("node %q has none", node)
	})
	return pid
}

func (b *box) suspend(t *testing.T, node, name string) (resume func()) {
	pid := b.server(t, node, name)
	must.Do(t, unix.Kill(pid, unix.SIGSTOP))
	resume = sync.OnceFunc(func() { must.Do(t, unix.Kill(pid, unix.SIGCONT)) })
	t.Cleanup(resume)
	return resume
}

// awaitStage starts to watch, and returns what waits for a transfer to be in a stage. Copying counts once some data has crossed.
func (b *box) awaitStage(t *testing.T, stage api.Stage) func() {
	config := must.Get(clientcmd.BuildConfigFromFlags("", b.kubeconfig()))(t)
	cluster := must.Get(client.NewWithWatch(config, client.Options{Scheme: kube.Scheme}))(t)
	changes := must.Get(cluster.Watch(t.Context(), &api.VolumeTransferList{}))(t)
	return func() {
		t.Helper()
		defer time.AfterFunc(testenv.Patience, changes.Stop).Stop()
		defer changes.Stop()
		for change := range changes.ResultChan() {
			transfer, _ := change.Object.(*api.VolumeTransfer)
			if change.Type != watch.Error && transfer.Spec.Stage == stage && transfer.Status.Source.SentBytes > 0 {
				return
			}
		}
		t.Fatalf("no transfer came to the stage %s:\n%s", stage, b.kubectl(t, "get", "volumetransfers", "-o", "yaml"))
	}
}

// cutLinks breaks the TCP connections of one of the sandbox's drivers, which has none but those to its peers.
func cutLinks(t *testing.T, pid int) (cut int) {
	process := must.Get(unix.PidfdOpen(pid, 0))(t)
	defer func() { must.Do(t, unix.Close(process)) }()
	for _, entry := range must.Get(os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid)))(t) {
		if link, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/%s", pid, entry.Name())); !strings.HasPrefix(link, "socket:") {
			continue
		}
		socket, err := unix.PidfdGetfd(process, must.Get(strconv.Atoi(entry.Name()))(t), 0)
		if err != nil {
			continue
		}
		peer, _ := unix.Getpeername(socket)
		if _, isTCP := peer.(*unix.SockaddrInet4); isTCP && unix.Shutdown(socket, unix.SHUT_RDWR) == nil {
			cut++
		}
		must.Do(t, unix.Close(socket))
	}
	return cut
}

// slowly leaves time to act while the volume is being copied.
const slowly = "--bandwidth=2Mi"

func moveUnderFaults(t *testing.T, b *box, smallDisk string) {
	a := b.deploy(t, "mill", class("sparse", `thin: "true"`)+single("mill", "sparse"))
	// strike has a fault hit a move at a stage, and checks that the move succeeds all the same.
	strike := func(name string, stage api.Stage, prepare func(t *testing.T, from, to string) (fault func())) {
		t.Run(fmt.Sprint(name, " at ", stage), func(t *testing.T) {
			from := a.node(t)
			args := []string{"--to-node=" + nodeAfter(from)}
			if stage == api.Copying {
				args = append(args, slowly)
			}
			fault, reached := prepare(t, from, nodeAfter(from)), b.awaitStage(t, stage)
			outcome := a.moveInBackground(t, args...)
			reached()
			fault()
			if report := b.explain(a.claim); stage == api.Copying {
				contains(t, report, "The volume is being moved", "to node "+nodeAfter(from))
			}
			if output, moved := outcome(); !moved {
				t.Fatalf("the move failed:\n%s", output)
			}
			a.assertRunsOn(t, nodeAfter(from))
			b.awaitCopies(t, 1)
		})
	}

	victims := []string{"source driver", "target driver", "source csi-controller", "target csi-controller", "central controller"}
	for _, stage := range []api.Stage{api.Copying, api.Switching, api.HandingOver, api.Finishing} {
		for _, victim := range victims {
			if t.Failed() || !*everyMoveFault && (victim != "source driver" || stage != api.HandingOver) {
				continue
			}
			strike(victim+" killed", stage, func(t *testing.T, from, to string) func() {
				end, name, _ := strings.Cut(victim, " ")
				pid := b.server(t, map[string]string{"source": from, "target": to}[end], name)
				return func() { must.Do(t, unix.Kill(pid, unix.SIGKILL)) }
			})
		}
	}
	for _, stage := range []api.Stage{api.Copying, api.HandingOver} {
		if stage == api.Copying || *everyMoveFault {
			strike("link cut", stage, func(t *testing.T, from, _ string) func() {
				pid := b.server(t, from, "driver")
				return func() {
					if cutLinks(t, pid) == 0 {
						t.Error("the source had no link to cut")
					}
				}
			})
		}
	}
	for i, stage := range []api.Stage{api.Copying, api.Switching, api.HandingOver} {
		if size := fmt.Sprint(40+8*i, "Mi"); *everyMoveFault {
			strike("claim grown", stage, func(t *testing.T, _, _ string) func() {
				// A claim cannot grow in the moment for which it is Lost.
				return func() { b.growWhenBound(t, a.claim, size) }
			})
			b.awaitField(t, "pv/"+b.field(t, "pvc/"+a.claim, ".spec.volumeName"), ".spec.capacity.storage", size)
		}
	}
	t.Run("target full", func(t *testing.T) { fillTarget(t, a, smallDisk) })
	if *everyMoveFault {
		t.Run("target lost and move cancelled", func(t *testing.T) { loseTarget(t, a) })
	}

	// The end of the test checks that no copy is left.
	reached := b.awaitStage(t, api.Copying)
	outcome := a.moveInBackground(t, slowly)
	reached()
	a.stop()
	b.kubectl(t, "delete", "pvc", a.claim, "--wait=false")
	if output, moved := outcome(); moved {
		t.Errorf("the volume of a deleted claim was moved:\n%s", output)
	}
}

func (b *box) growWhenBound(t *testing.T, claim, size string) {
	testenv.Eventually(t, "the claim to ask for more", func() error {
		_, err := b.try("", "kubectl", "patch", "pvc", claim, "-p", `{"spec":{"resources":{"requests":{"storage":"`+size+`"}}}}`)
		return err
	})
}

func fillTarget(t *testing.T, a *app, disk string) {
	from, reached := a.node(t), a.awaitStage(t, api.Copying)
	outcome := a.moveInBackground(t, "--to-node="+nodeAfter(from), "--to-pool=small", "--bandwidth=1Mi")
	reached()
	filler := filepath.Join(disk, "filler")
	if err := os.WriteFile(filler, make([]byte, filesystemBytes(t, disk)), 0o600); err == nil {
		t.Fatal("the disk is not full")
	}
	output, moved := outcome()
	if moved {
		t.Fatalf("the volume was moved to a full disk:\n%s", output)
	}
	contains(t, output, "keeps its volume", "node "+from)
	contains(t, a.explain(a.claim), "The last move failed")
	a.assertRunsOn(t, from)
	a.awaitCopies(t, 1)
	must.Do(t, os.Remove(filler))
}

func loseTarget(t *testing.T, a *app) {
	from, to := a.node(t), "stowage-2"
	if from == to {
		to = "stowage-3"
	}
	reached := a.awaitStage(t, api.Copying)
	outcome := a.moveInBackground(t, "--to-node="+to, "--bandwidth=1Mi")
	reached()
	a.cutPower(t, to)
	a.awaitNews(t, "not ready")
	a.kubectl(t, "delete", "volumemove", a.claim, "--timeout="+testenv.Patience.String())
	outcome()
	a.assertRunsOn(t, from)
	a.awaitCopies(t, 2, "Dropping")
	a.stowage(t, "up")
	a.awaitCopies(t, 1)
}
