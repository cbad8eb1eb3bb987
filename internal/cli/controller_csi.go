package cli

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/stowage/stowage/internal/controller/csi/provisioner"
	"github.com/stowage/stowage/internal/controller/csi/sidecar"
	"github.com/stowage/stowage/internal/rules/stock"
)

// addCSIFlags adds the controller's flags for driving CSI drivers.
func addCSIFlags(flags *pflag.FlagSet, o *sidecar.Options) {
	flags.StringArrayVar(&o.Addresses, "csi-address", nil, "`socket` of a CSI driver to drive in place of its sidecars (repeatable)")
	addSidecarsFlag(flags, &o.Sidecars, "csi-sidecars", "`sidecars` whose work to do (default "+stock.Join(stock.Sidecars())+")")
	flags.BoolVar(&o.StockLeases, "csi-sidecar-leases", false, "lead by the stock sidecars' own leases, and so take turns with them")
	flags.StringVar(&o.NodeName, "node-name", "", "serve only this `node`'s claims and volumes, for a driver that runs on every node")
	flags.StringVar(&o.Namespace, "csi-namespace", sidecar.DefaultNamespace,
		"`namespace` for the record of unanswered CreateVolume calls, and for CSIStorageCapacity objects")
	flags.Func("csi-journal", "`object` that holds that record: configmap (default) or lease, or KIND/NAME", func(text string) (err error) {
		o.Journal, err = provisioner.ParseJournalPlace(text)
		return err
	})
	addSeparateFlags(flags, o)

	flags.BoolVar(&o.StrictTopology, "strict-topology", false, "offer the driver only the topology of the node that the scheduler selected")
	addOffSwitch(flags, &o.NoImmediateTopology, "immediate-topology",
		"offer the driver the topologies of all its nodes for a claim that has no selected node")
	addOffSwitch(flags, &o.NoVolunteering, "node-deployment-immediate-binding", "with --node-name, take claims that have no selected node")
	flags.BoolVar(&o.PublishReadOnly, "controller-publish-readonly", false, "make the PV of a ReadOnlyMany claim read-only")
	addNameFlags(flags, &o.VolumeNames, "volume", "pvc")
	addNameFlags(flags, &o.SnapshotNames, "snapshot", "snapshot")
	addNameFlags(flags, &o.GroupSnapshotNames, "groupsnapshot", "groupsnapshot")

	flags.BoolVar(&o.Capacity, "enable-capacity", false, "publish CSIStorageCapacity objects, so that the scheduler avoids full nodes")
	flags.BoolVar(&o.CapacityForImmediate, "capacity-for-immediate-binding", false, "publish them for classes with immediate binding too")
	flags.DurationVar(&o.CapacityPollInterval, "capacity-poll-interval", sidecar.DefaultCapacityPollInterval,
		"how often to ask for capacity when no volume has changed")

	flags.DurationVar(&o.AuditPeriod, "reconcile-sync", sidecar.DefaultAuditPeriod,
		"how often to compare attachments with the driver's list")
	flags.Int32Var(&o.AuditPage, "max-entries", 0, "most volumes in one page of that list (default no limit)")
	addOffSwitch(flags, &o.ExpandInUse, "handle-volume-inuse-error",
		"read pods, and wait until a volume is unused if the driver cannot grow it in use")
	addOffSwitch(flags, &o.NoModifying, "modify-volumes", "apply a claim's change of VolumeAttributesClass")
	flags.BoolVar(&o.ExtraModifyMetadata, "extra-modify-metadata", false, "pass the names of the claim and the volume with that change")
}

// withSidecarAdvice says what became of a flag that only the stock sidecars have.
func withSidecarAdvice(cmd *cobra.Command, err error) error {
	var unknown *pflag.NotExistError
	if errors.As(err, &unknown) {
		if flag, ok := stock.Find(stock.Flags, unknown.GetSpecifiedName()); ok {
			return fmt.Errorf("--%s is a flag of the stock sidecars: %s", flag.Name, flag.Advice())
		}
	}
	return withHelpHint(cmd, err)
}

