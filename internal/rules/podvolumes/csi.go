package podvolumes

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"
)

func (r Resolver) persistentCSI(want *Want, volume *corev1.PersistentVolume) error {
	source := volume.Spec.CSI
	want.Kind, want.Driver, want.Handle = CSI, source.Driver, source.VolumeHandle
	want.Volume = IDOf(string(want.UniqueName()))
	want.FSType, want.Attributes = source.FSType, source.VolumeAttributes
	want.AccessModes, want.MountOptions = volume.Spec.AccessModes, volume.Spec.MountOptions
	want.StageSecret, want.PublishSecret = source.NodeStageSecretRef, source.NodePublishSecretRef
	want.ExpandSecret = source.NodeExpandSecretRef

	driver, err := r.driver(want, storagev1.VolumeLifecyclePersistent)
	if err != nil {
		return err
	}
	want.Attached = ptr.Deref(driver.AttachRequired, true)
	if want.Attached {
		return r.attachment(want)
	}
	return nil
}

func (r Resolver) inlineCSI(want *Want, source *corev1.CSIVolumeSource) error {
	want.Kind, want.Driver, want.Inline = CSI, source.Driver, true
	want.Handle = fmt.Sprintf("csi-%x", sha256.Sum256([]byte(string(want.Pod)+want.Name)))
	want.FSType, want.Attributes = ptr.Deref(source.FSType, ""), source.VolumeAttributes
	want.AccessModes = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}
	if secret := source.NodePublishSecretRef; secret != nil {
		want.PublishSecret = &corev1.SecretReference{Namespace: want.Namespace, Name: secret.Name}
	}
	_, err := r.driver(want, storagev1.VolumeLifecycleEphemeral)
	return err
}

// driver applies the CSIDriver object to a want. A driver without one has the API's defaults.
func (r Resolver) driver(want *Want, mode storagev1.VolumeLifecycleMode) (spec storagev1.CSIDriverSpec, _ error) {
	driver, err := r.Objects.Driver(want.Driver)
	if err != nil {
		return spec, err
	}
	if driver != nil {
		spec = driver.Spec
	}
	modes := spec.VolumeLifecycleModes
	if len(modes) == 0 {
		modes = []storagev1.VolumeLifecycleMode{storagev1.VolumeLifecyclePersistent}
	}
	if !slices.Contains(modes, mode) {
		return spec, fmt.Errorf("no CSIDriver object for %s lists %s among its volumeLifecycleModes", want.Driver, mode)
	}
	if ptr.Deref(spec.PodInfoOnMount, false) {
		want.PodInfo = map[string]string{
			"csi.storage.k8s.io/pod.name":            want.PodName,
			"csi.storage.k8s.io/pod.namespace":       want.Namespace,
			"csi.storage.k8s.io/pod.uid":             string(want.Pod),
			"csi.storage.k8s.io/serviceAccount.name": r.Pod.Spec.ServiceAccountName,
			"csi.storage.k8s.io/ephemeral":           strconv.FormatBool(want.Inline),
		}
	}
	want.MountGroup = want.FSGroup
	if !allowsFSGroup(ptr.Deref(spec.FSGroupPolicy, ""), want) {
		want.FSGroup = nil
	}
	return spec, nil
}

func allowsFSGroup(policy storagev1.FSGroupPolicy, want *Want) bool {
	switch policy {
	case storagev1.FileFSGroupPolicy:
		return true
	case storagev1.NoneFSGroupPolicy:
		return false
	}
	return want.FSType != "" &&
		(slices.Contains(want.AccessModes, corev1.ReadWriteOnce) || slices.Contains(want.AccessModes, corev1.ReadWriteOncePod))
}

func (r Resolver) attachment(want *Want) error {
	name := want.disk().AttachmentName(r.Pod.Spec.NodeName)
	attachment, err := r.Objects.Attachment(name)
	switch {
	case err != nil:
		return err
	case attachment == nil:
		want.Blocked = fmt.Sprintf("waiting for driver %s to attach the volume: there is no VolumeAttachment %s yet", want.Driver, name)
	case attachment.DeletionTimestamp != nil:
		want.Blocked = fmt.Sprintf("waiting for VolumeAttachment %s, which is being deleted, to be replaced", name)
	case attachment.Status.Attached:
		want.PublishContext = attachment.Status.AttachmentMetadata
	case attachment.Status.AttachError != nil:
		want.Blocked = fmt.Sprintf("VolumeAttachment %s failed: %s", name, attachment.Status.AttachError.Message)
	default:
		want.Blocked = fmt.Sprintf("waiting for VolumeAttachment %s to be attached", name)
	}
	return nil
}
