// Package controller runs Stowage's reconcilers in one process, over one cache of
// the cluster and one paced connection to its API server. Those under cluster run once
// in a cluster, those under csi beside a driver, and kit has what they share.
package controller

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"k8s.io/client-go/discovery"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/flowcontrol"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/stowage/stowage/internal/controller/csi/sidecar"
	"github.com/stowage/stowage/internal/controller/kit/throttle"
	"github.com/stowage/stowage/internal/controller/kit/write"
	"github.com/stowage/stowage/internal/kube"
)

// Run runs the chosen controllers until ctx ends, and returns nil then. It waits for an API server that
// is down. It returns an error if they cannot start, or if this replica loses its lease.
func Run(ctx context.Context, cluster *rest.Config, options Options) error {
	options, err := options.complete()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	// An error that comes after the call to stop is only that call's echo.
	if err := run(ctx, cluster, options); ctx.Err() == nil {
		return err
	}
	return nil
}

func run(ctx context.Context, cluster *rest.Config, options Options) error {
	metrics, err := metricsServer(cluster, options.MetricsAddress)
	if err != nil {
		return err
	}
	lease, err := prepare(ctx, cluster, options)
	if err != nil {
		return err
	}
	if lease != nil {
		options.CSI.Permit = lease.held
	}
	var caches cache.Options
	caches, options.CSI.Narrow = cacheOptions(options)
	mgr, err := newManager(ctx, cluster, options, caches, metrics, lease)
	if err != nil {
		return err
	}
	if options.drives, err = sidecar.Setup(ctx, mgr, options.CSI); err != nil {
		return err
	}
	for _, controller := range options.enabled() {
		if err := controller.setup(ctx, mgr, options); err != nil {
			return fmt.Errorf("set up %s: %w", controller.name, err)
		}
	}
	return mgr.Start(ctx)
}

// newManager elects no leader if lease is nil.
func newManager(
	ctx context.Context, cluster *rest.Config, options Options, caches cache.Options, metrics metricsserver.Options, lease *lease,
) (manager.Manager, error) {
	paced := rest.CopyConfig(cluster)
	paced.QPS, paced.RateLimiter = -1, nil
	if options.QPS > 0 {
		paced.RateLimiter = flowcontrol.NewTokenBucketRateLimiter(options.QPS, options.Burst)
	}
	writer := &write.Client{}
	settings := manager.Options{
		Scheme: kube.Scheme,
		Logger: libraryLogger(ctx),
		Cache:  caches,
		NewClient: func(config *rest.Config, options client.Options) (_ client.Client, err error) {
			writer.Client, err = client.New(config, options)
			return writer, err
		},
		Metrics:                metrics,
		HealthProbeBindAddress: options.HealthAddress,
		Controller: config.Controller{
			SkipNameValidation:      ptr.To(true),
			MaxConcurrentReconciles: 8,
			CacheSyncTimeout:        10 * time.Minute,
		},
	}
	if lease != nil {
		lease.configure(&settings)
		// The fence goes underneath the throttle, so that it judges a write when it
		// is sent and not when it starts to wait.
		paced.Wrap(lease.fence)
	}
	paced.Wrap(throttle.New(options.MaxRequestsInFlight))

	mgr, err := manager.New(paced, settings)
	if err != nil {
		return nil, fmt.Errorf("start the controller: %w", err)
	}
	versions, err := discovery.NewDiscoveryClientForConfigAndClient(paced, mgr.GetHTTPClient())
	if err != nil {
		return nil, fmt.Errorf("connect to the API server: %w", err)
	}
	writer.FollowServerVersion(ctx, versions.ServerVersionWithContext)
	return mgr, errors.Join(
		mgr.AddHealthzCheck("ping", healthz.Ping),
		mgr.AddReadyzCheck("caches", cachesFull(mgr.GetCache())),
	)
}

// cachesFull passes on a standby too: it is ready to take over.
func cachesFull(caches cache.Cache) healthz.Checker {
	return func(request *http.Request) error {
		ctx, cancel := context.WithTimeout(request.Context(), 500*time.Millisecond)
		defer cancel()
		if !caches.WaitForCacheSync(ctx) {
			return errors.New("still reading the cluster")
		}
		return nil
	}
}
