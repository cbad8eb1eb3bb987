//go:build linux

package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/stowage/stowage/internal/sandbox"
	"github.com/stowage/stowage/internal/terminal"
)

func init() { register(groupSandbox, newStatusCommand) }

func newStatusCommand() *cobra.Command {
	var dir sandboxDir
	var output *outputFormat
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the cluster's volumes and where they are mounted",
		Example: `  stowage status

  # The directory of each mounted volume
  stowage status -o json | jq -r '.volumes[] | select(.state == "Mounted") | .path'`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			state := sandbox.Status{Volumes: []sandbox.Volume{}}
			s, err := dir.with(sandbox.Open)
			if err == nil {
				state, err = s.Status(cmd.Context())
			}
			if err != nil && !errors.Is(err, sandbox.ErrAbsent) {
				return err
			}

			switch out := cmd.OutOrStdout(); {
			case output.value == "json":
				return terminal.JSON(out, state)
			case !state.Running:
				_, err := fmt.Fprintf(out, "The sandbox is not running; %s starts it.\n", dir.command("up"))
				return err
			default:
				for _, p := range state.Processes {
					if p.Restarts > 0 {
						cmd.PrintErrf("%s has stopped %d times; see %s\n", p.Name, p.Restarts, terminal.Safe(p.Log))
					}
				}
				for _, n := range state.Nodes {
					if !n.Running {
						cmd.PrintErrf("Node %s is down; %s brings it back.\n", n.Name, dir.command("up"))
					}
				}
				return printSandbox(out, s, state)
			}
		},
	}
	dir.addTo(cmd)
	output = addOutputFormat(cmd, "table", "json")
	return cmd
}
