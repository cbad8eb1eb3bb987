//go:build linux || darwin

package stowagetest

import (
	"context"
	"fmt"
	"io/fs"
	"net/http"
	"path/filepath"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/rules/amount"
)

// Fill makes Metrics report that at least this share of a bound claim's present capacity is used: 100 for a full
// volume, 0 to undo it. The bytes stay as they are when the claim grows. Writes to its Dir still succeed.
func (s *Storage) Fill(ctx context.Context, namespace, claim string, percent int) error {
	var object corev1.PersistentVolumeClaim
	switch err := s.stack.client.Get(ctx, client.ObjectKey{Namespace: namespace, Name: claim}, &object); {
	case err != nil:
		return fmt.Errorf("stowagetest: fill claim %s/%s: %w", namespace, claim, err)
	case object.Status.Phase != corev1.ClaimBound:
		return fmt.Errorf("stowagetest: fill claim %s/%s: it is %s", namespace, claim, object.Status.Phase)
	case percent < 0 || percent > 100:
		return fmt.Errorf("stowagetest: fill claim %s/%s: the percentage is %d, want 0 to 100", namespace, claim, percent)
	}
	s.stack.filled.Store(object.UID, capacityOf(&object)*float64(percent)/100)
	return nil
}

func capacityOf(claim *corev1.PersistentVolumeClaim) float64 {
	return float64(amount.Bytes(*claim.Status.Capacity.Storage()))
}

// Metrics serves a kubelet's kubelet_volume_stats_capacity_bytes, _used_bytes and _available_bytes for each claim that
// has a Dir. The used bytes are those of its files, or what Fill says.
func (s *Storage) Metrics() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var claims corev1.PersistentVolumeClaimList
		if err := s.stack.client.List(r.Context(), &claims); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		registry := prometheus.NewRegistry()
		for i := range claims.Items {
			s.stack.measure(r.Context(), &claims.Items[i], registry)
		}
		promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(w, r)
	})
}

func (s *stack) measure(ctx context.Context, claim *corev1.PersistentVolumeClaim, registry *prometheus.Registry) {
	dir, err := s.dirOf(ctx, client.ObjectKeyFromObject(claim))
	if err != nil || claim.Status.Phase != corev1.ClaimBound {
		return
	}
	capacity, used := capacityOf(claim), bytesIn(dir)
	if filled, ok := s.filled.Load(claim.UID); ok {
		used = max(used, filled.(float64))
	}
	used = min(used, capacity)
	for name, bytes := range map[string]float64{"capacity": capacity, "used": used, "available": capacity - used} {
		registry.MustRegister(prometheus.NewGaugeFunc(prometheus.GaugeOpts{
			Name: "kubelet_volume_stats_" + name + "_bytes", Help: "The volume's " + name + " bytes.",
			ConstLabels: prometheus.Labels{"namespace": claim.Namespace, "persistentvolumeclaim": claim.Name},
		}, func() float64 { return bytes }))
	}
}

// bytesIn passes over what a test removes meanwhile.
func bytesIn(dir string) (bytes float64) {
	_ = filepath.WalkDir(dir, func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			if info, err := entry.Info(); err == nil {
				bytes += float64(info.Size())
			}
		}
		return nil
	})
	return bytes
}
