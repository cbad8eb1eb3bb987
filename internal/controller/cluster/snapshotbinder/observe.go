package snapshotbinder

import (
	"context"
	"slices"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/rules/locality"
	rules "github.com/stowage/stowage/internal/rules/snapshot"
)

// observe reads what the rules need. Its Snapshot is nil if there is none.
func observe(ctx context.Context, from client.Reader, key client.ObjectKey) (o rules.Observed, err error) {
	o.Snapshot, err = read.Namespaced[snapshotv1.VolumeSnapshot](ctx, from, key.Namespace, key.Name)
	if o.Snapshot == nil {
		return o, err
	}
	if o.Content, err = read.Global[snapshotv1.VolumeSnapshotContent](ctx, from, rules.ContentName(o.Snapshot)); err != nil {
		return o, err
	}
	if o.Snapshot.DeletionTimestamp != nil {
		if o.Content != nil {
			o.Restoring, err = restoring(ctx, from, key.Namespace, key.Name)
		}
		return o, err
	}
	source := o.Snapshot.Spec.Source.PersistentVolumeClaimName
	if source == nil {
		return o, nil
	}
	o.Claim, err = read.Namespaced[corev1.PersistentVolumeClaim](ctx, from, key.Namespace, *source)
	if o.Claim == nil || o.Content != nil {
		return o, err
	}
	if o.Volume, err = read.Global[corev1.PersistentVolume](ctx, from, o.Claim.Spec.VolumeName); err != nil {
		return o, err
	}
	var classes snapshotv1.VolumeSnapshotClassList
	err = from.List(ctx, &classes)
	o.Classes = classes.Items
	return o, err
}

func restoring(ctx context.Context, from client.Reader, namespace string, snapshots ...string) ([]string, error) {
	var claims corev1.PersistentVolumeClaimList
	if err := from.List(ctx, &claims, client.InNamespace(namespace), client.UnsafeDisableDeepCopy); err != nil {
		return nil, err
	}
	var names []string
	for i := range claims.Items {
		if source, ok := rules.RestoresFrom(&claims.Items[i]); ok && slices.Contains(snapshots, source.Name) {
			names = append(names, claims.Items[i].Name)
		}
	}
	return names, nil
}

// onlyNode returns the one node that can reach a volume, or "".
func (r *reconciler) onlyNode(ctx context.Context, volume *corev1.PersistentVolume) (string, error) {
	if volume.Spec.NodeAffinity == nil {
		return "", nil
	}
	var nodes corev1.NodeList
	if err := r.client.List(ctx, &nodes, client.UnsafeDisableDeepCopy); err != nil {
		return "", err
	}
	found := ""
	for i := range nodes.Items {
		if !locality.Reaches(nodes.Items[i].Labels, volume) {
			continue
		}
		if found != "" {
			return "", nil
		}
		found = nodes.Items[i].Name
	}
	return found, nil
}
