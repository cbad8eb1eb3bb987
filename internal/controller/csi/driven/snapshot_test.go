package driven_test

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/stowage/stowage/internal/controller/csi/driven"
	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/rules/provisioning"
	rules "github.com/stowage/stowage/internal/rules/snapshot"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// addSnapshotClass adds the driver's default class.
func (w *world) addSnapshotClass(policy snapshotv1.DeletionPolicy, parameters map[string]string) *snapshotv1.VolumeSnapshotClass {
	w.Helper()
	w.installSnapshots()
	class := &snapshotv1.VolumeSnapshotClass{ObjectMeta: w.global(), Driver: w.driver.Name, DeletionPolicy: policy, Parameters: parameters}
	class.Annotations = map[string]string{rules.DefaultClassAnnotation: "true"}
	w.create(class)
	return class
}

func (w *world) takeSnapshot() *snapshot {
	w.Helper()
	s := &snapshot{ObjectMeta: w.local("copy"), Spec: snapshotv1.VolumeSnapshotSpec{Source: snapshotv1.VolumeSnapshotSource{PersistentVolumeClaimName: new("data")}}}
	w.create(s)
	return s
}

func (w *world) importSnapshot(name string) *snapshot {
	w.Helper()
	s := &snapshot{ObjectMeta: w.local(name), Spec: snapshotv1.VolumeSnapshotSpec{Source: snapshotv1.VolumeSnapshotSource{VolumeSnapshotContentName: &w.name}}}
	w.create(s)
	return s
}

func (w *world) addContent(handle, snapshot string) {
	w.Helper()
	w.create(&content{ObjectMeta: w.global(), Spec: snapshotv1.VolumeSnapshotContentSpec{
		Driver: w.driver.Name, DeletionPolicy: snapshotv1.VolumeSnapshotContentDelete,
		Source:            snapshotv1.VolumeSnapshotContentSource{SnapshotHandle: &handle},
		VolumeSnapshotRef: corev1.ObjectReference{Namespace: w.name, Name: snapshot},
	}})
}

func contentOf(s *snapshot) *content {
	return &content{ObjectMeta: metav1.ObjectMeta{Name: rules.ContentName(s)}}
}

// ready checks that the snapshot can be restored, that it is the driver's only one, and that nothing is left held.
func (w *world) ready(s *snapshot) func() error {
	return func() error {
		s := read(w, &snapshot{ObjectMeta: w.local(s.Name)})
		if !rules.Ready(s) || s.Status.Error != nil {
			return fmt.Errorf("the snapshot's status is %+v", s.Status)
		}
		c, taken := read(w, contentOf(s)), w.driver.Snapshots()
		if len(taken) != 1 || taken[0].ID != rules.Handle(c) || metav1.HasAnnotation(c.ObjectMeta, rules.BeingCreatedAnnotation) {
			return fmt.Errorf("the driver has %v for content %+v", taken, c)
		}
		if slices.Contains(w.claim().Finalizers, rules.ClaimFinalizer) {
			return errors.New("the claim is still held")
		}
		return nil
	}
}

// gone checks that nothing remains of a snapshot, in the API or in the driver.
func (w *world) gone(s *snapshot) func() error {
	return func() error {
		if err := errors.Join(w.absent(s.DeepCopy()), w.absent(contentOf(s))); err != nil {
			return err
		}
		if left := w.driver.Snapshots(); len(left) > 0 {
			return fmt.Errorf("the driver still has %v", left)
		}
		return nil
	}
}

func (w *world) awaitError(s *snapshot, text string) {
	w.Helper()
	testenv.Eventually(w, "the error "+text, func() error {
		status := read(w, &snapshot{ObjectMeta: w.local(s.Name)}).Status
		if status == nil || status.Error == nil {
			return errors.New("there is no error")
		}
		if !strings.Contains(*status.Error.Message, text) || *status.ReadyToUse {
			return fmt.Errorf("the error is %q", *status.Error.Message)
		}
		return nil
	})
}

// This test is not parallel, so it runs before any other has installed the definitions.
func TestExpansionNeedsNoSnapshotAPIAndSnapshotsStartWhenItAppears(t *testing.T) {
	w := newWorld(t, faultdriver.Options{})
	w.start()
	w.request("2Gi")
	testenv.Eventually(t, "the expansion", w.grown("2Gi"))
	w.addSnapshotClass(snapshotv1.VolumeSnapshotContentDelete, nil)
	testenv.Eventually(t, "the snapshot", w.ready(w.takeSnapshot()))
}

