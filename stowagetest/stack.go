//go:build linux || darwin

package stowagetest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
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
	"github.com/stowage/stowage/internal/controller/csi/sidecar"
	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/host/remove"
	"github.com/stowage/stowage/internal/kube"
	"github.com/stowage/stowage/internal/rules/binding"
	rules "github.com/stowage/stowage/internal/rules/snapshot"
	"github.com/stowage/stowage/internal/snapshotcrd"
)

const (
	// nodeName is where claims are placed. No such Node exists, so a test that lists nodes sees only its own.
	nodeName = "stowagetest"
)

// stack is the driver, the controller and the placer of one API server.
type stack struct {
	users   int
	client  client.Client
	dir     string
	created []client.Object
	cancel  context.CancelFunc
	parts   *errgroup.Group
}

func start(ctx context.Context, config *rest.Config) (*stack, error) {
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
	s := &stack{client: api, dir: dir, cancel: cancel, parts: parts}
	if err := s.install(ctx, config); err != nil {
		return nil, errors.Join(err, s.stop())
	}

	parts.Go(func() error {
		return driver.Run(life, driver.Options{
			Address: s.path("driver.sock"), Store: s.path("store"), NodeName: nodeName, Mode: driver.ModeDirectory, Symlink: true,
		})
	})
	if err := serveLeniently(life, parts, s.path("driver.sock"), s.path("csi.sock")); err != nil {
		return nil, errors.Join(err, s.stop())
	}
	parts.Go(func() error {
		return controller.Run(life, config, controller.Options{CSI: sidecar.Options{Addresses: []string{s.path("csi.sock")}}})
	})
	parts.Go(func() error { return place(life, config) })
	return s, nil
}

// refuseRealCluster looks for the leases of programs that envtest does not run.
// A controller manager that elects no leader has none, but the nodes do.
func refuseRealCluster(ctx context.Context, api client.Client, host string) error {
	var leases coordinationv1.LeaseList
	if err := api.List(ctx, &leases); err != nil {
		return fmt.Errorf("reach the API server: %w", err)
	}
	for _, lease := range leases.Items {
		if lease.Namespace == corev1.NamespaceNodeLease || lease.Namespace == metav1.NamespaceSystem && lease.Name == "kube-controller-manager" {
			return fmt.Errorf("%s has the lease %s/%s, so it may be a real cluster, where claims must not get temporary volumes", host, lease.Namespace, lease.Name)
		}
	}
	return nil
}

func (s *stack) path(name string) string { return filepath.Join(s.dir, name) }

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
	if !slices.ContainsFunc(classes.Items, func(c storagev1.StorageClass) bool { return c.Annotations[binding.DefaultClassAnnotation] == "true" }) {
		class.Annotations = map[string]string{binding.DefaultClassAnnotation: "true"}
	}
	snapshotClass := &snapshotv1.VolumeSnapshotClass{ObjectMeta: metav1.ObjectMeta{Name: Class}, Driver: Provisioner, DeletionPolicy: snapshotv1.VolumeSnapshotContentDelete}
	if !slices.ContainsFunc(snapshotClasses.Items, func(c snapshotv1.VolumeSnapshotClass) bool {
		return c.Driver == Provisioner && c.Annotations[rules.DefaultClassAnnotation] == "true"
	}) {
		snapshotClass.Annotations = map[string]string{rules.DefaultClassAnnotation: "true"}
	}
	csiDriver := &storagev1.CSIDriver{ObjectMeta: metav1.ObjectMeta{Name: Provisioner}, Spec: storagev1.CSIDriverSpec{AttachRequired: new(false)}}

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
