package binder

import (
	"slices"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/metrics"

	"github.com/stowage/stowage/internal/rules/inspect"
)

// The gauges have kube-controller-manager's names and labels.
var (
	claimLabels    = []string{"namespace", "storage_class", "volume_attributes_class"}
	allVolumes     = prometheus.NewDesc("pv_collector_total_pv_count", "Volumes.", []string{"plugin_name", "volume_mode"}, nil)
	boundVolumes   = prometheus.NewDesc("pv_collector_bound_pv_count", "Volumes that are Bound.", []string{"storage_class"}, nil)
	unboundVolumes = prometheus.NewDesc("pv_collector_unbound_pv_count", "Volumes that are not Bound.", []string{"storage_class"}, nil)
	boundClaims    = prometheus.NewDesc("pv_collector_bound_pvc_count", "Claims that are Bound.", claimLabels, nil)
	unboundClaims  = prometheus.NewDesc("pv_collector_unbound_pvc_count", "Claims that are not Bound.", claimLabels, nil)

	// counted is the binder whose objects are counted. A process has one registry,
	// and outside tests one binder.
	counted atomic.Pointer[binder]
)

func init() { metrics.Registry.MustRegister(census{}) }

// census counts claims and volumes when it is scraped.
type census struct{}

func (census) Describe(descriptions chan<- *prometheus.Desc) {
	for _, description := range []*prometheus.Desc{allVolumes, boundVolumes, unboundVolumes, boundClaims, unboundClaims} {
		descriptions <- description
	}
}

func (census) Collect(samples chan<- prometheus.Metric) {
	b := counted.Load()
	if b == nil {
		return
	}
	b.mu.Lock()
	claims, volumes := slices.Collect(b.state.Claims()), slices.Collect(b.state.Volumes())
	b.mu.Unlock()

	type series struct {
		*prometheus.Desc
		labels [3]string
		n      int
	}
	counts := map[series]float64{}
	count := func(description *prometheus.Desc, labels ...string) {
		s := series{Desc: description}
		s.n = copy(s.labels[:], labels)
		counts[s]++
	}
	for _, volume := range volumes {
		count(allVolumes, pluginOf(volume), string(inspect.VolumeMode(volume.Spec.VolumeMode)))
		if volume.Status.Phase == corev1.VolumeBound {
			count(boundVolumes, volume.Spec.StorageClassName)
		} else {
			count(unboundVolumes, volume.Spec.StorageClassName)
		}
	}
	for _, claim := range claims {
		description := unboundClaims
		if claim.Status.Phase == corev1.ClaimBound {
			description = boundClaims
		}
		count(description, claim.Namespace, storagehelpers.GetPersistentVolumeClaimClass(claim),
			ptr.Deref(claim.Spec.VolumeAttributesClassName, ""))
	}
	for s, value := range counts {
		// A class that is written in an annotation can be any bytes, which a label cannot.
		if sample, err := prometheus.NewConstMetric(s.Desc, prometheus.GaugeValue, value, s.labels[:s.n]...); err == nil {
			samples <- sample
		}
	}
}
