//go:build linux

package setup

import (
	"context"
	"log/slog"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/controller/kit/contain"
	"github.com/stowage/stowage/internal/rules/podvolumes"
)

const (
	scrapeTimeout = 8 * time.Second
	callTimeout   = 2 * time.Second
	statsAtOnce   = 16
)

type gauges struct{ total, available, used *prometheus.Desc }

func gauge(name, help string) *prometheus.Desc {
	return prometheus.NewDesc("kubelet_volume_stats_"+name, help, []string{"namespace", "persistentvolumeclaim"}, nil)
}

var usageGauges = map[csi.VolumeUsage_Unit]gauges{
	csi.VolumeUsage_BYTES: {
		gauge("capacity_bytes", "Size of the volume."),
		gauge("available_bytes", "Bytes that can still be written to the volume."),
		gauge("used_bytes", "Bytes in use in the volume."),
	},
	csi.VolumeUsage_INODES: {
		gauge("inodes", "Inodes that the volume can hold."),
		gauge("inodes_free", "Inodes that are free in the volume."),
		gauge("inodes_used", "Inodes in use in the volume."),
	},
}

// Stats measures the mounted claims when it is scraped, and never in between.
type Stats struct {
	Host   *Host
	Claims func() []podvolumes.Mount
}

// Describe implements prometheus.Collector.
func (s Stats) Describe(out chan<- *prometheus.Desc) {
	for _, g := range usageGauges {
		out <- g.total
		out <- g.available
		out <- g.used
	}
}

// Collect implements prometheus.Collector. A volume that cannot be measured is left out.
func (s Stats) Collect(out chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), scrapeTimeout)
	defer cancel()
	var group errgroup.Group
	group.SetLimit(statsAtOnce)
	for _, m := range s.Claims() {
		group.Go(func() error {
			return contain.Panic(func() error { return s.collect(ctx, m, out) })
		})
	}
	if err := group.Wait(); err != nil {
		slog.Debug("cannot measure a volume", "error", err)
	}
}

func (s Stats) collect(ctx context.Context, m podvolumes.Mount, out chan<- prometheus.Metric) error {
	usages, err := s.Host.usage(ctx, m)
	send := func(desc *prometheus.Desc, value int64) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), m.Namespace, m.Claim)
	}
	for _, usage := range usages {
		if g, known := usageGauges[usage.GetUnit()]; known {
			send(g.total, usage.GetTotal())
			send(g.available, usage.GetAvailable())
			send(g.used, usage.GetUsed())
		}
	}
	return err
}

func (h *Host) usage(ctx context.Context, m podvolumes.Mount) ([]*csi.VolumeUsage, error) {
	switch {
	case m.Kind == podvolumes.CSI:
		driver, err := h.driver(m)
		if err != nil {
			return nil, err
		}
		ctx, cancel := context.WithTimeout(ctx, callTimeout)
		defer cancel()
		answer, err := driver.NodeGetVolumeStats(ctx, &csi.NodeGetVolumeStatsRequest{
			VolumeId: m.Handle, VolumePath: h.Target(m), StagingTargetPath: h.stagingFor(driver, m),
		})
		return answer.GetUsage(), err
	case m.Kind == podvolumes.Local && !m.Block:
		var fs unix.Statfs_t
		if err := unix.Statfs(h.Target(m), &fs); err != nil {
			return nil, err
		}
		bytes := func(blocks uint64) int64 { return int64(blocks) * fs.Frsize }
		return []*csi.VolumeUsage{
			{Unit: csi.VolumeUsage_BYTES, Total: bytes(fs.Blocks), Available: bytes(fs.Bavail), Used: bytes(fs.Blocks - fs.Bfree)},
			{Unit: csi.VolumeUsage_INODES, Total: int64(fs.Files), Available: int64(fs.Ffree), Used: int64(fs.Files - fs.Ffree)},
		}, nil
	}
	return nil, nil
}
