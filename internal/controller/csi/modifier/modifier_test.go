package modifier_test

import (
	"fmt"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

func addTier(w *testworld.World, tier string) {
	w.Helper()
	w.Create(&storagev1.VolumeAttributesClass{
		ObjectMeta: metav1.ObjectMeta{Name: w.ID + tier}, DriverName: w.Driver.Name, Parameters: map[string]string{"tier": tier},
	})
}

func chooseTier(w *testworld.World, tier string) {
	w.Helper()
	testworld.Edit(w, w.Data(), func(c *claim) { c.Spec.VolumeAttributesClassName = new(w.ID + tier) })
}

func hasTier(w *testworld.World, tier string) func() error {
	return func() error {
		status, applied, disk := w.Data().Status, ptr.Deref(w.DataVolume().Spec.VolumeAttributesClassName, ""), w.Driver.Disks()[0]
		if ptr.Deref(status.CurrentVolumeAttributesClassName, "") != w.ID+tier || applied != w.ID+tier ||
			disk.MutableParameters["tier"] != tier || status.ModifyVolumeStatus != nil || len(status.Conditions) > 0 {
			return fmt.Errorf("claim %+v, volume %q, disk %+v", status, applied, disk)
		}
		return nil
	}
}

func awaitModifyStatus(w *testworld.World, want corev1.PersistentVolumeClaimModifyVolumeStatus) {
	w.Helper()
	w.Await("the status "+string(want), func() bool {
		return ptr.Deref(w.Data().Status.ModifyVolumeStatus, corev1.ModifyVolumeStatus{}).Status == want
	})
}

func TestModificationWaitsForItsClass(t *testing.T) {
	t.Parallel()
	w := testworld.WithData(t, faultdriver.Options{})
	secret := w.AddSecret()
	testworld.Edit(w, w.DataVolume(), func(v *volume) { v.Spec.CSI.ControllerExpandSecretRef = secret })
	w.Start()
	chooseTier(w, "fast")
	awaitModifyStatus(w, corev1.PersistentVolumeClaimModifyVolumePending)
	addTier(w, "fast")
	testenv.Eventually(t, "the change", hasTier(w, "fast"))
	requests := faultdriver.Requests[*csi.ControllerModifyVolumeRequest](w.Driver)
	if len(requests) != 1 || requests[0].GetSecrets()["token"] != "sesame" {
		t.Errorf("the driver got %v", requests)
	}
}

func TestRefusedClassCanBeDroppedOrRolledBack(t *testing.T) {
	t.Parallel()
	w := testworld.WithData(t, faultdriver.Options{})
	addTier(w, "slow")
	addTier(w, "wrong")
	w.Start()
	refuse := func() {
		w.Driver.Inject("ControllerModifyVolume", faultdriver.Fault{AfterEffect: true, Code: codes.InvalidArgument, Times: 1})
		chooseTier(w, "wrong")
		awaitModifyStatus(w, corev1.PersistentVolumeClaimModifyVolumeInfeasible)
	}
	refuse()
	testworld.Edit(w, w.Data(), func(c *claim) { c.Spec.VolumeAttributesClassName = nil })
	awaitModifyStatus(w, "")

	chooseTier(w, "slow")
	testenv.Eventually(t, "the change", hasTier(w, "slow"))
	refuse()
	chooseTier(w, "slow")
	testenv.Eventually(t, "the way back", hasTier(w, "slow"))
}

func TestUnansweredModificationEndsBeforeTheNextBegins(t *testing.T) {
	t.Parallel()
	w := testworld.WithData(t, faultdriver.Options{})
	addTier(w, "first")
	addTier(w, "second")
	heal := w.Driver.Inject("ControllerModifyVolume", faultdriver.Fault{Code: codes.Unavailable})
	kill := w.Start()
	chooseTier(w, "first")
	awaitModifyStatus(w, corev1.PersistentVolumeClaimModifyVolumeInProgress)
	kill()
	chooseTier(w, "second")
	heal()
	w.Start()
	testenv.Eventually(t, "the second change", hasTier(w, "second"))
	w.Told(w.Data(), "VolumeModifySuccessful", "first")
}

func TestModificationSurvivesEveryFault(t *testing.T) {
	t.Parallel()
	begin := func(w *testworld.World) func() func() error {
		addTier(w, "fast")
		chooseTier(w, "fast")
		return func() func() error { return hasTier(w, "fast") }
	}
	testworld.SurvivesEveryFault(t, testworld.Operation{Method: "ControllerModifyVolume", Begin: begin})
}

func TestAnyWriteOfAModificationMayBeTheLast(t *testing.T) {
	t.Parallel()
	w := testworld.WithData(t, faultdriver.Options{})
	addTier(w, "fast")
	chooseTier(w, "fast")
	w.DieAfterEveryWrite("the modification", hasTier(w, "fast"))
}
