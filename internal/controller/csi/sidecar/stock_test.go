package sidecar_test

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/controller/csi/provisioner"
	"github.com/stowage/stowage/internal/controller/csi/sidecar"
	"github.com/stowage/stowage/internal/rules/stock"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

func TestADriverThatRegistersNoTopologyProvisionsOnceTheAdviceIsFollowed(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{Topology: true})
	w.AddClass()
	stop := w.Drive(sidecar.Options{})
	c := w.AddClaim("data")
	w.Told(c, "ProvisioningFailed", "--immediate-topology=false")
	stop()

	w.Drive(sidecar.Options{NoImmediateTopology: true})
	w.Bound(c)
	if offered := faultdriver.Requests[*csi.CreateVolumeRequest](w.Driver)[0].GetAccessibilityRequirements(); offered != nil {
		t.Errorf("the driver was offered %v", offered)
	}
	w.Bound(w.AddClaim("placed", testworld.On(w.AddNode("a"))))
	if offered := faultdriver.Requests[*csi.CreateVolumeRequest](w.Driver)[1].GetAccessibilityRequirements(); offered == nil {
		t.Error("the selected node's topology was not offered")
	}
}

func TestTheSidecarsOptionsReachTheDriverAndTheObjects(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{})
	w.AddClass()
	w.Drive(sidecar.Options{
		VolumeNames: stock.Names{Prefix: "team", UIDLength: 10}, PublishReadOnly: true, ExtraModifyMetadata: true,
		Capacity: true, CapacityForImmediate: true, AuditPeriod: 20 * time.Millisecond, AuditPage: 7,
		DefaultFSType: "ext4", Except: sidecar.Exceptions{DefaultFSType: map[stock.Sidecar]string{stock.Provisioner: "xfs"}},
	})
	readers := w.AddClaim("readers", func(c *claim) { c.Spec.AccessModes[0] = corev1.ReadOnlyMany })
	c := w.AddClaim("data")
	volume := w.Bound(c)
	if want := "team-" + strings.ReplaceAll(string(c.UID), "-", "")[:10]; volume.Name != want || volume.Spec.CSI.FSType != "xfs" {
		t.Errorf("the volume is %s with %q, want %s with xfs", volume.Name, volume.Spec.CSI.FSType, want)
	}
	if volume.Spec.CSI.ReadOnly || !w.Bound(readers).Spec.CSI.ReadOnly {
		t.Error("only the volume of the ReadOnlyMany claim must be read-only")
	}

	w.Create(&storagev1.VolumeAttributesClass{
		ObjectMeta: w.Global(), DriverName: w.Driver.Name, Parameters: map[string]string{"iops": "9"},
	})
	testworld.Edit(w, c, func(c *claim) { c.Spec.VolumeAttributesClassName = &w.ID })
	w.Called("ControllerModifyVolume", 1)
	want := map[string]string{
		"iops":                        "9",
		"csi.storage.k8s.io/pvc/name": "data", "csi.storage.k8s.io/pvc/namespace": w.ID, "csi.storage.k8s.io/pv/name": volume.Name,
	}
	if got := faultdriver.Requests[*csi.ControllerModifyVolumeRequest](w.Driver)[0].GetMutableParameters(); !maps.Equal(got, want) {
		t.Errorf("the driver was given %v, want %v", got, want)
	}

	w.Called("ListVolumes", 3)
	if page := faultdriver.Requests[*csi.ListVolumesRequest](w.Driver)[0].GetMaxEntries(); page != 7 {
		t.Errorf("the driver was asked for pages of %d", page)
	}
	testenv.Eventually(t, "the capacity of a class with immediate binding", func() error {
		var capacities storagev1.CSIStorageCapacityList
		must.Do(t, w.Client.List(t.Context(), &capacities, client.InNamespace(w.ID)))
		return testworld.AtLeast(len(capacities.Items), 1)
	})
}

func TestACallThatKeepsRunningOutOfTimeNamesTheFlagThatEndsIt(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{})
	w.AddClass()
	// Like a file server's clone, the call starts over each time.
	const needed = 400 * time.Millisecond
	heal := w.Driver.Inject("CreateVolume", faultdriver.Fault{Hang: true})
	limited := func(limit time.Duration) sidecar.Options {
		return sidecar.Options{Except: sidecar.Exceptions{Timeout: map[stock.Sidecar]time.Duration{stock.Provisioner: limit}}}
	}
	stop := w.Drive(limited(needed / 2))
	c := w.AddClaim("data")
	w.Told(c, "ProvisioningFailed", "--csi-timeout=provisioner=1s")
	stop()

	heal()
	w.Driver.Inject("CreateVolume", faultdriver.Fault{AfterEffect: true, Hook: func(context.Context, proto.Message) { time.Sleep(needed) }})
	w.Drive(limited(time.Second))
	w.Bound(c)
}

