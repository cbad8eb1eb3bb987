package snapshotbinder

import (
	"context"

	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/rules/attachment"
	rules "github.com/stowage/stowage/internal/rules/snapshot"
)

// observe reads what the rules need: the kinds of groups from one reader, and all others from the second.
func (g *groupReconciler) observe(
	ctx context.Context, groups, from client.Reader, key client.ObjectKey,
) (o rules.GroupObserved, err error) {
	o.Name, o.APIVersion = key.Name, g.api.Version.String()
	// Members come first, since one that is newer than the reading of its group would pass for a stray.
	var snapshots snapshotv1.VolumeSnapshotList
	if err := from.List(ctx, &snapshots, client.InNamespace(key.Namespace), client.UnsafeDisableDeepCopy); err != nil {
		return o, err
	}
	for i := range snapshots.Items {
		o.Snapshots = append(o.Snapshots, &snapshots.Items[i])
	}
	if o.Group, err = read.Namespaced[rules.Group](ctx, groups, key.Namespace, key.Name); o.Group == nil {
		return o, err
	}
	if o.Content, err = read.Global[rules.GroupContent](ctx, groups, rules.GroupContentName(o.Group)); err != nil {
		return o, err
	}
	o.Contents = map[string]*snapshotContent{}
	for _, name := range o.WantedContents() {
		if o.Contents[name], err = read.Global[snapshotContent](ctx, from, name); err != nil {
			return o, err
		}
	}
	switch {
	case o.Group.DeletionTimestamp != nil:
		var names []string
		for _, m := range o.Owned() {
			names = append(names, m.Snapshot.Name)
		}
		o.Restoring, err = restoring(ctx, from, key.Namespace, names...)
	case o.Content != nil:
		o.Volumes, err = g.volumesOf(ctx, o.Content)
	default:
		var classes groupv1.VolumeGroupSnapshotClassList
		if err := groups.List(ctx, &classes); err != nil {
			return o, err
		}
		o.Classes = classes.Items
		o.Sources, err = g.sourcesOf(ctx, from, o.Group)
	}
	return o, err
}

// sourcesOf finds none for a selector that is not valid, which the rules report.
func (g *groupReconciler) sourcesOf(ctx context.Context, from client.Reader, group *rules.Group) (sources []rules.Source, _ error) {
	selector, invalid := metav1.LabelSelectorAsSelector(group.Spec.Source.Selector)
	if invalid != nil || group.Spec.Source.Selector == nil {
		return nil, nil
	}
	var claims corev1.PersistentVolumeClaimList
	err := from.List(ctx, &claims, client.InNamespace(group.Namespace), client.MatchingLabelsSelector{Selector: selector})
	for i := 0; i < len(claims.Items) && err == nil; i++ {
		s := rules.Source{Claim: &claims.Items[i]}
		if s.Volume, err = read.Global[corev1.PersistentVolume](ctx, from, s.Claim.Spec.VolumeName); s.Volume != nil {
			s.Node, err = g.onlyNode(ctx, s.Volume)
		}
		sources = append(sources, s)
	}
	return sources, err
}

// volumesOf leaves out a volume that has passed to another namespace, whose claim is none of the group's.
func (g *groupReconciler) volumesOf(ctx context.Context, content *rules.GroupContent) (map[string]*corev1.PersistentVolume, error) {
	found := map[string]*corev1.PersistentVolume{}
	for _, handle := range content.Spec.Source.VolumeHandles {
		var volumes corev1.PersistentVolumeList
		disk := attachment.Disk{Driver: content.Spec.Driver, Handle: handle}
		if err := g.client.List(ctx, &volumes, index.VolumesByDisk.Is(disk.String()), client.UnsafeDisableDeepCopy); err != nil {
			return nil, err
		}
		for i := range volumes.Items {
			if ref := volumes.Items[i].Spec.ClaimRef; ref != nil && ref.Namespace == content.Spec.VolumeGroupSnapshotRef.Namespace {
				found[handle] = &volumes.Items[i]
			}
		}
	}
	return found, nil
}
