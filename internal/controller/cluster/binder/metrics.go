package binder

import (
	"cmp"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/metrics"

	"github.com/stowage/stowage/internal/rules/binding"
)

const unknownPlugin = "N/A"

// The metrics without the stowage_ prefix have kube-controller-manager's names,
// labels and buckets, so dashboards and alerts carry over.
var (
	registered      = promauto.With(metrics.Registry)
	operationLabels = []string{"plugin_name", "operation_name"}

	bindSeconds = registered.NewHistogram(prometheus.HistogramOpts{
		Name: "stowage_bind_seconds", Help: "Time from the first sight of a pending claim to its binding, waits for a volume included.",
		Buckets: prometheus.ExponentialBuckets(0.005, 2, 18),
	})
	writeConflicts = registered.NewCounter(prometheus.CounterOpts{
		Name: "stowage_binder_conflicts_total", Help: "Writes of the binder that were refused because the object had changed.",
	})
	foreignChanges = registered.NewCounter(prometheus.CounterOpts{
		Name: "stowage_binder_foreign_changes_total", Help: "Phase changes that another binder made while this one was at work.",
	})
	operationSeconds = registered.NewHistogramVec(prometheus.HistogramOpts{
		Name: "volume_operation_total_seconds", Help: "Time from asking for a volume's provisioning or deletion to seeing it done.",
		Buckets: []float64{.1, .25, .5, 1, 2.5, 5, 10, 15, 25, 50, 120, 300, 600},
	}, operationLabels)
	operationErrors = registered.NewCounterVec(prometheus.CounterOpts{
		Name: "volume_operation_errors_total", Help: "Failures of the binder's part in provisioning or deleting a volume.",
	}, operationLabels)
	operationErrorsBefore136 = registered.NewCounterVec(prometheus.CounterOpts{
		Name: "volume_operation_total_errors", Help: "The name of volume_operation_errors_total before Kubernetes 1.36.",
	}, operationLabels)
	defaultClassTries = registered.NewCounter(prometheus.CounterOpts{
		Name: "retroactive_storageclass_total", Help: "Attempts to give a pending claim the default class.",
	})
	defaultClassErrors = registered.NewCounter(prometheus.CounterOpts{
		Name: "retroactive_storageclass_errors_total", Help: "Failed attempts to give a pending claim the default class.",
	})
)

func pluginOf(volume *corev1.PersistentVolume) string {
	switch source := &volume.Spec.PersistentVolumeSource; {
	case source.CSI != nil:
		return "kubernetes.io/csi:" + source.CSI.Driver
	case source.HostPath != nil:
		return "kubernetes.io/host-path"
	case source.NFS != nil:
		return "kubernetes.io/nfs"
	case source.Local != nil:
		return "kubernetes.io/local-volume"
	case source.ISCSI != nil:
		return "kubernetes.io/iscsi"
	case source.FC != nil:
		return "kubernetes.io/fc"
	}
	return unknownPlugin
}

func (b *binder) startOperation(key binding.Key, operation, plugin string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.held(key) == nil {
		return
	}
	if n := b.noteFor(key); n.operation == "" {
		n.operation, n.plugin, n.operationStart = operation, cmp.Or(plugin, unknownPlugin), time.Now()
	}
}

// finishOperation is called with the lock held.
func (b *binder) finishOperation(key binding.Key) {
	if n := b.notes[key]; n != nil && n.operation != "" {
		if seconds, err := operationSeconds.GetMetricWithLabelValues(n.plugin, n.operation); err == nil {
			seconds.Observe(time.Since(n.operationStart).Seconds())
		}
	}
}

func (b *binder) countFailure(key binding.Key) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if n := b.notes[key]; n != nil && n.operation != "" {
		countError(n.plugin, n.operation)
	}
}

func countError(plugin, operation string) {
	for _, errors := range []*prometheus.CounterVec{operationErrors, operationErrorsBefore136} {
		if counter, err := errors.GetMetricWithLabelValues(plugin, operation); err == nil {
			counter.Inc()
		}
	}
}

func countDefaultClass(err error) {
	defaultClassTries.Inc()
	if err != nil {
		defaultClassErrors.Inc()
	}
}
