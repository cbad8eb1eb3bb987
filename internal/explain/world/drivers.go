package world

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/migration"
)

// DriverOf returns the CSI driver of a volume, also of a migrated one, or "".
func DriverOf(volume *corev1.PersistentVolume) string {
	driver, _ := migration.Plugins{}.VolumeDriver(volume)
	return driver
}

// Attaches is true unless a CSIDriver says otherwise.
func (w *World) Attaches(driver string) bool {
	object := w.Drivers[driver]
	return object == nil || ptr.Deref(object.Spec.AttachRequired, true)
}

// ClassOf returns the class that the binder gives a claim, or nil.
func (w *World) ClassOf(claim *corev1.PersistentVolumeClaim) *storagev1.StorageClass {
	return w.Classes[storagehelpers.GetPersistentVolumeClaimClass(w.Steps[binding.KeyOf(claim)].Claim)]
}

// HasDriver reports whether a node has registered a driver.
func (w *World) HasDriver(node, driver string) bool {
	csiNode := w.CSINodes[node]
	return csiNode != nil && slices.ContainsFunc(csiNode.Spec.Drivers, func(d storagev1.CSINodeDriver) bool { return d.Name == driver })
}

// ProvisionerOf returns who makes the volumes of a class, or "" if nobody can.
func ProvisionerOf(class *storagev1.StorageClass) string {
	if provisioner, served := (migration.Plugins{}).Provisioner(class.Provisioner); served {
		return provisioner
	}
	return ""
}
