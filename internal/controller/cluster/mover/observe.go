package mover

import (
	"context"
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/rules/move"
)

// Observer reads what the rules need for one claim. Whatever can decide the fate of data comes from Live.
type Observer struct {
	Live client.Reader
	// Cache has nodes and classes. It may be Live.
	Cache client.Reader
}

// Observe reads pods and capacities only if the rules need them, or for a plan that is wanted in any case.
// The transfers come first and the pods last, so that no object is older than the stage that relies on it.
func (o Observer) Observe(ctx context.Context, claim client.ObjectKey, plan bool) (*move.World, error) {
	w := move.NewWorld(time.Now())
	var transfers api.VolumeTransferList
	if err := o.Live.List(ctx, &transfers, client.MatchingLabels{api.NamespaceLabel: claim.Namespace}); err != nil {
		return nil, err
	}
	for i := range transfers.Items {
		w.Transfers = append(w.Transfers, &transfers.Items[i])
	}
	if err := errors.Join(o.addCluster(ctx, w), o.addClaim(ctx, w, claim)); err != nil {
		return nil, err
	}
	names := []string{claim.Name}
	for _, t := range w.TransfersOf(claim.Name) {
		for _, other := range t.Spec.With {
			names = append(names, other.Name)
		}
	}
	if plan || w.NeedsPods(claim.Name) {
		var pods corev1.PodList
		if err := o.Live.List(ctx, &pods, client.InNamespace(claim.Namespace)); err != nil {
			return nil, err
		}
		w.Pods = pods.Items
	}
	for i := 0; i < len(names); i++ {
		if slices.Index(names, names[i]) < i {
			continue
		}
		names = append(names, w.Beside(names[i])...)
		if i == 0 {
			continue
		}
		if err := o.addClaim(ctx, w, client.ObjectKey{Namespace: claim.Namespace, Name: names[i]}); err != nil {
			return nil, err
		}
	}
	if plan || w.Places(claim.Name) {
		var capacities storagev1.CSIStorageCapacityList
		if err := o.Live.List(ctx, &capacities); err != nil {
			return nil, err
		}
		w.Capacities = capacities.Items
	}
	return w, nil
}

func (o Observer) addCluster(ctx context.Context, w *move.World) error {
	var nodes corev1.NodeList
	var classes storagev1.StorageClassList
	err := errors.Join(o.Cache.List(ctx, &nodes, client.UnsafeDisableDeepCopy), o.Cache.List(ctx, &classes, client.UnsafeDisableDeepCopy))
	for i := range nodes.Items {
		w.Nodes[nodes.Items[i].Name] = &nodes.Items[i]
	}
	for i := range classes.Items {
		w.Classes[classes.Items[i].Name] = &classes.Items[i]
	}
	return err
}

// addClaim reads a claim, and what goes by its name.
func (o Observer) addClaim(ctx context.Context, w *move.World, key client.ObjectKey) (err error) {
	if w.Moves[key.Name], err = read.Namespaced[api.VolumeMove](ctx, o.Live, key.Namespace, key.Name); err != nil {
		return err
	}
	if w.Moves[key.Name] != nil {
		w.Restores[key.Name], err = read.Namespaced[api.VolumeRestore](ctx, o.Live, key.Namespace, key.Name)
	}
	if err != nil && !meta.IsNoMatchError(err) {
		return err
	}
	whole := specKeeper{o.Live, w.Specs}
	if w.Claims[key.Name], err = read.Namespaced[corev1.PersistentVolumeClaim](ctx, whole, key.Namespace, key.Name); err != nil {
		return err
	}
	var volumes []string
	if claim := w.Claims[key.Name]; claim != nil {
		volumes = append(volumes, claim.Spec.VolumeName)
	}
	for _, t := range w.TransfersOf(key.Name) {
		volumes = append(volumes, t.Spec.Volume)
		if t.Spec.NewVolume != nil {
			volumes = append(volumes, t.Spec.NewVolume.Name)
		}
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(volumes))) {
		if w.Volumes[name], err = read.Global[corev1.PersistentVolume](ctx, whole, name); err != nil {
			return err
		}
	}
	return nil
}
