package sidecar_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"

	"github.com/container-storage-interface/spec/lib/go/csi"
	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/controller/csi/sidecar"
	"github.com/stowage/stowage/internal/rules/provisioning"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// The driver itself fails a test in which a disk is deleted while attached, or a ReadWriteOnce
// disk is on two nodes.

func TestWithTheClusterToThemselves(t *testing.T) {
	t.Parallel()
	cluster := testcluster.Start(t, testcluster.Options{})
	t.Run("faults", func(t *testing.T) { testFaults(t, cluster) })
	t.Run("attaching", func(t *testing.T) { testAttachDetachAlone(t, cluster) })
}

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

func (w *world) trap(method string, f faultdriver.Fault) *trap {
	held, release := context.WithCancel(w.Context())
	t := &trap{release: release}
	f.Times, f.Hook = 1, func(context.Context, proto.Message) {
		t.sprung.Store(true)
		<-held.Done()
	}
	w.driver.Inject(method, f)
	return t
}

// testFaults takes one claim through its life for each fault. Each of the four calls suffers the
// fault while the user does the most awkward thing. The whole controller is one real process.
func testFaults(t *testing.T, cluster *testcluster.Cluster) {
	outer := worldIn(t, cluster, faultdriver.Options{})
	start := func() *testenv.Process {
		return testenv.Start(t, testenv.Binary(t), "controller", "--kubeconfig", cluster.Kubeconfig, "--leader-elect=false",
			"--csi-address", outer.driver.Address, "--csi-namespace", outer.name, "--csi-timeout=500ms")
	}
	process := start()
	a, b := outer.node("a"), outer.node("b")

	for _, f := range faults {
		t.Run("each call "+f.name, func(t *testing.T) {
			w := &world{t, cluster, outer.name, outer.driver}
			// during runs cause, waits for the call that it leads to, and runs meanwhile under the fault.
			during := func(method string, cause, meanwhile func()) {
				trap := w.trap(method, f.Fault)
				cause()
				w.until(a, "a call of "+method, trap.sprung.Load)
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
			class := w.class()
			var c *claim
			during("CreateVolume", func() { c = w.claim("abandoned") }, func() {
				w.change(c, func() { c.Finalizers = nil })
				w.delete(c)
				w.delete(class)
			})
			w.gone(c)
			w.nothingLeft()

			class = w.class()
			during("CreateVolume", func() { c = w.claim("data") }, func() {})
			disk := w.diskOf(w.bound(c))

			// The pod moves to another node while the disk may or may not be on the first.
			var pod *corev1.Pod
			during("ControllerPublishVolume", func() { pod = w.pod(c, a) }, func() {
				w.delete(pod)
				pod = w.pod(c, b)
			})
			w.attachedTo(b, disk)
			if nodes := w.nodesOfOnlyDisk(); nodes != "b" {
				t.Fatalf("the disk is on %q, want b", nodes)
			}

			during("ControllerUnpublishVolume", func() { w.delete(pod) }, func() { pod = w.pod(c, a) })
			w.attachedTo(a, disk)
			if nodes := w.nodesOfOnlyDisk(); nodes != "a" {
				t.Fatalf("the disk is on %q, want a", nodes)
			}

			volume := w.bound(c)
			during("DeleteVolume", func() {
				w.delete(pod)
				w.delete(c)
			}, func() { w.delete(volume) })
			w.nothingLeft()
			w.delete(class)
		})
	}
}

func TestNoDiskLeaksWhenTheAPIServerLosesWritesAndAnswers(t *testing.T) {
	w := newWorld(t, faultdriver.Options{})
	var writes atomic.Int32
	w.driveThrough(w.cluster.Proxy(t, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
			if r.Method == http.MethodGet || strings.Contains(r.URL.Path, "/events") {
				next.ServeHTTP(out, r)
				return
			}
			switch writes.Add(1) % 7 {
			case 1:
				next.ServeHTTP(httptest.NewRecorder(), r)
				http.Error(out, "the answer was lost", http.StatusBadGateway)
			case 4:
				http.Error(out, "the request was lost", http.StatusBadGateway)
			default:
				next.ServeHTTP(out, r)
			}
		})
	}), sidecar.Options{})
	w.class()
	node := w.node("a")
	var claims []*claim
	var pods []*corev1.Pod
	for i := range 6 {
		claims = append(claims, w.claim(fmt.Sprint("data-", i)))
		pods = append(pods, w.pod(claims[i], node))
	}
	w.until(node, "every disk to be attached", func() bool { return len(node.Status.VolumesAttached) == len(claims) })
	if disks := w.driver.Disks(); len(disks) != len(claims) || w.driver.Calls("DeleteVolume") > 0 {
		t.Fatalf("the driver has %+v after %d deletions", disks, w.driver.Calls("DeleteVolume"))
	}
	for i := range claims {
		w.delete(pods[i])
		w.delete(claims[i])
	}
	w.nothingLeft()
}

