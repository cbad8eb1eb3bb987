package world

import (
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/rules/provisioning"
	"github.com/stowage/stowage/internal/rules/snapshot"
)

// HasSource reports whether a claim is to start with data. Only a provisioner
// fills it: the binder gives it any volume that fits, whatever that holds.
func HasSource(claim *corev1.PersistentVolumeClaim) bool {
	return claim.Spec.DataSource != nil || claim.Spec.DataSourceRef != nil
}

// sourceOf leaves out the namespace, which a template does not have.
func sourceOf(claim *corev1.PersistentVolumeClaim) provisioning.Source {
	source, _ := provisioning.SourceOf(claim) // One in another namespace counts as unknown.
	source.Namespace = ""
	return source
}

// sourceDriver returns the driver that has a claim's source, or "" if that is not known.
func (w *World) sourceDriver(claim *corev1.PersistentVolumeClaim) string {
	source := sourceOf(claim)
	name := input.Key{Namespace: claim.Namespace, Name: source.Name}
	switch {
	case source.Kind == provisioning.FromSnapshot && w.Snapshots[name] != nil:
		if content := w.Contents[snapshot.ContentName(w.Snapshots[name])]; content != nil {
			return content.Spec.Driver
		}
	case source.Kind == provisioning.FromClaim && w.Claims[name] != nil:
		if volume := w.Volumes[w.Claims[name].Spec.VolumeName]; volume != nil {
			return DriverOf(volume)
		}
	}
	return ""
}

// MayFill is false for a class, which may be nil, that cannot give a claim the data of its source.
func (w *World) MayFill(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) bool {
	if !HasSource(claim) {
		return true
	}
	if class == nil || ProvisionerOf(class) == "" {
		return false
	}
	driver := w.sourceDriver(claim)
	return driver == "" || driver == ProvisionerOf(class)
}

// FillWarning goes with a fix that gives a claim a class.
func (w *World) FillWarning(claim *corev1.PersistentVolumeClaim) string {
	if !HasSource(claim) || w.sourceDriver(claim) != "" {
		return ""
	}
	return "Check that the class's driver has the claim's data source: some provisioners ignore a source, and make an empty volume."
}
