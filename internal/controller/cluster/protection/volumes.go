package protection

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/rules/protection"
)

// SetupVolumes keeps a deleted volume for as long as it is Bound.
func SetupVolumes(_ context.Context, mgr manager.Manager, options Options) error {
	g := guard[*corev1.PersistentVolume]{mgr.GetClient(), protection.VolumeFinalizer, options,
		func(_ context.Context, volume *corev1.PersistentVolume) (bool, error) {
			return protection.VolumeInUse(volume), nil
		}}
	return g.builder(mgr, "volume-protection", &corev1.PersistentVolume{}).Complete(reconcile.AsReconciler(mgr.GetClient(), g))
}
