//go:build linux

package cli

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/stowage/stowage/internal/driver"
)

func newGuardCommand() *cobra.Command {
	var stores []string
	var health string
	cmd := &cobra.Command{
		Use:   "guard",
		Short: "Thaw the volumes that a killed driver leaves frozen",
		Long: `A snapshot freezes its volume for a moment. If the driver's whole container or service
is killed just then, writes block until something thaws it. This does so within a second.
Run it beside the driver, in a container or service of its own, as the chart does.`,
		Example: "  stowage driver guard --store /var/lib/stowage --store /mnt/nvme/stowage",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if len(stores) == 0 {
				return errors.New("--store is required")
			}
			return driver.Guard(cmd.Context(), stores, health)
		},
	}
	cmd.Flags().StringArrayVar(&stores, "store", nil, "`directory` of a pool (required; repeatable)")
	cmd.Flags().StringVar(&health, "health-address", "", "serve /healthz and /readyz on this `host:port`")
	return cmd
}
