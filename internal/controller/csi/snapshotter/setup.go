// Package snapshotter takes and deletes the snapshots of one CSI driver, as its
// VolumeSnapshotContents and VolumeGroupSnapshotContents ask. Package snapshotbinder writes those.
package snapshotter

import (
	"context"
	"errors"

	"github.com/container-storage-interface/spec/lib/go/csi"
	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"k8s.io/client-go/tools/record"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/stowage/stowage/internal/controller/csi/driven"
	"github.com/stowage/stowage/internal/controller/kit/events"
	"github.com/stowage/stowage/internal/controller/kit/groupapi"
	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/controller/kit/served"
	"github.com/stowage/stowage/internal/csiclient"
	rules "github.com/stowage/stowage/internal/rules/snapshot"
)

// Options configures Setup.
type Options = driven.Options

// Setup adds the snapshotter of a driver to the manager, for snapshots and for groups of them. Each starts only
// for a driver that takes them, and once the cluster serves their API.
func Setup(_ context.Context, mgr manager.Manager, driver *csiclient.Driver, options Options) error {
	scope, err := driven.NewScope(mgr, driver, options)
	if err != nil {
		return err
	}
	return errors.Join(setUpSnapshots(mgr, scope), setUpGroups(mgr, scope))
}

func setUpSnapshots(mgr manager.Manager, scope *driven.Scope) error {
	if !scope.Driver.ControllerCan(csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT) && !takesGroups(scope.Driver) {
		return nil
	}
	r := &reconciler{Scope: scope, books: books[content, *content]{
		client: mgr.GetClient(), live: mgr.GetAPIReader(), events: recorder(mgr, scope), driver: scope.Driver.Name,
		noun: "Snapshot", finalizer: rules.ContentFinalizer, beingCreated: rules.BeingCreatedAnnotation,
		decide: rules.DecideContent, markFailed: rules.MarkContentFailed, faultless: faultless,
	}}
	ours := predicate.NewPredicateFuncs(func(object client.Object) bool { return r.mayServe(object.(*content)) })
	return served.When(mgr, "snapshotter", []client.Object{&content{}, &snapshotv1.VolumeSnapshotClass{}}, func(context.Context) error {
		return builder.ControllerManagedBy(mgr).Named("snapshotter").WithOptions(scope.Queue()).
			For(&content{}, builder.WithPredicates(ours, othersChanges(rules.BeingDeletedAnnotation))).
			Complete(r)
	})
}

func setUpGroups(mgr manager.Manager, scope *driven.Scope) error {
	if !takesGroups(scope.Driver) {
		return nil
	}
	const name = "group-snapshotter"
	return groupapi.When(mgr, name, []client.ObjectList{&groupv1.VolumeGroupSnapshotContentList{}},
		func(ctx context.Context, api groupapi.API) error {
			if scope.Home != nil {
				if err := index.Add(ctx, mgr, index.VolumesByDisk); err != nil {
					return err
				}
			}
			g := &groupReconciler{Scope: scope, volumes: mgr.GetClient(), books: books[groupContent, *groupContent]{
				client: api.GetClient(), live: api.GetAPIReader(), events: recorder(mgr, scope), driver: scope.Driver.Name,
				noun: "GroupSnapshot", finalizer: rules.GroupContentFinalizer, beingCreated: rules.GroupBeingCreatedAnnotation,
				decide: rules.DecideGroupContent, markFailed: rules.MarkGroupContentFailed, faultless: faultlessGroup,
			}}
			ours := predicate.NewPredicateFuncs(func(object client.Object) bool { return g.mayServe(object.(*groupContent)) })
			return builder.ControllerManagedBy(mgr).Named(name).WithOptions(scope.Queue()).
				WatchesRawSource(source.Kind[client.Object](api.GetCache(), &groupContent{}, &handler.EnqueueRequestForObject{},
					ours, othersChanges(rules.GroupBeingDeletedAnnotation))).
				Complete(g)
		})
}

func takesGroups(driver *csiclient.Driver) bool {
	return driver.GroupCan(csi.GroupControllerServiceCapability_RPC_CREATE_DELETE_GET_VOLUME_GROUP_SNAPSHOT)
}

func recorder(mgr manager.Manager, scope *driven.Scope) record.EventRecorder {
	return events.Recorder(mgr, "csi-snapshotter "+scope.Driver.Name)
}

// othersChanges leaves out the snapshotter's own reports of progress, which would cut its backoff short.
func othersChanges(beingDeleted string) predicate.Predicate {
	return predicate.Funcs{UpdateFunc: func(e event.UpdateEvent) bool {
		was, is := e.ObjectOld, e.ObjectNew
		return was.GetUID() != is.GetUID() || was.GetGeneration() != is.GetGeneration() ||
			was.GetLabels()[rules.NodeLabel] != is.GetLabels()[rules.NodeLabel] ||
			was.GetAnnotations()[beingDeleted] != is.GetAnnotations()[beingDeleted] ||
			is.GetDeletionTimestamp() != nil && was.GetDeletionTimestamp() == nil
	}}
}
