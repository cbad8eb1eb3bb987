package resizer_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/stowage/stowage/internal/rules/expansion"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

func awaitState(w *testworld.World, state corev1.ClaimResourceStatus) {
	w.Helper()
	w.Await(string(state), func() bool { return expansion.State(w.Data()) == state })
}

func expandOnNode(w *testworld.World) {
	w.Helper()
	awaitState(w, corev1.PersistentVolumeClaimNodeResizePending)
	plan := expansion.DecideNode(w.Data(), w.DataVolume(), time.Now())
	if plan.Step != expansion.Expand {
		w.Fatalf("the node's plan is %+v", plan)
	}
	testworld.EditStatus(w, w.Data(), expansion.MarkNodeStarted)
	testworld.EditStatus(w, w.Data(), func(c *claim) { expansion.MarkFinished(c, plan.Size) })
}

func sizesAsked(w *testworld.World) (sizes []int64) {
	for _, request := range faultdriver.Requests[*csi.ControllerExpandVolumeRequest](w.Driver) {
		sizes = append(sizes, request.GetCapacityRange().GetRequiredBytes()/testworld.GiB)
	}
	return sizes
}

func TestExpansionPassesSecretsAndEndsWithoutANode(t *testing.T) {
	t.Parallel()
	w := testworld.WithData(t, faultdriver.Options{}, func(v *volume) {
		v.Spec.CSI.ControllerExpandSecretRef = &corev1.SecretReference{Namespace: v.Name, Name: "key"}
	})
	w.Start()
	w.Request("2Gi")
	w.Told(w.Data(), "VolumeResizeFailed", "key")
	w.AddSecret()
	testenv.Eventually(t, "the expansion", w.Grown("2Gi"))

	requests := faultdriver.Requests[*csi.ControllerExpandVolumeRequest](w.Driver)
	if len(requests) != 1 || requests[0].GetSecrets()["token"] != "sesame" || requests[0].GetVolumeCapability().GetMount() == nil {
		t.Errorf("the driver got %v", requests)
	}
	if w.Data().Annotations[expansion.NodeNotRequiredAnnotation] != "true" {
		t.Error("the claim does not tell nodes that they have nothing to do")
	}
}

func TestExpansionHandsOverToTheNodeAndThenTakesUpALargerRequest(t *testing.T) {
	t.Parallel()
	w := testworld.WithData(t, faultdriver.Options{NodeExpansion: true})
	w.Start()
	w.Request("2Gi")
	awaitState(w, corev1.PersistentVolumeClaimNodeResizePending)
	if have, before := w.Data().Status.Capacity.Storage().String(),
		w.DataVolume().Annotations[expansion.PreResizeCapacityAnnotation]; have != "1Gi" || before != "1Gi" {
		t.Errorf("before the node's part the claim has %s and the volume remembers %q", have, before)
	}
	w.Request("3Gi")
	expandOnNode(w)
	w.Await("the second expansion", func() bool { return w.DataVolume().Spec.Capacity.Storage().Value() == 3*testworld.GiB })
	expandOnNode(w)
	testenv.Eventually(t, "both expansions", w.Grown("3Gi"))
}

func TestNodeOnlyDriverIsNotCalledAndCanRecover(t *testing.T) {
	t.Parallel()
	w := testworld.WithData(t, faultdriver.Options{
		Without: []csi.ControllerServiceCapability_RPC_Type{csi.ControllerServiceCapability_RPC_EXPAND_VOLUME},
	})
	w.Start()
	w.Request("9Gi")
	awaitState(w, corev1.PersistentVolumeClaimNodeResizePending)
	testworld.EditStatus(w, w.Data(), func(c *claim) { expansion.MarkNodeFailed(c, "too large", true, time.Now()) })
	w.Request("2Gi")
	expandOnNode(w)
	testenv.Eventually(t, "the smaller expansion", w.Grown("2Gi"))
	if asked := sizesAsked(w); asked != nil {
		t.Errorf("the driver was asked for %v", asked)
	}
}

func TestAskingForLessRecoversFromASizeThatCannotBeMet(t *testing.T) {
	t.Parallel()
	w := testworld.WithData(t, faultdriver.Options{MaxBytes: 4 * testworld.GiB})
	kill := w.Start()
	w.Request("100Gi")
	awaitState(w, corev1.PersistentVolumeClaimControllerResizeInfeasible)
	kill()
	w.Start()
	w.Request("3Gi")
	testenv.Eventually(t, "the smaller expansion", w.Grown("3Gi"))
	if asked := fmt.Sprint(sizesAsked(w)); asked != "[100 3]" {
		t.Errorf("the driver was asked for %s GiB", asked)
	}
}

