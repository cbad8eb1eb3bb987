package driven_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/stowage/stowage/internal/rules/expansion"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func (w *world) request(size string) {
	w.Helper()
	edit(w, w.claim(), func(c *claim) { c.Spec.Resources.Requests[corev1.ResourceStorage] = resource.MustParse(size) })
}

// grown checks that the claim and its volume agree on a size, with no trace of an expansion left.
func (w *world) grown(size string) func() error {
	return func() error {
		c, v := w.claim(), w.volume()
		if c.Status.Capacity.Storage().String() != size || c.Status.AllocatedResources.Storage().String() != size || v.Spec.Capacity.Storage().String() != size ||
			expansion.State(c) != "" || len(c.Status.Conditions) > 0 || v.Annotations[expansion.PreResizeCapacityAnnotation] != "" {
			return fmt.Errorf("claim %+v, volume %v %v", c.Status, v.Spec.Capacity.Storage(), v.Annotations)
		}
		return nil
	}
}

func (w *world) awaitState(state corev1.ClaimResourceStatus) {
	w.Helper()
	w.await(string(state), func() bool { return expansion.State(w.claim()) == state })
}

func (w *world) expandOnNode() {
	w.Helper()
	w.awaitState(corev1.PersistentVolumeClaimNodeResizePending)
	plan := expansion.DecideNode(w.claim(), w.volume(), time.Now())
	if plan.Step != expansion.Expand {
		w.Fatalf("the node's plan is %+v", plan)
	}
	w.editClaimStatus(expansion.MarkNodeStarted)
	w.editClaimStatus(func(c *claim) { expansion.MarkFinished(c, plan.Size) })
}

func (w *world) secret() *corev1.SecretReference {
	w.create(&corev1.Secret{ObjectMeta: w.local("key"), StringData: map[string]string{"token": "sesame"}})
	return &corev1.SecretReference{Namespace: w.name, Name: "key"}
}

func (w *world) sizesAsked() (sizes []int64) {
	for _, request := range faultdriver.Requests[*csi.ControllerExpandVolumeRequest](w.driver) {
		sizes = append(sizes, request.GetCapacityRange().GetRequiredBytes()/gib)
	}
	return sizes
}

func TestExpansionPassesSecretsAndEndsWithoutANode(t *testing.T) {
	t.Parallel()
	w := newWorld(t, faultdriver.Options{}, func(v *volume) {
		v.Spec.CSI.ControllerExpandSecretRef = &corev1.SecretReference{Namespace: v.Name, Name: "key"}
	})
	w.start()
	w.request("2Gi")
	w.awaitEvent("VolumeResizeFailed", "key")
	w.secret()
	testenv.Eventually(t, "the expansion", w.grown("2Gi"))

	requests := faultdriver.Requests[*csi.ControllerExpandVolumeRequest](w.driver)
	if len(requests) != 1 || requests[0].GetSecrets()["token"] != "sesame" || requests[0].GetVolumeCapability().GetMount() == nil {
		t.Errorf("the driver got %v", requests)
	}
	if w.claim().Annotations[expansion.NodeNotRequiredAnnotation] != "true" {
		t.Error("the claim does not tell nodes that they have nothing to do")
	}
}

func TestExpansionHandsOverToTheNodeAndThenTakesUpALargerRequest(t *testing.T) {
	t.Parallel()
	w := newWorld(t, faultdriver.Options{NodeExpansion: true})
	w.start()
	w.request("2Gi")
	w.awaitState(corev1.PersistentVolumeClaimNodeResizePending)
	if have, before := w.claim().Status.Capacity.Storage().String(), w.volume().Annotations[expansion.PreResizeCapacityAnnotation]; have != "1Gi" || before != "1Gi" {
		t.Errorf("before the node's part the claim has %s and the volume remembers %q", have, before)
	}
	w.request("3Gi")
	w.expandOnNode()
	w.await("the second expansion", func() bool { return w.volume().Spec.Capacity.Storage().Value() == 3*gib })
	w.expandOnNode()
	testenv.Eventually(t, "both expansions", w.grown("3Gi"))
}

