package stock

import (
	"errors"
	"fmt"
	"strconv"
	"time"
)

// Fate is what becomes of a sidecar's flag under stowage controller.
type Fate int

const (
	// Shared has one value for the whole process, on which the sidecars must agree.
	Shared Fate = iota
	// Separate has a value for each sidecar.
	Separate
	// Summed is a limit that the sidecars had one each of.
	Summed
	// Highest takes the sidecars' greatest value.
	Highest
	// Arranged has a counterpart that takes more than a new name, as Reason says.
	Arranged
	// Needless is left out, because Stowage does the same in its own way.
	Needless
	// Refused asks for what Stowage does not do.
	Refused
)

// Flag is a flag of the sidecars.
type Flag struct {
	Name string
	Fate Fate
	// As is the flag of stowage controller that takes the value, if there is one.
	As string
	// SameAs is the name that the other sidecars have for the flag.
	SameAs string
	// Reason explains a flag that has none.
	Reason string
	// Switch says that the flag is true or false, and needs no value.
	Switch bool
	// Check, if set, refuses the values that are malformed or that Stowage has no counterpart for.
	Check func(value string) error
}

// Advice tells somebody who gave the flag to stowage controller what to do.
func (f Flag) Advice() string {
	if f.As != "" {
		return "use --" + f.As
	}
	return f.Reason
}

const (
	paced    = "--csi-workers and --kube-api-qps pace all the work"
	watched  = "Stowage acts on each change, and has its own timers as a safety net"
	logged   = "Stowage logs to standard error, as -v and --log-format say"
	measured = "probes are at --health-address, and Stowage's own metrics at --metrics-address"
	grouped  = "group snapshots are taken wherever the driver has them and the role allows"
	always   = "Stowage always does this"
)

