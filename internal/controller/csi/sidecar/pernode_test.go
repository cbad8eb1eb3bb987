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

	"github.com/stowage/stowage/internal/controller/csi/sidecar"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func TestEachNodeServesItsOwnClaims(t *testing.T) {
	w := newWorld(t, faultdriver.Options{Topology: true, Zone: "a"})
	driverA, driverB := w.driver, faultdriver.Start(t, faultdriver.Options{Name: w.name, Topology: true, Zone: "b"})
	a, b := w.node("a"), w.node("b")
	w.drive(sidecar.Options{NodeName: a.Name})
	w.drive(sidecar.Options{NodeName: b.Name, Addresses: []string{driverB.Address}})
	w.class()

	// The two drivers give their first disks the same ID.
	onA, onB := w.claim("on-a", on(a)), w.claim("on-b", on(b))
	w.bound(onA)
	volume := w.bound(onB)

	clone := w.claim("clone", func(c *claim) {
		c.Spec.DataSource = &corev1.TypedLocalObjectReference{Kind: "PersistentVolumeClaim", Name: onA.Name}
	})
	w.bound(clone)
	driverA.SetCapacity("a", 2*gibibyte)
	anywhere := w.claim("anywhere")
	w.bound(anywhere)
	if clone.Annotations[selectedNode] != a.Name || anywhere.Annotations[selectedNode] != b.Name {
		t.Errorf("the clone is on %s, want its source's node, and the other on %s, want the one with room", clone.Annotations[selectedNode], anywhere.Annotations[selectedNode])
	}

	w.delete(onB)
	w.gone(volume)
	if len(driverA.Disks()) != 2 || len(driverB.Disks()) != 1 || driverA.Calls("DeleteVolume") > 0 {
		t.Errorf("node a has %+v, and node b has %+v", driverA.Disks(), driverB.Disks())
	}
}

func (w *world) published(want map[string]string) {
	w.Helper()
	testenv.Eventually(w, fmt.Sprint("the capacities ", want), func() error {
		var list storagev1.CSIStorageCapacityList
		must.Do(w, w.cluster.Client.List(w.Context(), &list, client.InNamespace(w.name)))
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
	w := newWorld(t, faultdriver.Options{Topology: true})
	create(w, &storagev1.CSIDriver{ObjectMeta: metav1.ObjectMeta{Name: w.name}, Spec: storagev1.CSIDriverSpec{StorageCapacity: ptr.To(true), AttachRequired: ptr.To(false)}})
	// A figure that the stock provisioner left would lure the scheduler.
	create(w, &storagev1.CSIStorageCapacity{
		ObjectMeta: metav1.ObjectMeta{Namespace: w.name, Name: "csisc-stock", Labels: map[string]string{
			"csi.storage.k8s.io/drivername": w.name, "csi.storage.k8s.io/managed-by": "external-provisioner",
		}},
		StorageClassName: w.name, NodeTopology: &metav1.LabelSelector{},
	})
	w.driver.SetCapacity("a", gibibyte/2)
	w.driver.SetCapacity("b", 3*gibibyte)
	w.node("a")
	w.drive(sidecar.Options{Capacity: true, CapacityPollInterval: time.Hour, StrictTopology: true})
	class := w.class(late)
	w.published(map[string]string{"a": "512Mi"})
	b := w.node("b")
	w.published(map[string]string{"a": "512Mi", "b": "3Gi"})

	w.cluster.StartScheduler(t)
	var claims []*claim
	for i := range 3 {
		claims = append(claims, w.claim(fmt.Sprint("data-", i)))
		pod := w.pod(claims[i], nil)
		if w.until(pod, "the pod to be scheduled", func() bool { return pod.Spec.NodeName != "" }); pod.Spec.NodeName != b.Name {
			t.Fatalf("a pod went to %s", pod.Spec.NodeName)
		}
		w.delete(pod)
	}
	if calls := w.driver.Calls("CreateVolume"); calls != 3 {
		t.Errorf("%d calls of CreateVolume for 3 claims: the full node was tried", calls)
	}
	w.published(map[string]string{"a": "512Mi", "b": "0"})

	last := w.claim("last")
	pod := w.pod(last, nil)
	w.until(pod, "the pod to be unschedulable", func() bool {
		return len(pod.Status.Conditions) > 0 && pod.Status.Conditions[0].Reason == corev1.PodReasonUnschedulable
	})
	w.delete(claims[0])
	w.bound(last)

	w.delete(class)
	w.published(map[string]string{})
	if calls := w.driver.Calls("ControllerPublishVolume"); calls > 0 {
		t.Errorf("%d attachments for a driver that needs none", calls)
	}
}
