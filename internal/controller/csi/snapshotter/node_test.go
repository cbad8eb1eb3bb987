package snapshotter_test

import (
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/controller/csi/driven"
	"github.com/stowage/stowage/internal/rules/locality"
	rules "github.com/stowage/stowage/internal/rules/snapshot"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

func TestEachNodeServesItsOwnVolumesAndSnapshots(t *testing.T) {
	t.Parallel()
	w := testworld.WithData(t, faultdriver.Options{}, func(v *volume) {
		v.Spec.NodeAffinity = testworld.Affinity("place", v.Name+"-here")
	})
	addSnapshotClass(w, snapshotv1.VolumeSnapshotContentRetain, nil)
	other := faultdriver.Start(t, faultdriver.Options{Name: w.Driver.Name})
	for node, driver := range map[string]*faultdriver.Driver{w.ID + "-here": w.Driver, w.ID + "-there": other} {
		w.Create(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node, Labels: map[string]string{"place": node}}})
		w.StartWith(driver, driven.Options{Home: &locality.Node{Name: node, Topology: map[string]string{"place": node}}})
	}
	w.Request("2Gi")
	testenv.Eventually(t, "the expansion", w.Grown("2Gi"))
	s := takeSnapshot(w)
	testenv.Eventually(t, "the snapshot", ready(w, s))

	// A content that an administrator writes does not say where its data is.
	addContent(w, w.Driver.Snapshots()[0].ID, "imported")
	imported := importSnapshot(w, "imported")
	testenv.Eventually(t, "the import", ready(w, imported))
	for _, s := range []*snapshot{s, imported} {
		if node := testworld.Read(w, contentOf(s)).Labels[rules.NodeLabel]; node != w.ID+"-here" {
			t.Errorf("the content of %s is labelled %q", s.Name, node)
		}
	}
	w.Delete(imported)
	testenv.Eventually(t, "the deletion", gone(w, imported))
	for _, method := range []string{"ControllerExpandVolume", "CreateSnapshot", "DeleteSnapshot"} {
		if other.Calls(method) > 0 {
			t.Errorf("the other node called %s", method)
		}
	}
}

func TestANodeDeletesASnapshotThatACentralControllerLeftWithNoLabelAndNoClass(t *testing.T) {
	t.Parallel()
	w := testworld.WithData(t, faultdriver.Options{})
	class := addSnapshotClass(w, snapshotv1.VolumeSnapshotContentDelete, nil)
	kill := w.Start()
	s := takeSnapshot(w)
	testenv.Eventually(t, "the snapshot", ready(w, s))
	kill()
	if labels := testworld.Read(w, contentOf(s)).Labels; len(labels) > 0 {
		t.Fatalf("the content has the labels %v", labels)
	}
	w.Delete(class)
	w.Delete(s)
	w.StartWith(w.Driver, driven.Options{Home: &locality.Node{Name: "a"}})
	testenv.Eventually(t, "the deletion", gone(w, s))
}

func TestAnImportThatNoNodeHasCanBeDeleted(t *testing.T) {
	t.Parallel()
	w := testworld.WithData(t, faultdriver.Options{})
	w.InstallSnapshots()
	w.StartWith(w.Driver, driven.Options{Home: &locality.Node{Name: "a"}})
	addContent(w, "misspelt", "imported")
	s := importSnapshot(w, "imported")
	w.Until(s, "to be bound", func() bool { return s.Status != nil && s.Status.BoundVolumeSnapshotContentName != nil })
	w.Delete(s)
	testenv.Eventually(t, "the deletion", gone(w, s))
}
