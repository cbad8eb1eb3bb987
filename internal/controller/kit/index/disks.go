package index

import (
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/stowage/stowage/internal/rules/attachment"
	"github.com/stowage/stowage/internal/rules/migration"
)

// VolumesByDisk finds volumes by the String of their attachment.Disk. It takes every plugin that
// has a translation as migrated.
var VolumesByDisk = New("disk", &corev1.PersistentVolume{}, func(volume *corev1.PersistentVolume) []string {
	if disk, ok := attachment.DiskOf(volume, migration.Plugins{}); ok {
		return []string{disk.String()}
	}
	return nil
})

// AttachmentsByVolume finds attachments by the name of their volume.
var AttachmentsByVolume = New("volume", &storagev1.VolumeAttachment{}, func(a *storagev1.VolumeAttachment) []string {
	if name := a.Spec.Source.PersistentVolumeName; name != nil {
		return []string{*name}
	}
	return nil
})

// AttachmentsByNode finds attachments by the name of their node.
var AttachmentsByNode = New("node", &storagev1.VolumeAttachment{}, func(a *storagev1.VolumeAttachment) []string {
	return []string{a.Spec.NodeName}
})