func TestNoDiskIsOrderedThatCannotBeRecorded(t *testing.T) {
	w := newWorld(t, faultdriver.Options{})
	var allowed atomic.Bool
	w.driveThrough(w.cluster.Proxy(t, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
			if path.Base(r.URL.Path) == "configmaps" && !allowed.Load() {
				http.Error(out, "not allowed", http.StatusForbidden)
				return
			}
			next.ServeHTTP(out, r)
		})
	}), sidecar.Options{})
	w.class()
	c := w.claim("data")
	w.told(c, "ProvisioningFailed", "record the order in ConfigMap "+w.name+"/stowage-orders-"+w.name)
	if calls := w.driver.Calls("CreateVolume"); calls > 0 {
		t.Fatalf("%d calls of CreateVolume", calls)
	}
	allowed.Store(true)
	w.bound(c)
}

func TestALeaderThatLostItsLeaseDeletesNoDisk(t *testing.T) {
	w := newWorld(t, faultdriver.Options{})
	options := controller.Options{
		Controllers:    []string{},
		CSI:            sidecar.Options{Addresses: []string{w.driver.Address}, Namespace: w.name},
		LeaderElection: controller.LeaderElection{Enabled: true, Namespace: w.name, Name: "lease", LeaseDuration: time.Hour, RenewDeadline: 10 * time.Minute},
	}
	var leaseReads, claimReads atomic.Int32
	w.run(w.cluster.Proxy(t, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
			switch r.Method + " " + path.Base(r.URL.Path) {
			case "GET lease":
				leaseReads.Add(1)
			case "GET data":
				claimReads.Add(1)
			}
			next.ServeHTTP(out, r)
		})
	}), options)
	w.class()
	c := w.claim("data")
	volume := w.bound(c)
	w.until(volume, "the finalizer", func() bool { return slices.Contains(volume.Finalizers, provisioning.VolumeFinalizer) })

	lease := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Namespace: w.name, Name: "lease"}}
	w.change(lease, func() { lease.Spec.HolderIdentity = new("another") })
	before := leaseReads.Load()
	w.until(lease, "the leader to see the other holder", func() bool { return leaseReads.Load() >= before+2 })

	// Each try at deleting the disk begins with a read of the claim.
	w.delete(c)
	w.until(volume, "two tries at the deletion", func() bool { return claimReads.Load() >= 2 })
	if calls := w.driver.Calls("DeleteVolume"); calls > 0 {
		t.Errorf("%d calls of DeleteVolume without the lease", calls)
	}
}

func TestASourceThatCannotExistIsReportedAsMissing(t *testing.T) {
	w := newWorld(t, faultdriver.Options{})
	w.drive(sidecar.Options{})
	w.class()
	w.told(w.claim("clone", func(c *claim) {
		c.Spec.DataSource = &corev1.TypedLocalObjectReference{Kind: "PersistentVolumeClaim", Name: "other/data"}
	}), "ProvisioningFailed", "the source claim other/data does not exist")
}

func TestADiskSmallerThanItsOrderIsDeletedAndNeverBound(t *testing.T) {
	w := newWorld(t, faultdriver.Options{})
	mend := w.driver.Inject("CreateVolume", faultdriver.Fault{Hook: func(_ context.Context, request proto.Message) {
		request.(*csi.CreateVolumeRequest).CapacityRange.RequiredBytes /= 2
	}})
	w.drive(sidecar.Options{})
	w.class()
	c := w.claim("data")
	w.told(c, "ProvisioningFailed", "where 1073741824 were requested")
	mend()
	w.bound(c)
	if disks := w.driver.Disks(); len(disks) != 1 || disks[0].Bytes != gibibyte {
		t.Errorf("the driver has %+v", disks)
	}
}
