//go:build linux

package cli

import (
	"slices"

	"github.com/spf13/cobra"

	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/kube"
	"github.com/stowage/stowage/internal/node"
)

const defaultNodeStateDir = "/var/lib/stowage/node"

func init() { register(groupServers, newNodeCommand) }

func newNodeCommand() *cobra.Command {
	var (
		options    node.Options
		kubeconfig string
		taints     []string
	)
	cmd := &cobra.Command{
		Use:   "node --node-name NAME",
		Short: "Mount the volumes of the pods assigned to a host that has no kubelet",
		Long: `Mount the volumes of the pods assigned to a host that has no kubelet.

The agent runs no containers. A pod turns Running once its volumes are under
STATE-DIR/volumes/NAMESPACE/POD, and a deleted pod goes once they are released.
Stopping the agent leaves every mount as it is.

Like a kubelet, it mounts host paths as root on the word of the API server.
Use --allow-host-path to limit which.`,
		Example: `  # Serve the pods of node edge-1, with one driver
  stowage node --kubeconfig /etc/stowage/node.kubeconfig --node-name edge-1 \
    --csi-address /run/stowage/csi.sock

  # Also serve static pods, keep other pods away, and mount host paths only under /srv
  stowage node --kubeconfig /etc/stowage/node.kubeconfig --node-name edge-1 \
    --pod-manifest-path /etc/stowage/pods --allow-host-path /srv \
    --register-with-taints stowage.local/agent:NoSchedule`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			for _, text := range taints {
				taint, err := node.ParseTaint(text)
				if err != nil {
					return err
				}
				options.Taints = append(options.Taints, taint)
			}
			if slices.Equal(options.AllowedHostPaths, []string{"none"}) {
				options.AllowedHostPaths = []string{}
			}
			config, err := kube.Load(kubeconfig, "node")
			if err != nil {
				return err
			}
			return node.Run(cmd.Context(), config, options)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&kubeconfig, "kubeconfig", "", "the cluster's kubeconfig `file` (default $KUBECONFIG, else the pod's service account)")
	flags.BoolVar(&options.RotateCertificate, "rotate-certificates", true,
		"renew the kubeconfig's certificate of this node through the cluster's signer, into STATE-DIR/client.pem")
	flags.StringVar(&options.NodeName, "node-name", "", "the `name` of this node")
	flags.StringVar(&options.StateDir, "state-dir", defaultNodeStateDir, "the `directory` of the mounts and their records")
	flags.StringArrayVar(&options.CSIAddresses, "csi-address", nil, "the `socket` of a CSI driver (repeatable)")
	flags.StringVar(&options.RegistrationDir, "registration-dir", "",
		"the `directory` in which CSI drivers register (default STATE-DIR/plugins_registry)")
	flags.DurationVar(&options.CSITimeout, "csi-timeout", csiclient.DefaultTimeout,
		"how long to wait for a driver's answer before asking again")
	flags.StringVar(&options.ManifestDir, "pod-manifest-path", "", "a `directory` of static pod manifests to watch")
	flags.StringArrayVar(&options.AllowedHostPaths, "allow-host-path", nil,
		"serve hostPath and local volumes only at or under this `path`, or \"none\" (repeatable; default any path)")
	flags.StringToStringVar(&options.Labels, "node-labels", nil, "labels to keep on the Node, as `key=value`,...")
	flags.StringSliceVar(&taints, "register-with-taints", nil, "taints to create the Node with, as `key[=value]:effect`,...")
	flags.Int64Var(&options.MaxPods, "max-pods", node.DefaultMaxPods, "how many pods the scheduler may assign")
	flags.StringToStringVar(&options.Capacity, "capacity", nil,
		"what to offer the scheduler, as `resource=quantity`,... (default: this machine's cpu, memory and ephemeral-storage)")
	flags.StringVar(&options.MetricsAddress, "metrics-address", "", "also serve /metrics on this loopback `address`")
	flags.StringVar(&options.HealthAddress, "health-address", "", "also serve /healthz and /readyz on this `address`")
	flags.StringVar(&options.StatsAddress, "stats-address", "",
		"serve statistics for stowage df, over TLS to authorized callers, on this `address` of 127.0.0.1")
	cobra.CheckErr(cmd.MarkFlagRequired("node-name"))
	return cmd
}
