package controller

import (
	"fmt"
	"net"
	"net/http"
	"net/http/pprof"

	"github.com/go-logr/logr"
	"k8s.io/client-go/rest"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/stowage/stowage/internal/endpoint"
)

// metricsServer serves plain HTTP on loopback. Anywhere else it serves TLS, to
// callers whom the cluster allows to get /metrics, because metrics name
// namespaces and classes.
func metricsServer(cluster *rest.Config, address string) (metricsserver.Options, error) {
	if address == "" {
		return metricsserver.Options{BindAddress: "0"}, nil
	}
	if _, _, err := net.SplitHostPort(address); err != nil {
		return metricsserver.Options{}, fmt.Errorf("metrics address: %w", err)
	}
	if endpoint.OnLoopback(address) {
		// Profiles show what the process holds, so they never leave the host.
		return metricsserver.Options{BindAddress: address, ExtraHandlers: map[string]http.Handler{
			"/debug/pprof/":        http.HandlerFunc(pprof.Index),
			"/debug/pprof/profile": http.HandlerFunc(pprof.Profile),
		}}, nil
	}
	// The guard's own client lets a standby answer without the lease.
	guard, err := endpoint.NewGuard(cluster)
	if err != nil {
		return metricsserver.Options{}, fmt.Errorf("guard metrics: %w", err)
	}
	return metricsserver.Options{
		BindAddress:   address,
		SecureServing: true,
		FilterProvider: func(*rest.Config, *http.Client) (metricsserver.Filter, error) {
			return func(_ logr.Logger, next http.Handler) (http.Handler, error) { return guard.Require(nil, next), nil }, nil
		},
	}, nil
}
