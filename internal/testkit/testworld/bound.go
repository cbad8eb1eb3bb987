package testworld

import (
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/stowage/stowage/internal/rules/expansion"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// WithData is WithDriver with a claim named data, which is bound to one of the driver's disks. Its
// tests call Start, and can be parallel.
func WithData(t *testing.T, options faultdriver.Options, changes ...func(*corev1.PersistentVolume)) *World {
	t.Helper()
	w := WithDriver(t, options)
	w.AddClass(func(class *storagev1.StorageClass) { class.AllowVolumeExpansion = new(true) })
	c := w.AddClaim("data", func(c *claim) { c.Spec.VolumeName = w.ID })
	v := Volume(w.ID, w.ID)
	v.Spec.ClaimRef = &corev1.ObjectReference{Namespace: w.ID, Name: c.Name, UID: c.UID}
	v.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: w.Driver.Name, VolumeHandle: w.Driver.AddDisk("data", GiB)}
	Add(w, v, changes...)
	EditStatus(w, c, func(c *claim) {
		c.Status = corev1.PersistentVolumeClaimStatus{Phase: corev1.ClaimBound, AccessModes: v.Spec.AccessModes, Capacity: v.Spec.Capacity}
	})
	return w
}

// Data reads the claim of WithData.
func (w *World) Data() *corev1.PersistentVolumeClaim {
	return Read(w, &claim{ObjectMeta: w.Local("data")})
}

// DataVolume reads the volume of WithData.
func (w *World) DataVolume() *corev1.PersistentVolume {
	return Read(w, &volume{ObjectMeta: w.Global()})
}

// Await waits for a condition, and shows the claim's status if it never holds.
func (w *World) Await(what string, holds func() bool) {
	w.Helper()
	testenv.Eventually(w, what, func() error {
		if !holds() {
			return fmt.Errorf("the claim's status is %+v", w.Data().Status)
		}
		return nil
	})
}

// Request changes the size that the claim asks for.
func (w *World) Request(size string) {
	w.Helper()
	Edit(w, w.Data(), func(c *claim) { c.Spec.Resources.Requests = Storage(size) })
}

// Grown checks that the claim and its volume agree on a size, with no trace of an expansion left.
func (w *World) Grown(size string) func() error {
	return func() error {
		c, v := w.Data(), w.DataVolume()
		sizes := fmt.Sprint(c.Status.Capacity.Storage(), c.Status.AllocatedResources.Storage(), v.Spec.Capacity.Storage())
		traces := expansion.State(c) != "" || len(c.Status.Conditions) > 0 || v.Annotations[expansion.PreResizeCapacityAnnotation] != ""
		if sizes != size+" "+size+" "+size || traces {
			return fmt.Errorf("claim %+v, volume %v %v", c.Status, v.Spec.Capacity.Storage(), v.Annotations)
		}
		return nil
	}
}
