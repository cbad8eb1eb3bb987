package cli

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"github.com/stowage/stowage/internal/explain"
	"github.com/stowage/stowage/internal/restore"
)

func init() { register(groupTools, newRestoreCommand) }

type restoreFlags struct {
	from, volume string
	restartPods  bool
	timeout      time.Duration
}

func newRestoreCommand() *cobra.Command {
	var flags restoreFlags
	cmd := &cobra.Command{
		Use:   "restore pvc/NAME --from snapshot/NAME | deleted",
		Short: "Roll a claim back to a snapshot, or bring back a deleted one",
		Long: `From a snapshot, restore replaces the claim's data in place: same claim, same
PV. The present data stays until the copy is whole, and is then gone for good.
It refuses while a pod uses the volume, unless you add --restart-pods. An
interrupt abandons the restore.

From deleted, it gives the name back its newest volume that a class's
keepDeleted, or the reclaim policy Retain, has kept. If a new claim has taken
the name, it replaces that claim, restarts its pods and keeps its volume. If it
is stopped, run it again.

Pods are restarted by eviction, so disruption budgets hold. A pod that nothing
would recreate is refused.`,
		Example: `  # Roll a StatefulSet's claim back
  stowage restore pvc/data-db-0 --from snapshot/before-upgrade --restart-pods

  # Undo kubectl delete pvc
  stowage restore pvc/data-db-0 --from deleted`,
		Args: cobra.MaximumNArgs(1),
	}
	cmd.Flags().StringVar(&flags.from, "from", "", "snapshot/NAME, or deleted")
	cmd.Flags().BoolVar(&flags.restartPods, "restart-pods", false, "evict the claim's pods once the snapshot's copy is whole")
	cmd.Flags().StringVar(&flags.volume, "volume", "", "the kept PV to take with --from deleted, in place of the newest")
	cmd.Flags().DurationVar(&flags.timeout, "timeout", 5*time.Minute, "how long to wait for pods to stop, or a claim to bind")
	kubectl := genericclioptions.NewConfigFlags(true)
	kubectl.AddFlags(cmd.Flags())

	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		claim, snapshot, err := flags.parse(args)
		if err != nil {
			return withHelpHint(cmd, err)
		}
		config, namespace, err := kubectlTarget(kubectl)
		if err != nil {
			return err
		}
		progress := &progressBar{out: cmd.OutOrStdout(), width: terminalWidth(cmd.OutOrStdout())}
		defer progress.endLine()
		options := restore.Options{Timeout: flags.timeout, Reporter: progress, KubectlFlags: clusterFlags(cmd)}
		options.Claim.Namespace, options.Claim.Name = namespace, claim
		restorer, err := restore.New(config, options)
		switch {
		case err != nil:
			return err
		case snapshot != "":
			return restorer.FromSnapshot(cmd.Context(), snapshot, flags.restartPods)
		}
		return restorer.FromDeleted(cmd.Context(), strings.TrimPrefix(flags.volume, "pv/"))
	}
	return cmd
}

// parse returns no snapshot for --from deleted.
func (f restoreFlags) parse(args []string) (claim, snapshot string, _ error) {
	if len(args) == 0 {
		return "", "", errors.New("name the claim to restore, as pvc/NAME")
	}
	claim, snapshot = nameOf(args[0], "PersistentVolumeClaim"), nameOf(f.from, "VolumeSnapshot")
	switch {
	case claim == "":
		return "", "", fmt.Errorf("%q is not pvc/NAME", args[0])
	case f.from == "":
		return "", "", errors.New("give --from snapshot/NAME or --from deleted")
	case snapshot == "" && f.from != "deleted":
		return "", "", fmt.Errorf("--from is %q, not snapshot/NAME or deleted", f.from)
	case snapshot != "" && f.volume != "":
		return "", "", errors.New("--volume goes with --from deleted")
	case f.timeout < time.Second || f.timeout > time.Hour:
		return "", "", errors.New("--timeout must be between 1s and 1h")
	}
	return claim, snapshot, nil
}

// nameOf returns the name in KIND/NAME, or "" for another kind or an impossible name.
func nameOf(text, kind string) string {
	ref, err := explain.ParseTarget(text)
	if err != nil || ref.Kind != kind || len(validation.IsDNS1123Subdomain(ref.Name)) > 0 {
		return ""
	}
	return ref.Name
}

// clusterFlags returns those of kubectl's flags that lead to the cluster. Credentials stay out of suggested commands.
func clusterFlags(cmd *cobra.Command) (flags []string) {
	for _, name := range []string{"kubeconfig", "context", "cluster", "user", "server"} {
		if flag := cmd.Flag(name); flag.Changed {
			flags = append(flags, "--"+name+"="+flag.Value.String())
		}
	}
	return flags
}
