//go:build linux || darwin

package stowagetest

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"sync"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"golang.org/x/sync/errgroup"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/host/remove"
	"github.com/stowage/stowage/internal/kube"
	"github.com/stowage/stowage/internal/rules/binding"
	rules "github.com/stowage/stowage/internal/rules/snapshot"
	"github.com/stowage/stowage/internal/snapshotcrd"
)

// stack is the drivers, the controllers and the placer of one API server.
type stack struct {
	users   int
	options Options
	config  *rest.Config
	client  client.Client
	dir     string
	nodes   []*node
	created []client.Object
	life    context.Context
	cancel  context.CancelFunc
	parts   *errgroup.Group
	faults  faults
	// filled maps a claim's UID to the bytes, as a float64, that Fill has put in it.
	filled sync.Map
}

func start(ctx context.Context, config *rest.Config, options Options) (*stack, error) {
	config = rest.CopyConfig(config)
	config.QPS, config.RateLimiter = -1, nil
	api, err := client.New(config, client.Options{Scheme: kube.Scheme})
	if err != nil {
		return nil, err
	}
	if err := refuseRealCluster(ctx, api, config.Host); err != nil {
		return nil, err
	}
	// A test's own directory can be too long for a socket's path.
	dir, err := os.MkdirTemp("", "stowagetest")
	if err != nil {
		return nil, err
	}
	life, cancel := context.WithCancel(context.WithoutCancel(ctx))
	parts, life := errgroup.WithContext(life)
	// Close returns the error too, but a test that waits for a claim may never get that far.
	context.AfterFunc(life, func() {
		if err := context.Cause(life); !errors.Is(err, context.Canceled) {
			slog.Error("stowagetest's storage has stopped", "error", err)
		}
	})
	s := &stack{
		options: options, config: config, client: api, dir: dir, nodes: newNodes(dir, options.Nodes),
		life: life, cancel: cancel, parts: parts,
	}
	if err := s.run(ctx); err != nil {
		return nil, errors.Join(err, s.stop())
	}
	return s, nil
}

func (s *stack) run(ctx context.Context) error {
	if err := s.install(ctx, s.config); err != nil {
		return err
	}
	var central controller.Options
	for _, n := range s.nodes {
		if err := s.startDriver(n); err != nil {
			return err
		}
		if n.name == nowhere {
			central.CSI = n.sidecars("")
		} else if err := s.register(ctx, n); err != nil {
			return err
		}
	}
	s.parts.Go(func() error { return controller.Run(s.life, s.config, central) })
	s.parts.Go(func() error { return s.standIn(s.life) })
	return nil
}

// refuseRealCluster looks for the leases of programs that envtest does not run.
// A controller manager that elects no leader has none, but the nodes do.
func refuseRealCluster(ctx context.Context, api client.Client, host string) error {
	var leases coordinationv1.LeaseList
	if err := api.List(ctx, &leases); err != nil {
		return fmt.Errorf("reach the API server: %w", err)
	}
	for _, lease := range leases.Items {
		ofManager := lease.Namespace == metav1.NamespaceSystem && lease.Name == "kube-controller-manager"
		if ofManager || lease.Namespace == corev1.NamespaceNodeLease {
			return fmt.Errorf("%s has the lease %s/%s, so it may be a real cluster, where claims must not get temporary volumes",
				host, lease.Namespace, lease.Name)
		}
	}
	return nil
}

func (s *stack) install(ctx context.Context, config *rest.Config) error {
	if err := snapshotcrd.Install(ctx, config); err != nil {
		return err
	}
	var classes storagev1.StorageClassList
	var snapshotClasses snapshotv1.VolumeSnapshotClassList
	if err := errors.Join(s.client.List(ctx, &classes), s.client.List(ctx, &snapshotClasses)); err != nil {
		return fmt.Errorf("list classes: %w", err)
	}
	class := &storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: Class}, Provisioner: Provisioner, AllowVolumeExpansion: new(true)}
	if !slices.ContainsFunc(classes.Items, func(c storagev1.StorageClass) bool {
		return c.Annotations[binding.DefaultClassAnnotation] == "true"
	}) {
		class.Annotations = map[string]string{binding.DefaultClassAnnotation: "true"}
	}
	snapshotClass := &snapshotv1.VolumeSnapshotClass{
		ObjectMeta: metav1.ObjectMeta{Name: Class}, Driver: Provisioner, DeletionPolicy: snapshotv1.VolumeSnapshotContentDelete,
	}
	if !slices.ContainsFunc(snapshotClasses.Items, func(c snapshotv1.VolumeSnapshotClass) bool {
		return c.Driver == Provisioner && c.Annotations[rules.DefaultClassAnnotation] == "true"
	}) {
		snapshotClass.Annotations = map[string]string{rules.DefaultClassAnnotation: "true"}
	}
	csiDriver := &storagev1.CSIDriver{
		ObjectMeta: metav1.ObjectMeta{Name: Provisioner}, Spec: storagev1.CSIDriverSpec{AttachRequired: new(false)},
	}

	for _, object := range []client.Object{class, snapshotClass, csiDriver} {
		if err := s.client.Create(ctx, object); err == nil {
			s.created = append(s.created, object)
		} else if !apierrors.IsAlreadyExists(err) {
			return fmt.Errorf("create %T %s: %w", object, object.GetName(), err)
		}
	}
	return nil
}

func (s *stack) stop() error {
	s.cancel()
	err := s.parts.Wait()
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	for _, object := range s.created {
		// The API server may have gone first, and these with it.
		_ = s.client.Delete(ctx, object)
	}
	return errors.Join(err, remove.Tree(s.dir))
}
