//go:build linux

package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/stowage/stowage/internal/driver"
)

func init() { register(groupServers, newDriverCommand) }

func newDriverCommand() *cobra.Command {
	var o driver.Options
	var pools, reserves, repositories, secrets []string
	inlineLimit := resource.QuantityValue{Quantity: *resource.NewQuantity(driver.DefaultInlineLimit, resource.BinarySI)}
	cmd := &cobra.Command{
		Use:   "driver",
		Short: "Serve volumes from this machine's disk, as the CSI driver " + driver.Name,
		Long: `Serve volumes from directories on this machine, as the CSI driver ` + driver.Name + `.

A StorageClass chooses the pool and the back end. An image volume, which needs root, is a
file on a loop device, so its size is enforced and its space is reserved. A directory
volume runs at the host's speed. Volumes stay mounted when the driver stops.`,
		Example: `  # Beside a kubelet
  stowage driver --store /var/lib/stowage --node-name "$(hostname)" \
    --csi-address /var/lib/kubelet/plugins/stowage.local/csi.sock \
    --registration-dir /var/lib/kubelet/plugins_registry

  # Without root
  stowage driver --mode directory --store ./store --node-name laptop --csi-address ./csi.sock`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if o.Address == "" || o.Store == "" || o.NodeName == "" {
				return errors.New("--csi-address, --store and --node-name are required")
			}
			o.InlineLimit = inlineLimit.Value()
			if o.InlineLimit <= 0 {
				return fmt.Errorf("--inline-limit is %s, but must be positive", &inlineLimit)
			}
			var err error
			if o.Pools, err = driver.ParsePools(pools); err != nil {
				return fmt.Errorf("--pool: %w", err)
			}
			if err := o.SetReserves(reserves); err != nil {
				return fmt.Errorf("--reserve: %w", err)
			}
			if o.Repositories, err = driver.ParseRepositories(repositories, secrets); err != nil {
				return fmt.Errorf("--backup-repository: %w", err)
			}
			return driver.Run(cmd.Context(), o)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&o.Address, "csi-address", "", "`socket` to serve CSI on (required)")
	flags.StringVar(&o.Store, "store", "", "`directory` of the default pool (required)")
	flags.StringArrayVar(&pools, "pool", nil, "another pool, as `NAME=DIRECTORY`, for classes with the parameter pool: NAME (repeatable)")
	flags.StringArrayVar(&reserves, "reserve", nil,
		"`space` of each pool's disk that volumes never get, as 10% or 5Gi; POOL=space for one pool (repeatable; default "+
			driver.DefaultReserve+")")
	flags.StringVar(&o.IdentityDir, "identity-dir", "",
		"`directory` outside the pools that records which store each is, and outlives a reboot "+
			"(default: --csi-address with .pools added)")
	flags.StringVar(&o.NodeName, "node-name", "", "`name` of this node in Kubernetes (required)")
	flags.StringVar((*string)(&o.Mode), "mode", "",
		"back end of classes that name none: loop (image) or directory (default: the store's first, else loop as root, else directory)")
	flags.Var(&inlineLimit, "inline-limit", "size of the largest volume that a pod may declare inline")
	flags.StringVar(&o.RegistrationDir, "registration-dir", "", "register with the kubelet through its plugins_registry `directory`")
	flags.StringVar(&o.KubeletAddress, "kubelet-csi-address", "",
		"`path` of the CSI socket as the kubelet sees it (default: --csi-address)")
	flags.StringVar(&o.PeerAddress, "peer-address", "", "take moved volumes and standby copies from other nodes at this `ip:port`")
	flags.StringVar(&o.ImportRoot, "import-root", "",
		"allow imports of hostPath and local volumes, seeing the host's / at this `directory`")
	flags.StringArrayVar(&o.ImportPaths, "import-path", nil, "import only from within this `directory` of the host (repeatable)")
	flags.StringArrayVar(&repositories, "backup-repository", nil,
		"a repository for snapshot classes with the parameter repository: NAME, as `NAME=URL` (repeatable)")
	flags.StringArrayVar(&secrets, "backup-secret", nil,
		"read a repository's password and keys from the files in `NAME=DIRECTORY`, not from the environment (repeatable)")
	flags.StringVar(&o.HealthAddress, "health-address", "", "serve /healthz and /readyz on this `host:port`")
	flags.StringVar(&o.MetricsAddress, "metrics-address", "", "serve /metrics on this loopback `host:port`")
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("mode", cobra.FixedCompletions(
		[]string{string(driver.ModeLoop), string(driver.ModeDirectory)}, cobra.ShellCompDirectiveNoFileComp)))
	cmd.AddCommand(newFsckCommand(), newJobsCommand(), newGuardCommand())
	return cmd
}
