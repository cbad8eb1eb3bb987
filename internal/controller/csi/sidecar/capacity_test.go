package sidecar_test

import (
	"fmt"
	"maps"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/controller/csi/sidecar"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

func published(w *testworld.World, want map[string]string) {
	w.Helper()
	testenv.Eventually(w, fmt.Sprint("the capacities ", want), func() error {
		var list storagev1.CSIStorageCapacityList
		must.Do(w, w.Client.List(w.Context(), &list, client.InNamespace(w.ID)))
		got := map[string]string{}
		for _, object := range list.Items {
			got[object.NodeTopology.MatchLabels[faultdriver.TopologyKey]] += object.Capacity.String()
		}
		if !maps.Equal(got, want) {
			return fmt.Errorf("they are %v", got)
		}
		return nil
	})
}

func TestTheSchedulerAvoidsAFullNode(t *testing.T) {
	w := testworld.WithDriver(t, faultdriver.Options{Topology: true})
	w.InstallSnapshots()
	w.RunController(w.Config, controller.Options{})
	testworld.Add(w, &storagev1.CSIDriver{
		ObjectMeta: w.Global(), Spec: storagev1.CSIDriverSpec{StorageCapacity: ptr.To(true), AttachRequired: ptr.To(false)},
	})
	// A figure that the stock provisioner left would lure the scheduler.
	testworld.Add(w, &storagev1.CSIStorageCapacity{
		ObjectMeta: metav1.ObjectMeta{Namespace: w.ID, Name: "csisc-stock", Labels: map[string]string{
			"csi.storage.k8s.io/drivername": w.ID, "csi.storage.k8s.io/managed-by": "external-provisioner",
		}},
		StorageClassName: w.ID, NodeTopology: &metav1.LabelSelector{},
	})
	w.Driver.SetCapacity("a", testworld.GiB/2)
	w.Driver.SetCapacity("b", 3*testworld.GiB)
	w.AddNode("a")
	w.Drive(sidecar.Options{Capacity: true, CapacityPollInterval: time.Hour, StrictTopology: true})
	class := w.AddClass(testworld.Late)
	published(w, map[string]string{"a": "512Mi"})
	b := w.AddNode("b")
	published(w, map[string]string{"a": "512Mi", "b": "3Gi"})

	w.StartScheduler(t)
	var claims []*claim
	for i := range 3 {
		claims = append(claims, w.AddClaim(fmt.Sprint("data-", i)))
		pod := w.AddPod(claims[i], nil)
		w.Until(pod, "the pod to be scheduled", func() bool { return pod.Spec.NodeName != "" })
		if pod.Spec.NodeName != b.Name {
			t.Fatalf("a pod went to %s", pod.Spec.NodeName)
		}
		w.Delete(pod)
	}
	if calls := w.Driver.Calls("CreateVolume"); calls != 3 {
		t.Errorf("%d calls of CreateVolume for 3 claims: the full node was tried", calls)
	}
	published(w, map[string]string{"a": "512Mi", "b": "0"})

	last := w.AddClaim("last")
	pod := w.AddPod(last, nil)
	w.Until(pod, "the pod to be unschedulable", func() bool {
		return len(pod.Status.Conditions) > 0 && pod.Status.Conditions[0].Reason == corev1.PodReasonUnschedulable
	})
	w.Delete(claims[0])
	w.Bound(last)

	w.Delete(class)
	published(w, map[string]string{})
	if calls := w.Driver.Calls("ControllerPublishVolume"); calls > 0 {
		t.Errorf("%d attachments for a driver that needs none", calls)
	}
}
