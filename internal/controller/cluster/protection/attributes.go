package protection

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/pager"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/controller/kit/served"
	"github.com/stowage/stowage/internal/rules/protection"
)

var (
	claimsByAttributes  = index.New("protectedAttributesClass", &corev1.PersistentVolumeClaim{}, protection.AttributesClassesOfClaim)
	volumesByAttributes = index.New("protectedAttributesClass", &corev1.PersistentVolume{}, protection.AttributesClassesOfVolume)
)

// SetupAttributesClasses keeps a deleted VolumeAttributesClass for as long as a
// claim or a volume names it. Kubernetes 1.33 has no such kind until it is upgraded.
func SetupAttributesClasses(ctx context.Context, mgr manager.Manager) error {
	if err := index.Add(ctx, mgr, claimsByAttributes, volumesByAttributes); err != nil {
		return err
	}
	g := guard[*storagev1.VolumeAttributesClass]{mgr.GetClient(), protection.AttributesClassFinalizer, Options{},
		func(ctx context.Context, class *storagev1.VolumeAttributesClass) (bool, error) {
			return attributesInUse(ctx, mgr.GetClient(), mgr.GetAPIReader(), class.Name)
		}}
	named := handler.EnqueueRequestsFromMapFunc(func(_ context.Context, user client.Object) (requests []reconcile.Request) {
		for _, name := range attributesClassesOf(user) {
			requests = append(requests, reconcile.Request{NamespacedName: types.NamespacedName{Name: name}})
		}
		return requests
	})
	const name = "attributes-class-protection"
	return served.When(mgr, name, []client.Object{&storagev1.VolumeAttributesClass{}}, func(context.Context) error {
		return g.builder(mgr, name, &storagev1.VolumeAttributesClass{}).
			Watches(&corev1.PersistentVolumeClaim{}, named).
			Watches(&corev1.PersistentVolume{}, named).
			Complete(reconcile.AsReconciler(mgr.GetClient(), g))
	})
}

func attributesClassesOf(user runtime.Object) []string {
	if claim, ok := user.(*corev1.PersistentVolumeClaim); ok {
		return protection.AttributesClassesOfClaim(claim)
	}
	return protection.AttributesClassesOfVolume(user.(*corev1.PersistentVolume))
}

func attributesInUse(ctx context.Context, cached, live client.Reader, name string) (bool, error) {
	kinds := map[client.ObjectList]index.Index{
		&corev1.PersistentVolumeClaimList{}: claimsByAttributes, &corev1.PersistentVolumeList{}: volumesByAttributes,
	}
	for list, byClass := range kinds {
		if err := cached.List(ctx, list, byClass.Is(name), client.Limit(1)); err != nil || meta.LenList(list) > 0 {
			return true, err
		}
	}
	for empty := range kinds {
		err := pager.New(func(ctx context.Context, page metav1.ListOptions) (runtime.Object, error) {
			list := empty.DeepCopyObject().(client.ObjectList)
			return list, live.List(ctx, list, client.Limit(page.Limit), client.Continue(page.Continue))
		}).EachListItem(ctx, metav1.ListOptions{}, func(user runtime.Object) error {
			if slices.Contains(attributesClassesOf(user), name) {
				return errCacheBehind
			}
			return nil
		})
		if err != nil {
			return true, fmt.Errorf("look for users of the class: %w", err)
		}
	}
	return false, nil
}
