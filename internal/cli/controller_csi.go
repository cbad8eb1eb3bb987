package cli

import (
	"github.com/spf13/pflag"

	"github.com/stowage/stowage/internal/controller/csi/sidecar"
)

// addCSIFlags adds the controller's flags for driving CSI drivers.
func addCSIFlags(flags *pflag.FlagSet, o *sidecar.Options) {
	flags.StringArrayVar(&o.Addresses, "csi-address", nil, "`socket` of a CSI driver to drive in place of its sidecars (repeatable)")
	flags.StringVar(&o.NodeName, "node-name", "", "serve only this `node`'s claims and volumes, for a driver that runs on every node")
	flags.StringVar(&o.Namespace, "csi-namespace", sidecar.DefaultNamespace,
		"`namespace` for the record of unanswered CreateVolume calls, and for CSIStorageCapacity objects")
	flags.DurationVar(&o.Timeout, "csi-timeout", sidecar.DefaultTimeout, "how long to wait for a driver's answer before asking again")
	flags.IntVar(&o.Workers, "csi-workers", sidecar.DefaultWorkers, "most calls of one kind that a driver is given at once")
	flags.BoolVar(&o.ExtraCreateMetadata, "extra-create-metadata", false,
		"pass the names of claims, volumes and snapshots to the driver as parameters")
	flags.StringVar(&o.DefaultFSType, "default-fstype", "",
		"`filesystem` for classes and volumes that name none (default: the driver's choice)")
	flags.BoolVar(&o.StrictTopology, "strict-topology", false, "offer the driver only the topology of the node that the scheduler selected")
	flags.BoolVar(&o.Capacity, "enable-capacity", false, "publish CSIStorageCapacity objects, so that the scheduler avoids full nodes")
	flags.DurationVar(&o.CapacityPollInterval, "capacity-poll-interval", sidecar.DefaultCapacityPollInterval,
		"how often to ask for capacity when no volume has changed")
}