func addSidecarsFlag(flags *pflag.FlagSet, sidecars *[]stock.Sidecar, name, usage string) {
	flags.Func(name, usage, func(list string) error {
		for word := range strings.SplitSeq(list, ",") {
			one, err := stock.ParseSidecar(word)
			if err != nil {
				return err
			}
			*sidecars = append(*sidecars, one)
		}
		return nil
	})
}

func addNameFlags(flags *pflag.FlagSet, names *stock.Names, kind, usual string) {
	flags.StringVar(&names.Prefix, kind+"-name-prefix", usual, "start of the name that the driver is given for a new "+kind)
	flags.IntVar(&names.UIDLength, kind+"-name-uuid-length", -1, "digits of the UID that follow in that name, or -1 for all")
}

func addSeparateFlags(flags *pflag.FlagSet, o *sidecar.Options) {
	const each = "; SIDECAR=VALUE sets it for one"
	o.Timeout, o.Workers = sidecar.DefaultTimeout, sidecar.DefaultWorkers
	durations := func(all *time.Duration, some *map[stock.Sidecar]time.Duration) pflag.Value {
		return separate[time.Duration]{all, some, "duration", time.ParseDuration}
	}
	flags.Var(durations(&o.Timeout, &o.Except.Timeout), "csi-timeout", "how long to wait for a driver's answer before asking again"+each)
	flags.Var(durations(&o.FirstRetry, &o.Except.FirstRetry), "retry-interval-start", "first pause after a failed call"+each)
	flags.Var(durations(&o.LongestRetry, &o.Except.LongestRetry), "retry-interval-max", "longest pause after a failed call"+each)
	flags.Var(separate[int]{&o.Workers, &o.Except.Workers, "int", strconv.Atoi}, "csi-workers",
		"most calls of one kind that a driver is given at once"+each)
	flags.Var(separate[string]{&o.DefaultFSType, &o.Except.DefaultFSType, "string", func(s string) (string, error) { return s, nil }},
		"default-fstype", "`filesystem` for classes and volumes that name none (default: the driver's choice)"+each)
	metadata := separate[bool]{&o.ExtraCreateMetadata, &o.Except.ExtraCreateMetadata, "bool", strconv.ParseBool}
	flags.VarPF(metadata, "extra-create-metadata", "",
		"pass the names of claims, volumes and snapshots to the driver as parameters"+each).NoOptDefVal = "true"
}

// separate is a flag that takes a value for all sidecars, or SIDECAR=VALUE for one.
type separate[T comparable] struct {
	all   *T
	some  *map[stock.Sidecar]T
	kind  string
	parse func(string) (T, error)
}

func (s separate[T]) Type() string { return s.kind }

func (s separate[T]) String() string {
	if *s.all == *new(T) {
		return ""
	}
	return fmt.Sprint(*s.all)
}

func (s separate[T]) Set(text string) (err error) {
	name, value, forOne := strings.Cut(text, "=")
	if !forOne {
		*s.all, err = s.parse(text)
		return err
	}
	one, err := stock.ParseSidecar(name)
	if err != nil {
		return err
	}
	if *s.some == nil {
		*s.some = map[stock.Sidecar]T{}
	}
	(*s.some)[one], err = s.parse(value)
	return err
}

// addOffSwitch adds a flag that is true by default, for an option whose zero value is the default.
func addOffSwitch(flags *pflag.FlagSet, off *bool, name, usage string) {
	flags.VarPF(negated{off}, name, "", usage).NoOptDefVal = "true"
}

type negated struct{ off *bool }

func (n negated) Type() string   { return "bool" }
func (n negated) String() string { return strconv.FormatBool(!*n.off) }

func (n negated) Set(text string) error {
	on, err := strconv.ParseBool(text)
	*n.off = !on
	return err
}
