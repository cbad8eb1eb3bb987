package local_test

import (
	"context"
	"fmt"
	"net"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/controller/csi/local"
	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/kube"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testhost"
)

func TestMain(m *testing.M) { testcluster.Main(m) }

// oldDriver warns and copies on cue, and lacks every other call beyond CSI. The end-to-end tests have the real one.
type oldDriver struct {
	csi.UnimplementedIdentityServer
	csi.UnimplementedNodeServer
	notices chan control.Notice
	job     atomic.Pointer[control.Job]
}

func (*oldDriver) Probe(context.Context, *csi.ProbeRequest) (*csi.ProbeResponse, error) {
	return &csi.ProbeResponse{}, nil
}

func (*oldDriver) GetPluginInfo(context.Context, *csi.GetPluginInfoRequest) (*csi.GetPluginInfoResponse, error) {
	return &csi.GetPluginInfoResponse{Name: api.Driver}, nil
}

func (*oldDriver) GetPluginCapabilities(context.Context, *csi.GetPluginCapabilitiesRequest) (*csi.GetPluginCapabilitiesResponse, error) {
	return &csi.GetPluginCapabilitiesResponse{}, nil
}

func (*oldDriver) NodeGetInfo(context.Context, *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	return &csi.NodeGetInfoResponse{NodeId: "a"}, nil
}