// Flags has every flag of external-provisioner up to 6.3, external-attacher 4.12, external-resizer 2.2 and external-snapshotter 8.6,
// but for a few that only their oldest releases had.
var Flags = []Flag{
	{Name: "csi-address", Fate: Arranged, As: "csi-address"},
	{Name: "kubeconfig", As: "kubeconfig"},
	{Name: "master", Fate: Refused, Reason: "give the API server's address in a file for --kubeconfig"},
	{Name: "feature-gates", Fate: Arranged, Reason: "Stowage has no gates; VolumeAttributesClass is --modify-volumes"},
	{Name: "node-deployment", Fate: Arranged, As: "node-name", Switch: true},

	{Name: "leader-election", Fate: Arranged, As: "leader-elect", Switch: true},
	{Name: "leader-election-namespace", Fate: Arranged, As: "leader-elect-resource-namespace"},
	{Name: "leader-election-lease-duration", Fate: Highest, As: "leader-elect-lease-duration", Check: duration},
	{Name: "leader-election-renew-deadline", Fate: Highest, As: "leader-elect-renew-deadline", Check: duration},
	{Name: "leader-election-retry-period", Fate: Highest, As: "leader-elect-retry-period", Check: duration},
	{Name: "leader-election-labels", Fate: Refused, Reason: "Stowage keeps the labels that a Lease has, and adds none"},

	{Name: "timeout", Fate: Separate, As: "csi-timeout", Check: duration},
	{Name: "worker-threads", Fate: Separate, As: "csi-workers", Check: count},
	{Name: "workers", Fate: Separate, As: "csi-workers", Check: count, SameAs: "worker-threads"},
	{Name: "retry-interval-start", Fate: Separate, As: "retry-interval-start", Check: duration},
	{Name: "retry-interval-max", Fate: Separate, As: "retry-interval-max", Check: duration},
	{Name: "default-fstype", Fate: Separate, As: "default-fstype"},
	{Name: "extra-create-metadata", Fate: Separate, As: "extra-create-metadata", Switch: true},
	{Name: "kube-api-qps", Fate: Summed, As: "kube-api-qps", Check: rate},
	{Name: "kube-api-burst", Fate: Summed, As: "kube-api-burst", Check: count},

	{Name: "strict-topology", As: "strict-topology", Switch: true},
	{Name: "immediate-topology", As: "immediate-topology", Switch: true},
	{Name: "controller-publish-readonly", As: "controller-publish-readonly", Switch: true},
	{Name: "volume-name-prefix", As: "volume-name-prefix", Check: CheckVolumePrefix},
	{Name: "volume-name-uuid-length", As: "volume-name-uuid-length", Check: length},
	{Name: "node-deployment-immediate-binding", As: "node-deployment-immediate-binding", Switch: true},
	{Name: "enable-capacity", As: "enable-capacity", Switch: true},
	{Name: "capacity-for-immediate-binding", As: "capacity-for-immediate-binding", Switch: true},
	{Name: "capacity-poll-interval", As: "capacity-poll-interval", Check: duration},
	{Name: "prevent-volume-mode-conversion", Fate: Needless, Reason: always, Switch: true, Check: only(true,
		"a restore in another volume mode always needs the annotation snapshot.storage.kubernetes.io/allow-volume-mode-change")},
	{Name: "capacity-ownerref-level", Fate: Needless, Reason: "a capacity object belongs to its StorageClass, or to its node"},
	{Name: "node-deployment-base-delay", Fate: Needless, Reason: "a node's wait for a claim follows how many nodes compete"},
	{Name: "node-deployment-max-delay", Fate: Needless, Reason: "a node's wait for a claim follows how many nodes compete"},
	{Name: "capacity-threads", Fate: Needless, Reason: paced},
	{Name: "cloning-protection-threads", Fate: Needless, Reason: paced},
	{Name: "kube-api-capacity-qps", Fate: Needless, Reason: paced},
	{Name: "kube-api-capacity-burst", Fate: Needless, Reason: paced},
	{Name: "snapshot-orphan-sweep-interval", Fate: Needless, Reason: watched},

	{Name: "max-entries", As: "max-entries", Check: count},
	{Name: "reconcile-sync", As: "reconcile-sync", Check: duration},
	{Name: "resync", Fate: Needless, Reason: watched},

	{Name: "extra-modify-metadata", As: "extra-modify-metadata", Switch: true},
	{Name: "handle-volume-inuse-error", As: "handle-volume-inuse-error", Switch: true},
	{Name: "resync-period", Fate: Needless, Reason: watched},

	{Name: "snapshot-name-prefix", As: "snapshot-name-prefix"},
	{Name: "snapshot-name-uuid-length", As: "snapshot-name-uuid-length", Check: length},
	{Name: "groupsnapshot-name-prefix", As: "groupsnapshot-name-prefix"},
	{Name: "groupsnapshot-name-uuid-length", As: "groupsnapshot-name-uuid-length", Check: length},
	{Name: "enable-volume-group-snapshots", Fate: Arranged, Reason: grouped, Switch: true},

	{Name: "http-endpoint", Fate: Arranged, Reason: measured},
	{Name: "metrics-address", Fate: Arranged, Reason: measured},
	{Name: "metrics-path", Fate: Needless, Reason: measured},
	{Name: "enable-pprof", Fate: Needless, Reason: "profiles are served at a --metrics-address on loopback", Switch: true},
	{Name: "automaxprocs", Fate: Needless, Reason: always, Switch: true},
	{Name: "version", Fate: Refused, Reason: "the sidecar would print its version and exit; run stowage version", Switch: true},

	{Name: "v", Fate: Highest, As: "v", Check: count},
	{Name: "logging-format", Fate: Arranged, As: "log-format"},
	{Name: "vmodule", Fate: Needless, Reason: logged},
	{Name: "max-grpc-log-length", Fate: Needless, Reason: logged},
	{Name: "log-flush-frequency", Fate: Needless, Reason: logged},
	{Name: "log-text-info-buffer-size", Fate: Needless, Reason: logged},
	{Name: "log-json-info-buffer-size", Fate: Needless, Reason: logged},
	{Name: "log-text-split-stream", Fate: Needless, Reason: logged, Switch: true},
	{Name: "log-json-split-stream", Fate: Needless, Reason: logged, Switch: true},
	{Name: "logtostderr", Fate: Needless, Reason: logged, Switch: true},
	{Name: "alsologtostderr", Fate: Needless, Reason: logged, Switch: true},
	{Name: "stderrthreshold", Fate: Needless, Reason: logged},
	{Name: "log_backtrace_at", Fate: Needless, Reason: logged},
	{Name: "log_dir", Fate: Refused, Reason: logged},
	{Name: "log_file", Fate: Refused, Reason: logged},
	{Name: "log_file_max_size", Fate: Needless, Reason: logged},
	{Name: "add_dir_header", Fate: Needless, Reason: logged, Switch: true},
	{Name: "one_output", Fate: Needless, Reason: logged, Switch: true},
	{Name: "skip_headers", Fate: Needless, Reason: logged, Switch: true},
	{Name: "skip_log_headers", Fate: Needless, Reason: logged, Switch: true},
}

