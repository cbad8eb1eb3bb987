package snapshot

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/rules/provisioning"
)

const (
	reserved = provisioning.ReservedPrefix

	takeSecret = "snapshotter"
	listSecret = "snapshotter-list"
)

// Parameters returns what the driver is told when it takes a snapshot: the
// class's own parameters and, with metadata, the names of the API objects.
func Parameters(
	class *snapshotv1.VolumeSnapshotClass, content *snapshotv1.VolumeSnapshotContent, metadata bool,
) (map[string]string, error) {
	parameters := map[string]string{}
	for _, key := range slices.Sorted(maps.Keys(class.Parameters)) {
		switch key {
		case reserved + takeSecret + "-secret-name", reserved + takeSecret + "-secret-namespace",
			reserved + listSecret + "-secret-name", reserved + listSecret + "-secret-namespace":
		default:
			if strings.HasPrefix(key, reserved) {
				return nil, fmt.Errorf("parameter %q is unknown, and its prefix is reserved", key)
			}
			parameters[key] = class.Parameters[key]
		}
	}
	if metadata {
		parameters[reserved+"volumesnapshot/name"] = content.Spec.VolumeSnapshotRef.Name
		parameters[reserved+"volumesnapshot/namespace"] = content.Spec.VolumeSnapshotRef.Namespace
		parameters[reserved+"volumesnapshotcontent/name"] = content.Name
	}
	return parameters, nil
}

// Secret returns the secret for taking and deleting a content's snapshot, or nil.
func Secret(content *snapshotv1.VolumeSnapshotContent) *corev1.SecretReference {
	ref := corev1.SecretReference{
		Name: content.Annotations[secretNameAnnotation], Namespace: content.Annotations[secretNamespaceAnnotation],
	}
	if ref == (corev1.SecretReference{}) {
		return nil
	}
	return &ref
}

// ListSecret returns the secret for asking after an existing snapshot, or nil.
func ListSecret(class *snapshotv1.VolumeSnapshotClass, content *snapshotv1.VolumeSnapshotContent) (*corev1.SecretReference, error) {
	return classSecret(class, listSecret, content)
}

func classSecret(
	class *snapshotv1.VolumeSnapshotClass, purpose string, content *snapshotv1.VolumeSnapshotContent,
) (*corev1.SecretReference, error) {
	return provisioning.SecretRef(class.Parameters, purpose, map[string]string{
		"volumesnapshotcontent.name": content.Name,
		"volumesnapshot.namespace":   content.Spec.VolumeSnapshotRef.Namespace,
		"volumesnapshot.name":        content.Spec.VolumeSnapshotRef.Name,
	})
}