func TestSnapshotHasTheStockNamesAndKeepsItsSecretPastItsClass(t *testing.T) {
	t.Parallel()
	w := newWorld(t, faultdriver.Options{})
	w.installSnapshots()
	w.secret()
	w.options.ExtraCreateMetadata = true
	w.start()
	s := w.takeSnapshot()
	w.awaitError(s, "no default VolumeSnapshotClass")
	class := w.addSnapshotClass(snapshotv1.VolumeSnapshotContentDelete, map[string]string{
		"speed": "high",
		"csi.storage.k8s.io/snapshotter-secret-name":      "key",
		"csi.storage.k8s.io/snapshotter-secret-namespace": "${volumesnapshot.namespace}",
	})
	testenv.Eventually(t, "the snapshot", w.ready(s))

	c := read(w, contentOf(read(w, s)))
	got := fmt.Sprint(c.Name, s.Finalizers, c.Finalizers, c.Annotations, *c.Spec.SourceVolumeMode, s.Status.RestoreSize)
	const prefix = "snapshot.storage.kubernetes.io/"
	want := fmt.Sprint("snapcontent-"+string(s.UID),
		[]string{prefix + "volumesnapshot-as-source-protection", prefix + "volumesnapshot-bound-protection"},
		[]string{prefix + "volumesnapshotcontent-bound-protection"},
		map[string]string{prefix + "deletion-secret-name": "key", prefix + "deletion-secret-namespace": w.name}, "Filesystem", "1Gi")
	if got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	taken := faultdriver.Requests[*csi.CreateSnapshotRequest](w.driver)
	if len(taken) != 1 || taken[0].GetName() != "snapshot-"+string(s.UID) || taken[0].GetSecrets()["token"] != "sesame" ||
		!maps.Equal(taken[0].GetParameters(), map[string]string{
			"speed":                                  "high",
			"csi.storage.k8s.io/volumesnapshot/name": "copy",
			"csi.storage.k8s.io/volumesnapshot/namespace":   w.name,
			"csi.storage.k8s.io/volumesnapshotcontent/name": c.Name,
		}) {
		t.Errorf("the driver got %v", taken)
	}

	w.delete(class)
	w.delete(s)
	testenv.Eventually(t, "the deletion", w.gone(s))
	if deleted := faultdriver.Requests[*csi.DeleteSnapshotRequest](w.driver); deleted[0].GetSecrets()["token"] != "sesame" {
		t.Errorf("the driver got %v", deleted)
	}
}

func TestRetainedSnapshotOutlivesItsObjectsAndCanBeImported(t *testing.T) {
	t.Parallel()
	w := newWorld(t, faultdriver.Options{})
	w.addSnapshotClass(snapshotv1.VolumeSnapshotContentRetain, nil)
	w.start()
	s := w.takeSnapshot()
	testenv.Eventually(t, "the snapshot", w.ready(s))
	w.delete(s)
	testenv.Eventually(t, "the snapshot to go", func() error { return w.absent(s) })
	handle := rules.Handle(read(w, contentOf(s)))
	w.delete(contentOf(s))
	testenv.Eventually(t, "the content to go", func() error { return w.absent(contentOf(s)) })

	imported, thief := w.importSnapshot("again"), w.importSnapshot("thief")
	w.awaitError(imported, "does not exist")
	w.addContent(handle, imported.Name)
	testenv.Eventually(t, "the import", w.ready(imported))
	w.awaitError(thief, "belongs to another snapshot")
	w.delete(thief)
	must.Do(w, w.ready(imported)())

	w.delete(imported)
	testenv.Eventually(t, "the deletion", w.gone(imported))
}

func TestImportOfAnUnknownHandleSaysSo(t *testing.T) {
	t.Parallel()
	for _, handle := range []string{"misspelt", ""} {
		w := newWorld(t, faultdriver.Options{})
		w.installSnapshots()
		w.driver.AddSnapshot("someone else's", gib)
		w.start()
		w.addContent(handle, "copy")
		s := w.importSnapshot("copy")
		w.awaitError(s, "has no snapshot")
		w.delete(s)
		testenv.Eventually(t, "the deletion", func() error { return w.absent(s) })
		if w.driver.Calls("DeleteSnapshot") > 0 {
			t.Errorf("the driver was told to delete %q", handle)
		}
	}
}

