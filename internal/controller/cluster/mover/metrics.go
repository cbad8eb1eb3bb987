package mover

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"sigs.k8s.io/controller-runtime/pkg/metrics"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/controller/kit/scrape"
	"github.com/stowage/stowage/internal/rules/move"
)

var (
	standbyLabels = []string{"claim", "transfer"}
	standbyAge    = prometheus.NewDesc("stowage_standby_age_seconds",
		"Time since the instant that a standby shows, or since it was begun if it has never been whole.", standbyLabels, nil)
	standbyInterval = prometheus.NewDesc("stowage_standby_interval_seconds",
		"Time that is meant to pass between a standby's refreshes.", standbyLabels, nil)

	standbys = new(standbyCollector)
)

func init() { metrics.Registry.MustRegister(standbys) }

// standbyCollector works the ages out at each scrape, so that they go on rising while a node is silent.
type standbyCollector struct{ scrape.Cache }

// Describe implements prometheus.Collector.
func (*standbyCollector) Describe(out chan<- *prometheus.Desc) {
	out <- standbyAge
	out <- standbyInterval
}

// Collect implements prometheus.Collector.
func (c *standbyCollector) Collect(out chan<- prometheus.Metric) {
	var transfers api.VolumeTransferList
	if !c.List(&transfers) {
		return
	}
	for i := range transfers.Items {
		if t := &transfers.Items[i]; t.Spec.Stage == api.Refreshing {
			labels := []string{claimOf(t, t.Spec.Claim).String(), t.Name}
			out <- prometheus.MustNewConstMetric(standbyAge, prometheus.GaugeValue, move.Age(t, time.Now()).Seconds(), labels...)
			out <- prometheus.MustNewConstMetric(standbyInterval, prometheus.GaugeValue, move.Interval(t).Seconds(), labels...)
		}
	}
}
