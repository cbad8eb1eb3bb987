// Package provisioner has a CSI driver make a disk for each claim that is handed to it, and delete
// the disk of each volume that is released.
//
// No disk is asked for before the order is in the journal, and no order leaves the journal before
// its disk has a volume or is known not to exist. So a disk cannot leak, whenever the process dies
// and whatever happens to the claim meanwhile.
package provisioner

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/record"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics"

	"github.com/stowage/stowage/internal/controller/csi/driven"
	"github.com/stowage/stowage/internal/controller/kit/events"
	"github.com/stowage/stowage/internal/controller/kit/index"
	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/rules/migration"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

var usualBackoff = driven.Backoff{First: 250 * time.Millisecond, Longest: 5 * time.Minute}

var (
	provisionSeconds = prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Name:    "stowage_provision_seconds",
		Help:    "Time from ordering a disk until its volume exists.",
		Buckets: prometheus.ExponentialBuckets(0.005, 3, 12),
	}, []string{"driver"})
	openOrders = prometheus.NewGaugeVec(prometheus.GaugeOpts{
		Name: "stowage_provision_open_orders",
		Help: "Disks that were asked for and have no volume yet.",
	}, []string{"driver"})
)

func init() { metrics.Registry.MustRegister(provisionSeconds, openOrders) }

// Options configures the provisioner of one driver.
type Options struct {
	provisioning.Settings
	// Node is set in per-node mode. Home is set wherever the driver has the disks of one node only.
	Node, Home *locality.Node
	// Namespace holds the journal.
	Namespace string
	Journal   JournalPlace
	// StrictTopology offers the driver only the selected node's segment.
	StrictTopology bool
	// NoImmediateTopology offers none where neither a selected node nor the class limits it.
	NoImmediateTopology bool
	NoVolunteering      bool
	Backoff             driven.Backoff
	Migration           migration.Plugins
	Workers             int
	// Exhausted, if set, is called when the driver has no room in the segments.
	Exhausted func([]provisioning.Segment)
}

// provisioner is what the reconcilers of claims, volumes and sources share.
type provisioner struct {
	Options
	rules     provisioning.Provisioner
	driver    *csiclient.Driver
	cache     client.Client
	live      client.Reader
	clientset kubernetes.Interface
	events    record.EventRecorder
	journal   *journal
	listing   listing
	// sources keeps a source from being let go between the moments when a new claim finds its
	// finalizer and relies on it.
	sources sync.RWMutex
}

// Setup adds the provisioner of a driver to the manager.
func Setup(ctx context.Context, mgr manager.Manager, driver *csiclient.Driver, opts Options) error {
	clientset, err := kubernetes.NewForConfigAndClient(mgr.GetConfig(), mgr.GetHTTPClient())
	if err != nil {
		return err
	}
	p := &provisioner{
		Options: opts, driver: driver, cache: mgr.GetClient(), live: mgr.GetAPIReader(), clientset: clientset,
		rules: provisioning.Provisioner{
			Driver: driver.Name, Migration: opts.Migration, Node: opts.Node, Home: opts.Home,
			Names: opts.Names, NoVolunteering: opts.NoVolunteering,
		},
		events:  events.Recorder(mgr, driver.Name),
		journal: newJournal(opts.Journal.shelf(clientset, opts.Namespace, driver.Name, opts.Node), driver.Name),
	}
	// A series that begins with its first sample hides that sample from rate().
	provisionSeconds.WithLabelValues(driver.Name)
	if err := index.Add(ctx, mgr, unboundClaims, claimsBySource, copiesByNamespace, index.VolumesByDisk); err != nil {
		return err
	}
	return errors.Join(
		mgr.Add(manager.RunnableFunc(p.journal.run)),
		p.setUpClaims(mgr),
		p.setUpVolumes(ctx, mgr),
		p.setUpSources(mgr),
	)
}
