package cli

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/explain"
	"github.com/stowage/stowage/internal/restore"
)

func init() { register(groupTools, newRestoreCommand) }

type restoreFlags struct {
	restore.Options
	from, volume, as, repository string
	restartPods, all             bool
}

func newRestoreCommand() *cobra.Command {
	var flags restoreFlags
	cmd := &cobra.Command{
		Use:   "restore pvc/NAME --from snapshot/NAME | BACKUP | deleted",
		Short: "Restore a claim from a snapshot or a backup, or bring back a deleted one",
		Long: `From a snapshot or a backup, restore replaces the claim's data in place: same
claim, same PV. The present data stays until the copy is whole, and is then gone
for good. It refuses while a pod uses the volume, unless you add --restart-pods.
An interrupt abandons the restore. With --as, it fills a new claim instead.

From deleted, it gives the name back its newest volume that a class's
keepDeleted, or the reclaim policy Retain, has kept. If a new claim has taken
the name, it replaces that claim, restarts its pods and keeps its volume. If it
is stopped, run it again.

Pods are restarted by eviction, so disruption budgets hold. A pod that nothing
would recreate is refused.

With --all, it recreates each claim of a repository from its newest backup, in
all namespaces unless you give -n. It changes no claim that exists.`,
		Example: `  # Roll a StatefulSet's claim back
  stowage restore pvc/data-db-0 --from snapshot/before-upgrade --restart-pods

  # Look at a backup beside the claim, by its ID from stowage backup list
  stowage restore pvc/data-db-0 --from snapshot-1234 --as yesterday

  # Undo kubectl delete pvc
  stowage restore pvc/data-db-0 --from deleted

  # Fill a new cluster
  stowage restore --all --repository /mnt/backups`,
		Args: cobra.MaximumNArgs(1),
	}
	cmd.Flags().StringVar(&flags.from, "from", "", "snapshot/NAME, a backup's name or ID, or deleted")
	cmd.Flags().StringVar(&flags.as, "as", "", "fill a new claim of this `name`, and leave pvc/NAME as it is")
	cmd.Flags().BoolVar(&flags.all, "all", false, "recreate every claim that --repository has a backup of")
	cmd.Flags().StringVar(&flags.repository, "repository", "", "the directory or `URL` of the cluster's backup repository")
	cmd.Flags().StringVar(&flags.BackupClass, "class", api.BackupClass, "the VolumeSnapshotClass that names that repository")
	cmd.Flags().BoolVar(&flags.restartPods, "restart-pods", false, "evict the claim's pods once the snapshot's copy is whole")
	cmd.Flags().StringVar(&flags.volume, "volume", "", "the kept PV to take with --from deleted, in place of the newest")
	cmd.Flags().DurationVar(&flags.Timeout, "timeout", 5*time.Minute, "how long to wait for pods to stop, or a claim to bind")
	kubectl := addKubectlFlags(cmd.Flags())

	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if err := flags.parse(args); err != nil {
			return withHelpHint(cmd, err)
		}
		return withRestorer(cmd, kubectl, flags.Options, func(r *restore.Restorer) error {
			if flags.all {
				return flags.restoreAll(cmd.Context(), r, kubectl.Context.Namespace)
			}
			return flags.restoreOne(cmd.Context(), r)
		})
	}
	return cmd
}

// withRestorer calls work with a restorer for the cluster and namespace of kubectl's flags, and a progress bar.
func withRestorer(
	cmd *cobra.Command, kubectl *kubectlFlags, options restore.Options, work func(*restore.Restorer) error,
) error {
	config, namespace, err := kubectlTarget(kubectl)
	if err != nil {
		return err
	}
	progress := &progressBar{out: cmd.OutOrStdout(), width: terminalWidth(cmd.OutOrStdout())}
	defer progress.endLine()
	options.Claim.Namespace, options.Reporter, options.KubectlFlags = namespace, progress, clusterFlags(cmd)
	restorer, err := restore.New(config, options)
	if err != nil {
		return err
	}
	return work(restorer)
}

func (f *restoreFlags) restoreAll(ctx context.Context, r *restore.Restorer, namespace string) error {
	backups, damaged, err := readBackups(ctx, f.repository)
	if err != nil {
		return err
	}
	backups = slices.DeleteFunc(backups, func(b restore.Backup) bool { return namespace != "" && b.Claim.Namespace != namespace })
	return errors.Join(r.All(ctx, backups), damaged)
}

func (f *restoreFlags) restoreOne(ctx context.Context, r *restore.Restorer) (err error) {
	if f.from == "deleted" {
		return r.FromDeleted(ctx, strings.TrimPrefix(f.volume, "pv/"))
	}
	var described *restore.Backup
	if f.repository != "" {
		backups, _, err := readBackups(ctx, f.repository)
		if err != nil {
			return err
		}
		if i := slices.IndexFunc(backups, func(b restore.Backup) bool { return b.ID == f.from }); i >= 0 {
			described = &backups[i]
		}
	}
	snapshot := nameOf(f.from, "VolumeSnapshot")
	if snapshot == "" {
		if snapshot, err = r.Find(ctx, f.from); err != nil {
			return err
		}
	}
	if f.as != "" {
		return r.Into(ctx, f.as, snapshot, described)
	}
	return r.FromSnapshot(ctx, snapshot, f.restartPods)
}

// backupWord is a VolumeSnapshot's name or a backup's ID.
var backupWord = regexp.MustCompile(`^[a-zA-Z0-9][-_.a-zA-Z0-9]{0,252}$`)

// parse checks the flags, and notes the claim.
func (f *restoreFlags) parse(args []string) error {
	switch {
	case f.Timeout < time.Second || f.Timeout > time.Hour:
		return errors.New("--timeout must be between 1s and 1h")
	case f.all && (len(args) > 0 || f.from+f.as+f.volume != "" || f.restartPods):
		return errors.New("--all takes no claim, --from, --as, --volume or --restart-pods")
	case f.all && f.repository == "":
		return errors.New("--all needs --repository")
	case f.all:
		return nil
	case len(args) == 0:
		return errors.New("name the claim to restore, as pvc/NAME")
	}
	f.Claim.Name, f.as = nameOf(args[0], "PersistentVolumeClaim"), strings.TrimPrefix(f.as, "pvc/")
	switch deleted := f.from == "deleted"; {
	case f.Claim.Name == "":
		return fmt.Errorf("%q is not pvc/NAME", args[0])
	case f.from == "":
		return errors.New("give --from snapshot/NAME, --from BACKUP or --from deleted")
	case nameOf(f.from, "VolumeSnapshot") == "" && !backupWord.MatchString(f.from):
		return fmt.Errorf("--from is %q, not snapshot/NAME, a backup or deleted", f.from)
	case !deleted && f.volume != "":
		return errors.New("--volume goes with --from deleted")
	case f.as != "" && (deleted || f.restartPods):
		return errors.New("--as goes with neither --from deleted nor --restart-pods")
	case f.as != "" && len(validation.IsDNS1123Subdomain(f.as)) > 0:
		return fmt.Errorf("--as is %q, which no claim can be called", f.as)
	}
	return nil
}

// nameOf returns the name in KIND/NAME, or "" for another kind or an impossible name.
func nameOf(text, kind string) string {
	ref, err := explain.ParseTarget(text)
	if err != nil || ref.Kind != kind || len(validation.IsDNS1123Subdomain(ref.Name)) > 0 {
		return ""
	}
	return ref.Name
}
