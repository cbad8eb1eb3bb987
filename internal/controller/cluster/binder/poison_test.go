package binder_test

import (
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/rules/expansion"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

func TestAPanicOverOneVolumeHoldsUpNoOther(t *testing.T) {
	w := testworld.New(t)
	var panics atomic.Int32
	var healed atomic.Bool
	// There is one worker for claims, so it must survive.
	w.RunController(w.Panicking(func(r *http.Request) bool {
		return w.Writes(r) && strings.HasSuffix(r.URL.Path, "-poison") && !healed.Load() && panics.Add(1) > 0
	}), controller.Options{MaxRequestsInFlight: 2})
	stuck := w.NewClaim("stuck")
	w.Create(stuck, w.NewVolume("poison"))
	testenv.Eventually(t, "more tries", func() error { return testworld.AtLeast(panics.Load(), 3) })
	w.BindPair("sound")
	healed.Store(true)
	w.InPhase(stuck, "Bound")
}

func TestNoAcceptedObjectStopsTheBinder(t *testing.T) {
	w := testworld.New(t)
	w.RunController(w.Config, controller.Options{})

	disk := &corev1.VsphereVirtualDiskVolumeSource{VolumePath: "[ds1] a.vmdk", StoragePolicyName: "gold"}
	w.Create(testworld.Pod(w.ID, "vsphere", "", corev1.VolumeSource{VsphereVolume: disk}))

	// The API server would itself take minutes over a request of 1e999999999, but checks no annotation.
	vast, volume := w.NewClaim("vast"), w.NewVolume("annotated")
	vast.Spec.Resources.Requests = testworld.Storage("1e99999")
	volume.Annotations = map[string]string{expansion.PreResizeCapacityAnnotation: "1e-999999999"}
	w.Create(vast, volume)
	w.Told(vast, "ProvisioningFailed", "")
	claim := w.AddClaim("data")
	w.InPhase(claim, "Bound")
	if size := claim.Status.Capacity.Storage().String(); size != "1Gi" {
		t.Errorf("the claim has %s", size)
	}
}
