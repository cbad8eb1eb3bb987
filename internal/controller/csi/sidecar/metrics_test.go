package sidecar_test

import (
	"fmt"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/metrics"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/controller/csi/sidecar"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

func TestADriversHistogramsExistBeforeTheirFirstSample(t *testing.T) {
	w := testworld.WithDriver(t, faultdriver.Options{})
	w.InstallSnapshots()
	w.RunController(w.Config, controller.Options{})
	w.Drive(sidecar.Options{})
	testworld.Add(w, &snapshotv1.VolumeSnapshotClass{
		ObjectMeta: w.Global(), Driver: w.Driver.Name, DeletionPolicy: snapshotv1.VolumeSnapshotContentDelete,
	})
	testenv.Eventually(t, "the series", func() error {
		missing := sets.New("stowage_provision_seconds", "stowage_attach_seconds", "stowage_expand_seconds",
			"stowage_modify_seconds", "stowage_snapshot_ready_seconds")
		families, err := metrics.Registry.Gather()
		for _, family := range families {
			for _, series := range family.GetMetric() {
				if labels := series.GetLabel(); len(labels) > 0 && labels[0].GetValue() == w.Driver.Name {
					missing.Delete(family.GetName())
				}
			}
		}
		if len(missing) > 0 {
			return fmt.Errorf("%v are missing", sets.List(missing))
		}
		return err
	})
}
