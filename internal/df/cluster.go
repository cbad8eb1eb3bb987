package df

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/kube"
	"github.com/stowage/stowage/internal/usage"
)

// Query picks claims, snapshots and retained volumes.
type Query struct {
	// Namespace is empty for all.
	Namespace string
	Selector  labels.Selector
}

// Cluster is a connection that can be asked again and again.
type Cluster struct {
	api   client.Reader
	nodes *usage.Reader
}

// Connect gives each node nodeTimeout to answer.
func Connect(config *rest.Config, nodeTimeout time.Duration) (*Cluster, error) {
	config = rest.CopyConfig(config)
	config.QPS = -1
	api, err := client.New(config, client.Options{Scheme: kube.Scheme})
	if err != nil {
		return nil, err
	}
	nodes, err := usage.NewReader(config)
	if err != nil {
		return nil, err
	}
	nodes.Timeout = nodeTimeout
	return &Cluster{api, nodes}, nil
}

// objects are what a report is made of.
type objects struct {
	claims    corev1.PersistentVolumeClaimList
	pods      corev1.PodList
	volumes   corev1.PersistentVolumeList
	snapshots snapshotv1.VolumeSnapshotList
	contents  snapshotv1.VolumeSnapshotContentList
}

// Claims reports on the claims, and on what they have left behind.
func (c *Cluster) Claims(ctx context.Context, query Query) (Report, error) {
	var (
		o          objects
		readings   usage.Report
		unreadable []string
		mu         sync.Mutex
	)
	group, ctx := errgroup.WithContext(ctx)
	within := client.InNamespace(query.Namespace)
	// A tenant may list its claims and little else, and not every cluster has snapshots.
	optional := func(kind string, list client.ObjectList, options ...client.ListOption) error {
		switch err := c.api.List(ctx, list, options...); {
		case apierrors.IsForbidden(err):
			mu.Lock()
			defer mu.Unlock()
			unreadable = append(unreadable, kind)
		case err != nil && !meta.IsNoMatchError(err):
			return fmt.Errorf("list %s: %w", kind, err)
		}
		return nil
	}
	// The nodes' time runs while the other kinds are listed.
	group.Go(func() error {
		var first errgroup.Group
		first.Go(func() error { return optional("pods", &o.pods, within) })
		first.Go(func() error {
			return c.list(ctx, "persistentvolumeclaims", &o.claims, within, client.MatchingLabelsSelector{Selector: query.Selector})
		})
		if err := first.Wait(); err != nil {
			return err
		}
		group.Go(func() error { return optional("persistentvolumes", &o.volumes) })
		group.Go(func() error { return optional("volumesnapshots", &o.snapshots, within) })
		group.Go(func() error { return optional("volumesnapshotcontents", &o.contents) })
		readings = c.nodes.Read(ctx, o.nodesInUse())
		return nil
	})
	if err := group.Wait(); err != nil {
		return Report{}, err
	}
	report := o.report(query, readings)
	report.Unreadable = slices.Sorted(slices.Values(unreadable))
	return report, nil
}

// Pools reports the room that drivers publish. The selector is for the labels of nodes.
func (c *Cluster) Pools(ctx context.Context, selector labels.Selector) (Pools, error) {
	var (
		nodes      corev1.NodeList
		capacities storagev1.CSIStorageCapacityList
		volumes    corev1.PersistentVolumeList
	)
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return c.list(ctx, "nodes", &nodes, client.MatchingLabelsSelector{Selector: selector}) })
	group.Go(func() error { return c.list(ctx, "csistoragecapacities", &capacities) })
	group.Go(func() error { return c.list(ctx, "persistentvolumes", &volumes) })
	if err := group.Wait(); err != nil {
		return Pools{}, err
	}
	return poolsOf(nodes.Items, capacities.Items, volumes.Items), nil
}

func (c *Cluster) list(ctx context.Context, kind string, list client.ObjectList, options ...client.ListOption) error {
	if err := c.api.List(ctx, list, options...); err != nil {
		return fmt.Errorf("list %s: %w", kind, err)
	}
	return nil
}
