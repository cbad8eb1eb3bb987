package controller

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/rest"

	"github.com/stowage/stowage/internal/endpoint"
)

// prepare waits for what the manager cannot be made without, and answers the probes in its place: alive, and not ready.
// The lease is nil without leader election.
func prepare(ctx context.Context, cluster *rest.Config, options Options) (*lease, error) {
	var awaited atomic.Pointer[string]
	awaited.Store(new("the API server"))
	// The manager takes "0" for off, too.
	if options.HealthAddress != "" && options.HealthAddress != "0" {
		listener, err := net.Listen("tcp", options.HealthAddress)
		if err != nil {
			return nil, fmt.Errorf("health address: %w", err)
		}
		probes := http.NewServeMux()
		probes.HandleFunc("/healthz", func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprint(w, "ok") })
		probes.HandleFunc("/readyz", func(w http.ResponseWriter, _ *http.Request) {
			http.Error(w, "waiting for "+*awaited.Load(), http.StatusServiceUnavailable)
		})
		serving, stop := context.WithCancel(ctx)
		var server sync.WaitGroup
		server.Go(func() {
			if err := endpoint.Serve(serving, listener, probes); err != nil {
				slog.Warn("cannot answer probes", "error", err)
			}
		})
		defer server.Wait()
		defer stop()
	}
	if err := awaitAPIServer(ctx, cluster); err != nil {
		return nil, fmt.Errorf("connect to the API server: %w", err)
	}
	if !options.LeaderElection.Enabled {
		return nil, nil
	}
	awaited.Store(new("a CSI driver"))
	return newLease(ctx, cluster, options)
}

// awaitAPIServer outlasts refusals too: a server that has just started refuses everyone until it has read its roles.
func awaitAPIServer(ctx context.Context, cluster *rest.Config) error {
	config := rest.CopyConfig(cluster)
	config.Timeout = 10 * time.Second
	server, err := discovery.NewDiscoveryClientForConfig(config)
	if err != nil {
		return err
	}
	var told time.Time
	return wait.PollUntilContextCancel(ctx, time.Second, true, func(ctx context.Context) (bool, error) {
		err := server.RESTClient().Get().AbsPath("/api/v1").Do(ctx).Error()
		if _, untrusted := errors.AsType[*tls.CertificateVerificationError](err); untrusted {
			return false, err
		}
		if err != nil && ctx.Err() == nil && time.Since(told) > time.Minute {
			slog.Warn("waiting for the API server", "error", err)
			told = time.Now()
		}
		return err == nil, nil
	})
}
