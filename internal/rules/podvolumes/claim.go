package podvolumes

import (
	"fmt"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/storage/ephemeral"
	storage "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/rules/expansion"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/migration"
	"github.com/stowage/stowage/internal/rules/mountoptions"
)

const gidAnnotation = "pv.beta.kubernetes.io/gid"

func (r Resolver) claim(want *Want, source *corev1.Volume, have *Have) error {
	want.Claim = ClaimName(r.Pod, source)
	claim, err := r.Objects.Claim(r.Pod.Namespace, want.Claim)
	switch {
	case err != nil:
		return err
	case claim == nil:
		return fmt.Errorf("claim %s does not exist", want.Claim)
	case source.Ephemeral != nil && ephemeral.VolumeIsForPod(r.Pod, claim) != nil:
		return fmt.Errorf("claim %s was not created for this pod, which does not own it", claim.Name)
	case claim.DeletionTimestamp != nil && (have == nil || have.ClaimUID != claim.UID):
		return fmt.Errorf("claim %s is being deleted", claim.Name)
	case claim.Status.Phase != corev1.ClaimBound || claim.Spec.VolumeName == "":
		return fmt.Errorf("claim %s is not bound", claim.Name)
	}

	volume, err := r.Objects.Volume(claim.Spec.VolumeName)
	switch {
	case err != nil:
		return err
	case volume == nil:
		return fmt.Errorf("volume %s of claim %s does not exist", claim.Spec.VolumeName, claim.Name)
	case !inspect.Bound(claim, volume):
		return fmt.Errorf("volume %s is not bound to claim %s: its claimRef lacks the claim's UID", volume.Name, claim.Name)
	}

	capacity := volume.Spec.Capacity.Storage()
	want.ClaimUID, want.PersistentVolume, want.Capacity = claim.UID, volume.Name, capacity.String()
	want.Exclusive = Exclusive(claim, volume)
	if want.Exclusive && r.Static {
		return fmt.Errorf("claim %s is ReadWriteOncePod, and the scheduler cannot keep other pods from a claim that a static pod uses",
			claim.Name)
	}
	if gid, err := strconv.ParseUint(volume.Annotations[gidAnnotation], 10, 31); err == nil {
		want.Group = ptr.To(int64(gid))
	}
	if err := r.persistent(want, volume); err != nil {
		return fmt.Errorf("volume %s: %w", volume.Name, err)
	}
	// When to try a refused size again depends on the clock, and is left to the step itself.
	step := expansion.DecideNode(claim, volume, time.Time{}).Step
	want.Grow = want.Kind == CSI && !want.ReadOnly && (step == expansion.Expand || step == expansion.Infeasible)
	return nil
}

// ClaimName returns the claim that a pod's volume uses, or "".
func ClaimName(pod *corev1.Pod, source *corev1.Volume) string {
	switch {
	case source.PersistentVolumeClaim != nil:
		return source.PersistentVolumeClaim.ClaimName
	case source.Ephemeral != nil:
		return ephemeral.VolumeClaimName(pod, source)
	}
	return ""
}

// Confirm checks a want against its claim as just read from the API server. A cache that lags could
// otherwise hand a new pod the volume of an earlier claim of the same name.
func Confirm(want *Want, claim *corev1.PersistentVolumeClaim) error {
	if claim.UID != want.ClaimUID || claim.Spec.VolumeName != want.PersistentVolume || claim.DeletionTimestamp != nil {
		return Waiting("claim " + want.Claim + " has just changed")
	}
	return nil
}

func (r Resolver) persistent(want *Want, stored *corev1.PersistentVolume) error {
	volume, _, err := migration.Plugins{}.Volume(stored)
	if err != nil {
		return err
	}
	spec := &volume.Spec
	want.ReadOnly = want.ReadOnly || saysReadOnly(stored.Spec.PersistentVolumeSource) || mountoptions.ReadOnly(spec.MountOptions)
	if spec.NodeAffinity != nil {
		node, err := r.node()
		if err != nil {
			return err
		}
		if storage.CheckNodeAffinity(volume, node.Labels) != nil {
			return fmt.Errorf("its node affinity does not match node %s", node.Name)
		}
	}
	want.Block = inspect.VolumeMode(spec.VolumeMode) == corev1.PersistentVolumeBlock
	switch {
	case spec.CSI != nil:
		return r.persistentCSI(want, volume)
	case spec.HostPath != nil && want.Block:
		return fmt.Errorf("a hostPath volume cannot have volumeMode %s", corev1.PersistentVolumeBlock)
	case spec.HostPath != nil:
		want.hostPath(spec.HostPath)
	case spec.Local != nil:
		want.Kind, want.Path, want.FSType = Local, spec.Local.Path, ptr.Deref(spec.Local.FSType, "")
	default:
		return notServed(spec.PersistentVolumeSource)
	}
	want.MountOptions = spec.MountOptions
	want.Volume = IDOf(string(want.Kind) + "/" + volume.Name + "/" + want.Path)
	return nil
}
