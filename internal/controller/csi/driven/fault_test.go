package driven_test

import (
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/grpc/codes"

	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func TestEveryCallSurvivesEveryFault(t *testing.T) {
	t.Parallel()
	// Each operation brings about its call, and once that is disturbed returns the check of a good end.
	operations := []struct {
		name, method string
		begin        func(w *world) (disturbed func() (done func() error))
	}{
		{"expand", "ControllerExpandVolume", func(w *world) func() func() error {
			w.request("2Gi")
			return func() func() error { return w.grown("2Gi") }
		}},
		{"modify", "ControllerModifyVolume", func(w *world) func() func() error {
			w.addTier("fast")
			w.chooseTier("fast")
			return func() func() error { return w.hasTier("fast") }
		}},
		{"take a snapshot", "CreateSnapshot", func(w *world) func() func() error {
			s := w.takeSnapshot()
			return func() func() error { return w.ready(s) }
		}},
		{"take a snapshot that is deleted meanwhile", "CreateSnapshot", func(w *world) func() func() error {
			s := w.takeSnapshot()
			return func() func() error {
				w.delete(s)
				return w.gone(s)
			}
		}},
		{"delete a snapshot", "DeleteSnapshot", func(w *world) func() func() error {
			s := w.takeSnapshot()
			testenv.Eventually(w, "the snapshot", w.ready(s))
			w.delete(s)
			return func() func() error { return w.gone(s) }
		}},
	}
	faults := map[string]faultdriver.Fault{
		"times out after taking effect": {AfterEffect: true, Code: codes.DeadlineExceeded},
		"fails":                         {Code: codes.Internal},
		"is cut off before its effect":  {Hang: true},
		"is cut off after its effect":   {AfterEffect: true, Hang: true},
	}
	for _, operation := range operations {
		for name, fault := range faults {
			t.Run(operation.name+"/"+name, func(t *testing.T) {
				t.Parallel()
				w := newWorld(t, faultdriver.Options{})
				w.addSnapshotClass(snapshotv1.VolumeSnapshotContentDelete, nil)
				heal := w.driver.Inject(operation.method, fault)
				kill := w.start()
				disturbed := operation.begin(w)
				w.await("the call", func() bool { return w.driver.Calls(operation.method) > 0 })
				done := disturbed()
				if fault.Hang {
					kill()
					heal()
					w.start()
				}
				heal()
				testenv.Eventually(t, "a good end", done)
			})
		}
	}
}

func TestFailureAfterATimeoutDoesNotLeakTheSnapshot(t *testing.T) {
	t.Parallel()
	w := newWorld(t, faultdriver.Options{})
	w.addSnapshotClass(snapshotv1.VolumeSnapshotContentDelete, nil)
	w.driver.Inject("CreateSnapshot", faultdriver.Fault{AfterEffect: true, Code: codes.DeadlineExceeded, Times: 1})
	heal := w.driver.Inject("CreateSnapshot", faultdriver.Fault{Code: codes.Internal})
	w.start()
	s := w.takeSnapshot()
	w.awaitError(s, "Internal")
	w.delete(s)
	w.await("the content's deletion to begin", func() bool { return read(w, contentOf(s)).DeletionTimestamp != nil })
	asked := w.driver.Calls("CreateSnapshot")
	w.await("another failure", func() bool { return w.driver.Calls("CreateSnapshot") > asked })
	heal()
	testenv.Eventually(t, "the deletion", w.gone(s))
}

func TestAnyWriteMayBeTheLast(t *testing.T) {
	t.Parallel()
	w := newWorld(t, faultdriver.Options{})
	w.request("2Gi")
	w.dieAfterEveryWrite("the expansion", w.grown("2Gi"))
	w.addTier("fast")
	w.chooseTier("fast")
	w.dieAfterEveryWrite("the modification", w.hasTier("fast"))
	w.addSnapshotClass(snapshotv1.VolumeSnapshotContentDelete, nil)
	s := w.takeSnapshot()
	w.dieAfterEveryWrite("the snapshot", w.ready(s))
	w.delete(s)
	w.dieAfterEveryWrite("the deletion", w.gone(s))
}
