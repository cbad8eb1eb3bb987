package snapshotter_test

import (
	"errors"
	"fmt"
	"maps"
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
	"github.com/stowage/stowage/internal/rules/provisioning"
	rules "github.com/stowage/stowage/internal/rules/snapshot"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

// addSnapshotClass adds the driver's default class.
func addSnapshotClass(w *testworld.World, policy snapshotv1.DeletionPolicy, parameters map[string]string) *snapshotv1.VolumeSnapshotClass {
	w.Helper()
	w.InstallSnapshots()
	class := &snapshotv1.VolumeSnapshotClass{ObjectMeta: w.Global(), Driver: w.Driver.Name, DeletionPolicy: policy, Parameters: parameters}
	class.Annotations = map[string]string{rules.DefaultClassAnnotation: "true"}
	w.Create(class)
	return class
}

func takeSnapshot(w *testworld.World) *snapshot {
	w.Helper()
	s := &snapshot{
		ObjectMeta: w.Local("copy"), Spec: snapshotv1.VolumeSnapshotSpec{
			Source: snapshotv1.VolumeSnapshotSource{PersistentVolumeClaimName: new("data")},
		},
	}
	w.Create(s)
	return s
}

func importSnapshot(w *testworld.World, name string) *snapshot {
	w.Helper()
	s := &snapshot{
		ObjectMeta: w.Local(name), Spec: snapshotv1.VolumeSnapshotSpec{
			Source: snapshotv1.VolumeSnapshotSource{VolumeSnapshotContentName: &w.ID},
		},
	}
	w.Create(s)
	return s
}

func addContent(w *testworld.World, handle, snapshot string) {
	w.Helper()
	w.Create(&content{ObjectMeta: w.Global(), Spec: snapshotv1.VolumeSnapshotContentSpec{
		Driver: w.Driver.Name, DeletionPolicy: snapshotv1.VolumeSnapshotContentDelete,
		Source:            snapshotv1.VolumeSnapshotContentSource{SnapshotHandle: &handle},
		VolumeSnapshotRef: corev1.ObjectReference{Namespace: w.ID, Name: snapshot},
	}})
}

func contentOf(s *snapshot) *content {
	return &content{ObjectMeta: metav1.ObjectMeta{Name: rules.ContentName(s)}}
}

// ready checks that the snapshot can be restored, that it is the driver's only one, and that nothing is left held.
func ready(w *testworld.World, s *snapshot) func() error {
	return func() error {
		s := testworld.Read(w, &snapshot{ObjectMeta: w.Local(s.Name)})
		if !rules.Ready(s) || s.Status.Error != nil {
			return fmt.Errorf("the snapshot's status is %+v", s.Status)
		}
		c, taken := testworld.Read(w, contentOf(s)), w.Driver.Snapshots()
		if len(taken) != 1 || taken[0].ID != rules.Handle(c) || metav1.HasAnnotation(c.ObjectMeta, rules.BeingCreatedAnnotation) {
			return fmt.Errorf("the driver has %v for content %+v", taken, c)
		}
		if slices.Contains(w.Data().Finalizers, rules.ClaimFinalizer) {
			return errors.New("the claim is still held")
		}
		return nil
	}
}

// gone checks that nothing remains of a snapshot, in the API or in the driver.
func gone(w *testworld.World, s *snapshot) func() error {
	return func() error {
		if err := errors.Join(w.Absent(s.DeepCopy()), w.Absent(contentOf(s))); err != nil {
			return err
		}
		if left := w.Driver.Snapshots(); len(left) > 0 {
			return fmt.Errorf("the driver still has %v", left)
		}
		return nil
	}
}

func awaitError(w *testworld.World, s *snapshot, text string) {
	w.Helper()
	testenv.Eventually(w, "the error "+text, func() error {
		status := testworld.Read(w, &snapshot{ObjectMeta: w.Local(s.Name)}).Status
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
	w := testworld.WithData(t, faultdriver.Options{})
	w.Start()
	w.Request("2Gi")
	testenv.Eventually(t, "the expansion", w.Grown("2Gi"))
	addSnapshotClass(w, snapshotv1.VolumeSnapshotContentDelete, nil)
	testenv.Eventually(t, "the snapshot", ready(w, takeSnapshot(w)))
}

func TestSnapshotHasTheStockNamesAndKeepsItsSecretPastItsClass(t *testing.T) {
	t.Parallel()
	w := testworld.WithData(t, faultdriver.Options{})
	w.InstallSnapshots()
	w.AddSecret()
	w.StartWith(w.Driver, driven.Options{ExtraCreateMetadata: true})
	s := takeSnapshot(w)
	awaitError(w, s, "no default VolumeSnapshotClass")
	class := addSnapshotClass(w, snapshotv1.VolumeSnapshotContentDelete, map[string]string{
		"speed": "high",
		"csi.storage.k8s.io/snapshotter-secret-name":      "key",
		"csi.storage.k8s.io/snapshotter-secret-namespace": "${volumesnapshot.namespace}",
	})
	testenv.Eventually(t, "the snapshot", ready(w, s))

	c := testworld.Read(w, contentOf(testworld.Read(w, s)))
	got := fmt.Sprint(c.Name, s.Finalizers, c.Finalizers, c.Annotations, *c.Spec.SourceVolumeMode, s.Status.RestoreSize)
	const prefix = "snapshot.storage.kubernetes.io/"
	want := fmt.Sprint("snapcontent-"+string(s.UID),
		[]string{prefix + "volumesnapshot-as-source-protection", prefix + "volumesnapshot-bound-protection"},
		[]string{prefix + "volumesnapshotcontent-bound-protection"},
		map[string]string{prefix + "deletion-secret-name": "key", prefix + "deletion-secret-namespace": w.ID}, "Filesystem", "1Gi")
	if got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	taken := faultdriver.Requests[*csi.CreateSnapshotRequest](w.Driver)
	if len(taken) != 1 || taken[0].GetName() != "snapshot-"+string(s.UID) || taken[0].GetSecrets()["token"] != "sesame" ||
		!maps.Equal(taken[0].GetParameters(), map[string]string{
			"speed":                                  "high",
			"csi.storage.k8s.io/volumesnapshot/name": "copy",
			"csi.storage.k8s.io/volumesnapshot/namespace":   w.ID,
			"csi.storage.k8s.io/volumesnapshotcontent/name": c.Name,
		}) {
		t.Errorf("the driver got %v", taken)
	}

	w.Delete(class)
	w.Delete(s)
	testenv.Eventually(t, "the deletion", gone(w, s))
	if deleted := faultdriver.Requests[*csi.DeleteSnapshotRequest](w.Driver); deleted[0].GetSecrets()["token"] != "sesame" {
		t.Errorf("the driver got %v", deleted)
	}
}

func TestRetainedSnapshotOutlivesItsObjectsAndCanBeImported(t *testing.T) {
	t.Parallel()
	w := testworld.WithData(t, faultdriver.Options{})
	addSnapshotClass(w, snapshotv1.VolumeSnapshotContentRetain, nil)
	w.Start()
	s := takeSnapshot(w)
	testenv.Eventually(t, "the snapshot", ready(w, s))
	w.Delete(s)
	testenv.Eventually(t, "the snapshot to go", func() error { return w.Absent(s) })
	handle := rules.Handle(testworld.Read(w, contentOf(s)))
	w.Delete(contentOf(s))
	testenv.Eventually(t, "the content to go", func() error { return w.Absent(contentOf(s)) })

	imported, thief := importSnapshot(w, "again"), importSnapshot(w, "thief")
	awaitError(w, imported, "does not exist")
	addContent(w, handle, imported.Name)
	testenv.Eventually(t, "the import", ready(w, imported))
	awaitError(w, thief, "belongs to another snapshot")
	w.Delete(thief)
	must.Do(w, ready(w, imported)())

	w.Delete(imported)
	testenv.Eventually(t, "the deletion", gone(w, imported))
}

func TestImportOfAnUnknownHandleSaysSo(t *testing.T) {
	t.Parallel()
	for _, handle := range []string{"misspelt", ""} {
		w := testworld.WithData(t, faultdriver.Options{})
		w.InstallSnapshots()
		w.Driver.AddSnapshot("someone else's", testworld.GiB)
		w.Start()
		addContent(w, handle, "copy")
		s := importSnapshot(w, "copy")
		awaitError(w, s, "has no snapshot")
		w.Delete(s)
		testenv.Eventually(t, "the deletion", func() error { return w.Absent(s) })
		if w.Driver.Calls("DeleteSnapshot") > 0 {
			t.Errorf("the driver was told to delete %q", handle)
		}
	}
}

func TestClaimOutlastsASnapshotThatIsNotReady(t *testing.T) {
	t.Parallel()
	w := testworld.WithData(t, faultdriver.Options{})
	addSnapshotClass(w, snapshotv1.VolumeSnapshotContentDelete, nil)
	w.Driver.SetSnapshotsReady(false)
	w.Start()
	s := takeSnapshot(w)
	w.Told(s, "SnapshotCreated", "")
	source := w.Data()
	testworld.Edit(w, source, func(c *claim) { controllerutil.RemoveFinalizer(c, "kubernetes.io/pvc-protection") })
	w.Delete(source)
	asked := w.Driver.Calls("CreateSnapshot")
	w.Await("more polls", func() bool { return w.Driver.Calls("CreateSnapshot") > asked+1 })
	if rules.Ready(testworld.Read(w, s)) || w.Data().DeletionTimestamp == nil {
		t.Fatalf("snapshot %+v, claim %+v", s.Status, w.Data())
	}
	w.Driver.SetSnapshotsReady(true)
	testenv.Eventually(t, "the claim to go", func() error { return w.Absent(source) })
	if !rules.Ready(testworld.Read(w, s)) {
		t.Error("the claim went before the snapshot was ready")
	}
}

func TestSnapshotStaysWhileItIsRestored(t *testing.T) {
	t.Parallel()
	w := testworld.WithData(t, faultdriver.Options{})
	addSnapshotClass(w, snapshotv1.VolumeSnapshotContentDelete, nil)
	w.Start()
	s := takeSnapshot(w)
	testenv.Eventually(t, "the snapshot", ready(w, s))

	restored := &claim{ObjectMeta: w.Local("restored"), Spec: w.Data().Spec}
	restored.Spec.VolumeName = ""
	restored.Spec.DataSource = &corev1.TypedLocalObjectReference{APIGroup: new(snapshotv1.GroupName), Kind: "VolumeSnapshot", Name: s.Name}
	w.Create(restored)
	testworld.Edit(w, s, func(s *snapshot) { controllerutil.AddFinalizer(s, provisioning.RestoreFinalizer) })
	w.Delete(contentOf(s))
	w.Delete(s)
	w.Told(s, "SnapshotDeletePending", "claim restored")
	restored.Status.Phase = corev1.ClaimBound
	must.Do(w, w.Client.Status().Update(t.Context(), restored))
	w.Told(s, "SnapshotDeletePending", "provisioner")
	must.Do(w, ready(w, s)())

	testworld.Edit(w, s, func(s *snapshot) { controllerutil.RemoveFinalizer(s, provisioning.RestoreFinalizer) })
	testenv.Eventually(t, "the deletion", gone(w, s))
}

func TestSnapshotThatWasRefusedCanBeDeleted(t *testing.T) {
	t.Parallel()
	w := testworld.WithData(t, faultdriver.Options{})
	addSnapshotClass(w, snapshotv1.VolumeSnapshotContentDelete, nil)
	w.Driver.Inject("CreateSnapshot", faultdriver.Fault{Code: codes.ResourceExhausted, Message: "no room"})
	w.Start()
	s := takeSnapshot(w)
	awaitError(w, s, "no room")
	w.Delete(s)
	testenv.Eventually(t, "the deletion", gone(w, s))
	w.Await("the claim's release", func() bool { return !slices.Contains(w.Data().Finalizers, rules.ClaimFinalizer) })
}
