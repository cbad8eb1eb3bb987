//go:build linux || darwin

package fsck

import (
	"cmp"
	"context"
	"fmt"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/rules/locality"
)

// objects is what a cluster says about one kind of entry.
type objects struct {
	// handles holds every ID that is referred to, on whichever node, since a store can be moved.
	handles map[string]bool
	// local lists the objects whose data should be in this store.
	local []object
	// owners is keyed by UID, which the name of an entry ends in.
	owners map[string]owner
}

type object struct{ name, handle, claim string }

type owner struct {
	name    string
	waiting bool
}

func readVolumes(ctx context.Context, cluster client.Reader, view *store.View) (objects, error) {
	o := objects{handles: map[string]bool{}, owners: map[string]owner{}}
	// Claims come first: one that is no longer pending has its volume by now.
	var claims corev1.PersistentVolumeClaimList
	if err := cluster.List(ctx, &claims); err != nil {
		return o, fmt.Errorf("list claims: %w", err)
	}
	for _, claim := range claims.Items {
		o.owners[string(claim.UID)] = owner{claim.Namespace + "/" + claim.Name, claim.Spec.VolumeName == ""}
	}
	var volumes corev1.PersistentVolumeList
	if err := cluster.List(ctx, &volumes); err != nil {
		return o, fmt.Errorf("list volumes: %w", err)
	}
	node := locality.Local(view.Node)
	for _, pv := range volumes.Items {
		if pv.Spec.CSI == nil || pv.Spec.CSI.Driver != driver.Name {
			continue
		}
		found := object{name: "PersistentVolume " + pv.Name, handle: pv.Spec.CSI.VolumeHandle}
		if ref := pv.Spec.ClaimRef; ref != nil {
			found.claim = ref.Namespace + "/" + ref.Name
		}
		o.handles[found.handle] = true
		if node.Has(&pv) {
			o.local = append(o.local, found)
		}
	}
	return o, nil
}

func readSnapshots(ctx context.Context, cluster client.Reader, view *store.View) (objects, error) {
	o := objects{handles: map[string]bool{}, owners: map[string]owner{}}
	var contents snapshotv1.VolumeSnapshotContentList
	if err := cluster.List(ctx, &contents); err != nil && !meta.IsNoMatchError(err) {
		return o, fmt.Errorf("list snapshot contents: %w", err)
	}
	for _, content := range contents.Items {
		if content.Spec.Driver != driver.Name {
			continue
		}
		status := cmp.Or(content.Status, &snapshotv1.VolumeSnapshotContentStatus{})
		handle := cmp.Or(content.Spec.Source.SnapshotHandle, status.SnapshotHandle)
		if handle == nil {
			o.owners[string(content.Spec.VolumeSnapshotRef.UID)] = owner{content.Name, true}
			continue
		}
		o.handles[*handle] = true
		source := content.Spec.Source.VolumeHandle
		if locality.Local(view.Node).HasContent(&content) || source != nil && !absent(view, store.Volume, *source) {
			o.local = append(o.local, object{name: "VolumeSnapshotContent " + content.Name, handle: *handle})
		}
	}
	return o, nil
}
