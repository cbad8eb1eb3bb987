//go:build linux

package bench

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/rules/provisioning"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

const (
	provisionedClaims = 500
	provisionRounds   = 7
	provisionClients  = 32
)

// provisionRun is one burst of claims, from the first create to the last Bound.
type provisionRun struct {
	wall, serverCPU, controllerCPU time.Duration
	writes                         int
}

// BenchmarkProvisioning compares the whole controller, driving a driver that answers at once, with
// a client that makes only the writes which no provisioner and binder can do without.
func BenchmarkProvisioning(b *testing.B) {
	cluster := testcluster.Start(b, testcluster.Options{})
	config := rest.CopyConfig(cluster.Config)
	config.QPS, config.ContentType = -1, runtime.ContentTypeProtobuf
	p := provisionBench{b, cluster, must.Value(kubernetes.NewForConfig(config))}

	var floors, ours []provisionRun
	// A first run warms the API server up.
	p.floor()
	for range provisionRounds {
		floors, ours = append(floors, p.floor()), append(ours, p.stowage())
	}

	floor, our := medianProvisionRun(floors), medianProvisionRun(ours)
	row := func(name string, run provisionRun) []string {
		return []string{name, fmt.Sprintf("%.2f s", run.wall.Seconds()), ratio(run.wall, floor.wall), strconv.Itoa(run.writes),
			fmt.Sprintf("%.2f s", run.serverCPU.Seconds()), fmt.Sprintf("%.2f s", run.controllerCPU.Seconds())}
	}
	var pairs []string
	for i := range ours {
		pairs = append(pairs, ratio(ours[i].wall, floors[i].wall))
	}
	report(b, fmt.Sprintf("%d claims provisioned and bound", provisionedClaims),
		fmt.Sprintf("%d clients create the claims, and a watch stops the clock at the last Bound. "+
			"For the floor, the same clients also make the five writes "+
			"of provisioning and binding, with no watch of their own, no events and no driver. "+
			"Medians of %d alternating rounds on one API server, whose ratios were %s.",
			provisionClients, provisionRounds, strings.Join(pairs, " ")),
		[]string{"WHO", "TIME", "OF FLOOR", "API WRITES", "API SERVER CPU", "CONTROLLER CPU"}, [][]string{row("floor",
			floor), row("stowage", our)})
}

func medianProvisionRun(runs []provisionRun) provisionRun {
	var wall, server, controller []time.Duration
	var writes []int
	for _, run := range runs {
		wall, server = append(wall, run.wall), append(server, run.serverCPU)
		controller, writes = append(controller, run.controllerCPU), append(writes, run.writes)
	}
	return provisionRun{median(wall), median(server), median(controller), median(writes)}
}

type provisionBench struct {
	*testing.B
	cluster *testcluster.Cluster
	api     kubernetes.Interface
}

func (p provisionBench) class(driver string) *storagev1.StorageClass {
	class := &storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{GenerateName: "bench-"}, Provisioner: driver}
	return must.Value(p.api.StorageV1().StorageClasses().Create(p.Context(), class, metav1.CreateOptions{}))
}

func (p provisionBench) stowage() provisionRun {
	defer p.clear()
	driver := faultdriver.Start(p, faultdriver.Options{})
	class := p.class(driver.Name)
	controller := testenv.Start(p, testenv.Binary(p), "controller", "--kubeconfig",
		p.cluster.Kubeconfig, "--leader-elect=false", "--csi-address", driver.Address)
	defer controller.Kill()
	nothing := func(context.Context, *corev1.PersistentVolumeClaim) error { return nil }
	p.burst(class, 1, nothing)

	before := cpuTime(controller.Pid())
	run := p.burst(class, provisionedClaims, nothing)
	run.controllerCPU = cpuTime(controller.Pid()) - before
	if disks := len(driver.Disks()); disks != provisionedClaims+1 {
		p.Fatalf("%d disks for %d claims", disks, provisionedClaims+1)
	}
	return run
}

func (p provisionBench) floor() provisionRun {
	defer p.clear()
	class := p.class("floor.stowage.local")
	return p.burst(class, provisionedClaims, func(ctx context.Context, claim *corev1.PersistentVolumeClaim) (err error) {
		claims, volumes := p.api.CoreV1().PersistentVolumeClaims(claim.Namespace), p.api.CoreV1().PersistentVolumes()
		claim.ManagedFields = nil
		claim.Annotations = map[string]string{
			storagehelpers.AnnStorageProvisioner: class.Provisioner, storagehelpers.AnnBetaStorageProvisioner: class.Provisioner,
		}
		claim, err = claims.Update(ctx, claim, metav1.UpdateOptions{})
		if err != nil {
			return err
		}
		order := must.Value(provisioning.NewOrder(class.Provisioner, claim, class, provisioning.Settings{}))
		volume, err := volumes.Create(ctx, must.Value(order.Fulfil(provisioning.Disk{Handle: string(claim.UID)})), metav1.CreateOptions{})
		if err != nil {
			return err
		}
		volume.ManagedFields, volume.Status.Phase = nil, corev1.VolumeBound
		if _, err := volumes.UpdateStatus(ctx, volume, metav1.UpdateOptions{}); err != nil {
			return err
		}
		claim.ManagedFields, claim.Spec.VolumeName = nil, volume.Name
		claim.Annotations[storagehelpers.AnnBindCompleted], claim.Annotations[storagehelpers.AnnBoundByController] = "yes", "yes"
		claim, err = claims.Update(ctx, claim, metav1.UpdateOptions{})
		if err != nil {
			return err
		}
		claim.ManagedFields = nil
		claim.Status = corev1.PersistentVolumeClaimStatus{
			Phase: corev1.ClaimBound, AccessModes: volume.Spec.AccessModes, Capacity: volume.Spec.Capacity,
		}
		_, err = claims.UpdateStatus(ctx, claim, metav1.UpdateOptions{})
		return err
	})
}

