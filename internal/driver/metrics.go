//go:build linux || darwin

package driver

import (
	"context"
	"fmt"
	"math"
	"net"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/sync/errgroup"

	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/endpoint"
)

type metrics struct {
	registry *prometheus.Registry
	calls    *prometheus.HistogramVec
	freezes  prometheus.Histogram
	warnings *prometheus.CounterVec
}

func newMetrics(all *pools, js *jobs) *metrics {
	m := &metrics{registry: prometheus.NewRegistry()}
	m.registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	factory := promauto.With(m.registry)
	m.calls = factory.NewHistogramVec(prometheus.HistogramOpts{
		Name: "stowage_driver_call_seconds", Help: "Time that the driver took to answer a CSI call.",
		Buckets: prometheus.ExponentialBuckets(0.001, 4, 10),
	}, []string{"method", "code"})
	m.freezes = factory.NewHistogram(prometheus.HistogramOpts{
		Name: "stowage_driver_freeze_seconds", Help: "Time for which a copy blocked the writes of its source, for each freeze.",
		Buckets: []float64{.01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30},
	})
	m.warnings = factory.NewCounterVec(prometheus.CounterOpts{
		Name: "stowage_driver_warnings_total", Help: "Warnings about volumes and their copies, each of which is also an event.",
	}, []string{"reason"})
	gauge := func(name, help string, labels prometheus.Labels, value func() float64) {
		factory.NewGaugeFunc(prometheus.GaugeOpts{Name: "stowage_driver_" + name, Help: help, ConstLabels: labels}, value)
	}
	running := func() []*job { return js.running(func(*job) bool { return true }) }
	gauge("copies", "Copies that are under way.", nil, func() float64 { return float64(len(running())) })
	gauge("copy_remaining_bytes", "What the copies under way have yet to copy.", nil, func() (sum float64) {
		for _, j := range running() {
			sum += float64(max(0, j.total.Load()-j.done.Load()))
		}
		return sum
	})
	const up = "Whether the pool is served: 0 if its disk was missing when the driver started."
	for name := range all.down {
		gauge("pool_up", up, prometheus.Labels{"pool": name}, func() float64 { return 0 })
	}
	for _, p := range all.open {
		free, size := p.measure(func(s store.Space) int64 { return s.Free }), p.measure(func(s store.Space) int64 { return s.Total })
		labels := prometheus.Labels{"pool": p.Pool}
		gauge("pool_up", up, labels, func() float64 { return 1 })
		gauge("pool_free_bytes", "Space in the pool that can still be reserved for volumes.", labels, free)
		gauge("pool_size_bytes", "Size of the pool's filesystem.", labels, size)
		if p.Pool == DefaultPool {
			gauge("store_free_bytes", "Space in the default pool that can still be reserved for volumes.", nil, free)
			gauge("store_size_bytes", "Size of the default pool's filesystem.", nil, size)
		}
	}
	return m
}

func (p *pool) measure(pick func(store.Space) int64) func() float64 {
	return func() float64 {
		space, err := p.Space()
		if err != nil {
			return math.NaN()
		}
		return float64(pick(space))
	}
}

func (m *metrics) serve(ctx context.Context, group *errgroup.Group, address string) error {
	if address == "" {
		return nil
	}
	if !endpoint.OnLoopback(address) {
		return fmt.Errorf("serve metrics: they have no authentication, so %q must be a loopback address", address)
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return fmt.Errorf("serve metrics: %w", err)
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{}))
	group.Go(func() error { return endpoint.Serve(ctx, listener, mux) })
	return nil
}
