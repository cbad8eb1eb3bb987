package move

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/keep"
	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/rules/protection"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

// ownFinalizers are those that an import may take from a claim.
var ownFinalizers = []string{api.MoveFinalizer, protection.ClaimFinalizer}

func (w *World) planImport(t *api.VolumeTransfer, wish api.MoveSpec) error {
	claim, volume, class := w.Claims[wish.Claim.Name], w.VolumeOf(wish.Claim.Name), w.Classes[wish.ToClass]
	shared := func(mode corev1.PersistentVolumeAccessMode) bool {
		return mode == corev1.ReadWriteMany || mode == corev1.ReadOnlyMany
	}
	switch {
	case PathOf(volume) == "":
		return fmt.Errorf("volume %s is neither a hostPath nor a local volume, so it cannot be imported", volume.Name)
	case inspect.VolumeMode(volume.Spec.VolumeMode) == corev1.PersistentVolumeBlock:
		return fmt.Errorf("volume %s is a block device, and only a directory can be imported", volume.Name)
	case slices.ContainsFunc(claim.Spec.AccessModes, shared):
		return fmt.Errorf("claim %s asks to be shared between nodes, which a volume of %s cannot be", claim.Name, api.Driver)
	case class == nil:
		return fmt.Errorf("the storage class %s does not exist", wish.ToClass)
	case class.Provisioner != api.Driver:
		return fmt.Errorf("the storage class %s is for %s, not for %s", class.Name, class.Provisioner, api.Driver)
	case amount.Vast(*claim.Spec.Resources.Requests.Storage()):
		return fmt.Errorf("claim %s asks for more than any volume can have", claim.Name)
	}
	node, err := w.hostOf(volume, claim.Name, wish.ToNode)
	if err == nil {
		err = w.checkNode(node, []string{claim.Name})
	}
	if err != nil {
		return err
	}
	order, err := provisioning.NewOrder(api.Driver, claim, class, provisioning.Settings{})
	if err != nil {
		return err
	}
	// These are the parameters that the driver has a PV keep.
	attributes := maps.Clone(order.Parameters)
	maps.DeleteFunc(attributes, func(key, value string) bool {
		return key != keep.Parameter && (key != poolKey || value == api.DefaultPool)
	})
	next, err := order.Fulfil(provisioning.Disk{
		Handle: t.Name, Bytes: max(wish.SizeBytes, SizeOf(&order.Volume)), Attributes: locality.WithName(attributes, node),
		Segments: []provisioning.Segment{locality.Local(node).Topology},
	})
	if err != nil {
		return err
	}
	next.Name, next.Finalizers, next.Spec.VolumeAttributesClassName = "pvc-"+string(t.Spec.Move), nil, nil
	next.Spec.ClaimRef.UID, next.Spec.ClaimRef.ResourceVersion = "", ""
	spec := &t.Spec
	spec.Purpose, spec.FromNode, spec.ToNode, spec.ToPool = api.ForImport, node, node, PoolOf(next)
	spec.Parameters, spec.NewVolume = order.Parameters, next
	return nil
}

// hostOf returns the node that has a directory. A hostPath volume need not say, and then its pods or the user must.
func (w *World) hostOf(volume *corev1.PersistentVolume, claim, asked string) (string, error) {
	var hosts, used []string
	for name, node := range w.Nodes {
		if locality.Reaches(node.Labels, volume) {
			hosts = append(hosts, name)
		}
	}
	for _, pod := range w.Users(claim) {
		used = append(used, pod.Spec.NodeName)
	}
	used = slices.Compact(slices.Sorted(slices.Values(used)))
	if len(used) > 0 {
		hosts = used
	}
	switch {
	case len(used) > 1:
		return "", fmt.Errorf("pods use volume %s on the nodes %s", volume.Name, strings.Join(used, " and "))
	case len(hosts) == 0:
		return "", fmt.Errorf("no node matches the affinity of volume %s", volume.Name)
	case asked != "" && !slices.Contains(hosts, asked):
		return "", fmt.Errorf("volume %s is not on node %s: import it where it is, and then move it", volume.Name, asked)
	case asked != "":
		return asked, nil
	case len(hosts) > 1:
		return "", errors.New("the volume does not say which node has its data: name that node with --to-node")
	}
	return hosts[0], nil
}

