//go:build linux

package node

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/pprof"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/endpoint"
	"github.com/stowage/stowage/internal/node/setup"
	"github.com/stowage/stowage/internal/node/status"
	"github.com/stowage/stowage/internal/socket"
)

// problemsRefresh is how often a watcher is told of problems that belong to no pod, which raise no signal.
const problemsRefresh = 500 * time.Millisecond

// listeners holds the agent's socket, and the TCP listeners that were asked for.
type listeners struct{ socket, metrics, health, stats net.Listener }

func listen(stateDir string, options Options) (l listeners, err error) {
	l.socket, err = socket.Listen(status.Socket(stateDir))
	if err == nil && options.MetricsAddress != "" {
		l.metrics, err = net.Listen("tcp", options.MetricsAddress)
	}
	if err == nil && options.HealthAddress != "" {
		l.health, err = net.Listen("tcp", options.HealthAddress)
	}
	if err == nil && options.StatsAddress != "" {
		l.stats, err = net.Listen("tcp", options.StatsAddress)
	}
	if err != nil {
		l.close()
	}
	return l, err
}

func (l listeners) close() {
	for _, listener := range []net.Listener{l.socket, l.metrics, l.health, l.stats} {
		if listener != nil {
			_ = listener.Close()
		}
	}
}

func (a *agent) serve(ctx context.Context, group *errgroup.Group, l listeners) {
	registry := prometheus.NewRegistry()
	registry.MustRegister(a.engine, setup.Stats{Host: a.host, Claims: a.engine.MountedClaims}, csiclient.Metrics(),
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	metrics := promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError})

	probes, measured, all := http.NewServeMux(), http.NewServeMux(), http.NewServeMux()
	probes.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		// An engine that is deadlocked does not get as far as the answer.
		a.engine.Ready()
		_, _ = fmt.Fprintln(w, "ok")
	})
	probes.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if !a.engine.Ready() {
			http.Error(w, "not every source of pods has been read", http.StatusServiceUnavailable)
			return
		}
		_, _ = fmt.Fprintln(w, "ok")
	})
	measured.Handle("GET /metrics", metrics)
	all.Handle("/", probes)
	all.Handle("GET /metrics", metrics)
	all.HandleFunc("GET /state", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(a.state(types.NamespacedName{}))
	})
	all.HandleFunc("GET /debug/pprof/", pprof.Index)
	all.HandleFunc("GET /debug/pprof/profile", pprof.Profile)
	all.HandleFunc("GET /watch/{namespace}/{name}", a.watch)

	for listener, handler := range map[net.Listener]http.Handler{l.socket: all, l.metrics: measured, l.health: probes} {
		if listener != nil {
			group.Go(func() error { return endpoint.Serve(ctx, listener, handler) })
		}
	}
}

func (a *agent) state(name types.NamespacedName) status.State {
	state := a.engine.State(a.host, name)
	state.Node, state.Drivers = a.name, []status.Driver{}
	for _, driver := range a.drivers.All() {
		state.Drivers = append(state.Drivers, status.Driver{Name: driver.Name, Address: driver.Address})
	}
	state.Problems = slices.Concat(state.Problems, a.client.Problems(), a.drivers.Problems(), a.manifests.Problems())
	return state
}

// watch streams the state of the pods of one name, one line of JSON for each change.
func (a *agent) watch(w http.ResponseWriter, r *http.Request) {
	name := types.NamespacedName{Namespace: r.PathValue("namespace"), Name: r.PathValue("name")}
	changed, stop := a.engine.Watch(name)
	defer stop()
	w.Header().Set("Content-Type", "application/jsonl")
	for {
		if json.NewEncoder(w).Encode(a.state(name)) != nil || http.NewResponseController(w).Flush() != nil {
			return
		}
		select {
		case <-r.Context().Done():
			return
		case <-changed:
		case <-time.After(problemsRefresh):
		}
	}
}
