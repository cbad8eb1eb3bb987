package binder_test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/rules/migration"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

// These cover what the differential test of package controller cannot compare. The resync
// never comes, so everything here must follow from a change alone.
func TestOneBinder(t *testing.T) {
	plugins, err := migration.Without("kubernetes.io/gce-pd")
	must.Do(t, err)
	w := testworld.New(t)
	w.RunController(w.Config, controller.Options{SyncPeriod: never, Migration: plugins})
	for name, test := range map[string]func(*testing.T, *testworld.World){
		"each late volume goes to a waiting claim":       lateVolumes,
		"a cleared claimRef goes back to its claim":      clearedClaimRef,
		"a late class starts provisioning":               lateClass,
		"a claim waits for its consumer":                 firstConsumer,
		"a hostPath volume is deleted with its files":    deleteHostPath,
		"a volume is recycled once no pod uses it":       recycle,
		"a change of policy stops the recycler":          stopRecycling,
		"a claimRef that no claim can match is released": impossibleClaimRef,
		"a plugin's migration can be rolled back":        rollBackMigration,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, testworld.New(t))
		})
	}
}

const never = 1 << 62

func lateVolumes(_ *testing.T, w *testworld.World) {
	claims := []*pvc{w.NewClaim("a"), w.NewClaim("b"), w.NewClaim("c")}
	for _, claim := range claims {
		w.Create(claim)
		w.Told(claim, "ProvisioningFailed", "")
	}
	w.Create(w.NewVolume("a"), w.NewVolume("b"), w.NewVolume("c"))
	for _, claim := range claims {
		w.InPhase(claim, "Bound")
	}
}

func clearedClaimRef(t *testing.T, w *testworld.World) {
	owner, volume := w.BindPair("owner")
	waiting := testworld.Claim(w.ID, "waiting", volume.Spec.StorageClassName)
	w.Create(waiting)
	w.Told(waiting, "ProvisioningFailed", "")
	w.Patch(volume, `{"spec":{"claimRef":null}}`)
	w.Until(volume, "a change of the volume", func() bool { return volume.Spec.ClaimRef != nil })
	if volume.Spec.ClaimRef.UID != owner.UID {
		t.Errorf("the volume went to claim %s", volume.Spec.ClaimRef.Name)
	}
}

func lateClass(t *testing.T, w *testworld.World) {
	claim := w.NewClaim("data")
	w.Create(claim)
	w.Told(claim, "ProvisioningFailed", "")
	w.Create(&storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: w.ID}, Provisioner: "kubernetes.io/aws-ebs"})
	w.Told(claim, "ExternalProvisioning", "")
	must.Do(t, w.Reload(claim))
	if got := claim.Annotations[storagehelpers.AnnStorageProvisioner]; got != "ebs.csi.aws.com" {
		t.Errorf("the provisioner is %q", got)
	}
}

func firstConsumer(_ *testing.T, w *testworld.World) {
	claim := w.NewClaim("data")
	w.Create(claim, &storagev1.StorageClass{
		ObjectMeta: metav1.ObjectMeta{Name: w.ID}, Provisioner: "disks.example.com",
		VolumeBindingMode: new(storagev1.VolumeBindingWaitForFirstConsumer)})
	w.Told(claim, "WaitForFirstConsumer", "")
	w.Create(testworld.Pod(w.ID, "app", "", testworld.Using(claim.Name)))
	w.Told(claim, "WaitForPodScheduled", "")
	w.Patch(claim, `{"metadata":{"annotations":{"`+storagehelpers.AnnSelectedNode+`":"node"}}}`)
	w.Told(claim, "ExternalProvisioning", "")
}

// abandoned returns a hostPath volume whose claim does not exist.
func abandoned(w *testworld.World, path string, policy corev1.PersistentVolumeReclaimPolicy) *pv {
	volume := w.NewVolume("data")
	volume.Annotations = map[string]string{storagehelpers.AnnBoundByController: "yes"}
	volume.Spec.PersistentVolumeSource = corev1.PersistentVolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: path}}
	volume.Spec.PersistentVolumeReclaimPolicy = policy
	volume.Spec.ClaimRef = &corev1.ObjectReference{Namespace: w.ID, Name: "gone", UID: "gone"}
	return volume
}

func deleteHostPath(t *testing.T, w *testworld.World) {
	dir := w.UnderTmp()
	must.Do(t, os.WriteFile(filepath.Join(dir, "file"), nil, 0o600))
	volume := abandoned(w, dir, corev1.PersistentVolumeReclaimDelete)
	volume.Annotations[storagehelpers.AnnDynamicallyProvisioned] = "kubernetes.io/host-path"
	w.Create(volume)
	w.Gone(volume)
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the directory is still there: %v", err)
	}
}

func recyclerOf(volume *pv) *corev1.Pod {
	return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceDefault, Name: "recycler-for-" + volume.Name}}
}

func recycle(t *testing.T, w *testworld.World) {
	user, volume := testworld.Pod(w.ID, "app", "node", testworld.Using("gone")),
		abandoned(w, "/srv/data", corev1.PersistentVolumeReclaimRecycle)
	w.Create(user)
	w.Create(volume)
	w.Told(volume, "VolumeFailedRecycle", "")
	recycler := recyclerOf(volume)
	if w.Reload(recycler) == nil {
		t.Fatal("the volume is scrubbed under a pod")
	}
	w.Delete(user)
	w.Exists(recycler)
	if got := recycler.Spec.Volumes[0].HostPath.Path; got != "/srv/data" {
		t.Errorf("the pod scrubs %s", got)
	}
	w.InPhase(volume, "Released")
	recycler.Status.Phase = corev1.PodSucceeded
	must.Do(t, w.Client.Status().Update(t.Context(), recycler))
	w.InPhase(volume, "Available")
	w.Told(volume, "VolumeRecycled", "")
	w.Gone(recycler)
}

func stopRecycling(_ *testing.T, w *testworld.World) {
	volume := abandoned(w, "/srv/data", corev1.PersistentVolumeReclaimRecycle)
	w.Create(volume)
	w.Exists(recyclerOf(volume))
	w.Patch(volume, `{"spec":{"persistentVolumeReclaimPolicy":"Retain"}}`)
	w.Gone(recyclerOf(volume))
	w.InPhase(volume, "Released")
}

func impossibleClaimRef(_ *testing.T, w *testworld.World) {
	for i, ref := range []corev1.ObjectReference{
		{Name: "data"}, {Namespace: w.ID}, {Namespace: w.ID, Name: "a/b"}, {Namespace: "..", Name: "data"},
	} {
		volume := w.NewVolume(fmt.Sprint(i))
		ref.UID, volume.Spec.ClaimRef = "gone", &ref
		w.Create(volume)
		w.InPhase(volume, "Released")
	}
}

func rollBackMigration(t *testing.T, w *testworld.World) {
	volume := w.NewVolume("data")
	volume.Annotations = map[string]string{
		storagehelpers.AnnDynamicallyProvisioned: "kubernetes.io/gce-pd", storagehelpers.AnnMigratedTo: "pd.csi.storage.gke.io",
	}
	w.Create(volume)
	w.InPhase(volume, "Available")
	if metav1.HasAnnotation(volume.ObjectMeta, storagehelpers.AnnMigratedTo) {
		t.Error("the volume is still marked as migrated")
	}
}
