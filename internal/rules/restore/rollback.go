// Package restore decides the two ways of going back: a claim's rollback to a snapshot (Decide),
// and the return of a deleted claim's volume (Choose and Next).
package restore

import (
	"errors"
	"fmt"
	"slices"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/rules/provisioning"
	"github.com/stowage/stowage/internal/rules/snapshot"
)

const (
	// Patience is how long a restore may lie unattended. After that its owner no longer expects it to happen.
	Patience = 5 * time.Minute
	// unmountGrace covers the time between a pod's end and its node's letting go of the volume.
	unmountGrace = 10 * time.Second
)

// Step is what a node does next about a VolumeRestore.
type Step string

// The steps, in the order of a restore's life.
const (
	Rest         Step = "Rest"
	Protect      Step = "Protect"      // add the finalizer
	Begin        Step = "Begin"        // record Plan's handles
	Swap         Step = "Swap"         // have the driver copy, and swap if the volume is free
	SwapWhenFree Step = "SwapWhenFree" // the same, keeping new pods out meanwhile
	Abandon      Step = "Abandon"      // have the driver undo its work, then fail with Plan.Reason
	Refuse       Step = "Refuse"       // fail with Plan.Reason; the driver was never called
	Release      Step = "Release"      // remove the finalizer
)

// Plan is a step, its reason and what the step needs.
type Plan struct {
	Step                         Step
	Reason                       string
	VolumeHandle, SnapshotHandle string
}

// Observed is a restore and the objects that it leads to by name; nil is one that does not exist.
type Observed struct {
	Restore  *api.VolumeRestore
	Claim    *corev1.PersistentVolumeClaim
	Volume   *corev1.PersistentVolume
	Snapshot *snapshotv1.VolumeSnapshot
	Content  *snapshotv1.VolumeSnapshotContent
}

// Decide returns the next step of the node that the restore names.
func Decide(o Observed, now time.Time) Plan {
	restore := o.Restore
	protected, begun := slices.Contains(restore.Finalizers, api.RestoreFinalizer), restore.Status.VolumeHandle != ""
	switch ended := restore.Status.Phase.Ended(); {
	case ended && protected:
		return Plan{Step: Release, Reason: "the restore has ended"}
	case ended:
		return Plan{Step: Rest, Reason: "the restore has ended"}
	}
	switch err := obstacle(o, now); {
	case err != nil && begun:
		return Plan{Step: Abandon, Reason: err.Error()}
	case err != nil:
		return Plan{Step: Refuse, Reason: err.Error()}
	case !protected:
		return Plan{Step: Protect, Reason: "the restore must outlast the driver's work"}
	case !begun:
		return Plan{Step: Begin, Reason: "the claim and the snapshot suit each other",
			VolumeHandle: o.Volume.Spec.CSI.VolumeHandle, SnapshotHandle: snapshot.Handle(o.Content)}
	case restore.Spec.WaitForPodsSeconds > 0:
		return Plan{Step: SwapWhenFree, Reason: "the volume's pods are to be restarted"}
	}
	return Plan{Step: Swap, Reason: "no pod should have the volume"}
}

func obstacle(o Observed, now time.Time) error {
	spec, status := o.Restore.Spec, o.Restore.Status
	attended := status.HeartbeatTime
	if attended.IsZero() {
		attended = o.Restore.CreationTimestamp
	}
	wait, waiting := time.Duration(spec.WaitForPodsSeconds)*time.Second, !status.WaitingSince.IsZero()
	switch waited := now.Sub(status.WaitingSince.Time); {
	case o.Restore.DeletionTimestamp != nil:
		return errors.New("the VolumeRestore was deleted")
	case now.Sub(attended.Time) > Patience:
		return fmt.Errorf("node %s did not attend to the restore for more than %s", spec.NodeName, Patience)
	case waiting && wait == 0 && waited > unmountGrace:
		return errors.New("a pod has the volume")
	case waiting && wait > 0 && waited > wait:
		return fmt.Errorf("the volume's pods did not stop within %s", wait)
	}
	if err := CheckClaim(spec.Claim, o.Claim); err != nil {
		return err
	}
	switch node, err := CheckVolume(o.Claim, o.Volume); {
	case err != nil:
		return err
	case node != spec.NodeName:
		return fmt.Errorf("the volume of claim %s is on node %s, not on %s", o.Claim.Name, node, spec.NodeName)
	case status.VolumeHandle != "" && status.VolumeHandle != o.Volume.Spec.CSI.VolumeHandle:
		return fmt.Errorf("claim %s has another volume than when the restore began", o.Claim.Name)
	case waiting:
		// The copy is whole, and needs the snapshot no more.
		return nil
	}
	if err := CheckSnapshot(spec.Snapshot, o.Snapshot); err != nil {
		return err
	}
	return checkContent(o)
}

