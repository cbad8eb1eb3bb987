package csiclient_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
)

func connect(t *testing.T, address string, opts csiclient.Options) *csiclient.Driver {
	t.Helper()
	driver, err := csiclient.Connect(t.Context(), address, opts)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = driver.Close() })
	return driver
}

func TestConnectWaitsForTheSocketAndForReadiness(t *testing.T) {
	late := filepath.Join(t.TempDir(), "csi.sock")
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err := csiclient.Connect(ctx, late, csiclient.Options{})
	if !errors.Is(err, context.DeadlineExceeded) || !strings.Contains(err.Error(), late) {
		t.Fatalf("connecting to nothing: %v", err)
	}

	fake := faultdriver.Start(t, faultdriver.Options{Topology: true})
	fake.Inject("Probe", faultdriver.Fault{Code: codes.FailedPrecondition, Times: 1})
	fake.Inject("ControllerGetCapabilities", faultdriver.Fault{Code: codes.Unavailable, Times: 1})
	time.AfterFunc(20*time.Millisecond, func() { _ = os.Symlink(fake.Address, late) })
	driver := connect(t, "unix://"+late, csiclient.Options{})
	if driver.Name != fake.Name || !driver.HasTopology() || !driver.HasExpansion(csi.PluginCapability_VolumeExpansion_ONLINE) ||
		fake.Calls("Probe") != 3 {
		t.Errorf("connected to %q after %d probes", driver.Name, fake.Calls("Probe"))
	}
}

func TestAControllerPluginNeedNotServeNodes(t *testing.T) {
	fake := faultdriver.Start(t, faultdriver.Options{})
	fake.Inject("NodeGetCapabilities", faultdriver.Fault{Code: codes.Unimplemented})
	connect(t, fake.Address, csiclient.Options{})
	if _, err := csiclient.Connect(t.Context(), fake.Address,
		csiclient.Options{Services: csiclient.NodeService}); status.Code(err) != codes.Unimplemented {
		t.Errorf("a node connected to a controller plugin: %v", err)
	}
}

func TestOnlyWhatTheDriverOffersIsCalled(t *testing.T) {
	fake := faultdriver.Start(t, faultdriver.Options{
		Without: []csi.ControllerServiceCapability_RPC_Type{csi.ControllerServiceCapability_RPC_GET_CAPACITY},
	})
	_, err := connect(t, fake.Address, csiclient.Options{}).GetCapacity(t.Context(), &csi.GetCapacityRequest{})
	if csiclient.Classify(err) != csiclient.Infeasible || fake.Calls("GetCapacity") > 0 {
		t.Errorf("%d calls, and the error %v", fake.Calls("GetCapacity"), err)
	}
}

func TestErrorsAreClassifiedAndHoldNoSecret(t *testing.T) {
	fake := faultdriver.Start(t, faultdriver.Options{})
	driver := connect(t, fake.Address, csiclient.Options{})
	for code, want := range map[codes.Code]csiclient.Outcome{
		codes.DeadlineExceeded: csiclient.MayHaveHappened, codes.Unavailable: csiclient.MayHaveHappened,
		codes.Aborted:  csiclient.MayHaveHappened,
		codes.Internal: csiclient.Final, codes.ResourceExhausted: csiclient.Final, codes.FailedPrecondition: csiclient.Final,
		codes.InvalidArgument: csiclient.Infeasible, codes.OutOfRange: csiclient.Infeasible,
	} {
		fake.Inject("DeleteVolume", faultdriver.Fault{Code: code, Message: "for admin with admin-pass", Times: 1})
		_, err := driver.DeleteVolume(t.Context(), &csi.DeleteVolumeRequest{
			VolumeId: "disk", Secrets: map[string]string{"user": "admin", "password": "admin-pass\n", "none": ""},
		})
		got := csiclient.Classify(err)
		if got != want || status.Code(err) != code || !strings.HasSuffix(err.Error(), "for [secret] with [secret]") {
			t.Errorf("%s gave the outcome %d, want %d, and the error %q", code, got, want, err)
		}
	}
	if series := testutil.CollectAndCount(csiclient.Metrics()); series < 8 {
		t.Errorf("%d series for eight codes", series)
	}
}

func TestCallsTakeTurnsOnAVolumeButNotAcrossVolumes(t *testing.T) {
	fake := faultdriver.Start(t, faultdriver.Options{})
	driver := connect(t, fake.Address, csiclient.Options{})
	entered, release := make(chan struct{}), make(chan struct{})
	fake.Inject("ControllerUnpublishVolume", faultdriver.Fault{Hook: func(context.Context, proto.Message) {
		close(entered)
		<-release
	}})
	var overlapped atomic.Bool
	fake.Inject("DeleteVolume", faultdriver.Fault{Hook: func(_ context.Context, request proto.Message) {
		select {
		case <-release:
		default:
			overlapped.CompareAndSwap(false, request.(*csi.DeleteVolumeRequest).GetVolumeId() == "busy")
		}
	}})
	remove := func(ctx context.Context, id string) error {
		_, err := driver.DeleteVolume(ctx, &csi.DeleteVolumeRequest{VolumeId: id})
		return err
	}

	var calls sync.WaitGroup
	var first, second error
	calls.Go(func() {
		_, first = driver.ControllerUnpublishVolume(t.Context(), &csi.ControllerUnpublishVolumeRequest{VolumeId: "busy", NodeId: "a"})
	})
	<-entered
	calls.Go(func() { second = remove(t.Context(), "busy") })
	impatient, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if err := remove(impatient, "busy"); status.Code(err) != codes.DeadlineExceeded {
		t.Errorf("a call that had to wait returned %v", err)
	}
	other := remove(t.Context(), "idle")
	close(release)
	calls.Wait()
	if err := errors.Join(first, second, other); err != nil || overlapped.Load() {
		t.Errorf("overlapped: %t, errors: %v", overlapped.Load(), err)
	}
}

func TestReadWriteOnceWithReadOnlyManyIsOneModeOnlyOnANode(t *testing.T) {
	driver := connect(t, faultdriver.Start(t, faultdriver.Options{}).Address, csiclient.Options{})
	use := csiclient.Use{AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce, corev1.ReadOnlyMany}, Block: true}
	if _, err := driver.ControllerCapability(use); err == nil {
		t.Error("the controller merged the two")
	}
	got, err := driver.NodeCapability(use)
	if err != nil || got.GetBlock() == nil || got.GetAccessMode().GetMode() != csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER {
		t.Errorf("the node got %v, %v", got, err)
	}
}
