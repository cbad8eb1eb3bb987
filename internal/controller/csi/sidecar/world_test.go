package sidecar_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/retry"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/controller/csi/sidecar"
	"github.com/stowage/stowage/internal/rules/attachment"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func TestMain(m *testing.M) { testcluster.Main(m) }

const gibibyte = 1 << 30

// world is one test's namespace, driver and class, which all have the same name.
type world struct {
	*testing.T
	cluster *testcluster.Cluster
	name    string
	driver  *faultdriver.Driver
}

var clusterWide sync.Once

// newWorld uses the shared cluster, where one controller does all but the sidecars' work.
func newWorld(t *testing.T, opts faultdriver.Options) *world {
	t.Parallel()
	cluster := testcluster.Shared(t)
	clusterWide.Do(func() {
		cluster.InstallDefinitions(t)
		go func() {
			if err := controller.Run(context.Background(), cluster.Config, controller.Options{}); err != nil {
				panic(err)
			}
		}()
	})
	return worldIn(t, cluster, opts)
}

func worldIn(t *testing.T, cluster *testcluster.Cluster, opts faultdriver.Options) *world {
	w := &world{T: t, cluster: cluster, name: cluster.Namespace(t)}
	if opts.Name == "" {
		opts.Name = w.name
	}
	w.driver = faultdriver.Start(t, opts)
	return w
}

// drive runs the sidecars' work, for the world's driver unless the options name another.
func (w *world) drive(opts sidecar.Options) (stop func()) {
	return w.driveThrough(w.cluster.Config, opts)
}

func (w *world) driveThrough(config *rest.Config, opts sidecar.Options) (stop func()) {
	if opts.Namespace = w.name; opts.Addresses == nil {
		opts.Addresses = []string{w.driver.Address}
	}
	return w.run(config, controller.Options{Controllers: []string{}, CSI: opts})
}

func (w *world) run(config *rest.Config, opts controller.Options) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- controller.Run(ctx, config, opts) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			w.Error(err)
		}
	})
	w.Cleanup(stop)
	return stop
}

func create[T client.Object](w *world, object T, changes ...func(T)) T {
	w.Helper()
	for _, change := range changes {
		change(object)
	}
	must.Do(w, w.cluster.Client.Create(w.Context(), object))
	return object
}

func (w *world) reload(object client.Object) error {
	return w.cluster.Client.Get(w.Context(), client.ObjectKeyFromObject(object), object)
}

func (w *world) change(object client.Object, change func()) {
	w.Helper()
	must.Do(w, retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		must.Do(w, w.reload(object))
		change()
		return w.cluster.Client.Update(w.Context(), object)
	}))
}

func (w *world) changeStatus(node *corev1.Node, change func(*corev1.NodeStatus)) {
	w.Helper()
	must.Do(w, retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		must.Do(w, w.reload(node))
		change(&node.Status)
		return w.cluster.Client.Status().Update(w.Context(), node)
	}))
}

func (w *world) delete(object client.Object) {
	w.Helper()
	must.Do(w, w.cluster.Client.Delete(w.Context(), object, client.GracePeriodSeconds(0)))
}

func (w *world) class(changes ...func(*storagev1.StorageClass)) *storagev1.StorageClass {
	return create(w, &storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: w.name}, Provisioner: w.driver.Name}, changes...)
}

func late(class *storagev1.StorageClass) {
	class.VolumeBindingMode = ptr.To(storagev1.VolumeBindingWaitForFirstConsumer)
}

type claim = corev1.PersistentVolumeClaim

func (w *world) claim(name string, changes ...func(*claim)) *claim {
	w.Helper()
	return create(w, &claim{
		ObjectMeta: metav1.ObjectMeta{Namespace: w.name, Name: name},
		Spec: corev1.PersistentVolumeClaimSpec{
			StorageClassName: &w.name,
			AccessModes:      []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
			Resources:        corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")}},
		},
	}, changes...)
}

const selectedNode = "volume.kubernetes.io/selected-node"

func on(node *corev1.Node) func(*claim) {
	return func(c *claim) { c.Annotations = map[string]string{selectedNode: node.Name} }
}

// node registers a healthy node, whose ID for the driver is its zone.
func (w *world) node(zone string) *corev1.Node {
	room := corev1.ResourceList{corev1.ResourcePods: resource.MustParse("100")}
	node := create(w, &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{
			Name:        w.name + "-" + zone,
			Labels:      map[string]string{faultdriver.TopologyKey: zone, "world": w.name},
			Annotations: map[string]string{attachment.ManagedAnnotation: "true"},
		},
		Status: corev1.NodeStatus{Capacity: room, Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}},
	})
	create(w, &storagev1.CSINode{ObjectMeta: metav1.ObjectMeta{Name: node.Name}, Spec: storagev1.CSINodeSpec{
		Drivers: []storagev1.CSINodeDriver{{Name: w.driver.Name, NodeID: zone, TopologyKeys: []string{faultdriver.TopologyKey}}},
	}})
	return node
}