func TestNodeOnlyDriverIsNotCalledAndCanRecover(t *testing.T) {
	t.Parallel()
	w := newWorld(t, faultdriver.Options{Without: []csi.ControllerServiceCapability_RPC_Type{csi.ControllerServiceCapability_RPC_EXPAND_VOLUME}})
	w.start()
	w.request("9Gi")
	w.awaitState(corev1.PersistentVolumeClaimNodeResizePending)
	w.editClaimStatus(func(c *claim) { expansion.MarkNodeFailed(c, "too large", true, time.Now()) })
	w.request("2Gi")
	w.expandOnNode()
	testenv.Eventually(t, "the smaller expansion", w.grown("2Gi"))
	if asked := w.sizesAsked(); asked != nil {
		t.Errorf("the driver was asked for %v", asked)
	}
}

func TestAskingForLessRecoversFromASizeThatCannotBeMet(t *testing.T) {
	t.Parallel()
	w := newWorld(t, faultdriver.Options{MaxBytes: 4 * gib})
	kill := w.start()
	w.request("100Gi")
	w.awaitState(corev1.PersistentVolumeClaimControllerResizeInfeasible)
	kill()
	w.start()
	w.request("3Gi")
	testenv.Eventually(t, "the smaller expansion", w.grown("3Gi"))
	if asked := fmt.Sprint(w.sizesAsked()); asked != "[100 3]" {
		t.Errorf("the driver was asked for %s GiB", asked)
	}
}

func TestAnUnansweredSizeStandsWhenTheRequestIsLowered(t *testing.T) {
	t.Parallel()
	w := newWorld(t, faultdriver.Options{})
	heal := w.driver.Inject("ControllerExpandVolume", faultdriver.Fault{AfterEffect: true, Code: codes.DeadlineExceeded})
	w.start()
	w.request("5Gi")
	w.await("the first call", func() bool { return len(w.sizesAsked()) > 0 })
	w.request("2Gi")
	heal()
	testenv.Eventually(t, "the size that the disk has", w.grown("5Gi"))
}

func TestOfflineExpansionWaitsForPodsAndAttachments(t *testing.T) {
	t.Parallel()
	w := newWorld(t, faultdriver.Options{OfflineExpansion: true})
	pod := &corev1.Pod{ObjectMeta: w.local("user"), Spec: corev1.PodSpec{
		NodeName: "node", Containers: []corev1.Container{{Name: "main", Image: "none"}}, TerminationGracePeriodSeconds: new(int64(0)),
		Volumes: []corev1.Volume{{Name: "data", VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "data"}}}},
	}}
	attachment := &storagev1.VolumeAttachment{ObjectMeta: w.global(), Spec: storagev1.VolumeAttachmentSpec{
		Attacher: w.driver.Name, NodeName: "node", Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: &w.name},
	}}
	waitsWith := func(size string) {
		w.request(size)
		w.await("the wait at "+size, func() bool {
			c := w.claim()
			return expansion.WasBusy(c) && c.Status.AllocatedResources.Storage().String() == size
		})
	}
	w.create(pod)
	kill := w.start()
	waitsWith("2Gi")
	kill()
	w.create(attachment)
	w.delete(pod)
	kill = w.start()
	waitsWith("3Gi")
	w.delete(attachment)
	testenv.Eventually(t, "the expansion once detached", w.grown("3Gi"))

	kill()
	pod.ResourceVersion, pod.DeletionTimestamp = "", nil
	w.create(pod)
	w.start()
	waitsWith("4Gi")
	pod.Status.Phase = corev1.PodSucceeded
	must.Do(w, w.cluster.Client.Status().Update(t.Context(), pod))
	testenv.Eventually(t, "the expansion once the pod has ended", w.grown("4Gi"))
	if asked := fmt.Sprint(w.sizesAsked()); asked != "[3 4]" {
		t.Errorf("the driver was asked for %s GiB", asked)
	}
}

func TestMigratedVolumeGrowsAndStaysInTree(t *testing.T) {
	t.Parallel()
	w := newWorld(t, faultdriver.Options{Name: "cinder.csi.openstack.org"}, func(v *volume) {
		v.Spec.PersistentVolumeSource = corev1.PersistentVolumeSource{Cinder: &corev1.CinderPersistentVolumeSource{VolumeID: v.Spec.CSI.VolumeHandle}}
	})
	w.start()
	w.request("2Gi")
	testenv.Eventually(t, "the expansion", w.grown("2Gi"))
	if v := w.volume(); v.Spec.Cinder == nil || w.driver.Disks()[0].Bytes != 2*gib {
		t.Errorf("volume %+v, disks %+v", v.Spec, w.driver.Disks())
	}
}
