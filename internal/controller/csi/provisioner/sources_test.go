package provisioner_test

import (
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/stowage/stowage/internal/controller/csi/sidecar"
	"github.com/stowage/stowage/internal/rules/provisioning"
	"github.com/stowage/stowage/internal/rules/snapshot"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

func TestFinalizersThatAStockProvisionerLeftOnSourcesAreRemoved(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{})
	w.Drive(sidecar.Options{})
	w.AddClass()
	source := w.AddClaim("source")
	w.Bound(source)
	w.Create(&snapshotv1.VolumeSnapshotClass{ObjectMeta: w.Global(), Driver: w.ID, DeletionPolicy: snapshotv1.VolumeSnapshotContentDelete})
	s := testworld.Add(w, &snapshotv1.VolumeSnapshot{ObjectMeta: w.Local("nightly"), Spec: snapshotv1.VolumeSnapshotSpec{
		VolumeSnapshotClassName: &w.ID, Source: snapshotv1.VolumeSnapshotSource{PersistentVolumeClaimName: &source.Name},
	}})
	w.Until(s, "to be ready", func() bool { return snapshot.Ready(s) })

	testworld.Edit(w, s, func(s *snapshotv1.VolumeSnapshot) { s.Finalizers = append(s.Finalizers, provisioning.RestoreFinalizer) })
	testworld.Edit(w, source, func(c *claim) {
		controllerutil.AddFinalizer(c, provisioning.CloneFinalizer)
		controllerutil.AddFinalizer(c, snapshot.ClaimFinalizer)
	})
	w.Delete(s)
	w.Delete(source)
	w.Gone(s)
	w.Gone(source)
	w.NothingLeft()
}