// burst creates claims, has then follow each one up, and waits until all are Bound.
func (p provisionBench) burst(
	class *storagev1.StorageClass, count int, then func(context.Context, *corev1.PersistentVolumeClaim) error,
) provisionRun {
	ctx, cancel := context.WithTimeout(p.Context(), testenv.Patience)
	defer cancel()
	claims := p.api.CoreV1().PersistentVolumeClaims(p.cluster.Namespace(p))
	// The API server closes a watch that falls behind in a burst.
	changes := must.Value(watchtools.NewRetryWatcherWithContext(ctx,
		must.Value(claims.List(ctx, metav1.ListOptions{})).ResourceVersion, &cache.ListWatch{WatchFuncWithContext: claims.Watch}))
	defer changes.Stop()
	writes, cpu, start := p.writes(), cpuTime(p.cluster.APIServerPid()), time.Now()

	clients, ctx := errgroup.WithContext(ctx)
	for client := range provisionClients {
		clients.Go(func() error {
			for i := client; i < count; i += provisionClients {
				claim, err := claims.Create(ctx, &corev1.PersistentVolumeClaim{
					ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("claim-", i)},
					Spec: corev1.PersistentVolumeClaimSpec{
						StorageClassName: &class.Name, AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
						Resources: corev1.VolumeResourceRequirements{
							Requests: corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")},
						},
					},
				}, metav1.CreateOptions{})
				if err == nil {
					err = then(ctx, claim)
				}
				if err != nil {
					return err
				}
			}
			return nil
		})
	}
	bound := sets.New[string]()
	for change := range changes.ResultChan() {
		claim, ok := change.Object.(*corev1.PersistentVolumeClaim)
		if ok && claim.Status.Phase == corev1.ClaimBound && bound.Insert(claim.Name).Len() == count {
			break
		}
	}
	run := provisionRun{wall: time.Since(start), serverCPU: cpuTime(p.cluster.APIServerPid()) - cpu}
	if err := clients.Wait(); err != nil || bound.Len() < count {
		p.Fatalf("%d of %d claims were bound (error: %v)", bound.Len(), count, err)
	}
	run.writes = p.writes() - writes
	return run
}

// writes returns the API server's own count of the writes that it has answered, its leases aside.
func (p provisionBench) writes() (total int) {
	for line := range strings.Lines(string(must.Value(p.api.CoreV1().RESTClient().Get().AbsPath("/metrics").DoRaw(p.Context())))) {
		labels, value, _ := strings.Cut(strings.TrimSpace(line), "} ")
		if strings.HasPrefix(labels, "apiserver_request_total{") && strings.Contains(labels, `verb="P`) &&
			!strings.Contains(labels, `resource="leases"`) {
			total += int(must.Value(strconv.ParseFloat(value, 64)))
		}
	}
	return total
}

// clear removes the claims and volumes, so that every run starts from the same cluster.
func (p provisionBench) clear() {
	ctx, core := p.Context(), p.api.CoreV1()
	var clients errgroup.Group
	clients.SetLimit(provisionClients)
	for _, volume := range must.Value(core.PersistentVolumes().List(ctx, metav1.ListOptions{})).Items {
		clients.Go(func() error {
			volume.Finalizers = nil
			must.Value(core.PersistentVolumes().Update(ctx, &volume, metav1.UpdateOptions{}))
			return core.PersistentVolumes().Delete(ctx, volume.Name, metav1.DeleteOptions{})
		})
	}
	for _, claim := range must.Value(core.PersistentVolumeClaims("").List(ctx, metav1.ListOptions{})).Items {
		clients.Go(func() error {
			claim.Finalizers = nil
			must.Value(core.PersistentVolumeClaims(claim.Namespace).Update(ctx, &claim, metav1.UpdateOptions{}))
			return core.PersistentVolumeClaims(claim.Namespace).Delete(ctx, claim.Name, metav1.DeleteOptions{})
		})
	}
	if err := clients.Wait(); err != nil {
		p.Fatal(err)
	}
	// The controller was killed before it had cleared its last orders, and the next would repeat them.
	if err := core.ConfigMaps(metav1.NamespaceSystem).DeleteCollection(ctx,
		metav1.DeleteOptions{}, metav1.ListOptions{LabelSelector: "stowage.local/orders-of"}); err != nil {
		p.Fatal(err)
	}
}
