package sidecar

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/stowage/stowage/internal/controller/csi/attacher"
	"github.com/stowage/stowage/internal/controller/csi/provisioner"
	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/rules/migration"
	"github.com/stowage/stowage/internal/rules/stock"
	"github.com/stowage/stowage/internal/socket"
)

// The values that a zero field of Options stands for.
const (
	DefaultNamespace            = metav1.NamespaceSystem
	DefaultWorkers              = 100
	DefaultTimeout              = csiclient.DefaultTimeout
	DefaultCapacityPollInterval = time.Minute
	DefaultAuditPeriod          = attacher.DefaultAuditPeriod
)

// Options configures Setup. The zero value drives no driver.
type Options struct {
	// Addresses are the drivers' sockets.
	Addresses []string
	// Sidecars are those whose work is done. Empty is all.
	Sidecars []stock.Sidecar
	// StockLeases elects the leader by those sidecars' own Leases, so that it takes turns with them.
	StockLeases bool
	// NodeName turns on per-node mode, in which only that node's claims and volumes are served.
	NodeName string
	// Namespace holds the Journal, which records unanswered CreateVolume calls, and CSIStorageCapacity objects.
	Namespace string
	Journal   provisioner.JournalPlace

	// Timeout bounds each call of a driver.
	Timeout time.Duration
	// Workers bounds the calls of one kind that a driver is given at once.
	Workers int
	// FirstRetry and LongestRetry bound the pause after a failure. Zero leaves it to each reconciler.
	FirstRetry, LongestRetry time.Duration
	// ExtraCreateMetadata passes the names of API objects to a driver as parameters.
	ExtraCreateMetadata bool
	// DefaultFSType is for classes and volumes that name no filesystem.
	DefaultFSType string
	// Except gives single sidecars other values for those six.
	Except Exceptions

	// StrictTopology offers a driver only the topology of the node that the scheduler selected.
	StrictTopology bool
	// NoImmediateTopology offers none where neither a selected node nor the class limits it.
	NoImmediateTopology bool
	// NoVolunteering leaves claims with immediate binding, in per-node mode, until something else selects their node.
	NoVolunteering bool
	// PublishReadOnly marks the volumes of ReadOnlyMany claims as read-only.
	PublishReadOnly bool

	VolumeNames, SnapshotNames, GroupSnapshotNames stock.Names

	// Capacity publishes CSIStorageCapacity objects, refreshed at least every CapacityPollInterval.
	Capacity             bool
	CapacityPollInterval time.Duration
	// CapacityForImmediate does so also for classes that the scheduler does not place.
	CapacityForImmediate bool

	// AuditPeriod is how often attachments are compared with the driver's list, in pages of AuditPage if that is set.
	AuditPeriod time.Duration
	AuditPage   int32

	// ExpandInUse asks the driver to grow a volume without looking whether it is in use.
	ExpandInUse bool
	// ExtraModifyMetadata is ExtraCreateMetadata for a change of attributes.
	ExtraModifyMetadata bool
	// NoModifying leaves VolumeAttributesClasses unwatched, for a role that lacks them.
	NoModifying bool

	Migration migration.Plugins
	// Permit, if set, can hold back any call that changes a volume or a snapshot.
	Permit func() error
	// Narrow, if set, is told in per-node mode that the cache need hold only one node's volumes of one driver.
	Narrow func(driver string, node *locality.Node)
}

// Exceptions holds the settings in which a sidecar differs from the rest.
type Exceptions struct {
	Timeout, FirstRetry, LongestRetry map[stock.Sidecar]time.Duration
	Workers                           map[stock.Sidecar]int
	ExtraCreateMetadata               map[stock.Sidecar]bool
	DefaultFSType                     map[stock.Sidecar]string
}

// of returns the options with one sidecar's exceptions applied.
func (o Options) of(s stock.Sidecar) Options {
	o.Timeout = cmp.Or(o.Except.Timeout[s], o.Timeout)
	o.Workers = cmp.Or(o.Except.Workers[s], o.Workers)
	o.FirstRetry = cmp.Or(o.Except.FirstRetry[s], o.FirstRetry)
	o.LongestRetry = cmp.Or(o.Except.LongestRetry[s], o.LongestRetry)
	if extra, ok := o.Except.ExtraCreateMetadata[s]; ok {
		o.ExtraCreateMetadata = extra
	}
	if fsType, ok := o.Except.DefaultFSType[s]; ok {
		o.DefaultFSType = fsType
	}
	return o
}

// Running returns the sidecars whose work is done, in a fixed order.
func (o Options) Running() []stock.Sidecar {
	return slices.DeleteFunc(stock.Sidecars(), func(s stock.Sidecar) bool { return len(o.Sidecars) > 0 && !slices.Contains(o.Sidecars, s) })
}

// Check returns what is wrong with the options, without asking a driver or the cluster.
func (o Options) Check() error {
	_, err := o.complete()
	return err
}

func (o Options) complete() (Options, error) {
	o.Namespace = cmp.Or(o.Namespace, DefaultNamespace)
	o.Workers = cmp.Or(o.Workers, DefaultWorkers)
	o.CapacityPollInterval = cmp.Or(o.CapacityPollInterval, DefaultCapacityPollInterval)
	for _, address := range o.Addresses {
		if path := socket.Path(address); path == "" || strings.Contains(path, "://") {
			return o, fmt.Errorf("the CSI address %q is not the path or unix:// URL of a socket", address)
		}
	}
	negative := func(s stock.Sidecar) bool {
		own := o.of(s)
		return min(own.Timeout, own.FirstRetry, own.LongestRetry) < 0 || own.Workers < 0
	}
	switch {
	case len(o.Addresses) == 0 && (o.NodeName != "" || o.Capacity):
		return o, errors.New("per-node mode and capacity reporting need a CSI driver's address")
	case slices.ContainsFunc(stock.Sidecars(), negative) || min(o.Timeout, o.CapacityPollInterval, o.AuditPeriod) < 0 || o.AuditPage < 0:
		return o, errors.New("a CSI timeout, interval, number of workers or number of entries cannot be negative")
	case len(validation.IsDNS1123Label(o.Namespace)) > 0:
		return o, fmt.Errorf("%q is not the name of a namespace", o.Namespace)
	case o.NodeName != "" && len(validation.IsDNS1123Subdomain(o.NodeName)) > 0:
		return o, fmt.Errorf("%q is not the name of a node", o.NodeName)
	case o.Journal.Name != "" && (len(o.Addresses) > 1 || o.NodeName != ""):
		return o, errors.New("each driver and each node needs a journal of its own, so the journal cannot be given a name")
	case o.StockLeases && (len(o.Addresses) == 0 || o.NodeName != ""):
		return o, errors.New("the sidecars' leases need a CSI driver's address, and are not for per-node mode")
	}
	return o, errors.Join(stock.CheckVolumePrefix(o.VolumeNames.Prefix), stock.CheckUIDLength(o.VolumeNames.UIDLength),
		stock.CheckUIDLength(o.SnapshotNames.UIDLength), stock.CheckUIDLength(o.GroupSnapshotNames.UIDLength))
}
