// Package capacity publishes how much room a CSI driver has, as one CSIStorageCapacity object for
// each class that the scheduler places and each segment of the driver's topology.
package capacity

import (
	"context"
	"crypto/sha256"
	"fmt"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/csi/topology"
	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/controller/kit/write"
	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

// survey is the request to work out which objects there should be. Any other names an object.
const survey = ""

var capacityBytes = promauto.With(metrics.Registry).NewGaugeVec(prometheus.GaugeOpts{
	Name: "stowage_capacity_bytes",
	Help: "Room for new volumes, as the CSI driver last reported it.",
}, []string{"driver", "class", "segment"})

// pool is what one object describes.
type pool struct {
	class   *storagev1.StorageClass
	segment provisioning.Segment
}

type publisher struct {
	Options
	driver *csiclient.Driver
	client client.Client
	live   client.Reader
	// objects caches only this publisher's own.
	objects client.Reader
	labels  map[string]string
	events  record.EventRecorder

	mu    sync.Mutex
	queue workqueue.TypedRateLimitingInterface[string]
	// pools is nil until the first survey.
	pools map[string]pool
}

// Reconcile implements reconcile.TypedReconciler.
func (p *publisher) Reconcile(ctx context.Context, name string) (result reconcile.Result, _ error) {
	if name == survey {
		return result, p.survey(ctx)
	}
	p.mu.Lock()
	pool, wanted := p.pools[name]
	surveyed := p.pools != nil
	p.mu.Unlock()

	object, err := read.Namespaced[storagev1.CSIStorageCapacity](ctx, p.objects, p.Namespace, name)
	switch {
	case err != nil || !surveyed || !wanted && object == nil:
		return result, err
	case !wanted:
		return result, client.IgnoreNotFound(p.client.Delete(ctx, object))
	}

	room, err := p.ask(ctx, pool)
	if err != nil && ctx.Err() == nil {
		p.events.Event(pool.class, corev1.EventTypeWarning, "CapacityUnknown", err.Error())
		return result, fmt.Errorf("capacity of class %s: %w", pool.class.Name, err)
	}
	if err == nil {
		capacityBytes.WithLabelValues(p.driver.Name, pool.class.Name, pool.segment.String()).Set(float64(room.GetAvailableCapacity()))
		err = p.publish(ctx, name, pool, object, room)
	}
	switch {
	case apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || ctx.Err() != nil:
		return reconcile.Result{RequeueAfter: settle}, nil
	case err != nil:
		return result, err
	}
	return reconcile.Result{RequeueAfter: p.PollInterval}, nil
}

func (p *publisher) survey(ctx context.Context) (err error) {
	segments := []provisioning.Segment{nil}
	if p.Node != nil {
		segments[0] = p.Node.Topology
	} else if p.driver.HasTopology() {
		if segments, err = topology.All(ctx, p.client, p.driver.Name); err != nil {
			return err
		}
	}
	var classes storagev1.StorageClassList
	if err := p.client.List(ctx, &classes); err != nil {
		return err
	}
	var objects storagev1.CSIStorageCapacityList
	if err := p.objects.List(ctx, &objects, client.UnsafeDisableDeepCopy); err != nil {
		return err
	}

	pools := map[string]pool{}
	rules := provisioning.Provisioner{Driver: p.driver.Name, Migration: p.Migration}
	for i := range classes.Items {
		if class := &classes.Items[i]; rules.Serves(class.Provisioner) && (p.Immediate || inspect.WaitsForConsumer(class)) {
			for _, segment := range segments {
				name := fmt.Sprintf("csisc-%.10x", sha256.Sum256(fmt.Append(nil, p.labels, class.UID, segment)))
				pools[name] = pool{class, segment}
			}
		}
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	for name, old := range p.pools {
		if _, wanted := pools[name]; !wanted {
			capacityBytes.DeleteLabelValues(p.driver.Name, old.class.Name, old.segment.String())
		}
	}
	for name := range pools {
		if _, known := p.pools[name]; !known {
			p.queue.Add(name)
		}
	}
	p.pools = pools
	for i := range objects.Items {
		if _, wanted := pools[objects.Items[i].Name]; !wanted {
			p.queue.Add(objects.Items[i].Name)
		}
	}
	return nil
}

// settle gathers the changes of a burst into one call.
const settle = 200 * time.Millisecond

// refresh asks again, soon, about the segments that match.
func (p *publisher) refresh(match func(provisioning.Segment) bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for name, pool := range p.pools {
		if pool.segment == nil || match(pool.segment) {
			p.queue.AddAfter(name, settle)
		}
	}
}

func (p *publisher) ask(ctx context.Context, pool pool) (*csi.GetCapacityResponse, error) {
	class, _, err := p.Migration.Class(pool.class)
	if err != nil {
		return nil, err
	}
	request := &csi.GetCapacityRequest{}
	if request.Parameters, err = provisioning.DriverParameters(class); err != nil {
		return nil, err
	}
	if pool.segment != nil {
		request.AccessibleTopology = &csi.Topology{Segments: pool.segment}
	}
	return p.driver.GetCapacity(ctx, request)
}

func (p *publisher) publish(
	ctx context.Context, name string, pool pool, object *storagev1.CSIStorageCapacity, room *csi.GetCapacityResponse,
) error {
	fill := func(object *storagev1.CSIStorageCapacity) {
		p.describePools(ctx, object)
		object.Capacity, object.MaximumVolumeSize = resource.NewQuantity(max(room.GetAvailableCapacity(), 0), resource.BinarySI), nil
		if largest := room.GetMaximumVolumeSize(); largest != nil {
			object.MaximumVolumeSize = resource.NewQuantity(max(largest.GetValue(), 0), resource.BinarySI)
		}
	}
	if object != nil {
		_, err := write.Object(ctx, p.client, object, fill)
		return err
	}

	// The owner's end removes the object even if this process never runs again.
	owner := metav1.OwnerReference{APIVersion: "storage.k8s.io/v1", Kind: "StorageClass", Name: pool.class.Name, UID: pool.class.UID}
	if p.Node != nil {
		var node corev1.Node
		if err := p.live.Get(ctx, client.ObjectKey{Name: p.Node.Name}, &node); err == nil {
			owner = metav1.OwnerReference{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID}
		} else if !apierrors.IsNotFound(err) {
			return err
		}
	}
	object = &storagev1.CSIStorageCapacity{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: p.Namespace, Name: name, Labels: p.labels, OwnerReferences: []metav1.OwnerReference{owner},
		},
		StorageClassName: pool.class.Name,
		NodeTopology:     &metav1.LabelSelector{MatchLabels: pool.segment},
	}
	fill(object)
	return p.client.Create(ctx, object.DeepCopy())
}
