package controller_test

import (
	"errors"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

// These cover the small controllers beside the binder, where the differential test cannot. The resync
// never comes, so everything here must follow from a change alone.
func TestOneController(t *testing.T) {
	w := testworld.New(t)
	w.RunController(w.Config, controller.Options{SyncPeriod: never})
	for name, test := range map[string]func(*testing.T, *testworld.World){
		"a pod does not adopt someone else's claim":      foreignEphemeralClaim,
		"a migrated volume is handed to its resizer":     expandMigrated,
		"an attributes class outlasts its last user":     attributesClass,
		"a claim outlasts the scheduled pod that it has": claimInUse,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, testworld.New(t))
		})
	}
}

const never = 1 << 62

func foreignEphemeralClaim(t *testing.T, w *testworld.World) {
	claim := w.NewClaim("app-data")
	pod := testworld.Pod(w.ID, "app", "", corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{
		VolumeClaimTemplate: &corev1.PersistentVolumeClaimTemplate{Spec: claim.Spec}}})
	w.Create(claim)
	w.Create(pod)
	w.Told(pod, "FailedBinding", "")
	must.Do(t, w.Reload(claim))
	if len(claim.OwnerReferences) > 0 {
		t.Errorf("the claim was adopted by %v", claim.OwnerReferences)
	}
	w.Delete(claim)
	w.Until(claim, "a change of the claim", func() bool { return metav1.IsControlledBy(claim, pod) })
}

func expandMigrated(t *testing.T, w *testworld.World) {
	claim, volume := w.NewClaim("data"), w.NewVolume("data")
	volume.Spec.PersistentVolumeSource = corev1.PersistentVolumeSource{
		AWSElasticBlockStore: &corev1.AWSElasticBlockStoreVolumeSource{VolumeID: "vol-1"},
	}
	w.Create(&storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: w.ID}, Provisioner: "kubernetes.io/aws-ebs",
		AllowVolumeExpansion: new(true)}, volume, claim)
	w.InPhase(claim, "Bound")
	testworld.Edit(w, claim, func(c *pvc) { c.Spec.Resources.Requests = testworld.Storage("2Gi") })
	w.Told(claim, "ExternalExpanding", "")
	must.Do(t, w.Reload(claim))
	if got := claim.Annotations["volume.kubernetes.io/storage-resizer"]; got != "ebs.csi.aws.com" {
		t.Errorf("the resizer is %q", got)
	}
}

func attributesClass(t *testing.T, w *testworld.World) {
	w.SkipBefore(t, "1.34")
	class := &storagev1.VolumeAttributesClass{
		ObjectMeta: metav1.ObjectMeta{Name: w.ID}, DriverName: "disks.example.com", Parameters: map[string]string{"iops": "1"},
	}
	unused, claim := class.DeepCopy(), w.NewClaim("data")
	unused.Name, claim.Spec.VolumeAttributesClassName = w.ID+"-unused", &class.Name
	w.Create(class, unused, claim)
	w.Delete(class)
	w.Delete(unused)
	w.Gone(unused)
	must.Do(t, w.Reload(class))
	w.Delete(claim)
	w.Gone(class)
}

func claimInUse(t *testing.T, w *testworld.World) {
	claim, volume := w.BindPair("data")
	pod, unused := testworld.Pod(w.ID, "app", "node", testworld.Using(claim.Name)), w.NewClaim("unused")
	w.Create(pod, unused, testworld.Pod(w.ID, "unscheduled", "", testworld.Using(unused.Name)))
	w.Delete(volume)
	w.Delete(claim)
	w.Delete(unused)
	w.Gone(unused)
	must.Do(t, errors.Join(w.Reload(claim), w.Reload(volume)))
	w.Delete(pod)
	w.Gone(claim)
	w.Gone(volume)
}