// pod is left to the scheduler if node is nil.
func (w *world) pod(c *claim, node *corev1.Node) *corev1.Pod {
	return w.podWith(corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: c.Name}}, node)
}

func (w *world) podWith(source corev1.VolumeSource, node *corev1.Node) *corev1.Pod {
	return create(w, &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: w.name, GenerateName: "pod-"},
		Spec: corev1.PodSpec{
			NodeName: ptr.Deref(node, corev1.Node{}).Name, NodeSelector: map[string]string{"world": w.name},
			Containers: []corev1.Container{{Name: "main", Image: "none"}},
			Volumes:    []corev1.Volume{{Name: "data", VolumeSource: source}},
		},
	})
}

// until waits for a condition on an object, which it keeps fresh.
func (w *world) until(object client.Object, what string, holds func() bool) {
	w.Helper()
	testenv.Eventually(w, what, func() error {
		if err := w.reload(object); err != nil || holds() {
			return err
		}
		object.SetManagedFields(nil)
		return fmt.Errorf("it is %v", object)
	})
}

func (w *world) bound(c *claim) *corev1.PersistentVolume {
	w.Helper()
	w.until(c, "claim "+c.Name+" to be bound", func() bool { return c.Status.Phase == corev1.ClaimBound })
	volume := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: c.Spec.VolumeName}}
	must.Do(w, w.reload(volume))
	return volume
}

func (w *world) gone(object client.Object) {
	w.Helper()
	testenv.Eventually(w, object.GetName()+" to go", func() error {
		if err := w.reload(object); !apierrors.IsNotFound(err) {
			return fmt.Errorf("it has the finalizers %q (error: %w)", object.GetFinalizers(), err)
		}
		return nil
	})
}

func (w *world) told(object client.Object, reason, text string) {
	w.Helper()
	testenv.Eventually(w, fmt.Sprintf("a %s event that says %q", reason, text), func() error {
		var events corev1.EventList
		must.Do(w, w.cluster.Client.List(w.Context(), &events, client.MatchingFields{"involvedObject.uid": string(object.GetUID())}))
		var seen []string
		for _, event := range events.Items {
			if event.Reason == reason && strings.Contains(event.Message, text) {
				return nil
			}
			seen = append(seen, event.Reason+": "+event.Message)
		}
		return fmt.Errorf("the events are %q", seen)
	})
}

func (w *world) called(method string, times int) {
	w.Helper()
	testenv.Eventually(w, method, func() error {
		if calls := w.driver.Calls(method); calls < times {
			return fmt.Errorf("%d calls of %d", calls, times)
		}
		return nil
	})
}

// nothingLeft waits until the driver has no disk, no volume and no open order.
func (w *world) nothingLeft() {
	w.Helper()
	testenv.Eventually(w, "every disk to be deleted", func() error {
		var journals corev1.ConfigMapList
		must.Do(w, w.cluster.Client.List(w.Context(), &journals, client.InNamespace(w.name)))
		for _, journal := range journals.Items {
			if len(journal.Data) > 0 {
				return fmt.Errorf("orders are open: %v", journal.Data)
			}
		}
		if disks := w.driver.Disks(); len(disks) > 0 {
			return fmt.Errorf("the driver has %+v", disks)
		}
		var volumes corev1.PersistentVolumeList
		must.Do(w, w.cluster.Client.List(w.Context(), &volumes))
		if i := slices.IndexFunc(volumes.Items, func(v corev1.PersistentVolume) bool { return v.Spec.StorageClassName == w.name }); i >= 0 {
			return fmt.Errorf("a volume is left: %v", &volumes.Items[i])
		}
		return nil
	})
}

func (w *world) diskOf(volume *corev1.PersistentVolume) attachment.Disk {
	return attachment.Disk{Driver: w.driver.Name, Handle: volume.Spec.CSI.VolumeHandle}
}

func (w *world) attachedTo(node *corev1.Node, disk attachment.Disk) {
	w.Helper()
	w.until(node, disk.String()+" to be attached", func() bool { return attachment.Listed(node, disk) })
}

// mounts does what a kubelet does before it mounts, or with no disks after it has unmounted.
func (w *world) mounts(node *corev1.Node, disks ...attachment.Disk) {
	w.changeStatus(node, func(status *corev1.NodeStatus) {
		status.VolumesInUse = nil
		for _, disk := range disks {
			status.VolumesInUse = append(status.VolumesInUse, corev1.UniqueVolumeName(disk.String()))
		}
	})
}

// nodesOfOnlyDisk returns the IDs of the nodes that the driver's one disk is attached to.
func (w *world) nodesOfOnlyDisk() string {
	w.Helper()
	disks := w.driver.Disks()
	if len(disks) != 1 {
		w.Fatalf("the driver has %+v, want one disk", disks)
	}
	return strings.Join(slices.Sorted(slices.Values(disks[0].Nodes)), ",")
}
