//go:build linux

package chart

import (
	"errors"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testhost"
)

// These are the controllers' jobs that the local driver does not call for.

func (s *site) bindStatic(
	t *testing.T, name string, policy corev1.PersistentVolumeReclaimPolicy, source corev1.PersistentVolumeSource,
) (*corev1.PersistentVolumeClaim, *corev1.PersistentVolume) {
	claim := testhost.Claim(s.Namespace(t), name, name, size)
	volume := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.PersistentVolumeSpec{
		StorageClassName: name, Capacity: testhost.Size(size), AccessModes: claim.Spec.AccessModes,
		PersistentVolumeReclaimPolicy: policy, PersistentVolumeSource: source,
	}}
	s.create(t, volume, claim)
	s.await(t, claim, "be bound", func() bool { return claim.Status.Phase == corev1.ClaimBound })
	return claim, volume
}

// exerciseAttachment plays another vendor's attacher, on a node of its own.
func (s *site) exerciseAttachment(t *testing.T) {
	const driver = "disks.example.com"
	node := &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{
			Name: "node-c", Annotations: map[string]string{"volumes.kubernetes.io/controller-managed-attach-detach": "true"},
		},
		Spec: corev1.NodeSpec{Unschedulable: true},
	}
	s.create(t, node, &storagev1.CSINode{
		ObjectMeta: metav1.ObjectMeta{Name: node.Name},
		Spec:       storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{{Name: driver, NodeID: node.Name}}},
	})
	claim, volume := s.bindStatic(t, "remote", corev1.PersistentVolumeReclaimRetain,
		corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: driver, VolumeHandle: "disk-1"}})
	pod := testhost.Pod(claim)
	pod.Spec.NodeName = node.Name
	s.create(t, pod)

	var attachments storagev1.VolumeAttachmentList
	s.eventually(t, "an attachment", func() error {
		if err := s.Client.List(t.Context(), &attachments); err != nil || len(attachments.Items) == 1 {
			return err
		}
		return errors.New("there is none")
	})
	attachment := &attachments.Items[0]
	attachment.Status.Attached = true
	must.Do(t, s.Client.Status().Update(t.Context(), attachment))
	s.await(t, node, "list the volume", func() bool { return len(node.Status.VolumesAttached) == 1 })

	must.Do(t, s.Client.Delete(t.Context(), pod, client.GracePeriodSeconds(0)))
	s.awaitGone(t, attachment)
	s.await(t, node, "drop the volume", func() bool { return len(node.Status.VolumesAttached) == 0 })
	s.remove(t, claim, volume)
}

// exerciseRecycling plays the scrubbing pod, so nothing is mounted.
func (s *site) exerciseRecycling(t *testing.T) {
	claim, volume := s.bindStatic(t, "shared", corev1.PersistentVolumeReclaimRecycle,
		corev1.PersistentVolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: t.TempDir()}})
	s.remove(t, claim)
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceDefault, Name: "recycler-for-" + volume.Name}}
	s.await(t, pod, "be scheduled", func() bool { return pod.Spec.NodeName != "" })
	before := pod.DeepCopy()
	pod.Status.Phase = corev1.PodSucceeded
	must.Do(t, s.Client.Status().Patch(t.Context(), pod, client.MergeFrom(before)))
	s.await(t, volume, "be free", func() bool { return volume.Status.Phase == corev1.VolumeAvailable })
	s.awaitGone(t, pod)
	s.remove(t, volume)
}

func (s *site) exerciseAttributesClass(t *testing.T) {
	if !s.Since(t, "1.34") {
		return
	}
	class := &storagev1.VolumeAttributesClass{
		ObjectMeta: metav1.ObjectMeta{Name: "fast"}, DriverName: "disks.example.com", Parameters: map[string]string{"iops": "1000"},
	}
	s.create(t, class)
	s.await(t, class, "be protected", func() bool { return len(class.Finalizers) > 0 })
	s.remove(t, class)
}
