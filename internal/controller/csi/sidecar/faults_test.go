package sidecar_test

import (
	"context"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

type fault struct {
	name string
	faultdriver.Fault
	kills bool
}

var faults = []fault{
	{name: "times out after taking effect", Fault: faultdriver.Fault{AfterEffect: true, Hang: true}},
	{name: "fails", Fault: faultdriver.Fault{Code: codes.Internal}},
	{name: "fails after taking effect", Fault: faultdriver.Fault{AfterEffect: true, Code: codes.Internal}},
	{name: "has the controller killed before its effect", Fault: faultdriver.Fault{Hang: true}, kills: true},
	{name: "has the controller killed after its effect", Fault: faultdriver.Fault{AfterEffect: true, Hang: true}, kills: true},
}

// trap is a fault that waits for its call, and holds it while the test changes the cluster.
type trap struct {
	sprung  atomic.Bool
	release context.CancelFunc
}

func setTrap(w *testworld.World, method string, f faultdriver.Fault) *trap {
	held, release := context.WithCancel(w.Context())
	t := &trap{release: release}
	f.Times, f.Hook = 1, func(context.Context, proto.Message) {
		t.sprung.Store(true)
		<-held.Done()
	}
	w.Driver.Inject(method, f)
	return t
}

// One claim goes through its life for each fault. Each of the four calls suffers the fault while the
// user does the most awkward thing. The whole controller is one real process. The driver itself fails
// the test if a disk is deleted while attached, or is on two nodes.
func TestADisksWholeLifeSurvivesEveryFault(t *testing.T) {
	outer := testworld.WithDriver(t, faultdriver.Options{})
	start := func() *testenv.Process {
		return testenv.Start(t, testenv.Binary(t), "controller", "--kubeconfig", outer.Kubeconfig, "--leader-elect=false",
			"--csi-address", outer.Driver.Address, "--csi-namespace", outer.ID, "--csi-timeout=500ms")
	}
	process := start()
	a, b := outer.AddNode("a"), outer.AddNode("b")

	for _, f := range faults {
		t.Run("each call "+f.name, func(t *testing.T) {
			w := &testworld.World{T: t, Cluster: outer.Cluster, ID: outer.ID, Driver: outer.Driver}
			// during runs cause, waits for the call that it leads to, and runs meanwhile under the fault.
			during := func(method string, cause, meanwhile func()) {
				trap := setTrap(w, method, f.Fault)
				cause()
				w.Until(a, "a call of "+method, trap.sprung.Load)
				if f.kills {
					process.Kill()
				}
				meanwhile()
				trap.release()
				if f.kills {
					process = start()
				}
			}

			// Claim and class are gone for good before there is an answer.
			class := w.AddClass()
			var c *claim
			during("CreateVolume", func() { c = w.AddClaim("abandoned") }, func() {
				testworld.Edit(w, c, func(c *claim) { c.Finalizers = nil })
				w.Delete(c)
				w.Delete(class)
			})
			w.Gone(c)
			w.NothingLeft()

			class = w.AddClass()
			during("CreateVolume", func() { c = w.AddClaim("data") }, func() {})
			disk := w.DiskOf(w.Bound(c))

			// The pod moves to another node while the disk may or may not be on the first.
			var pod *corev1.Pod
			during("ControllerPublishVolume", func() { pod = w.AddPod(c, a) }, func() {
				w.Delete(pod)
				pod = w.AddPod(c, b)
			})
			w.AttachedTo(b, disk)
			if nodes := w.NodesOfOnlyDisk(); nodes != "b" {
				t.Fatalf("the disk is on %q, want b", nodes)
			}

			during("ControllerUnpublishVolume", func() { w.Delete(pod) }, func() { pod = w.AddPod(c, a) })
			w.AttachedTo(a, disk)
			if nodes := w.NodesOfOnlyDisk(); nodes != "a" {
				t.Fatalf("the disk is on %q, want a", nodes)
			}

			volume := w.Bound(c)
			during("DeleteVolume", func() {
				w.Delete(pod)
				w.Delete(c)
			}, func() { w.Delete(volume) })
			w.NothingLeft()
			w.Delete(class)
		})
	}
}
