package sidecar

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/rules/migration"
	"github.com/stowage/stowage/internal/socket"
)

// The values that a zero field of Options stands for.
const (
	DefaultNamespace            = metav1.NamespaceSystem
	DefaultWorkers              = 100
	DefaultTimeout              = csiclient.DefaultTimeout
	DefaultCapacityPollInterval = time.Minute
)

// Options configures Setup. The zero value drives no driver.
type Options struct {
	// Addresses are the drivers' sockets.
	Addresses []string
	// NodeName turns on per-node mode, in which only that node's claims and volumes are served.
	NodeName string
	// Namespace holds the record of unanswered CreateVolume calls, and CSIStorageCapacity objects.
	Namespace string
	// Timeout bounds each call of a driver.
	Timeout time.Duration
	// Workers bounds the calls of one kind that a driver is given at once.
	Workers int

	// ExtraCreateMetadata passes the names of API objects to a driver as parameters.
	ExtraCreateMetadata bool
	// DefaultFSType is for classes and volumes that name no filesystem.
	DefaultFSType string
	// StrictTopology offers a driver only the topology of the node that the scheduler selected.
	StrictTopology bool

	// Capacity publishes CSIStorageCapacity objects, refreshed at least every CapacityPollInterval.
	Capacity             bool
	CapacityPollInterval time.Duration

	Migration migration.Plugins
	// Permit, if set, can hold back any call that changes a volume or a snapshot.
	Permit func() error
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
	switch {
	case len(o.Addresses) == 0 && (o.NodeName != "" || o.Capacity):
		return o, errors.New("per-node mode and capacity reporting need a CSI driver's address")
	case o.Timeout < 0 || o.Workers < 0 || o.CapacityPollInterval < 0:
		return o, errors.New("the CSI timeout, number of workers and capacity poll interval cannot be negative")
	case len(validation.IsDNS1123Label(o.Namespace)) > 0:
		return o, fmt.Errorf("%q is not the name of a namespace", o.Namespace)
	case o.NodeName != "" && len(validation.IsDNS1123Subdomain(o.NodeName)) > 0:
		return o, fmt.Errorf("%q is not the name of a node", o.NodeName)
	}
	return o, nil
}