func TestClaimOutlastsASnapshotThatIsNotReady(t *testing.T) {
	t.Parallel()
	w := newWorld(t, faultdriver.Options{})
	w.addSnapshotClass(snapshotv1.VolumeSnapshotContentDelete, nil)
	w.driver.SetSnapshotsReady(false)
	w.start()
	s := w.takeSnapshot()
	w.awaitEvent("SnapshotCreated", "")
	source := w.claim()
	edit(w, source, func(c *claim) { controllerutil.RemoveFinalizer(c, "kubernetes.io/pvc-protection") })
	w.delete(source)
	asked := w.driver.Calls("CreateSnapshot")
	w.await("more polls", func() bool { return w.driver.Calls("CreateSnapshot") > asked+1 })
	if rules.Ready(read(w, s)) || w.claim().DeletionTimestamp == nil {
		t.Fatalf("snapshot %+v, claim %+v", s.Status, w.claim())
	}
	w.driver.SetSnapshotsReady(true)
	testenv.Eventually(t, "the claim to go", func() error { return w.absent(source) })
	if !rules.Ready(read(w, s)) {
		t.Error("the claim went before the snapshot was ready")
	}
}

func TestSnapshotStaysWhileItIsRestored(t *testing.T) {
	t.Parallel()
	w := newWorld(t, faultdriver.Options{})
	w.addSnapshotClass(snapshotv1.VolumeSnapshotContentDelete, nil)
	w.start()
	s := w.takeSnapshot()
	testenv.Eventually(t, "the snapshot", w.ready(s))

	restored := &claim{ObjectMeta: w.local("restored"), Spec: w.claim().Spec}
	restored.Spec.VolumeName = ""
	restored.Spec.DataSource = &corev1.TypedLocalObjectReference{APIGroup: new(snapshotv1.GroupName), Kind: "VolumeSnapshot", Name: s.Name}
	w.create(restored)
	edit(w, s, func(s *snapshot) { controllerutil.AddFinalizer(s, provisioning.RestoreFinalizer) })
	w.delete(contentOf(s))
	w.delete(s)
	w.awaitEvent("SnapshotDeletePending", "claim restored")
	restored.Status.Phase = corev1.ClaimBound
	must.Do(w, w.cluster.Client.Status().Update(t.Context(), restored))
	w.awaitEvent("SnapshotDeletePending", "provisioner")
	must.Do(w, w.ready(s)())

	edit(w, s, func(s *snapshot) { controllerutil.RemoveFinalizer(s, provisioning.RestoreFinalizer) })
	testenv.Eventually(t, "the deletion", w.gone(s))
}

func TestSnapshotThatWasRefusedCanBeDeleted(t *testing.T) {
	t.Parallel()
	w := newWorld(t, faultdriver.Options{})
	w.addSnapshotClass(snapshotv1.VolumeSnapshotContentDelete, nil)
	w.driver.Inject("CreateSnapshot", faultdriver.Fault{Code: codes.ResourceExhausted, Message: "no room"})
	w.start()
	s := w.takeSnapshot()
	w.awaitError(s, "no room")
	w.delete(s)
	testenv.Eventually(t, "the deletion", w.gone(s))
	w.await("the claim's release", func() bool { return !slices.Contains(w.claim().Finalizers, rules.ClaimFinalizer) })
}

func TestEachNodeServesItsOwnVolumesAndSnapshots(t *testing.T) {
	t.Parallel()
	w := newWorld(t, faultdriver.Options{}, func(v *volume) {
		v.Spec.NodeAffinity = &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
			MatchExpressions: []corev1.NodeSelectorRequirement{{Key: "place", Operator: corev1.NodeSelectorOpIn, Values: []string{v.Name + "-here"}}},
		}}}}
	})
	w.addSnapshotClass(snapshotv1.VolumeSnapshotContentRetain, nil)
	other := faultdriver.Start(t, faultdriver.Options{Name: w.driver.Name})
	for node, driver := range map[string]*faultdriver.Driver{w.name + "-here": w.driver, w.name + "-there": other} {
		w.create(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node, Labels: map[string]string{"place": node}}})
		w.startWith(driver, driven.Options{Home: &locality.Node{Name: node, Topology: map[string]string{"place": node}}}, func(*http.Request) bool { return false })
	}
	w.request("2Gi")
	testenv.Eventually(t, "the expansion", w.grown("2Gi"))
	s := w.takeSnapshot()
	testenv.Eventually(t, "the snapshot", w.ready(s))

	// A content that an administrator writes does not say where its data is.
	w.addContent(w.driver.Snapshots()[0].ID, "imported")
	imported := w.importSnapshot("imported")
	testenv.Eventually(t, "the import", w.ready(imported))
	for _, s := range []*snapshot{s, imported} {
		if node := read(w, contentOf(s)).Labels[rules.NodeLabel]; node != w.name+"-here" {
			t.Errorf("the content of %s is labelled %q", s.Name, node)
		}
	}
	w.delete(imported)
	testenv.Eventually(t, "the deletion", w.gone(imported))
	for _, method := range []string{"ControllerExpandVolume", "CreateSnapshot", "DeleteSnapshot"} {
		if other.Calls(method) > 0 {
			t.Errorf("the other node called %s", method)
		}
	}
}
