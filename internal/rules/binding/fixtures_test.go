package binding_test

import (
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/rules/binding"
)

type (
	pv    = corev1.PersistentVolume
	pvc   = corev1.PersistentVolumeClaim
	modes = []corev1.PersistentVolumeAccessMode
)

const (
	rwo = corev1.ReadWriteOnce
	rox = corev1.ReadOnlyMany
	rwx = corev1.ReadWriteMany
)

func storage(size string) corev1.ResourceList {
	return corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(size)}
}

func edited[T any](object T, edits []func(T)) T {
	for _, edit := range edits {
		edit(object)
	}
	return object
}

func volume(name, size string, edits ...func(*pv)) *pv {
	return edited(&pv{
		ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID("uid-" + name), Annotations: map[string]string{}},
		Spec: corev1.PersistentVolumeSpec{
			Capacity: storage(size), AccessModes: modes{rwo}, PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimRetain,
		},
		Status: corev1.PersistentVolumeStatus{Phase: corev1.VolumeAvailable},
	}, edits)
}

func claim(name, size string, edits ...func(*pvc)) *pvc {
	return edited(&pvc{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name, UID: types.UID("uid-" + name), Annotations: map[string]string{}},
		Spec: corev1.PersistentVolumeClaimSpec{
			Resources: corev1.VolumeResourceRequirements{Requests: storage(size)}, AccessModes: modes{rwo},
		},
		Status: corev1.PersistentVolumeClaimStatus{Phase: corev1.ClaimPending},
	}, edits)
}

func class(name, provisioner string, mode storagev1.VolumeBindingMode) *storagev1.StorageClass {
	return &storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: name}, Provisioner: provisioner, VolumeBindingMode: &mode}
}

func pointsAt(name string, uid types.UID) func(*pv) {
	return func(v *pv) { v.Spec.ClaimRef = &corev1.ObjectReference{Namespace: "ns", Name: name, UID: uid} }
}

func offering(offered ...corev1.PersistentVolumeAccessMode) func(*pv) {
	return func(v *pv) { v.Spec.AccessModes = offered }
}

func names(volume string) func(*pvc) { return func(c *pvc) { c.Spec.VolumeName = volume } }

func ofClass(name string) func(*pvc) { return func(c *pvc) { c.Spec.StorageClassName = &name } }

func boundTo(volume string) func(*pvc) {
	return func(c *pvc) {
		c.Spec.VolumeName, c.Annotations[storagehelpers.AnnBindCompleted] = volume, "yes"
		c.Status = corev1.PersistentVolumeClaimStatus{Phase: corev1.ClaimBound, AccessModes: modes{rwo}, Capacity: storage("1Gi")}
	}
}

func stateOf(objects ...metav1.Object) *binding.State {
	s := binding.NewState(binding.Options{})
	for _, object := range objects {
		put(s, object)
	}
	return s
}

func put(s *binding.State, object metav1.Object) []binding.Key {
	switch object := object.(type) {
	case *pv:
		return s.PutVolume(object)
	case *pvc:
		return s.PutClaim(object)
	}
	return s.PutClass(object.(*storagev1.StorageClass))
}
