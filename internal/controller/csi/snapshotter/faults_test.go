package snapshotter_test

import (
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/grpc/codes"

	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

func TestEveryCallSurvivesEveryFault(t *testing.T) {
	t.Parallel()
	for name, operation := range map[string]testworld.Operation{
		"take": {Method: "CreateSnapshot", Begin: func(w *testworld.World) func() func() error {
			s := takeSnapshot(w)
			return func() func() error { return ready(w, s) }
		}},
		"take one that is deleted meanwhile": {Method: "CreateSnapshot", Begin: func(w *testworld.World) func() func() error {
			s := takeSnapshot(w)
			return func() func() error {
				w.Delete(s)
				return gone(w, s)
			}
		}},
		"delete": {Method: "DeleteSnapshot", Begin: func(w *testworld.World) func() func() error {
			s := takeSnapshot(w)
			testenv.Eventually(w, "the snapshot", ready(w, s))
			w.Delete(s)
			return func() func() error { return gone(w, s) }
		}},
	} {
		operation.Prepare = func(w *testworld.World) { addSnapshotClass(w, snapshotv1.VolumeSnapshotContentDelete, nil) }
		t.Run(name, func(t *testing.T) { testworld.SurvivesEveryFault(t, operation) })
	}
}

func TestAnyWriteMayBeTheLast(t *testing.T) {
	t.Parallel()
	w := testworld.WithData(t, faultdriver.Options{})
	addSnapshotClass(w, snapshotv1.VolumeSnapshotContentDelete, nil)
	s := takeSnapshot(w)
	w.DieAfterEveryWrite("the snapshot", ready(w, s))
	w.Delete(s)
	w.DieAfterEveryWrite("the deletion", gone(w, s))
}

func TestFailureAfterATimeoutDoesNotLeakTheSnapshot(t *testing.T) {
	t.Parallel()
	w := testworld.WithData(t, faultdriver.Options{})
	addSnapshotClass(w, snapshotv1.VolumeSnapshotContentDelete, nil)
	w.Driver.Inject("CreateSnapshot", faultdriver.Fault{AfterEffect: true, Code: codes.DeadlineExceeded, Times: 1})
	heal := w.Driver.Inject("CreateSnapshot", faultdriver.Fault{Code: codes.Internal})
	w.Start()
	s := takeSnapshot(w)
	awaitError(w, s, "Internal")
	w.Delete(s)
	w.Await("the content's deletion to begin", func() bool { return testworld.Read(w, contentOf(s)).DeletionTimestamp != nil })
	asked := w.Driver.Calls("CreateSnapshot")
	w.Await("another failure", func() bool { return w.Driver.Calls("CreateSnapshot") > asked })
	heal()
	testenv.Eventually(t, "the deletion", gone(w, s))
}
