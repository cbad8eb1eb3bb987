package snapshotter_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/grpc/codes"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

func TestACopyThatOutlastsItsCallShowsNoError(t *testing.T) {
	t.Parallel()
	w := testworld.WithData(t, faultdriver.Options{Name: api.Driver})
	addSnapshotClass(w, snapshotv1.VolumeSnapshotContentDelete, nil)
	heal := w.Driver.Inject("CreateSnapshot", faultdriver.Fault{Code: codes.Unavailable})
	w.Start()
	s := takeSnapshot(w)
	awaitError(w, s, "Unavailable")

	t.Log("the error of an earlier attempt goes too")
	heal()
	heal = w.Driver.Inject("CreateSnapshot", faultdriver.Fault{Code: codes.DeadlineExceeded})
	w.Until(s, "to show no error", func() bool { return testworld.Read(w, &snapshot{ObjectMeta: w.Local(s.Name)}).Status.Error == nil })
	heal()
	testenv.Eventually(t, "the snapshot", ready(w, s))
}

func TestAScheduleTakesAndFreesAnotherDriversSnapshots(t *testing.T) {
	t.Parallel()
	w := testworld.WithData(t, faultdriver.Options{})
	addSnapshotClass(w, snapshotv1.VolumeSnapshotContentRetain, nil)
	w.Start()
	w.RunController(w.Config, controller.Options{Controllers: []string{"snapshot-schedule-controller"}})
	byHand := takeSnapshot(w)
	testenv.Eventually(t, "the snapshot", ready(w, byHand))
	theirs := w.Driver.Snapshots()[0].ID

	schedule := &api.SnapshotSchedule{ObjectMeta: w.Local("often"), Spec: api.ScheduleSpec{Schedule: "@every 2s", Keep: api.Keep{Last: 1}}}
	w.Create(schedule)
	await := func(what string, holds func(ids []string) bool) (ids []string) {
		testenv.Eventually(t, what, func() error {
			ids = nil
			for _, s := range w.Driver.Snapshots() {
				ids = append(ids, s.ID)
			}
			i := slices.Index(ids, theirs)
			if i < 0 {
				t.Fatal("the schedule deleted a snapshot that it did not make")
			}
			if ids = slices.Delete(ids, i, i+1); !holds(ids) {
				return fmt.Errorf("the driver has %v", ids)
			}
			return nil
		})
		return ids
	}
	first := await("the first run", func(ids []string) bool { return len(ids) > 0 })[0]
	await("its snapshot to expire", func(ids []string) bool { return len(ids) > 0 && !slices.Contains(ids, first) })

	t.Log("while the driver fails, the last good one stays")
	w.Driver.Inject("CreateSnapshot", faultdriver.Fault{Code: codes.ResourceExhausted})
	w.Until(schedule, "to fail", func() bool { return strings.Contains(schedule.Status.Message, "ResourceExhausted") })
	failed := schedule.Status.LastScheduleTime
	w.Until(schedule, "to run again", func() bool { return schedule.Status.LastScheduleTime.After(failed.Time) })
	await("one to be left", func(ids []string) bool { return len(ids) == 1 })
	w.Delete(schedule)
}
