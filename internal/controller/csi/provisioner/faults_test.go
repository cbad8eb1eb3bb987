package provisioner_test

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

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/proto"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/controller/csi/sidecar"
	"github.com/stowage/stowage/internal/rules/provisioning"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

func TestNoDiskLeaksWhenTheAPIServerLosesWritesAndAnswers(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{})
	var writes atomic.Int32
	w.DriveThrough(w.Proxy(t, func(next http.Handler) http.Handler {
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
	w.AddClass()
	node := w.AddNode("a")
	var claims []*claim
	var pods []*corev1.Pod
	for i := range 6 {
		claims = append(claims, w.AddClaim(fmt.Sprint("data-", i)))
		pods = append(pods, w.AddPod(claims[i], node))
	}
	w.Until(node, "every disk to be attached", func() bool { return len(node.Status.VolumesAttached) == len(claims) })
	if disks := w.Driver.Disks(); len(disks) != len(claims) || w.Driver.Calls("DeleteVolume") > 0 {
		t.Fatalf("the driver has %+v after %d deletions", disks, w.Driver.Calls("DeleteVolume"))
	}
	for i := range claims {
		w.Delete(pods[i])
		w.Delete(claims[i])
	}
	w.NothingLeft()
}

func TestNoDiskIsOrderedThatCannotBeRecorded(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{})
	var allowed atomic.Bool
	w.DriveThrough(w.Proxy(t, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
			if path.Base(r.URL.Path) == "configmaps" && !allowed.Load() {
				http.Error(out, "not allowed", http.StatusForbidden)
				return
			}
			next.ServeHTTP(out, r)
		})
	}), sidecar.Options{})
	w.AddClass()
	c := w.AddClaim("data")
	w.Told(c, "ProvisioningFailed", "record the order in ConfigMap "+w.ID+"/stowage-orders-"+w.ID)
	if calls := w.Driver.Calls("CreateVolume"); calls > 0 {
		t.Fatalf("%d calls of CreateVolume", calls)
	}
	allowed.Store(true)
	w.Bound(c)
}

func TestALeaderThatLostItsLeaseDeletesNoDisk(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{})
	options := controller.Options{
		Controllers: []string{},
		CSI:         sidecar.Options{Addresses: []string{w.Driver.Address}, Namespace: w.ID},
		LeaderElection: controller.LeaderElection{
			Enabled: true, Namespace: w.ID, Name: "lease", LeaseDuration: time.Hour, RenewDeadline: 10 * time.Minute,
		},
	}
	var leaseReads, claimReads atomic.Int32
	w.RunController(w.Proxy(t, func(next http.Handler) http.Handler {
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
	w.AddClass()
	c := w.AddClaim("data")
	volume := w.Bound(c)
	w.Until(volume, "the finalizer", func() bool { return slices.Contains(volume.Finalizers, provisioning.VolumeFinalizer) })

	lease := &coordinationv1.Lease{ObjectMeta: w.Local("lease")}
	testworld.Edit(w, lease, func(lease *coordinationv1.Lease) { lease.Spec.HolderIdentity = new("another") })
	before := leaseReads.Load()
	w.Until(lease, "the leader to see the other holder", func() bool { return leaseReads.Load() >= before+2 })

	// Each try at deleting the disk begins with a read of the claim.
	w.Delete(c)
	w.Until(volume, "two tries at the deletion", func() bool { return claimReads.Load() >= 2 })
	if calls := w.Driver.Calls("DeleteVolume"); calls > 0 {
		t.Errorf("%d calls of DeleteVolume without the lease", calls)
	}
}

func TestASourceThatCannotExistIsReportedAsMissing(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{})
	w.Drive(sidecar.Options{})
	w.AddClass()
	w.Told(w.AddClaim("clone", func(c *claim) {
		c.Spec.DataSource = &corev1.TypedLocalObjectReference{Kind: "PersistentVolumeClaim", Name: "other/data"}
	}), "ProvisioningFailed", "the source claim other/data does not exist")
}

func TestADiskSmallerThanItsOrderIsDeletedAndNeverBound(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{})
	mend := w.Driver.Inject("CreateVolume", faultdriver.Fault{Hook: func(_ context.Context, request proto.Message) {
		request.(*csi.CreateVolumeRequest).CapacityRange.RequiredBytes /= 2
	}})
	w.Drive(sidecar.Options{})
	w.AddClass()
	c := w.AddClaim("data")
	w.Told(c, "ProvisioningFailed", "where 1073741824 were requested")
	mend()
	w.Bound(c)
	if disks := w.Driver.Disks(); len(disks) != 1 || disks[0].Bytes != testworld.GiB {
		t.Errorf("the driver has %+v", disks)
	}
}

func TestAPanicOverOneClaimHoldsUpNoOther(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{})
	var panics atomic.Int32
	var healed atomic.Bool
	w.DriveThrough(w.Panicking(func(r *http.Request) bool {
		return path.Base(r.URL.Path) == "poison" && r.Method != http.MethodGet && !healed.Load() && panics.Add(1) > 0
	}), sidecar.Options{Workers: 1})
	w.AddClass()
	w.Bound(w.AddClaim("poison"))
	w.Bound(w.AddClaim("sound"))
	// The panic comes while the lock on all sources is held.
	stuck := w.AddClaim("stuck", cloneOf("poison"))
	testenv.Eventually(t, "a second try", func() error { return testworld.AtLeast(panics.Load(), 2) })
	sound := w.AddClaim("copy", cloneOf("sound"))
	w.Bound(sound)
	source := w.NewClaim("sound")
	w.Until(source, "the source's release", func() bool { return !slices.Contains(source.Finalizers, provisioning.CloneFinalizer) })
	healed.Store(true)
	w.Bound(stuck)
}

func TestAClaimBeyondAnInt64IsRefused(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{})
	w.Drive(sidecar.Options{})
	w.AddClass()
	w.Told(w.AddClaim("vast", sized("1e30")), "ProvisioningFailed", "8Ei")
	if calls := w.Driver.Calls("CreateVolume"); calls > 0 {
		t.Errorf("%d calls of CreateVolume", calls)
	}
}
