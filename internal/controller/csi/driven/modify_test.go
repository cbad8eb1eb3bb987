package driven_test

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
)

func (w *world) addTier(tier string) {
	w.Helper()
	w.create(&storagev1.VolumeAttributesClass{
		ObjectMeta: metav1.ObjectMeta{Name: w.name + tier}, DriverName: w.driver.Name, Parameters: map[string]string{"tier": tier},
	})
}

func (w *world) chooseTier(tier string) {
	w.Helper()
	edit(w, w.claim(), func(c *claim) { c.Spec.VolumeAttributesClassName = new(w.name + tier) })
}

func (w *world) hasTier(tier string) func() error {
	return func() error {
		status, applied, disk := w.claim().Status, ptr.Deref(w.volume().Spec.VolumeAttributesClassName, ""), w.driver.Disks()[0]
		if ptr.Deref(status.CurrentVolumeAttributesClassName, "") != w.name+tier || applied != w.name+tier ||
			disk.MutableParameters["tier"] != tier || status.ModifyVolumeStatus != nil || len(status.Conditions) > 0 {
			return fmt.Errorf("claim %+v, volume %q, disk %+v", status, applied, disk)
		}
		return nil
	}
}

func (w *world) awaitModifyStatus(want corev1.PersistentVolumeClaimModifyVolumeStatus) {
	w.Helper()
	w.await("the status "+string(want), func() bool {
		return ptr.Deref(w.claim().Status.ModifyVolumeStatus, corev1.ModifyVolumeStatus{}).Status == want
	})
}

func TestModificationWaitsForItsClass(t *testing.T) {
	t.Parallel()
	w := newWorld(t, faultdriver.Options{})
	secret := w.secret()
	edit(w, w.volume(), func(v *volume) { v.Spec.CSI.ControllerExpandSecretRef = secret })
	w.start()
	w.chooseTier("fast")
	w.awaitModifyStatus(corev1.PersistentVolumeClaimModifyVolumePending)
	w.addTier("fast")
	testenv.Eventually(t, "the change", w.hasTier("fast"))
	if requests := faultdriver.Requests[*csi.ControllerModifyVolumeRequest](w.driver); len(requests) != 1 || requests[0].GetSecrets()["token"] != "sesame" {
		t.Errorf("the driver got %v", requests)
	}
}

func TestRefusedClassCanBeDroppedOrRolledBack(t *testing.T) {
	t.Parallel()
	w := newWorld(t, faultdriver.Options{})
	w.addTier("slow")
	w.addTier("wrong")
	w.start()
	refuse := func() {
		w.driver.Inject("ControllerModifyVolume", faultdriver.Fault{AfterEffect: true, Code: codes.InvalidArgument, Times: 1})
		w.chooseTier("wrong")
		w.awaitModifyStatus(corev1.PersistentVolumeClaimModifyVolumeInfeasible)
	}
	refuse()
	edit(w, w.claim(), func(c *claim) { c.Spec.VolumeAttributesClassName = nil })
	w.awaitModifyStatus("")

	w.chooseTier("slow")
	testenv.Eventually(t, "the change", w.hasTier("slow"))
	refuse()
	w.chooseTier("slow")
	testenv.Eventually(t, "the way back", w.hasTier("slow"))
}

func TestUnansweredModificationEndsBeforeTheNextBegins(t *testing.T) {
	t.Parallel()
	w := newWorld(t, faultdriver.Options{})
	w.addTier("first")
	w.addTier("second")
	heal := w.driver.Inject("ControllerModifyVolume", faultdriver.Fault{Code: codes.Unavailable})
	kill := w.start()
	w.chooseTier("first")
	w.awaitModifyStatus(corev1.PersistentVolumeClaimModifyVolumeInProgress)
	kill()
	w.chooseTier("second")
	heal()
	w.start()
	testenv.Eventually(t, "the second change", w.hasTier("second"))
	w.awaitEvent("VolumeModifySuccessful", "first")
}
