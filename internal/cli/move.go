package cli

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/move"
	"github.com/stowage/stowage/internal/rules/amount"
)

func init() { register(groupTools, newMoveCommand) }

type moveFlags struct {
	spec                api.MoveSpec
	fromNode, fromClass string
	size, bandwidth     string
	parallel            int
	dryRun, yes         bool
}

func newMoveCommand() *cobra.Command {
	var flags moveFlags
	cmd := &cobra.Command{
		Use:   "move pvc/NAME | --from-node NODE | --from-class CLASS",
		Short: "Move a volume to another node or pool, or bring one in",
		Long: `Move copies a volume while its application runs, and evicts the pod only for
the last changes. The claim keeps its name, and disruption budgets hold. The
other local volumes of the pod go with it. Snapshots stay on the old node.

With --to-class it takes over a claim of local-path-provisioner, or of any
hostPath or local PV, and keeps the old data.

The work is the cluster's, and goes on if the command is closed. To cancel it,
delete the VolumeMove, which has the claim's name.

With --from-node or --from-class, the exit code is 1 if some volume stays.`,
		Example: `  # To any node that has room, and that the pod can run on
  stowage move pvc/data-db-0

  # Empty a node before it is drained
  stowage move --from-node worker-2

  # Take over from local-path-provisioner
  stowage move --from-class local-path --to-class stowage

  # The node is lost: start from the standby
  stowage move pvc/data-db-0 --from-standby`,
		Args: cobra.MaximumNArgs(1),
	}
	set := cmd.Flags()
	set.StringVar(&flags.spec.ToNode, "to-node", "", "the node to move to; by default one with room that the pod can run on")
	set.StringVar(&flags.spec.ToPool, "to-pool", "", "the pool to move to, on the same node unless --to-node is given")
	set.StringVar(&flags.spec.ToClass, "to-class", "", "import a hostPath or local volume into this StorageClass")
	set.StringVar(&flags.size, "size", "", "what an imported claim asks for, if that must be more than before")
	set.StringVar(&flags.fromNode, "from-node", "", "move every volume of this node")
	set.StringVar(&flags.fromClass, "from-class", "", "import every claim of this StorageClass, in all namespaces")
	set.BoolVar(&flags.spec.FromStandby, "from-standby", false, "start from the standby, and give up the writes that it lacks")
	set.BoolVarP(&flags.yes, "yes", "y", false, "do not ask before --from-standby")
	set.BoolVar(&flags.spec.Force, "force", false, "evict even a pod that nothing would recreate")
	set.BoolVar(&flags.dryRun, "dry-run", false, "print the plan and change nothing")
	set.StringVar(&flags.bandwidth, "bandwidth", "", "bytes a second for each volume while its application runs, such as 50Mi")
	set.IntVar(&flags.parallel, "parallel", 3, "how many pods' volumes --from-node and --from-class move at a time")
	kubectl := addKubectlFlags(set)

	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		claim, err := flags.parse(args)
		if err != nil {
			return withHelpHint(cmd, err)
		}
		config, namespace, err := kubectlTarget(kubectl)
		if err != nil {
			return err
		}
		progress := &progressBar{out: cmd.OutOrStdout(), width: terminalWidth(cmd.OutOrStdout()), rate: new(rateMeter)}
		defer progress.endLine()
		confirm := func() error { return flags.confirm(cmd) }
		mover, err := move.New(config, move.Options{Spec: flags.spec, DryRun: flags.dryRun, Confirm: confirm, Reporter: progress})
		switch {
		case err != nil:
		case flags.fromNode != "":
			err = mover.FromNode(cmd.Context(), flags.fromNode, flags.parallel)
		case flags.fromClass != "":
			err = mover.FromClass(cmd.Context(), flags.fromClass, flags.parallel)
		default:
			err = mover.Claim(cmd.Context(), types.NamespacedName{Namespace: namespace, Name: claim})
		}
		if errors.Is(err, move.ErrSomeStay) {
			return errFinding
		}
		return err
	}
	return cmd
}

// parse completes the spec. It returns no claim for --from-node and --from-class.
func (f *moveFlags) parse(args []string) (claim string, err error) {
	subjects := len(args)
	for _, flag := range []string{f.fromNode, f.fromClass} {
		if flag != "" {
			subjects++
		}
	}
	if len(args) > 0 {
		claim = nameOf(args[0], "PersistentVolumeClaim")
	}
	spec := &f.spec
	switch {
	case subjects != 1:
		return "", errors.New("give one of pvc/NAME, --from-node and --from-class")
	case len(args) > 0 && claim == "":
		return "", fmt.Errorf("%q is not pvc/NAME", args[0])
	case spec.FromStandby && (claim == "" || cmp.Or(spec.ToNode, spec.ToPool, spec.ToClass) != ""):
		return "", errors.New("--from-standby takes one claim, and no destination")
	case spec.ToClass != "" && (spec.ToPool != "" || f.fromNode != ""):
		return "", errors.New("--to-class keeps a volume on its node, and the class chooses its pool")
	case f.fromClass != "" && spec.ToClass == "":
		return "", errors.New("--from-class needs --to-class")
	case f.fromNode != "" && f.fromNode == spec.ToNode && spec.ToPool == "":
		return "", errors.New("--from-node and --to-node name the same node")
	case f.fromNode != "" && spec.ToPool != "" && spec.ToNode == "":
		return "", errors.New("--from-node with --to-pool needs --to-node, which may be the same node")
	case f.size != "" && (claim == "" || spec.ToClass == ""):
		return "", errors.New("--size goes with pvc/NAME and --to-class")
	case spec.ToPool != "" && len(validation.IsDNS1123Label(spec.ToPool)) > 0:
		return "", fmt.Errorf("--to-pool is %q, which is not the name of a pool", spec.ToPool)
	case f.parallel < 1:
		return "", errors.New("--parallel must be 1 or more")
	}
	if spec.SizeBytes, err = bytesOf("--size", f.size); err != nil {
		return "", err
	}
	spec.BytesPerSecond, err = bytesOf("--bandwidth", f.bandwidth)
	return claim, err
}

// bytesOf returns zero for a flag that is not given. The floor catches 50m, which is a twentieth of a byte.
func bytesOf(flag, text string) (int64, error) {
	if text == "" {
		return 0, nil
	}
	quantity, err := amount.Parse(text)
	if err != nil || amount.Vast(quantity) || amount.Bytes(quantity) < 1<<10 {
		return 0, fmt.Errorf("%s is %q: want a number of bytes of 1Ki or more, such as 50Mi", flag, text)
	}
	return amount.Bytes(quantity), nil
}

func (f *moveFlags) confirm(cmd *cobra.Command) error {
	if f.yes {
		return nil
	}
	_, _ = fmt.Fprint(cmd.OutOrStdout(), "The lost node must be off: if it still runs, its pod goes on writing.\n"+
		"Start from the standby? [y/N] ")
	// Input that ends is a no.
	answer, _ := bufio.NewReader(cmd.InOrStdin()).ReadString('\n')
	if answer = strings.ToLower(strings.TrimSpace(answer)); answer != "y" && answer != "yes" {
		return errors.New("nothing was changed: answer y, or add --yes")
	}
	return nil
}
