// Package groupapi reaches the group snapshot API in whichever version a cluster serves.
//
// Its v1 and v1beta2 have the same fields, so the types of v1 stand for both. A scheme can give a type only one version,
// which is not known when the manager starts. Hence groups have a scheme, a cache and a client of their own.
package groupapi

import (
	"context"
	"net/http"

	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/cluster"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/stowage/stowage/internal/controller/kit/contain"
	"github.com/stowage/stowage/internal/controller/kit/served"
)

// API has the three kinds of group snapshots, and no others.
type API struct {
	cluster.Cluster
	Version schema.GroupVersion
}

// When calls setup once the cluster serves the API, and the lists can be read. A role from before group snapshots
// thus loses them and nothing else.
func When(mgr manager.Manager, name string, lists []client.ObjectList, setup func(context.Context, API) error) error {
	var api API
	return served.Once(mgr, name, func(ctx context.Context) (err error) {
		if api, err = connect(mgr); err != nil {
			return err
		}
		for _, list := range lists {
			if err := api.GetAPIReader().List(ctx, list, client.Limit(1)); err != nil {
				return err
			}
		}
		return nil
	}, func(ctx context.Context) error {
		if err := mgr.Add(api.Cluster); err != nil {
			return err
		}
		return setup(ctx, api)
	})
}

func connect(mgr manager.Manager) (API, error) {
	kind := schema.GroupKind{Group: groupv1.GroupName, Kind: "VolumeGroupSnapshotContent"}
	mapping, err := mgr.GetRESTMapper().RESTMapping(kind, "v1", "v1beta2")
	if err != nil {
		return API{}, err
	}
	api, scheme := API{Version: mapping.GroupVersionKind.GroupVersion()}, runtime.NewScheme()
	scheme.AddKnownTypes(api.Version,
		&groupv1.VolumeGroupSnapshot{}, &groupv1.VolumeGroupSnapshotList{},
		&groupv1.VolumeGroupSnapshotContent{}, &groupv1.VolumeGroupSnapshotContentList{},
		&groupv1.VolumeGroupSnapshotClass{}, &groupv1.VolumeGroupSnapshotClassList{})
	metav1.AddToGroupVersion(scheme, api.Version)
	api.Cluster, err = cluster.New(mgr.GetConfig(), func(o *cluster.Options) {
		o.Scheme, o.Logger, o.HTTPClient = scheme, mgr.GetLogger(), mgr.GetHTTPClient()
		o.MapperProvider = func(*rest.Config, *http.Client) (meta.RESTMapper, error) { return mgr.GetRESTMapper(), nil }
		o.Cache = cache.Options{DefaultTransform: cache.TransformStripManagedFields(), NewInformer: contain.NewInformer}
	})
	return api, err
}
