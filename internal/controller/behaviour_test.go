package controller_test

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
	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// TestOneController covers what the differential test cannot compare. Its resync
// never comes, so everything here must follow from a change alone.
func TestOneController(t *testing.T) {
	plugins, err := migration.Without("kubernetes.io/gce-pd")
	must.Do(t, err)
	run(t, testcluster.Shared(t).Config, controller.Options{SyncPeriod: never, Migration: plugins})
	for name, test := range map[string]func(*testing.T, scope){
		"each late volume goes to a waiting claim":       lateVolumes,
		"a cleared claimRef goes back to its claim":      clearedClaimRef,
		"a late class starts provisioning":               lateClass,
		"a claim waits for its consumer":                 firstConsumer,
		"a hostPath volume is deleted with its files":    deleteHostPath,
		"a volume is recycled once no pod uses it":       recycle,
		"a change of policy stops the recycler":          stopRecycling,
		"a claimRef that no claim can match is released": impossibleClaimRef,
		"a pod does not adopt someone else's claim":      foreignEphemeralClaim,
		"a plugin's migration can be rolled back":        rollBackMigration,
		"a migrated volume is handed to its resizer":     expandMigrated,
		"an attributes class outlasts its last user":     attributesClass,
		"a claim outlasts the scheduled pod that it has": claimInUse,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, newScope(t))
		})
	}
}

const never = 1 << 62

func lateVolumes(_ *testing.T, s scope) {
	claims := []*pvc{s.claim("a"), s.claim("b"), s.claim("c")}
	for _, claim := range claims {
		s.create(claim)
		s.awaitEvent(claim, "ProvisioningFailed")
	}
	s.create(s.volume("a"), s.volume("b"), s.volume("c"))
	for _, claim := range claims {
		s.awaitPhase(claim, "Bound")
	}
}

func clearedClaimRef(t *testing.T, s scope) {
	owner, volume := s.bindPair("owner")
	waiting := newClaim(s.name, "waiting", volume.Spec.StorageClassName)
	s.create(waiting)
	s.awaitEvent(waiting, "ProvisioningFailed")
	s.patch(volume, `{"spec":{"claimRef":null}}`)
	s.awaitThat(volume, func() bool { return volume.Spec.ClaimRef != nil })
	if volume.Spec.ClaimRef.UID != owner.UID {
		t.Errorf("the volume went to claim %s", volume.Spec.ClaimRef.Name)
	}
}

func lateClass(t *testing.T, s scope) {
	claim := s.claim("data")
	s.create(claim)
	s.awaitEvent(claim, "ProvisioningFailed")
	s.create(&storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: s.name}, Provisioner: "kubernetes.io/aws-ebs"})
	s.awaitEvent(claim, "ExternalProvisioning")
	must.Do(t, s.refresh(claim))
	if got := claim.Annotations[storagehelpers.AnnStorageProvisioner]; got != "ebs.csi.aws.com" {
		t.Errorf("the provisioner is %q", got)
	}
}

func firstConsumer(_ *testing.T, s scope) {
	claim := s.claim("data")
	s.create(claim, &storagev1.StorageClass{
		ObjectMeta: metav1.ObjectMeta{Name: s.name}, Provisioner: "disks.example.com", VolumeBindingMode: new(storagev1.VolumeBindingWaitForFirstConsumer)})
	s.awaitEvent(claim, "WaitForFirstConsumer")
	s.create(newPod(s.name, "app", "", using(claim.Name)))
	s.awaitEvent(claim, "WaitForPodScheduled")
	s.patch(claim, `{"metadata":{"annotations":{"`+storagehelpers.AnnSelectedNode+`":"node"}}}`)
	s.awaitEvent(claim, "ExternalProvisioning")
}

// abandoned returns a hostPath volume whose claim does not exist.
func (s scope) abandoned(path string, policy corev1.PersistentVolumeReclaimPolicy) *pv {
	volume := s.volume("data")
	volume.Annotations = map[string]string{storagehelpers.AnnBoundByController: "yes"}
	volume.Spec.PersistentVolumeSource = corev1.PersistentVolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: path}}
	volume.Spec.PersistentVolumeReclaimPolicy = policy
	volume.Spec.ClaimRef = &corev1.ObjectReference{Namespace: s.name, Name: "gone", UID: "gone"}
	return volume
}

// underTmp returns a directory in the one place where volumes are deleted.
func underTmp(t *testing.T) string {
	dir, err := os.MkdirTemp("/tmp", "stowage-test-")
	must.Do(t, err)
	t.Cleanup(func() { must.Do(t, os.RemoveAll(dir)) })
	return dir
}

func deleteHostPath(t *testing.T, s scope) {
	dir := underTmp(t)
	must.Do(t, os.WriteFile(filepath.Join(dir, "file"), nil, 0o600))
	volume := s.abandoned(dir, corev1.PersistentVolumeReclaimDelete)
	volume.Annotations[storagehelpers.AnnDynamicallyProvisioned] = "kubernetes.io/host-path"
	s.create(volume)
	s.awaitGone(volume)
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the directory is still there: %v", err)
	}
}

func recyclerOf(volume *pv) *corev1.Pod {
	return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceDefault, Name: "recycler-for-" + volume.Name}}
}

