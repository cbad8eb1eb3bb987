package cli

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/restore"
)

func init() { register(groupTools, newBackupCommand) }

// backupSubcommands are those that this system has.
var backupSubcommands []func() *cobra.Command

func newBackupCommand() *cobra.Command {
	var options restore.Options
	var name string
	cmd := &cobra.Command{
		Use:   "backup pvc/NAME",
		Short: "Back a claim up now, or list, verify and extract a repository's backups",
		Long: `Create a VolumeSnapshot of the backup class, and wait until it is whole in the
repository. The claim's pods go on running. If you stop the command, the backup
goes on.

The subcommands read a repository, and need no cluster.`,
		Example: `  stowage backup pvc/data-db-0 --name before-upgrade`,
		Args:    cobra.MaximumNArgs(1),
	}
	cmd.Flags().StringVar(&name, "name", "", "the VolumeSnapshot's name (default: the claim's name and the time)")
	cmd.Flags().StringVar(&options.BackupClass, "class", api.BackupClass, "the VolumeSnapshotClass that names the repository")
	cmd.Flags().DurationVar(&options.Timeout, "timeout", 5*time.Minute, "how long to wait for a backup that makes no progress")
	kubectl := addKubectlFlags(cmd.Flags())

	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 {
			return withHelpHint(cmd, errors.New("name the claim to back up, as pvc/NAME, or a subcommand"))
		}
		switch options.Claim.Name = nameOf(args[0], "PersistentVolumeClaim"); {
		case options.Claim.Name == "":
			return withHelpHint(cmd, fmt.Errorf("%q is neither pvc/NAME nor a subcommand", args[0]))
		case options.Timeout < time.Second:
			return withHelpHint(cmd, errors.New("--timeout must be 1s or more"))
		}
		return withRestorer(cmd, kubectl, options, func(r *restore.Restorer) error { return r.BackUp(cmd.Context(), name) })
	}
	for _, subcommand := range backupSubcommands {
		cmd.AddCommand(subcommand())
	}
	return cmd
}