// importing takes an import on from Switching. A claim's class cannot change, so the claim is made again. While the old one
// is being deleted no pod can start on it, and the finalizer keeps it so until the last pass is over.
func (w *World) importing(t *api.VolumeTransfer) Step {
	claim, volume, users, cause := w.claim(t), w.Volumes[t.Spec.Volume], w.Users(t.Spec.Claim.Name), w.objection(t)
	switch {
	case at(t, api.Rebinding):
		return w.rebind(t, t.Spec.NewVolume, api.Finished)
	case at(t, api.Returning) && t.Spec.OldClaim != nil && (claim == nil || claim.DeletionTimestamp != nil):
		return w.rebind(t, t.Spec.OldVolume, api.Dropping)
	case at(t, api.Returning) && claim != nil && held(claim):
		return release(claim, "the claim stays as it is")
	case at(t, api.Returning):
		return w.conclude(t, api.Dropping, "the claim stays as it is")
	case live(t):
		return advance(t, api.Rebinding, "the copy is whole")
	case at(t, api.Recalling) && t.Status.Target.Phase == Abandoned:
		return advance(t, api.Returning, "the copy is deleted")
	case at(t, api.Recalling):
		return wait("waiting for node %s to stop the last pass", t.Spec.ToNode)
	case at(t, api.HandingOver) && cause != "":
		return undo(t, api.Recalling, cause)
	case at(t, api.HandingOver):
		return wait("%s", cmp.Or(w.hitch(t), "copying the last changes"))
	case cause != "":
		return undo(t, api.Returning, cause)
	case volume == nil:
		return undo(t, api.Returning, fmt.Sprintf("volume %s was deleted", t.Spec.Volume))
	case policyOf(volume) != retain:
		return setPolicy(volume, retain, "keeping the old data")
	case at(t, api.Switching) && !held(claim):
		return hold(claim, "keeping the claim until its successor can be made")
	case at(t, api.Switching):
		return update(t, "the old data is safe", func(t *api.VolumeTransfer) {
			t.Spec.Stage, t.Spec.OldClaimSpec = api.Stopping, w.Specs[claim.UID]
			t.Spec.OldClaim = &corev1.PersistentVolumeClaim{ObjectMeta: blueprint(claim.ObjectMeta), Spec: *claim.Spec.DeepCopy()}
		})
	case claim != nil && claim.DeletionTimestamp == nil:
		return do(Delete, claim, "keeping new pods from the old volume")
	case len(users) > 0:
		return stop(users, t.Spec.Force)
	}
	return advance(t, api.HandingOver, "no pod uses the old volume")
}

// rebind gives the claim's name to a volume. That is reserved for the name first, so that it
// gets the data even if a StatefulSet is quicker to make the claim.
func (w *World) rebind(t *api.VolumeTransfer, wanted *corev1.PersistentVolume, next api.Stage) Step {
	claim, volume := w.Claims[t.Spec.Claim.Name], w.Volumes[wanted.Name]
	reason := fmt.Sprintf("making claim %s again, on volume %s", t.Spec.Claim.Name, wanted.Name)
	reserve := func(v *corev1.PersistentVolume) {
		v.Spec.PersistentVolumeReclaimPolicy = retain
		v.Spec.ClaimRef = &corev1.ObjectReference{
			APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: t.Spec.Namespace, Name: t.Spec.Claim.Name,
		}
	}
	create := remake(Create, heir(t.Spec.OldClaim, wanted, t.Spec.ToNode), t.Spec.OldClaimSpec, reason)
	switch {
	case volume == nil:
		volume = wanted.DeepCopy()
		reserve(volume)
		if volume.Name == t.Spec.Volume {
			return remake(Create, volume, t.Spec.OldVolumeSpec, reason)
		}
		return do(Create, volume, reason)
	case heldBy(volume, t.Spec.Claim.UID):
		return update(volume, reason, reserve)
	case w.claim(t) != nil:
		return release(claim, reason, ownFinalizers...).then(create)
	case claim != nil && inspect.Bound(claim, volume):
		return setPolicy(volume, policyOf(wanted), reason).then(advance(t, next, "the claim is bound"))
	case claim != nil && claim.Spec.VolumeName != "" && claim.Spec.VolumeName != volume.Name:
		return wait("a new claim %s has taken another volume, %s: delete that claim, and the data comes back",
			claim.Name, claim.Spec.VolumeName)
	case claim != nil:
		return wait("waiting for the volume controller to bind claim %s to volume %s", claim.Name, volume.Name)
	case w.NamespaceEnds, volume.Spec.ClaimRef != nil && volume.Spec.ClaimRef.UID != "":
		return advance(t, next, "the claim was deleted, and its volume is kept")
	}
	return create
}

// heir returns a claim like the old one, for a volume.
func heir(old *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume, node string) *corev1.PersistentVolumeClaim {
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: blueprint(old.ObjectMeta), Spec: *old.Spec.DeepCopy()}
	claim.Finalizers, claim.Spec.VolumeName = nil, volume.Name
	delete(claim.Annotations, storagehelpers.AnnBindCompleted)
	delete(claim.Annotations, storagehelpers.AnnBoundByController)
	if handleOf(volume) == "" {
		return claim
	}
	maps.DeleteFunc(claim.Annotations, func(key, _ string) bool {
		domain, _, _ := strings.Cut(key, "/")
		return domain == "pv.kubernetes.io" || domain == "volume.kubernetes.io" || domain == "volume.beta.kubernetes.io"
	})
	metav1.SetMetaDataAnnotation(&claim.ObjectMeta, storagehelpers.AnnStorageProvisioner, api.Driver)
	metav1.SetMetaDataAnnotation(&claim.ObjectMeta, storagehelpers.AnnSelectedNode, node)
	claim.Spec = corev1.PersistentVolumeClaimSpec{
		AccessModes: claim.Spec.AccessModes, VolumeMode: claim.Spec.VolumeMode, VolumeName: volume.Name,
		StorageClassName: new(volume.Spec.StorageClassName),
		Resources:        corev1.VolumeResourceRequirements{Requests: volume.Spec.Capacity.DeepCopy()},
	}
	return claim
}