func (d *oldDriver) takeNotices(ctx context.Context, _ struct{}) ([]control.Notice, error) {
	select {
	case notice := <-d.notices:
		return []control.Notice{notice}, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (d *oldDriver) listJobs(context.Context, struct{}) ([]control.Job, error) {
	if job := d.job.Load(); job != nil {
		return []control.Job{*job}, nil
	}
	return nil, nil
}

func runBeside(t *testing.T, cluster *testcluster.Cluster, d *oldDriver) {
	address := filepath.Join(t.TempDir(), "s")
	pass := func(ctx context.Context, r any, _ *grpc.UnaryServerInfo, h grpc.UnaryHandler) (any, error) {
		return h(ctx, r)
	}
	server := grpc.NewServer(grpc.UnaryInterceptor(pass))
	csi.RegisterIdentityServer(server, d)
	csi.RegisterNodeServer(server, d)
	control.Register(server, control.TakeNotices.AnsweredBy(d.takeNotices), control.AwaitJobs.AnsweredBy(d.listJobs))
	listener := must.Get(net.Listen("unix", address))(t)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)

	driver := must.Get(csiclient.Connect(t.Context(), address, csiclient.Options{}))(t)
	mgr := must.Get(manager.New(cluster.Config, manager.Options{
		Scheme: kube.Scheme, Metrics: metricsserver.Options{BindAddress: "0"}, Controller: config.Controller{SkipNameValidation: new(true)},
	}))(t)
	must.Do(t, local.Setup(t.Context(), mgr, driver))
	ended := make(chan error)
	go func() { ended <- mgr.Start(t.Context()) }()
	t.Cleanup(func() {
		must.Do(t, <-ended)
		must.Do(t, driver.Close())
	})
}

func TestBesideAnOldDriver(t *testing.T) {
	ctx, cluster := t.Context(), testcluster.Start(t, testcluster.Options{})
	c := cluster.Client
	claim := testhost.Claim(cluster.Namespace(t), "data", "stowage", 1<<20)
	claim.Spec.VolumeName = "volume"
	must.Do(t, c.Create(ctx, claim))
	claim.Status.Phase = corev1.ClaimBound
	must.Do(t, c.Status().Update(ctx, claim))
	disk := &corev1.CSIPersistentVolumeSource{Driver: api.Driver, VolumeHandle: "disk"}
	onNode := corev1.NodeSelectorRequirement{Key: api.NodeKey, Operator: corev1.NodeSelectorOpIn, Values: []string{"a"}}
	must.Do(t, c.Create(ctx, &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "volume"}, Spec: corev1.PersistentVolumeSpec{
		Capacity: testhost.Size(1 << 20), AccessModes: claim.Spec.AccessModes,
		ClaimRef:               &corev1.ObjectReference{Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID},
		PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: disk},
		NodeAffinity: &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
			MatchExpressions: []corev1.NodeSelectorRequirement{onNode},
		}}}},
	}}))
	warned := func(object client.Object, text string) {
		t.Helper()
		testenv.Eventually(t, "a warning with "+text, func() error {
			var events corev1.EventList
			must.Do(t, c.List(ctx, &events, client.MatchingFields{"involvedObject.uid": string(object.GetUID()), "type": "Warning"}))
			for _, event := range events.Items {
				if strings.Contains(event.Reason+": "+event.Message, text) {
					return nil
				}
			}
			return fmt.Errorf("the events are %+v", events.Items)
		})
	}
	driver := &oldDriver{notices: make(chan control.Notice, 1)}
	runBeside(t, cluster, driver)

	t.Log("notices reach the claim on a cluster without any definitions")
	driver.notices <- control.Notice{Volume: "disk", Job: "snapshot-unknown", Reason: "SizeExceeded", Message: "too full"}
	warned(claim, "SizeExceeded: too full")

	cluster.InstallDefinitions(t)
	snapshot := testhost.Snapshot("nightly", claim)
	must.Do(t, c.Create(ctx, snapshot))
	content := &snapshotv1.VolumeSnapshotContent{ObjectMeta: metav1.ObjectMeta{Name: "snapcontent-" + string(snapshot.UID)}}
	content.Spec = snapshotv1.VolumeSnapshotContentSpec{
		Driver: api.Driver, DeletionPolicy: "Delete", Source: snapshotv1.VolumeSnapshotContentSource{VolumeHandle: new("disk")},
		VolumeSnapshotRef: corev1.ObjectReference{Namespace: snapshot.Namespace, Name: snapshot.Name, UID: snapshot.UID},
	}
	must.Do(t, c.Create(ctx, content))
	snapshot.Status = &snapshotv1.VolumeSnapshotStatus{ReadyToUse: new(true)}
	content.Status = &snapshotv1.VolumeSnapshotContentStatus{SnapshotHandle: new("copy")}
	must.Do(t, c.Status().Update(ctx, snapshot))
	must.Do(t, c.Status().Update(ctx, content))

	t.Log("those of a copy reach its snapshot too")
	driver.notices <- control.Notice{Volume: "disk", Job: "snapshot-" + string(snapshot.UID), Reason: "Slow", Message: "it compares"}
	warned(snapshot, "Slow: it compares")
	warned(claim, "Slow: it compares")

	t.Log("one event follows the copy")
	for _, done := range []int64{10, 20} {
		driver.job.Store(&control.Job{Name: "snapshot-" + string(snapshot.UID), Started: time.Now(), DoneBytes: done, TotalBytes: 30})
		testenv.Eventually(t, "the progress", func() error {
			var event corev1.Event
			err := c.Get(ctx, client.ObjectKey{Namespace: snapshot.Namespace, Name: api.ProgressEvent(snapshot.UID)}, &event)
			if event.Annotations[api.DoneAnnotation] != fmt.Sprint(done) || event.Annotations[api.TotalAnnotation] != "30" {
				return fmt.Errorf("it is %v (error: %w)", event.Annotations, err)
			}
			return nil
		})
	}
	driver.job.Store(nil)

	t.Log("a restore fails, and can be deleted")
	restore := &api.VolumeRestore{ObjectMeta: metav1.ObjectMeta{Namespace: claim.Namespace, Name: "other"}, Spec: api.RestoreSpec{
		Claim: api.Reference{Name: claim.Name, UID: claim.UID}, Snapshot: api.Reference{Name: snapshot.Name, UID: snapshot.UID},
		NodeName: "a",
	}}
	if err := c.Create(ctx, restore); err == nil || !strings.Contains(err.Error(), "the name of its claim") {
		t.Errorf("a restore under another name got %v", err)
	}
	restore.Name = claim.Name
	must.Do(t, c.Create(ctx, restore))
	warned(claim, "too old to restore in place")
	must.Do(t, c.Delete(ctx, restore))
	testenv.Eventually(t, "the restore to go", func() error {
		if err := c.Get(ctx, client.ObjectKeyFromObject(restore), restore); err != nil {
			return client.IgnoreNotFound(err)
		}
		return fmt.Errorf("it is %+v", restore)
	})
}
