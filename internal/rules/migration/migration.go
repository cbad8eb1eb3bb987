// Package migration says which in-tree volume plugins are served by a CSI
// driver, and shows their volumes and classes as that driver sees them.
package migration

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	csitranslation "k8s.io/csi-translation-lib"
	"k8s.io/klog/v2"
)

// InTreePrefix starts the name of every plugin that was built into Kubernetes.
const InTreePrefix = "kubernetes.io/"

var translator = csitranslation.New()

// Plugins is the set of migrated plugins. The zero value migrates every plugin
// that has a translation, as Kubernetes does.
type Plugins struct {
	off []string
}

// Without returns the set that leaves the named plugins, such as
// kubernetes.io/aws-ebs, unmigrated.
func Without(plugins ...string) (Plugins, error) {
	for _, plugin := range plugins {
		if !translator.IsMigratableIntreePluginByName(plugin) {
			return Plugins{}, fmt.Errorf("%q is not an in-tree plugin with a CSI translation, such as kubernetes.io/aws-ebs", plugin)
		}
	}
	return Plugins{off: slices.Clone(plugins)}, nil
}

// Driver returns the CSI driver that serves an in-tree plugin, if that plugin
// is migrated.
func (p Plugins) Driver(plugin string) (driver string, migrated bool) {
	if !translator.IsMigratableIntreePluginByName(plugin) || slices.Contains(p.off, plugin) {
		return "", false
	}
	driver, err := translator.GetCSINameFromInTreeName(plugin)
	return driver, err == nil
}

// VolumeDriver returns the CSI driver that serves a volume, natively or through
// migration. It is empty if none does.
func (p Plugins) VolumeDriver(volume *corev1.PersistentVolume) (driver string, migrated bool) {
	if volume.Spec.CSI != nil {
		return volume.Spec.CSI.Driver, false
	}
	if !translator.IsPVMigratable(volume) {
		return "", false
	}
	plugin, err := translator.GetInTreePluginNameFromSpec(volume, nil)
	if err != nil {
		return "", false
	}
	return p.Driver(plugin)
}

// Volume returns the CSI translation of a migrated volume, and any other volume
// as it is. A translation is for calling the driver and is never written back.
func (p Plugins) Volume(volume *corev1.PersistentVolume) (_ *corev1.PersistentVolume, migrated bool, _ error) {
	if _, migrated := p.VolumeDriver(volume); !migrated {
		return volume, false, nil
	}
	translated, err := translate(func() (*corev1.PersistentVolume, error) {
		return translator.TranslateInTreePVToCSI(klog.Logger{}, volume)
	})
	if err != nil {
		return nil, true, fmt.Errorf("translate volume %s to CSI: %w", volume.Name, err)
	}
	return translated, true, nil
}

// Inline returns the CSI translation of a migrated volume that is written
// inside a pod, and nil for any other.
func (p Plugins) Inline(volume *corev1.Volume, podNamespace string) (*corev1.PersistentVolume, error) {
	if !translator.IsInlineMigratable(volume) {
		return nil, nil
	}
	plugin, err := translator.GetInTreePluginNameFromSpec(nil, volume)
	if err != nil {
		return nil, fmt.Errorf("translate volume %s to CSI: %w", volume.Name, err)
	}
	if _, migrated := p.Driver(plugin); !migrated {
		return nil, nil
	}
	translated, err := translate(func() (*corev1.PersistentVolume, error) {
		return translator.TranslateInTreeInlineVolumeToCSI(klog.Logger{}, volume, podNamespace)
	})
	if err != nil {
		return nil, fmt.Errorf("translate volume %s to CSI: %w", volume.Name, err)
	}
	return translated, nil
}

// Class returns the CSI translation of a class whose provisioner is migrated,
// naming the driver as its provisioner, and any other class as it is.
func (p Plugins) Class(class *storagev1.StorageClass) (_ *storagev1.StorageClass, migrated bool, _ error) {
	driver, migrated := p.Driver(class.Provisioner)
	if !migrated {
		return class, false, nil
	}
	translated, err := translate(func() (*storagev1.StorageClass, error) {
		return translator.TranslateInTreeStorageClassToCSI(klog.Logger{}, class.Provisioner, class)
	})
	if err != nil {
		return nil, true, fmt.Errorf("translate class %s to CSI: %w", class.Name, err)
	}
	translated.Provisioner = driver
	return translated, true, nil
}

// InTree turns a volume that was provisioned for a migrated class back into the
// in-tree form in which it is stored.
func InTree(volume *corev1.PersistentVolume) (*corev1.PersistentVolume, error) {
	translated, err := translate(func() (*corev1.PersistentVolume, error) {
		return translator.TranslateCSIPVToInTree(volume)
	})
	if err != nil {
		return nil, fmt.Errorf("translate volume %s from CSI: %w", volume.Name, err)
	}
	return translated, nil
}

// translate makes a panic of the library, whose input any user can write, an error for that one object.
func translate[T any](call func() (*T, error)) (translated *T, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			translated, err = nil, fmt.Errorf("the translation panicked: %v", cause)
		}
	}()
	return call()
}