// Gates has their feature gates, each as if it were a flag.
var Gates = []Flag{
	{Name: "Topology", Fate: Needless, Switch: true, Check: only(true,
		"Stowage follows any topology that a driver declares; if it registers no keys, use --immediate-topology=false")},
	{Name: "HonorPVReclaimPolicy", Fate: Needless, Switch: true, Check: only(true,
		"the disk of a PV with the policy Delete is deleted whether the PV or the PVC went first")},
	{Name: "CrossNamespaceVolumeDataSource", Fate: Needless, Switch: true, Check: only(false,
		"a data source must be in its claim's namespace")},
	{Name: "VolumeAttributesClass", Fate: Arranged, Switch: true, As: "modify-volumes"},
	{Name: "CSIVolumeGroupSnapshot", Fate: Arranged, Switch: true, Reason: grouped},
	{Name: "RecoverVolumeExpansionFailure", Fate: Needless, Switch: true, Reason: always},
	{Name: "AnnotateFsResize", Fate: Needless, Switch: true, Reason: always},
	{Name: "MutableCSINodeAllocatableCount", Fate: Needless, Switch: true, Reason: always},
	{Name: "ReleaseLeaderElectionOnExit", Fate: Needless, Switch: true, Reason: always},
	{Name: "ContextualLogging", Fate: Needless, Switch: true, Reason: logged},
	{Name: "LoggingAlphaOptions", Fate: Needless, Switch: true, Reason: logged},
	{Name: "LoggingBetaOptions", Fate: Needless, Switch: true, Reason: logged},
}

// Defaults returns the flags in whose default a sidecar is gentler to its driver than stowage controller is.
// Clouds limit the rate of calls, so a driver's chart may rely on them.
func (s Sidecar) Defaults() map[string]string {
	defaults := map[string]string{"retry-interval-start": "1s", "retry-interval-max": "5m", "worker-threads": "10"}
	if s == Provisioner {
		defaults["worker-threads"] = "100"
	}
	return defaults
}

// Find returns the entry of a table that has a name.
func Find(table []Flag, name string) (Flag, bool) {
	for _, flag := range table {
		if flag.Name == name {
			return flag, true
		}
	}
	return Flag{}, false
}

func duration(value string) error {
	if d, err := time.ParseDuration(value); err != nil || d <= 0 {
		return errors.New("want a duration above zero, such as 90s")
	}
	return nil
}

func count(value string) error {
	if _, err := strconv.ParseUint(value, 10, 24); err != nil {
		return errors.New("want a whole number, zero or more")
	}
	return nil
}

func rate(value string) error {
	if r, err := strconv.ParseFloat(value, 32); err != nil || !(r >= 0 && r < 1e9) {
		return errors.New("want a number, zero or more")
	}
	return nil
}

func length(value string) error {
	n, err := strconv.Atoi(value)
	if err != nil {
		return errors.New("want a whole number")
	}
	return CheckUIDLength(n)
}

func only(wanted bool, reason string) func(string) error {
	return func(value string) error {
		if value != strconv.FormatBool(wanted) {
			return fmt.Errorf("it can only be %t: %s", wanted, reason)
		}
		return nil
	}
}
