package restore

import (
	"encoding/json"
	"fmt"
	"maps"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/rules/binding"
)

// misfit says why a binder would not give a claim like this one a volume that is reserved for its name, or is "".
func misfit(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) string {
	claim, volume = claim.DeepCopy(), volume.DeepCopy()
	claim.Spec.VolumeName, volume.DeletionTimestamp = "", nil
	volume.Spec.ClaimRef = &corev1.ObjectReference{Namespace: claim.Namespace, Name: claim.Name}
	if mismatches := binding.Mismatches(claim, volume); len(mismatches) > 0 {
		return mismatches[0].Message
	}
	return ""
}

// likeness encodes what its owner gave a claim, so that Helm, kubectl and a StatefulSet know the next one for theirs.
// Owner references are left out: an owner that went meanwhile would have the restored claim collected.
func likeness(claim *corev1.PersistentVolumeClaim) string {
	annotations := maps.Clone(claim.Annotations)
	maps.DeleteFunc(annotations, func(key, _ string) bool {
		domain, _, _ := strings.Cut(key, "/")
		return domain == "pv.kubernetes.io" || domain == "volume.kubernetes.io" || key == storagehelpers.AnnBetaStorageProvisioner
	})
	// Encoding a claim cannot fail.
	encoded, _ := json.Marshal(corev1.PersistentVolumeClaim{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "PersistentVolumeClaim"},
		ObjectMeta: metav1.ObjectMeta{Labels: claim.Labels, Annotations: annotations},
		Spec:       claim.Spec,
	})
	return string(encoded)
}

// nextClaim returns the claim for a reserved volume: like the one that it displaced, or else like the volume.
func nextClaim(name types.NamespacedName, volume *corev1.PersistentVolume) (*corev1.PersistentVolumeClaim, error) {
	var model corev1.PersistentVolumeClaim
	encoded, displaced := volume.Annotations[claimAnnotation]
	if displaced {
		if err := json.Unmarshal([]byte(encoded), &model); err != nil {
			return nil, fmt.Errorf("read the annotation %s of volume %s: %w", claimAnnotation, volume.Name, err)
		}
	}
	claim := &corev1.PersistentVolumeClaim{Spec: model.Spec, ObjectMeta: metav1.ObjectMeta{
		Namespace: name.Namespace, Name: name.Name, Labels: model.Labels, Annotations: model.Annotations,
	}}
	if !displaced || misfit(claim, volume) != "" {
		claim.Spec = corev1.PersistentVolumeClaimSpec{
			AccessModes:               volume.Spec.AccessModes,
			VolumeMode:                volume.Spec.VolumeMode,
			StorageClassName:          ptr.To(storagehelpers.GetPersistentVolumeClass(volume)),
			VolumeAttributesClassName: volume.Spec.VolumeAttributesClassName,
			Resources:                 corev1.VolumeResourceRequirements{Requests: volume.Spec.Capacity},
		}
	}
	return pointed(claim, volume), nil
}

// pointed returns a copy of a claim that names the volume and its node. A scheduler may have selected
// another node before the claim was bound, and the volume's own could then not grow it.
func pointed(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) *corev1.PersistentVolumeClaim {
	next := claim.DeepCopy()
	next.Spec.VolumeName = volume.Name
	if node := NodeOf(volume); node != "" {
		metav1.SetMetaDataAnnotation(&next.ObjectMeta, storagehelpers.AnnSelectedNode, node)
	}
	return next
}
