package schedules

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"sigs.k8s.io/controller-runtime/pkg/metrics"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/controller/kit/scrape"
	rules "github.com/stowage/stowage/internal/rules/schedule"
)

var (
	scheduleLabels = []string{"schedule_namespace", "schedule"}
	lastSuccess    = prometheus.NewDesc("stowage_schedule_last_success_timestamp_seconds",
		"When the last run was due since which every claim of a schedule has a ready snapshot, or 0.", scheduleLabels, nil)
	overdue = prometheus.NewDesc("stowage_schedule_overdue_seconds",
		"Time since the first run after a schedule's last success was due, or 0.", scheduleLabels, nil)

	successes = new(collector)
)

func init() { metrics.Registry.MustRegister(successes) }

// collector reads the schedules at each scrape, so that its figures outlive a restart and go with their schedule.
type collector struct{ scrape.Cache }

// Describe implements prometheus.Collector.
func (*collector) Describe(out chan<- *prometheus.Desc) {
	out <- lastSuccess
	out <- overdue
}

// Collect implements prometheus.Collector.
func (c *collector) Collect(out chan<- prometheus.Metric) {
	var all api.SnapshotScheduleList
	if !c.List(&all) {
		return
	}
	for i := range all.Items {
		s := &all.Items[i]
		at := float64(max(s.Status.LastSuccessfulTime.Unix(), 0))
		out <- prometheus.MustNewConstMetric(lastSuccess, prometheus.GaugeValue, at, s.Namespace, s.Name)
		out <- prometheus.MustNewConstMetric(overdue, prometheus.GaugeValue, rules.Overdue(s, time.Now()).Seconds(), s.Namespace, s.Name)
	}
}
