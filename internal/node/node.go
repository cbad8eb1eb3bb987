//go:build linux

// Package node is the agent that mounts the volumes of the pods assigned to a host with no kubelet.
// It only joins the parts: engine holds the state and takes the steps, setup carries them out in a
// statedir, apiclient and staticpods bring the pods, and plugins brings the drivers.
package node

import (
	"cmp"
	"context"
	"log/slog"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/stowage/stowage/internal/node/apiclient"
	"github.com/stowage/stowage/internal/node/engine"
	"github.com/stowage/stowage/internal/node/plugins"
	"github.com/stowage/stowage/internal/node/setup"
	"github.com/stowage/stowage/internal/node/statedir"
	"github.com/stowage/stowage/internal/node/staticpods"
	"github.com/stowage/stowage/internal/node/work"
	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// DefaultMaxPods is how many pods the scheduler may assign unless Options says otherwise.
const DefaultMaxPods = 500

// Options configures an agent. Only NodeName and StateDir are required.
type Options struct {
	NodeName string
	StateDir string
	// CSIAddresses are the sockets of drivers that do not register themselves.
	CSIAddresses []string
	// RegistrationDir is where drivers register. It defaults to plugins_registry in StateDir.
	RegistrationDir string
	// CSITimeout bounds each call to a driver.
	CSITimeout time.Duration
	// ManifestDir holds static pods.
	ManifestDir string
	// AllowedHostPaths limits hostPath and local volumes. Nil allows all, and an empty list none.
	AllowedHostPaths []string
	// RotateCertificate renews the node's client certificate, and keeps the result in StateDir.
	RotateCertificate bool

	Labels  map[string]string
	Taints  []corev1.Taint
	MaxPods int64
	// Capacity has quantities, by resource, that the Node reports in place of the machine's.
	Capacity map[string]string

	// MetricsAddress and HealthAddress are TCP addresses that serve, beside the agent's socket,
	// /metrics and the probes. MetricsAddress must be on loopback.
	MetricsAddress, HealthAddress string
	// StatsAddress, on 127.0.0.1, serves the volumes' statistics to callers whom the cluster allows.
	StatsAddress string
}

// agent is the running parts.
type agent struct {
	name      string
	host      *setup.Host
	engine    *engine.Engine
	client    *apiclient.Client
	drivers   *plugins.Set
	manifests *staticpods.Source
	pods      *work.Runner[types.UID]
	volumes   *work.Runner[podvolumes.VolumeID]
}

// Run serves until ctx ends, and leaves every mount as it is.
func Run(ctx context.Context, config *rest.Config, options Options) error {
	if err := options.check(); err != nil {
		return err
	}
	dir, err := statedir.Open(options.StateDir, options.NodeName)
	if err != nil {
		return err
	}
	defer func() { _ = dir.Close() }()
	listeners, err := listen(dir.Root(), options)
	if err != nil {
		return err
	}
	defer listeners.close()
	options.Labels = withStatsPort(options.Labels, listeners.stats)

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	group, ctx := errgroup.WithContext(ctx)
	if options.RotateCertificate {
		if config, err = apiclient.RenewCertificate(ctx, config, options.NodeName, filepath.Join(dir.Root(), "client.pem")); err != nil {
			return err
		}
	}
	a, err := assemble(ctx, config, dir, options)
	if err != nil {
		return err
	}
	found, err := a.host.Survey()
	if err != nil {
		return err
	}
	a.engine.Restore(found)
	slog.Info("started the node agent", "node", options.NodeName, "stateDir", dir.Root(), "podsOnDisk", len(found))

	if err := a.serveStatistics(ctx, group, listeners.stats, config); err != nil {
		return err
	}
	group.Go(a.client.Run)
	group.Go(func() error {
		return a.drivers.Run(ctx, options.CSIAddresses, cmp.Or(options.RegistrationDir, filepath.Join(dir.Root(), "plugins_registry")))
	})
	if options.ManifestDir != "" {
		group.Go(func() error { return a.manifests.Run(ctx) })
	}
	a.serve(ctx, group, listeners)
	err = group.Wait()
	a.pods.Wait()
	a.volumes.Wait()
	a.client.Wait()
	return err
}

func assemble(ctx context.Context, config *rest.Config, dir *statedir.Dir, options Options) (*agent, error) {
	description, err := describeMachine(options, dir.Root())
	if err != nil {
		return nil, err
	}
	a := &agent{name: options.NodeName}
	a.pods = work.New(ctx, func(ctx context.Context, uid types.UID) error { return a.engine.SyncPod(ctx, uid) })
	a.volumes = work.New(ctx, func(ctx context.Context, id podvolumes.VolumeID) error { return a.engine.SyncVolume(ctx, id) })
	a.drivers = plugins.NewSet(options.CSITimeout, func() {
		a.client.NodeChanged()
		a.engine.DriverConnected()
	})
	a.client, err = apiclient.New(ctx, config, description, apiclient.Agent{
		SetPod:    func(pod *corev1.Pod) { a.engine.SetPod(engine.API, pod) },
		DeletePod: func(uid types.UID) { a.engine.DeletePod(uid) },
		PodsRead:  func() { a.engine.Read(engine.API) },
		InUse: func(current []corev1.UniqueVolumeName) ([]corev1.UniqueVolumeName, func([]corev1.AttachedVolume)) {
			return a.engine.InUse(current)
		},
		WakePod: a.pods.Wake,
		Drivers: a.drivers.All,
	})
	if err != nil {
		return nil, err
	}
	a.host = setup.New(dir, a.drivers, a.client, options.AllowedHostPaths)

	sources := []engine.Source{engine.API}
	if options.ManifestDir != "" {
		sources = append(sources, engine.Manifests)
	}
	a.engine = engine.New(a.host, a.client, engine.Wakers{
		Pod: a.pods.Wake, Volume: a.volumes.Wake, InUse: a.client.NodeChanged,
	}, sources...)
	a.manifests = &staticpods.Source{
		Directory: options.ManifestDir, Node: options.NodeName, Archive: dir,
		SetPod:    func(pod *corev1.Pod) { a.engine.SetPod(engine.Manifests, pod) },
		DeletePod: a.engine.DeletePod,
		Read:      func() { a.engine.Read(engine.Manifests) },
	}
	return a, nil
}