func TestAFileServersRoleIsEnoughAndLeaksNoDisk(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{OfflineExpansion: true, Without: []csi.ControllerServiceCapability_RPC_Type{
		csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME, csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT,
	}})
	rule := func(group, resources, verbs string) rbacv1.PolicyRule {
		return rbacv1.PolicyRule{APIGroups: []string{group}, Resources: strings.Fields(resources), Verbs: strings.Fields(verbs)}
	}
	// No pods, attachments, CSIDrivers, attributes classes or ConfigMaps.
	w.Create(&rbacv1.ClusterRole{ObjectMeta: w.Global(), Rules: []rbacv1.PolicyRule{
		rule("", "persistentvolumes", "get list watch create update patch delete"),
		rule("", "persistentvolumeclaims", "get list watch update"),
		rule("", "persistentvolumeclaims/status", "update patch"),
		rule("", "events", "create patch"),
		rule(storagev1.GroupName, "storageclasses", "list watch"),
		rule(coordinationv1.GroupName, "leases", "get create update"),
	}}, &rbacv1.ClusterRoleBinding{
		ObjectMeta: w.Global(), RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: w.ID},
		Subjects: []rbacv1.Subject{{Kind: "User", Name: w.ID}},
	})
	options := sidecar.Options{
		Journal: provisioner.JournalPlace{InLease: true}, ExpandInUse: true, NoModifying: true, VolumeNames: stock.Names{Prefix: "share"},
	}
	stop := w.DriveThrough(w.ConfigFor(t, w.ID), options)
	w.AddClass(func(class *storagev1.StorageClass) { class.AllowVolumeExpansion = new(true) })

	heal := w.Driver.Inject("CreateVolume", faultdriver.Fault{AfterEffect: true, Hang: true})
	abandoned := w.AddClaim("abandoned")
	testenv.Eventually(t, "a disk", func() error { return testworld.AtLeast(len(w.Driver.Disks()), 1) })
	stop()
	heal()
	w.Delete(abandoned)
	w.Gone(abandoned)
	w.DriveThrough(w.ConfigFor(t, w.ID), options)
	w.NothingLeft()

	c := w.AddClaim("data")
	w.Bound(c)
	w.Driver.Inject("ControllerExpandVolume", faultdriver.Fault{Code: codes.FailedPrecondition, Times: 1})
	testworld.Edit(w, c, func(c *claim) { c.Spec.Resources.Requests = testworld.Storage("2Gi") })
	w.Until(c, "the claim to grow", func() bool { return c.Status.Capacity.Storage().Value() == 2*testworld.GiB })
	journal := &coordinationv1.Lease{ObjectMeta: w.Local("stowage-orders-" + w.Driver.Name)}
	w.Until(journal, "the orders to be closed", func() bool { return len(journal.Annotations) == 0 })
}

func TestNothingIsDoneWhileAStockSidecarHoldsAnyOfItsLeases(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{})
	w.AddClass()
	lease := func(prefix string) *coordinationv1.Lease {
		return &coordinationv1.Lease{ObjectMeta: w.Local(prefix + w.Driver.Name)}
	}
	held := func(lease *coordinationv1.Lease, seconds int32) *coordinationv1.Lease {
		lease.Spec = coordinationv1.LeaseSpec{
			HolderIdentity: new("old-pod"), LeaseDurationSeconds: &seconds, RenewTime: new(metav1.NowMicro()),
		}
		return lease
	}
	// The provisioner has just died, the resizer lives on, and the attacher is not one to be replaced.
	resizer, attacher := held(lease("external-resizer-"), 3600), held(lease("external-attacher-leader-"), 3600)
	w.Create(held(lease(""), 1), resizer, attacher)
	c := w.AddClaim("data")

	var tries atomic.Int32
	counted := w.Through(func(_ http.ResponseWriter, request *http.Request) bool {
		if strings.HasSuffix(request.URL.Path, resizer.Name) {
			tries.Add(1)
		}
		return false
	})
	stop := w.RunController(counted, controller.Options{
		Controllers: []string{},
		LeaderElection: controller.LeaderElection{
			Enabled: true, Namespace: w.ID, LeaseDuration: time.Hour, RenewDeadline: time.Minute, RetryPeriod: 100 * time.Millisecond,
		},
		CSI: sidecar.Options{
			Addresses: []string{w.Driver.Address}, Namespace: w.ID, StockLeases: true,
			Sidecars: []stock.Sidecar{stock.Provisioner, stock.Resizer, stock.Snapshotter},
		},
	})
	testenv.Eventually(t, "the provisioner's lease to run out", func() error { return testworld.AtLeast(tries.Load(), 13) })
	if calls := w.Driver.Calls("CreateVolume"); calls > 0 {
		t.Fatalf("the driver got %d calls beside a stock sidecar", calls)
	}

	testworld.Edit(w, resizer, func(l *coordinationv1.Lease) { held(l, 1) })
	w.Bound(c)
	holders := func() (names []string) {
		for _, l := range []*coordinationv1.Lease{lease(""), resizer, lease("external-snapshotter-leader-"), attacher} {
			names = append(names, ptr.Deref(testworld.Read(w, l).Spec.HolderIdentity, ""))
		}
		return names
	}
	if h := holders(); h[0] == "" || h[0] == "old-pod" || h[1] != h[0] || h[2] != h[0] || h[3] != "old-pod" {
		t.Errorf("while Stowage leads, the leases are held by %q", h)
	}
	stop()
	if h := fmt.Sprintf("%q", holders()); h != `["" "" "" "old-pod"]` {
		t.Errorf("after a clean stop the leases are held by %s", h)
	}
}