func TestAnUnansweredSizeStandsWhenTheRequestIsLowered(t *testing.T) {
	t.Parallel()
	w := testworld.WithData(t, faultdriver.Options{})
	heal := w.Driver.Inject("ControllerExpandVolume", faultdriver.Fault{AfterEffect: true, Code: codes.DeadlineExceeded})
	w.Start()
	w.Request("5Gi")
	w.Await("the first call", func() bool { return len(sizesAsked(w)) > 0 })
	w.Request("2Gi")
	heal()
	testenv.Eventually(t, "the size that the disk has", w.Grown("5Gi"))
}

func TestOfflineExpansionWaitsForPodsAndAttachments(t *testing.T) {
	t.Parallel()
	w := testworld.WithData(t, faultdriver.Options{OfflineExpansion: true})
	pod := &corev1.Pod{ObjectMeta: w.Local("user"), Spec: corev1.PodSpec{
		NodeName: "node", Containers: []corev1.Container{{Name: "main", Image: "none"}}, TerminationGracePeriodSeconds: new(int64(0)),
		Volumes: []corev1.Volume{
			{Name: "data", VolumeSource: corev1.VolumeSource{
				PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "data"},
			}},
		},
	}}
	attachment := &storagev1.VolumeAttachment{ObjectMeta: w.Global(), Spec: storagev1.VolumeAttachmentSpec{
		Attacher: w.Driver.Name, NodeName: "node", Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: &w.ID},
	}}
	waitsWith := func(size string) {
		w.Request(size)
		w.Await("the wait at "+size, func() bool {
			c := w.Data()
			return expansion.WasBusy(c) && c.Status.AllocatedResources.Storage().String() == size
		})
	}
	w.Create(pod)
	kill := w.Start()
	waitsWith("2Gi")
	kill()
	w.Create(attachment)
	w.Delete(pod)
	kill = w.Start()
	waitsWith("3Gi")
	w.Delete(attachment)
	testenv.Eventually(t, "the expansion once detached", w.Grown("3Gi"))

	kill()
	pod.ResourceVersion, pod.DeletionTimestamp = "", nil
	w.Create(pod)
	w.Start()
	waitsWith("4Gi")
	pod.Status.Phase = corev1.PodSucceeded
	must.Do(w, w.Client.Status().Update(t.Context(), pod))
	testenv.Eventually(t, "the expansion once the pod has ended", w.Grown("4Gi"))
	if asked := fmt.Sprint(sizesAsked(w)); asked != "[3 4]" {
		t.Errorf("the driver was asked for %s GiB", asked)
	}
}

func TestMigratedVolumeGrowsAndStaysInTree(t *testing.T) {
	t.Parallel()
	w := testworld.WithData(t, faultdriver.Options{Name: "cinder.csi.openstack.org"}, func(v *volume) {
		v.Spec.PersistentVolumeSource = corev1.PersistentVolumeSource{
			Cinder: &corev1.CinderPersistentVolumeSource{VolumeID: v.Spec.CSI.VolumeHandle},
		}
	})
	w.Start()
	w.Request("2Gi")
	testenv.Eventually(t, "the expansion", w.Grown("2Gi"))
	if v := w.DataVolume(); v.Spec.Cinder == nil || w.Driver.Disks()[0].Bytes != 2*testworld.GiB {
		t.Errorf("volume %+v, disks %+v", v.Spec, w.Driver.Disks())
	}
}

func TestExpansionSurvivesEveryFault(t *testing.T) {
	t.Parallel()
	begin := func(w *testworld.World) func() func() error {
		w.Request("2Gi")
		return func() func() error { return w.Grown("2Gi") }
	}
	testworld.SurvivesEveryFault(t, testworld.Operation{Method: "ControllerExpandVolume", Begin: begin})
}

func TestAnyWriteOfAnExpansionMayBeTheLast(t *testing.T) {
	t.Parallel()
	w := testworld.WithData(t, faultdriver.Options{})
	w.Request("2Gi")
	w.DieAfterEveryWrite("the expansion", w.Grown("2Gi"))
}

func TestARequestBeyondAnInt64IsNotTakenForZero(t *testing.T) {
	t.Parallel()
	w := testworld.WithData(t, faultdriver.Options{MaxBytes: 4 * testworld.GiB})
	w.Start()
	w.Request("1e30")
	awaitState(w, corev1.PersistentVolumeClaimControllerResizeInfeasible)
}
