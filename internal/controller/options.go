package controller

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/stowage/stowage/internal/controller/csi/sidecar"
	"github.com/stowage/stowage/internal/rules/migration"
)

// The values that a zero field of Options stands for.
const (
	DefaultMaxRequestsInFlight = 128
	DefaultSyncPeriod          = time.Minute
	DefaultExpandWorkers       = 10
	DefaultEphemeralWorkers    = 5
	DefaultBurst               = 30
)

// Options configures Run. The zero value runs every controller, with no leader
// election and no rate limit, and listens on nothing.
type Options struct {
	// Controllers picks what runs: a name turns one on, "-name" turns it off, and
	// "*" turns on the rest. Nil is "*"; empty is none.
	Controllers []string
	// Migration says which in-tree plugins are served by CSI drivers.
	Migration migration.Plugins
	// CSI names the drivers for which the work of the sidecars is done too.
	CSI sidecar.Options

	// QPS limits the rate of requests, with bursts of Burst. Zero is no limit.
	QPS   float32
	Burst int
	// MaxRequestsInFlight bounds the requests that wait for the API server.
	MaxRequestsInFlight int

	// SyncPeriod is how often the binder looks over everything in its cache.
	SyncPeriod time.Duration
	// ExpandWorkers and EphemeralWorkers are how many objects each of those
	// controllers handles at once.
	ExpandWorkers    int
	EphemeralWorkers int
	// RecyclerImage is the image, with a shell, that scrubs recycled volumes.
	RecyclerImage string
	// DisableForceDetach keeps a disk on a node that is down until the node is
	// tainted out of service.
	DisableForceDetach bool
	// MarkUnusedClaims says whether claims get the condition Unused. Nil follows the cluster's release.
	MarkUnusedClaims *bool

	LeaderElection LeaderElection

	// MetricsAddress and HealthAddress are host:port to listen on. Empty is off.
	// Anywhere but on loopback, metrics are served over TLS to authorized callers.
	MetricsAddress string
	HealthAddress  string

	// drives reports whether Run has connected to a CSI driver of some name.
	drives func(driver string) bool
}

func (o Options) complete() (Options, error) {
	for _, setting := range []struct {
		name     string
		negative bool
	}{
		{"the burst of requests", o.Burst < 0},
		{"the number of requests in flight", o.MaxRequestsInFlight < 0},
		{"the sync period", o.SyncPeriod < 0},
		{"a number of workers", o.ExpandWorkers < 0 || o.EphemeralWorkers < 0},
	} {
		if setting.negative {
			return o, fmt.Errorf("%s cannot be negative", setting.name)
		}
	}
	if o.Controllers == nil {
		o.Controllers = []string{"*"}
	}
	o.CSI.Migration = o.Migration
	o.Burst = cmp.Or(o.Burst, DefaultBurst)
	o.MaxRequestsInFlight = cmp.Or(o.MaxRequestsInFlight, DefaultMaxRequestsInFlight)
	o.SyncPeriod = cmp.Or(o.SyncPeriod, DefaultSyncPeriod)
	o.ExpandWorkers = cmp.Or(o.ExpandWorkers, DefaultExpandWorkers)
	o.EphemeralWorkers = cmp.Or(o.EphemeralWorkers, DefaultEphemeralWorkers)
	if err := checkNames(o.Controllers); err != nil {
		return o, err
	}
	if len(o.enabled()) == 0 && len(o.CSI.Addresses) == 0 {
		return o, errors.New("nothing to run: no controller is turned on and no CSI driver is given")
	}
	return o, o.CSI.Check()
}
