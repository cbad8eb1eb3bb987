package cli

import "github.com/spf13/cobra"

func init() { register(groupTools, newBackupCommand) }

// backupSubcommands are those that this system has.
var backupSubcommands []func() *cobra.Command

func newBackupCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "backup",
		Short: "List, verify and extract the backups in a repository",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	for _, subcommand := range backupSubcommands {
		cmd.AddCommand(subcommand())
	}
	return cmd
}
