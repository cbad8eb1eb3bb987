//go:build linux

package sandbox

import (
	"context"
	"fmt"
	"slices"
	"strings"

	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/rules/inspect"
)

// liveCopy is a snapshot, a group of them or a clone. Until it is taken, a write to its source
// may end up in it, so up waits for it though no pod does.
type liveCopy struct {
	name string
	// lacks says why it is not taken yet, if it is not.
	lacks string
	// failed is true if the last try ended in an error. It is tried again.
	failed bool
}

func listCopies(ctx context.Context, api client.Client, seen observation, applied sets.Set[types.UID]) ([]liveCopy, error) {
	if len(applied) == 0 {
		return nil, nil
	}
	var snapshots snapshotv1.VolumeSnapshotList
	var groups groupv1.VolumeGroupSnapshotList
	var classes storagev1.StorageClassList
	for _, list := range []client.ObjectList{&snapshots, &groups, &classes} {
		// A user may have put older definitions of groups in place of ours.
		if err := api.List(ctx, list); err != nil && !meta.IsNoMatchError(err) {
			return nil, fmt.Errorf("read the cluster: %w", err)
		}
	}
	var copies []liveCopy
	for i := range snapshots.Items {
		if snapshot := &snapshots.Items[i]; applied.Has(snapshot.UID) && snapshot.DeletionTimestamp == nil {
			copies = append(copies, seen.snapshotCopy(snapshot))
		}
	}
	for i := range groups.Items {
		if group := &groups.Items[i]; applied.Has(group.UID) && group.DeletionTimestamp == nil {
			copies = append(copies, groupCopy(group))
		}
	}
	for key, claim := range seen.claims {
		if !applied.Has(claim.UID) || !clonesAtOnce(claim, classes.Items) {
			continue
		}
		clone := liveCopy{name: "clone " + key.String()}
		if claim.Spec.VolumeName == "" {
			clone.lacks = seen.whyNotCopied(claim.Namespace, claim.Spec.DataSource.Name)
		}
		copies = append(copies, clone)
	}
	slices.SortFunc(copies, func(a, b liveCopy) int { return strings.Compare(a.name, b.name) })
	return copies, nil
}

// clonesAtOnce is false for a clone whose class has it wait for a pod.
func clonesAtOnce(claim *corev1.PersistentVolumeClaim, classes []storagev1.StorageClass) bool {
	source := claim.Spec.DataSource
	i := slices.IndexFunc(classes, func(c storagev1.StorageClass) bool { return c.Name == ptr.Deref(claim.Spec.StorageClassName, "") })
	return source != nil && source.Kind == "PersistentVolumeClaim" && claim.DeletionTimestamp == nil &&
		i >= 0 && !inspect.WaitsForConsumer(&classes[i])
}

func (o observation) snapshotCopy(snapshot *snapshotv1.VolumeSnapshot) liveCopy {
	c := liveCopy{name: "snapshot " + snapshot.Namespace + "/" + snapshot.Name}
	switch state, source := ptr.Deref(snapshot.Status, snapshotv1.VolumeSnapshotStatus{}), snapshot.Spec.Source; {
	case ptr.Deref(state.ReadyToUse, false):
	case state.Error != nil && ptr.Deref(state.Error.Message, "") != "":
		c.lacks, c.failed = *state.Error.Message, true
	case source.PersistentVolumeClaimName != nil:
		c.lacks = o.whyNotCopied(snapshot.Namespace, *source.PersistentVolumeClaimName)
	default:
		c.lacks = "its content " + ptr.Deref(source.VolumeSnapshotContentName, "") + " is not ready"
	}
	return c
}

func groupCopy(group *groupv1.VolumeGroupSnapshot) liveCopy {
	c := liveCopy{name: "group snapshot " + group.Namespace + "/" + group.Name}
	switch state := ptr.Deref(group.Status, groupv1.VolumeGroupSnapshotStatus{}); {
	case ptr.Deref(state.ReadyToUse, false):
	case state.Error != nil && ptr.Deref(state.Error.Message, "") != "":
		c.lacks, c.failed = *state.Error.Message, true
	default:
		c.lacks = "its claims are not copied yet"
	}
	return c
}

func (o observation) whyNotCopied(namespace, source string) string {
	switch claim := o.claims[client.ObjectKey{Namespace: namespace, Name: source}]; {
	case claim == nil:
		return "claim " + source + " does not exist"
	case claim.Status.Phase != corev1.ClaimBound:
		return "claim " + source + " is " + string(claim.Status.Phase)
	default:
		return "claim " + source + " is not copied yet"
	}
}
