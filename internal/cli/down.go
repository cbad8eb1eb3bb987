//go:build linux

package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/stowage/stowage/internal/sandbox"
	"github.com/stowage/stowage/internal/terminal"
)

func init() { register(groupSandbox, newDownCommand) }

func newDownCommand() *cobra.Command {
	var dir sandboxDir
	var purge bool
	var node string
	cmd := &cobra.Command{
		Use:   "down",
		Short: "Stop the cluster and release its mounts, keeping the data",
		Example: `  # Stop; the next up brings everything back
  stowage down

  # Take one node away, as a power cut would; the next up brings it back
  stowage down --node stowage-2

  # Stop, and delete the cluster and all its volumes
  stowage down --purge`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			// An empty name, as from an unset variable, must not stop everything.
			oneNode := cmd.Flags().Changed("node")
			var outcome string
			switch s, err := dir.with(sandbox.Open); {
			case errors.Is(err, sandbox.ErrAbsent) && !oneNode:
				outcome = "Nothing to stop: " + err.Error()
			case err != nil:
				return err
			case oneNode:
				if err := s.CutPower(cmd.Context(), node); err != nil {
					return err
				}
				outcome = "Node " + node + " is down. Its data is kept, and " + dir.command("up") + " brings it back."
			default:
				if err := s.Down(cmd.Context(), purge); err != nil {
					return err
				}
				outcome = "Stopped. The data is kept in " + s.Dir()
				if purge {
					outcome = "Stopped, and deleted the sandbox in " + s.Dir()
				}
			}
			_, err := fmt.Fprintln(cmd.OutOrStdout(), terminal.Safe(outcome))
			return err
		},
	}
	dir.addTo(cmd)
	cmd.Flags().BoolVar(&purge, "purge", false, "also delete the cluster and the data of its volumes")
	cmd.Flags().StringVar(&node, "node", "", "take only the node of this `name` away, as a power cut would")
	cmd.MarkFlagsMutuallyExclusive("node", "purge")
	return cmd
}
