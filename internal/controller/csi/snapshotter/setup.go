// Package snapshotter takes and deletes the snapshots of one CSI driver, as its
// VolumeSnapshotContent objects ask. Package snapshotbinder writes those.
package snapshotter

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"

	"github.com/stowage/stowage/internal/controller/csi/driven"
	"github.com/stowage/stowage/internal/controller/kit/events"
	"github.com/stowage/stowage/internal/controller/kit/served"
	"github.com/stowage/stowage/internal/csiclient"
	rules "github.com/stowage/stowage/internal/rules/snapshot"
)

// Options configures Setup.
type Options = driven.Options

// Setup adds the snapshotter of a driver to the manager. It adds nothing for a
// driver that takes no snapshots, and starts once the cluster serves the snapshot API.
func Setup(_ context.Context, mgr manager.Manager, driver *csiclient.Driver, options Options) error {
	if !driver.ControllerCan(csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT) {
		return nil
	}
	scope, err := driven.NewScope(mgr, driver, options)
	if err != nil {
		return err
	}
	r := &reconciler{
		Scope: scope, client: mgr.GetClient(), live: mgr.GetAPIReader(), events: events.Recorder(mgr, "csi-snapshotter "+driver.Name),
	}
	ours := predicate.NewPredicateFuncs(func(object client.Object) bool { return r.mayServe(object.(*content)) })
	return served.When(mgr, "snapshotter", []client.Object{&content{}, &snapshotv1.VolumeSnapshotClass{}}, func(context.Context) error {
		return builder.ControllerManagedBy(mgr).Named("snapshotter").WithOptions(scope.Queue()).
			For(&content{}, builder.WithPredicates(ours, othersChanges)).
			Complete(r)
	})
}

// othersChanges leaves out the snapshotter's own reports of progress, which would cut its backoff short.
var othersChanges = predicate.Funcs{
	UpdateFunc: func(e event.UpdateEvent) bool {
		was, is := e.ObjectOld, e.ObjectNew
		return was.GetUID() != is.GetUID() || was.GetGeneration() != is.GetGeneration() ||
			was.GetLabels()[rules.NodeLabel] != is.GetLabels()[rules.NodeLabel] ||
			was.GetAnnotations()[rules.BeingDeletedAnnotation] != is.GetAnnotations()[rules.BeingDeletedAnnotation] ||
			is.GetDeletionTimestamp() != nil && was.GetDeletionTimestamp() == nil
	},
}
