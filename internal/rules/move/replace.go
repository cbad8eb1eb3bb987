package move

import (
	"cmp"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

const (
	retain           = corev1.PersistentVolumeReclaimRetain
	volumeAnnotation = api.Driver + "/volume-uid"
)

// blueprint returns what it takes to make an object again.
func blueprint(meta metav1.ObjectMeta) metav1.ObjectMeta {
	meta = *meta.DeepCopy()
	for i := range meta.OwnerReferences {
		// Setting this can take rights over the owner.
		meta.OwnerReferences[i].BlockOwnerDeletion = nil
	}
	return metav1.ObjectMeta{
		Namespace: meta.Namespace, Name: meta.Name, Labels: meta.Labels, Annotations: meta.Annotations,
		OwnerReferences: meta.OwnerReferences, Finalizers: without(meta.Finalizers, provisioning.VolumeFinalizer, api.MoveFinalizer),
	}
}

func record(volume *corev1.PersistentVolume) *corev1.PersistentVolume {
	return &corev1.PersistentVolume{ObjectMeta: blueprint(volume.ObjectMeta), Spec: *volume.Spec.DeepCopy()}
}

// successor returns the PV that names the copy.
func successor(t *api.VolumeTransfer) *corev1.PersistentVolume {
	volume := t.Spec.OldVolume.DeepCopy()
	volume.Spec.PersistentVolumeReclaimPolicy, volume.Spec.NodeAffinity = retain, affinityTo(t.Spec.ToNode)
	source := volume.Spec.CSI
	source.VolumeHandle, source.VolumeAttributes = t.Name, locality.WithName(source.VolumeAttributes, t.Spec.ToNode)
	delete(source.VolumeAttributes, poolKey)
	if t.Spec.ToPool != api.DefaultPool {
		if source.VolumeAttributes == nil {
			source.VolumeAttributes = map[string]string{}
		}
		source.VolumeAttributes[poolKey] = t.Spec.ToPool
	}
	return volume
}

// replace makes the claim's PV be the wanted one, since a PV's handle and node cannot change. The claim is Lost
// for a moment, and any binder binds it again by the UID in the claimRef.
func (w *World) replace(t *api.VolumeTransfer, wanted *corev1.PersistentVolume, node string) (_ Step, done bool) {
	volume, claim := w.Volumes[t.Spec.Volume], w.claim(t)
	reason := fmt.Sprintf("pointing volume %s at node %s", t.Spec.Volume, node)
	create := remake(Create, wanted, t.Spec.OldVolumeSpec, reason)
	switch handle := handleOf(volume); {
	case volume == nil && len(w.witnesses(t)) > 0:
		if hitch := w.hitch(t); hitch != "" && !undoing(t) {
			return wait("%s", hitch), false
		}
		return stop(w.witnesses(t), t.Spec.Force), false
	case volume == nil:
		return create, false
	case handle != t.Spec.Handle && handle != t.Name:
		return wait("volume %s was replaced by somebody else: delete it, with the reclaim policy Retain", volume.Name), false
	case handle == handleOf(wanted) && volume.DeletionTimestamp == nil:
		step := reacquaint(claim, volume, node, reason)
		return step, len(step.Writes) == 0
	case volume.Spec.PersistentVolumeReclaimPolicy != retain:
		return setPolicy(volume, retain, reason), false
	case volume.DeletionTimestamp == nil && len(volume.Finalizers) > 0:
		return do(Delete, volume, reason), false
	}
	// The next write is the PV's last, so this is the version to keep: it may have grown since it was recorded.
	if handleOf(volume) == t.Spec.Handle {
		last, spec := record(volume), w.Specs[volume.UID]
		last.Finalizers, last.Spec.PersistentVolumeReclaimPolicy = t.Spec.OldVolume.Finalizers, policyOf(t.Spec.OldVolume)
		if !amount.Semantic.DeepEqual(last, t.Spec.OldVolume) || spec != t.Spec.OldVolumeSpec {
			return update(t, reason, func(t *api.VolumeTransfer) { t.Spec.OldVolume, t.Spec.OldVolumeSpec = last, spec }), false
		}
	}
	remove := do(Delete, volume, reason)
	if volume.DeletionTimestamp != nil {
		remove = release(volume, reason, volume.Finalizers...)
	}
	if t.Spec.FromNode == t.Spec.ToNode {
		return remove, false
	}
	return remove.then(create), false
}

// reacquaint tells a claim, which may be nil, of its new PV.
func reacquaint(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume, node, reason string) Step {
	annotate := func(key, value string) Step {
		return update(claim, reason, func(c *corev1.PersistentVolumeClaim) { metav1.SetMetaDataAnnotation(&c.ObjectMeta, key, value) })
	}
	switch {
	case claim == nil:
	// The admission policies let only the selected node grow the claim.
	case cmp.Or(claim.Annotations[storagehelpers.AnnSelectedNode], node) != node:
		return annotate(storagehelpers.AnnSelectedNode, node)
	// The stock binder looks at a Lost claim only when that changes, or every 15 seconds, and no pod is scheduled until then.
	case claim.Status.Phase == corev1.ClaimLost && volume.Status.Phase == corev1.VolumeBound &&
		claim.Annotations[volumeAnnotation] != string(volume.UID):
		return annotate(volumeAnnotation, string(volume.UID))
	}
	return Step{}
}

// witnesses returns the pods that must go between the two PVs of a move within a node. A kubelet that sees both for one pod
// sets up both, in files named after the PV, and then cannot tear down a block volume. While there is no PV, no pod is scheduled.
func (w *World) witnesses(t *api.VolumeTransfer) []corev1.Pod {
	return only(w.Users(t.Spec.Claim.Name), func(pod *corev1.Pod) bool {
		// A pod that has seen a copy which is dropped has never started.
		return t.Spec.FromNode == t.Spec.ToNode && (at(t, api.Switching) || at(t, api.Returning) && pod.Status.Phase == corev1.PodPending)
	})
}

func policyOf(volume *corev1.PersistentVolume) corev1.PersistentVolumeReclaimPolicy {
	return volume.Spec.PersistentVolumeReclaimPolicy
}

func setPolicy(volume *corev1.PersistentVolume, policy corev1.PersistentVolumeReclaimPolicy, reason string) Step {
	if volume == nil || policyOf(volume) == policy {
		return Step{Reason: reason}
	}
	return update(volume, reason, func(v *corev1.PersistentVolume) { v.Spec.PersistentVolumeReclaimPolicy = policy })
}

// conclude gives the PV its own reclaim policy back, and ends the stage.
func (w *World) conclude(t *api.VolumeTransfer, next api.Stage, reason string) Step {
	return setPolicy(w.Volumes[t.Spec.Volume], policyOf(t.Spec.OldVolume), reason).then(advance(t, next, reason))
}