// CheckClaim says why the claim of a reference's name, which may be nil, cannot be rolled back.
func CheckClaim(ref api.Reference, claim *corev1.PersistentVolumeClaim) error {
	switch {
	case claim == nil:
		return fmt.Errorf("claim %s does not exist", ref.Name)
	case claim.UID != ref.UID:
		return fmt.Errorf("claim %s is not the one that the restore was made for", ref.Name)
	case claim.DeletionTimestamp != nil:
		return fmt.Errorf("claim %s is being deleted", ref.Name)
	case claim.Status.Phase != corev1.ClaimBound:
		return fmt.Errorf("claim %s is not bound, so it has no volume to roll back", ref.Name)
	}
	return nil
}

// CheckVolume returns the node of a claim's volume, which may be nil, or why it cannot be rolled back.
func CheckVolume(claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) (node string, _ error) {
	switch {
	case !inspect.Bound(claim, volume):
		return "", fmt.Errorf("volume %s is not bound to claim %s", claim.Spec.VolumeName, claim.Name)
	case volume.Spec.CSI == nil || volume.Spec.CSI.Driver != api.Driver:
		return "", fmt.Errorf("the volume of claim %s is not of the driver %s, which alone restores in place", claim.Name, api.Driver)
	case NodeOf(volume) == "":
		return "", fmt.Errorf("the node affinity of volume %s does not name one node by %s", volume.Name, api.NodeKey)
	}
	return NodeOf(volume), nil
}

// CheckSnapshot says why the snapshot of a reference's name, which may be nil, cannot be restored.
func CheckSnapshot(ref api.Reference, source *snapshotv1.VolumeSnapshot) error {
	switch {
	case source == nil:
		return fmt.Errorf("snapshot %s does not exist in the claim's namespace", ref.Name)
	case source.UID != ref.UID:
		return fmt.Errorf("snapshot %s is not the one that the restore was made for", ref.Name)
	case source.DeletionTimestamp != nil:
		return fmt.Errorf("snapshot %s is being deleted", ref.Name)
	case !snapshot.Ready(source):
		return fmt.Errorf("snapshot %s is not ready", ref.Name)
	}
	return nil
}

func checkContent(o Observed) error {
	name, capacity := o.Snapshot.Name, o.Volume.Spec.Capacity.Storage()
	if size := o.Snapshot.Status.RestoreSize; size != nil && amount.Compare(*size, *capacity) > 0 {
		return fmt.Errorf("snapshot %s needs %s and the volume has %s: grow claim %s first", name, size, capacity, o.Claim.Name)
	}
	// A volume can be larger than its claim asks.
	claim := o.Claim.DeepCopy()
	claim.Spec.Resources.Requests = o.Volume.Spec.Capacity
	if _, err := provisioning.CheckRestore(api.Driver, claim, o.Snapshot, o.Content); err != nil {
		return err
	}
	switch ref, node := o.Content.Spec.VolumeSnapshotRef, o.Content.Labels[locality.ContentLabel]; {
	case ref.Namespace != o.Snapshot.Namespace || ref.Name != name:
		return fmt.Errorf("the content of the snapshot %s is not bound to it", name)
	case node != "" && !locality.IsBackup(o.Content) && !locality.Local(o.Restore.Spec.NodeName).HasContent(o.Content):
		return fmt.Errorf("snapshot %s is on node %s and the volume on %s: restore it to a new claim, with dataSource",
			name, node, o.Restore.Spec.NodeName)
	}
	return nil
}

// NodeOf returns the one node that has a volume of the local driver, or "".
func NodeOf(volume *corev1.PersistentVolume) string { return locality.NodeOf(volume) }
