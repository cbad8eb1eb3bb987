package explain

import (
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/stowage/stowage/internal/rules/provisioning"
	"github.com/stowage/stowage/internal/rules/snapshot"
)

// hasSource reports whether a claim is to start with data. Only a provisioner
// fills it: the binder gives it any volume that fits, whatever that holds.
func hasSource(claim *corev1.PersistentVolumeClaim) bool {
	return claim.Spec.DataSource != nil || claim.Spec.DataSourceRef != nil
}

// sourceOf leaves out the namespace, which a template does not have.
func sourceOf(claim *corev1.PersistentVolumeClaim) provisioning.Source {
	source, _ := provisioning.SourceOf(claim) // One in another namespace counts as unknown.
	source.Namespace = ""
	return source
}

// sourceDriver returns the driver that has a claim's source, or "" if that is not known.
func (w *world) sourceDriver(claim *corev1.PersistentVolumeClaim) string {
	source := sourceOf(claim)
	name := key{Namespace: claim.Namespace, Name: source.Name}
	switch {
	case source.Kind == provisioning.FromSnapshot && w.snapshots[name] != nil:
		if content := w.contents[snapshot.ContentName(w.snapshots[name])]; content != nil {
			return content.Spec.Driver
		}
	case source.Kind == provisioning.FromClaim && w.claims[name] != nil:
		if volume := w.volumes[w.claims[name].Spec.VolumeName]; volume != nil {
			return driverOf(volume)
		}
	}
	return ""
}

// mayFill is false for a class, which may be nil, that cannot give a claim the data of its source.
func (w *world) mayFill(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) bool {
	if !hasSource(claim) {
		return true
	}
	if class == nil || provisionerOf(class) == "" {
		return false
	}
	driver := w.sourceDriver(claim)
	return driver == "" || driver == provisionerOf(class)
}

// fillWarning goes with a fix that gives a claim a class.
func (w *world) fillWarning(claim *corev1.PersistentVolumeClaim) string {
	if !hasSource(claim) || w.sourceDriver(claim) != "" {
		return ""
	}
	return "Check that the class's driver has the claim's data source: some provisioners ignore a source, and make an empty volume."
}
