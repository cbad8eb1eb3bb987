//go:build linux

package setup

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/controller/kit/contain"
	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/podvolumes"
	"github.com/stowage/stowage/internal/usage"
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

var (
	byteGauges = gauges{
		gauge("capacity_bytes", "Size of the volume."),
		gauge("available_bytes", "Bytes that can still be written to the volume."),
		gauge("used_bytes", "Bytes in use in the volume."),
	}
	inodeGauges = gauges{
		gauge("inodes", "Inodes that the volume can hold."),
		gauge("inodes_free", "Inodes that are free in the volume."),
		gauge("inodes_used", "Inodes in use in the volume."),
	}
)

// Stats measures the mounted claims when it is scraped, and never in between.
type Stats struct {
	Host   *Host
	Claims func() []podvolumes.Mount
}

// Describe implements prometheus.Collector.
func (s Stats) Describe(out chan<- *prometheus.Desc) {
	for _, g := range []gauges{byteGauges, inodeGauges} {
		out <- g.total
		out <- g.available
		out <- g.used
	}
}

// Collect implements prometheus.Collector. A volume that cannot be measured is left out.
func (s Stats) Collect(out chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), scrapeTimeout)
	defer cancel()
	for claim, reading := range s.Host.Measure(ctx, s.Claims()) {
		for g, fill := range map[gauges]amount.Fill{byteGauges: reading.Bytes, inodeGauges: reading.Inodes} {
			if fill == (amount.Fill{}) {
				continue
			}
			for desc, value := range map[*prometheus.Desc]int64{g.total: fill.Total, g.available: fill.Available, g.used: fill.Used} {
				out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), claim.Namespace, claim.Name)
			}
		}
	}
}

// Readings are by claim.
type Readings = map[types.NamespacedName]usage.Reading

// Measure leaves out a volume that cannot be measured.
func (h *Host) Measure(ctx context.Context, mounted []podvolumes.Mount) Readings {
	readings := Readings{}
	amend(mounted, readings, func(m podvolumes.Mount, reading *usage.Reading) error {
		reading.Time = time.Now()
		usages, err := h.usage(ctx, m)
		for _, u := range usages {
			switch fill := (amount.Fill{Total: u.GetTotal(), Used: u.GetUsed(), Available: u.GetAvailable()}); u.GetUnit() {
			case csi.VolumeUsage_BYTES:
				reading.Bytes = fill
			case csi.VolumeUsage_INODES:
				reading.Inodes = fill
			}
		}
		return err
	})
	return readings
}

// CheckHealth adds what their drivers know of the volumes, also of those that could not be measured.
func (h *Host) CheckHealth(ctx context.Context, mounted []podvolumes.Mount, readings Readings) {
	amend(mounted, readings, func(m podvolumes.Mount, reading *usage.Reading) error {
		driver, err := h.driver(m)
		if err != nil {
			return err
		}
		answer, err := driver.NodeGetVolumeHealth(ctx, &csi.NodeGetVolumeHealthRequest{
			VolumeId: m.Handle, VolumePublishPath: h.Target(m), StagingTargetPath: h.stagingFor(driver, m),
		})
		reading.HealthKnown = true
		if reading.Time.IsZero() {
			reading.Time = time.Now()
		}
		for _, entry := range answer.GetVolumeHealth().GetHealthStatuses() {
			reading.Problems = append(reading.Problems, usage.Problem{Reason: entry.GetReason(), Message: entry.GetMessage()})
		}
		return err
	})
}

// amend changes the readings of several claims at once, and keeps each change that succeeds.
func amend(mounted []podvolumes.Mount, readings Readings, change func(podvolumes.Mount, *usage.Reading) error) {
	var (
		mu    sync.Mutex
		group errgroup.Group
	)
	group.SetLimit(statsAtOnce)
	for _, m := range mounted {
		group.Go(func() error {
			claim := types.NamespacedName{Namespace: m.Namespace, Name: m.Claim}
			mu.Lock()
			reading := readings[claim]
			mu.Unlock()
			if err := contain.Panic(func() error { return change(m, &reading) }); err != nil {
				return err
			}
			mu.Lock()
			defer mu.Unlock()
			readings[claim] = reading
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		slog.Debug("cannot ask about a volume", "error", err)
	}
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
