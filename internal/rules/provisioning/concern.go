package provisioning

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"
)

// ConcernsNode reports whether a node needs a claim that is not bound to one of its volumes. It may yet
// provision a claim that has no volume, ForCompanion weighs copies wherever they are, and any node
// may be the last that can let go of a clone's source.
func ConcernsNode(claim *corev1.PersistentVolumeClaim, node string) bool {
	from, _ := SourceOf(claim)
	return claim.Spec.VolumeName == "" || claim.Annotations[storagehelpers.AnnSelectedNode] == node ||
		from.Copied() || slices.Contains(claim.Finalizers, CloneFinalizer)
}
