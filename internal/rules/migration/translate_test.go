package migration

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func TestATranslationThatPanicsIsAnError(t *testing.T) {
	var none *corev1.PersistentVolume
	got, err := translate(func() (*corev1.PersistentVolumeSpec, error) { return none.DeepCopy().Spec.DeepCopy(), nil })
	if got != nil || err == nil || !strings.Contains(err.Error(), "nil pointer") {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestAnInlineVSphereVolumeWithAPolicyIsTranslated(t *testing.T) {
	source := corev1.VolumeSource{
		VsphereVolume: &corev1.VsphereVirtualDiskVolumeSource{VolumePath: "[ds1] a.vmdk", StoragePolicyName: "gold"},
	}
	got, err := Plugins{}.Inline(&corev1.Volume{Name: "data", VolumeSource: source}, "team")
	if err != nil || got.Spec.CSI.VolumeAttributes["storagepolicyname"] != "gold" {
		t.Errorf("got %v, %v", got, err)
	}
}
