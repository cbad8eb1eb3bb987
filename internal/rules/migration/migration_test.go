package migration_test

import (
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/rules/migration"
)

const (
	plugin   = "kubernetes.io/aws-ebs"
	driver   = "ebs.csi.aws.com"
	inTree   = storagehelpers.PVDeletionInTreeProtectionFinalizer
	external = storagehelpers.PVDeletionProtectionFinalizer
)

func rolledBack(t *testing.T) migration.Plugins {
	t.Helper()
	plugins, err := migration.Without(plugin)
	if err != nil {
		t.Fatal(err)
	}
	return plugins
}

func TestOnlyAPluginWithATranslationCanBeTurnedOff(t *testing.T) {
	if _, err := migration.Without("kubernetes.io/nfs"); err == nil {
		t.Error("nfs was accepted")
	}
}

func TestAVolumeIsMarkedForWhoeverDeletesIt(t *testing.T) {
	for name, tc := range map[string]struct {
		plugins     migration.Plugins
		provisioner string
		policy      corev1.PersistentVolumeReclaimPolicy
		before      []string
		migratedTo  string
		after       []string
	}{
		"migrated": {migration.Plugins{}, plugin, "Delete", []string{inTree, external, "other"},
			driver, []string{external, "other"}},
		"rolled back, Delete": {rolledBack(t), plugin, "Delete", []string{external, "other"}, "", []string{"other", inTree}},
		"rolled back, Retain": {rolledBack(t), plugin, "Retain", []string{inTree, external}, "", nil},
		"external": {migration.Plugins{}, "example.com/disk", "Retain",
			[]string{inTree, external}, "", []string{inTree, external}},
	} {
		t.Run(name, func(t *testing.T) {
			volume := &corev1.PersistentVolume{
				ObjectMeta: metav1.ObjectMeta{Finalizers: tc.before, Annotations: map[string]string{
					storagehelpers.AnnDynamicallyProvisioned: tc.provisioner, storagehelpers.AnnMigratedTo: "stale"}},
				Spec: corev1.PersistentVolumeSpec{PersistentVolumeReclaimPolicy: tc.policy},
			}
			original := volume.DeepCopy()
			marked := tc.plugins.MarkVolume(volume)
			if diff := cmp.Diff(tc.after, marked.Finalizers, cmpopts.EquateEmpty()) + cmp.Diff(tc.migratedTo,
				marked.Annotations[storagehelpers.AnnMigratedTo]) + cmp.Diff(original, volume); diff != "" {
				t.Error(diff)
			}
			if tc.plugins.MarkVolume(marked) != marked {
				t.Error("a marked volume is marked again")
			}
		})
	}
}

func TestAClaimIsMarkedAndRolledBack(t *testing.T) {
	claim := &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{storagehelpers.AnnBetaStorageProvisioner: plugin}},
	}
	marked := migration.Plugins{}.MarkClaim(claim)
	if got := marked.Annotations[storagehelpers.AnnMigratedTo]; got != driver {
		t.Errorf("migrated to %q", got)
	}
	if diff := cmp.Diff(claim, rolledBack(t).MarkClaim(marked)); diff != "" {
		t.Error(diff)
	}
}

func TestTranslationFollowsTheSetting(t *testing.T) {
	disk := &corev1.AWSElasticBlockStoreVolumeSource{VolumeID: "vol-1"}
	volume := &corev1.PersistentVolume{
		Spec: corev1.PersistentVolumeSpec{PersistentVolumeSource: corev1.PersistentVolumeSource{AWSElasticBlockStore: disk}},
	}
	for want, plugins := range map[bool]migration.Plugins{true: {}, false: rolledBack(t)} {
		if got, migrated, err := plugins.Volume(volume); err != nil || migrated != want || (got.Spec.CSI != nil) != want {
			t.Errorf("migration %t: volume %v, %v", want, got, err)
		}
		got, err := plugins.Inline(&corev1.Volume{VolumeSource: corev1.VolumeSource{AWSElasticBlockStore: disk}}, "ns")
		if err != nil || (got != nil) != want {
			t.Errorf("migration %t: inline %v, %v", want, got, err)
		}
		if got, _, err := plugins.Class(&storagev1.StorageClass{Provisioner: plugin}); err != nil || (got.Provisioner == driver) != want {
			t.Errorf("migration %t: class %v, %v", want, got, err)
		}
	}
}
