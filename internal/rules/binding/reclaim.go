package binding

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/rules/migration"
)

// DeletableRoot is the only directory under which a hostPath volume is deleted.
const DeletableRoot = "/tmp"

const hostPathPlugin = "kubernetes.io/host-path"

// release is the step for a volume whose claim is gone.
func release(volume *corev1.PersistentVolume) Step {
	if !released(volume) {
		step := phased(volume, corev1.VolumeReleased, Released, "the volume's claim no longer uses it")
		step.NeedsProof = true
		return step
	}
	switch policy := volume.Spec.PersistentVolumeReclaimPolicy; {
	case policy == corev1.PersistentVolumeReclaimRetain:
		return Step{Cause: Retained, Message: "the volume's claim is gone, and its reclaim policy keeps the data", Volume: volume}
	case volume.Annotations[storagehelpers.AnnMigratedTo] != "":
		return leftToDeleter(volume)
	case policy == corev1.PersistentVolumeReclaimDelete:
		return deletion(volume)
	case policy != corev1.PersistentVolumeReclaimRecycle:
		return Failed(volume, UnknownPolicy, fmt.Sprintf("reclaim policy %q is unknown", policy))
	case volume.Spec.HostPath == nil && volume.Spec.NFS == nil:
		return Failed(volume, CannotRecycle, "only hostPath and NFS volumes can be recycled")
	}
	return Step{
		Action: Recycle, Cause: Recycling, Message: "the volume is scrubbed by a pod, and then freed", Volume: volume, NeedsProof: true,
	}
}

func released(volume *corev1.PersistentVolume) bool {
	return volume.Status.Phase == corev1.VolumeReleased || volume.Status.Phase == corev1.VolumeFailed
}

func deletion(volume *corev1.PersistentVolume) Step {
	provisioner := volume.Annotations[storagehelpers.AnnDynamicallyProvisioned]
	switch {
	case provisioner != "" && !strings.HasPrefix(provisioner, migration.InTreePrefix),
		provisioner == "" && volume.Spec.CSI != nil:
		return leftToDeleter(volume)
	case provisioner != "" && provisioner != hostPathPlugin:
		return Failed(volume, CannotDelete,
			fmt.Sprintf("nothing serves %s, which provisioned the volume, so nothing can delete it", provisioner))
	case volume.Spec.HostPath == nil:
		return Failed(volume, CannotDelete, "no provisioner made the volume, and nothing else can delete one of its type")
	case !strings.HasPrefix(path.Clean(volume.Spec.HostPath.Path), DeletableRoot+"/"):
		return Failed(volume, CannotDelete,
			fmt.Sprintf("a hostPath volume is deleted only under %s/, and this one is at %q", DeletableRoot, volume.Spec.HostPath.Path))
	case volume.DeletionTimestamp != nil && !slices.Contains(volume.Finalizers, storagehelpers.PVDeletionInTreeProtectionFinalizer):
		// Another finalizer may keep the object for long, and by then the path may be
		// in use again.
		return Step{Cause: Deleting, Message: "the volume is being deleted", Volume: volume}
	}
	return Step{
		Action: DeleteHostPath, Cause: Deleting, Message: "the volume's directory is removed, and then the volume",
		Volume: volume, NeedsProof: true,
	}
}

func leftToDeleter(volume *corev1.PersistentVolume) Step {
	return Step{
		Cause: WaitsForDeleter, Message: fmt.Sprintf("waiting for provisioner %s to reclaim the volume", Deleter(volume)), Volume: volume,
	}
}

// Deleter returns the provisioner or driver that is expected to delete a volume,
// if the volume names one.
func Deleter(volume *corev1.PersistentVolume) string {
	var driver string
	if volume.Spec.CSI != nil {
		driver = volume.Spec.CSI.Driver
	}
	return cmp.Or(volume.Annotations[storagehelpers.AnnMigratedTo], volume.Annotations[storagehelpers.AnnDynamicallyProvisioned], driver)
}

// Failed is the step for a released volume that cannot be reclaimed.
func Failed(volume *corev1.PersistentVolume, cause Cause, message string) Step {
	step := phased(volume, corev1.VolumeFailed, cause, message)
	if step.Action != None {
		step.Volume.Status.Message = message
	}
	return step
}
