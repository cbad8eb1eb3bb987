package cli

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/controller/cluster/binder"
	"github.com/stowage/stowage/internal/kube"
	"github.com/stowage/stowage/internal/rules/migration"
)

func init() { register(groupServers, newControllerCommand) }

func newControllerCommand() *cobra.Command {
	var (
		options          controller.Options
		kubeconfig, lock string
		unmigrated       []string
		markUnused       bool
	)
	cmd := &cobra.Command{
		Use:   "controller",
		Short: "Bind, protect, reclaim, expand and attach volumes",
		Long: `Runs the volume controllers of kube-controller-manager, which must be turned
off there. With --csi-address it also does the work of that driver's sidecars.

Controllers:
  ` + strings.Join(controller.Names(), "\n  "),
		Example: `  # Everything, on the cluster of a kubeconfig
  stowage controller --kubeconfig ~/.kube/config

  # Only the binder
  stowage controller --controllers persistentvolume-binder-controller

  # Only the sidecars' work for one driver
  stowage controller --controllers= --csi-address /run/csi/csi.sock`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if lock != "leases" {
				return fmt.Errorf("--leader-elect-resource-lock is %q, but only leases are supported", lock)
			}
			if options.Migration, err = migration.Without(unmigrated...); err != nil {
				return fmt.Errorf("--disable-csi-migration: %w", err)
			}
			if cmd.Flags().Changed("mark-unused-claims") {
				options.MarkUnusedClaims = &markUnused
			}
			cluster, err := kube.Load(kubeconfig, "controller")
			if err != nil {
				return err
			}
			return controller.Run(cmd.Context(), cluster, options)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&kubeconfig, "kubeconfig", "", "kubeconfig file (default $KUBECONFIG, else the pod's service account)")
	flags.StringSliceVar(&options.Controllers, "controllers", []string{"*"},
		"controllers to run: NAME turns one on, -NAME off, and * turns on the rest")
	flags.StringSliceVar(&unmigrated, "disable-csi-migration", nil,
		"in-tree plugins, such as kubernetes.io/aws-ebs, that are not handed to their CSI driver")

	flags.Float32Var(&options.QPS, "kube-api-qps", 0, "requests a second to the API server, over all controllers (default no limit)")
	flags.IntVar(&options.Burst, "kube-api-burst", controller.DefaultBurst, "requests allowed at once above --kube-api-qps")
	flags.IntVar(&options.MaxRequestsInFlight, "max-requests-in-flight", controller.DefaultMaxRequestsInFlight,
		"requests that may wait for the API server at once")

	flags.DurationVar(&options.SyncPeriod, "pvclaimbinder-sync-period", controller.DefaultSyncPeriod,
		"how often unsettled claims and volumes are looked at again; no bind waits for it")
	flags.IntVar(&options.ExpandWorkers, "concurrent-expand-syncs", controller.DefaultExpandWorkers,
		"claims that the expander handles at once")
	flags.IntVar(&options.EphemeralWorkers, "concurrent-ephemeralvolume-syncs", controller.DefaultEphemeralWorkers,
		"pods whose ephemeral claims are created at once")
	flags.StringVar(&options.RecyclerImage, "recycler-image", binder.DefaultRecyclerImage,
		"image, with sh and find, that scrubs volumes whose policy is Recycle")
	flags.BoolVar(&options.DisableForceDetach, "disable-force-detach-on-timeout", false,
		"never detach a volume that may be mounted, unless its node is tainted out of service")
	flags.BoolVar(&markUnused, "mark-unused-claims", false, "keep the condition Unused on bound claims (default true from Kubernetes 1.37)")

	flags.StringVar(&options.MetricsAddress, "metrics-address", "",
		"host:port for /metrics: plain on loopback, else TLS and authorized (default off)")
	flags.StringVar(&options.HealthAddress, "health-address", "", "host:port for /healthz and /readyz (default off)")

	flags.StringVar(&lock, "leader-elect-resource-lock", "leases", "kind of lock; only leases")
	addElectionFlags(flags, &options.LeaderElection)
	addCSIFlags(flags, &options.CSI)
	cmd.SetFlagErrorFunc(withSidecarAdvice)
	return cmd
}

func addElectionFlags(flags *pflag.FlagSet, election *controller.LeaderElection) {
	flags.BoolVar(&election.Enabled, "leader-elect", true, "work only while holding a lease, so that replicas take turns")
	flags.StringVar(&election.Namespace, "leader-elect-resource-namespace", controller.DefaultLeaseNamespace, "namespace of the lease")
	flags.StringVar(&election.Name, "leader-elect-resource-name", "",
		"name of the lease (default stowage-controller; without the binder, plus a hash of what runs)")
	flags.DurationVar(&election.LeaseDuration, "leader-elect-lease-duration", controller.DefaultLeaseDuration,
		"how long a standby waits for a leader that has gone silent")
	flags.DurationVar(&election.RenewDeadline, "leader-elect-renew-deadline", controller.DefaultRenewDeadline,
		"how long a leader works on without renewing the lease")
	flags.DurationVar(&election.RetryPeriod, "leader-elect-retry-period", controller.DefaultRetryPeriod,
		"time between tries to take or renew the lease")
}