func recycle(t *testing.T, s scope) {
	user, volume := newPod(s.name, "app", "node", using("gone")), s.abandoned("/srv/data", corev1.PersistentVolumeReclaimRecycle)
	s.create(user)
	s.create(volume)
	s.awaitEvent(volume, "VolumeFailedRecycle")
	recycler := recyclerOf(volume)
	if s.refresh(recycler) == nil {
		t.Fatal("the volume is scrubbed under a pod")
	}
	s.delete(user)
	s.await(recycler)
	if got := recycler.Spec.Volumes[0].HostPath.Path; got != "/srv/data" {
		t.Errorf("the pod scrubs %s", got)
	}
	s.awaitPhase(volume, "Released")
	recycler.Status.Phase = corev1.PodSucceeded
	must.Do(t, s.Client.Status().Update(t.Context(), recycler))
	s.awaitPhase(volume, "Available")
	s.awaitEvent(volume, "VolumeRecycled")
	s.awaitGone(recycler)
}

func stopRecycling(_ *testing.T, s scope) {
	volume := s.abandoned("/srv/data", corev1.PersistentVolumeReclaimRecycle)
	s.create(volume)
	s.await(recyclerOf(volume))
	s.patch(volume, `{"spec":{"persistentVolumeReclaimPolicy":"Retain"}}`)
	s.awaitGone(recyclerOf(volume))
	s.awaitPhase(volume, "Released")
}

func impossibleClaimRef(_ *testing.T, s scope) {
	for i, ref := range []corev1.ObjectReference{{Name: "data"}, {Namespace: s.name}, {Namespace: s.name, Name: "a/b"}, {Namespace: "..", Name: "data"}} {
		volume := s.volume(fmt.Sprint(i))
		ref.UID, volume.Spec.ClaimRef = "gone", &ref
		s.create(volume)
		s.awaitPhase(volume, "Released")
	}
}

func foreignEphemeralClaim(t *testing.T, s scope) {
	claim := s.claim("app-data")
	pod := newPod(s.name, "app", "", corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{
		VolumeClaimTemplate: &corev1.PersistentVolumeClaimTemplate{Spec: claim.Spec}}})
	s.create(claim)
	s.create(pod)
	s.awaitEvent(pod, "FailedBinding")
	must.Do(t, s.refresh(claim))
	if len(claim.OwnerReferences) > 0 {
		t.Errorf("the claim was adopted by %v", claim.OwnerReferences)
	}
	s.delete(claim)
	s.awaitThat(claim, func() bool { return metav1.IsControlledBy(claim, pod) })
}

func rollBackMigration(t *testing.T, s scope) {
	volume := s.volume("data")
	volume.Annotations = map[string]string{storagehelpers.AnnDynamicallyProvisioned: "kubernetes.io/gce-pd", storagehelpers.AnnMigratedTo: "pd.csi.storage.gke.io"}
	s.create(volume)
	s.awaitPhase(volume, "Available")
	if metav1.HasAnnotation(volume.ObjectMeta, storagehelpers.AnnMigratedTo) {
		t.Error("the volume is still marked as migrated")
	}
}

func expandMigrated(t *testing.T, s scope) {
	claim, volume := s.claim("data"), s.volume("data")
	volume.Spec.PersistentVolumeSource = corev1.PersistentVolumeSource{AWSElasticBlockStore: &corev1.AWSElasticBlockStoreVolumeSource{VolumeID: "vol-1"}}
	s.create(&storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: s.name}, Provisioner: "kubernetes.io/aws-ebs", AllowVolumeExpansion: new(true)}, volume, claim)
	s.awaitPhase(claim, "Bound")
	// The API server refuses until its own cache has the class.
	testenv.Eventually(t, "the larger request", func() error {
		claim.Spec.Resources.Requests = storage("2Gi")
		return s.Client.Update(t.Context(), claim)
	})
	s.awaitEvent(claim, "ExternalExpanding")
	must.Do(t, s.refresh(claim))
	if got := claim.Annotations["volume.kubernetes.io/storage-resizer"]; got != "ebs.csi.aws.com" {
		t.Errorf("the resizer is %q", got)
	}
}

func attributesClass(t *testing.T, s scope) {
	class := &storagev1.VolumeAttributesClass{ObjectMeta: metav1.ObjectMeta{Name: s.name}, DriverName: "disks.example.com", Parameters: map[string]string{"iops": "1"}}
	unused, claim := class.DeepCopy(), s.claim("data")
	unused.Name, claim.Spec.VolumeAttributesClassName = s.name+"-unused", &class.Name
	s.create(class, unused, claim)
	s.delete(class)
	s.delete(unused)
	s.awaitGone(unused)
	must.Do(t, s.refresh(class))
	s.delete(claim)
	s.awaitGone(class)
}

func claimInUse(t *testing.T, s scope) {
	claim, volume := s.bindPair("data")
	pod, unused := newPod(s.name, "app", "node", using(claim.Name)), s.claim("unused")
	s.create(pod, unused, newPod(s.name, "unscheduled", "", using(unused.Name)))
	s.delete(volume)
	s.delete(claim)
	s.delete(unused)
	s.awaitGone(unused)
	must.Do(t, errors.Join(s.refresh(claim), s.refresh(volume)))
	s.delete(pod)
	s.awaitGone(claim)
	s.awaitGone(volume)
}
