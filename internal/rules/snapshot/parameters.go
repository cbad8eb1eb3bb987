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

	takeSecret      = "snapshotter"
	listSecret      = "snapshotter-list"
	takeGroupSecret = "group-snapshotter"
	getGroupSecret  = "group-snapshotter-get"
)

// Parameters returns what the driver is told when it takes a snapshot: the
// class's own parameters and, with metadata, the names of the API objects.
func Parameters(
	class *snapshotv1.VolumeSnapshotClass, content *snapshotv1.VolumeSnapshotContent, metadata bool,
) (map[string]string, error) {
	return forDriver(class.Parameters, metadata, "volumesnapshot", content.Name, content.Spec.VolumeSnapshotRef)
}

// GroupParameters is Parameters for a group.
func GroupParameters(class *GroupClass, content *GroupContent, metadata bool) (map[string]string, error) {
	return forDriver(class.Parameters, metadata, "volumegroupsnapshot", content.Name, content.Spec.VolumeGroupSnapshotRef)
}

func forDriver(class map[string]string, metadata bool, kind, content string, ref corev1.ObjectReference) (map[string]string, error) {
	parameters := map[string]string{}
	maps.Copy(parameters, class)
	for _, purpose := range []string{takeSecret, listSecret, takeGroupSecret, getGroupSecret} {
		delete(parameters, reserved+purpose+"-secret-name")
		delete(parameters, reserved+purpose+"-secret-namespace")
	}
	for _, key := range slices.Sorted(maps.Keys(parameters)) {
		if strings.HasPrefix(key, reserved) {
			return nil, fmt.Errorf("parameter %q is unknown, and its prefix is reserved", key)
		}
	}
	if metadata {
		parameters[reserved+kind+"/name"] = ref.Name
		parameters[reserved+kind+"/namespace"] = ref.Namespace
		parameters[reserved+kind+"content/name"] = content
	}
	return parameters, nil
}

// Secret returns the secret for taking and deleting a content's snapshot, or nil.
func Secret(content *snapshotv1.VolumeSnapshotContent) *corev1.SecretReference {
	return namedSecret(content.Annotations[secretNamespaceAnnotation], content.Annotations[secretNameAnnotation])
}

// GroupSecret is Secret for a group.
func GroupSecret(content *GroupContent) *corev1.SecretReference {
	return namedSecret(content.Annotations[groupSecretNamespaceAnnotation], content.Annotations[groupSecretNameAnnotation])
}

func namedSecret(namespace, name string) *corev1.SecretReference {
	if namespace == "" && name == "" {
		return nil
	}
	return &corev1.SecretReference{Namespace: namespace, Name: name}
}

// ListSecret returns the secret for asking after an existing snapshot, or nil.
func ListSecret(class *snapshotv1.VolumeSnapshotClass, content *snapshotv1.VolumeSnapshotContent) (*corev1.SecretReference, error) {
	return classSecret(class.Parameters, listSecret, "volumesnapshot", content.Name, content.Spec.VolumeSnapshotRef)
}

// GetGroupSecret is ListSecret for a group.
func GetGroupSecret(class *GroupClass, content *GroupContent) (*corev1.SecretReference, error) {
	return classSecret(class.Parameters, getGroupSecret, "volumegroupsnapshot", content.Name, content.Spec.VolumeGroupSnapshotRef)
}

func classSecret(class map[string]string, purpose, kind, content string, ref corev1.ObjectReference) (*corev1.SecretReference, error) {
	return provisioning.SecretRef(class, purpose, map[string]string{
		kind + "content.name": content, kind + ".namespace": ref.Namespace, kind + ".name": ref.Name,
	})
}
