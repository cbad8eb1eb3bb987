//go:build linux

package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/stowage/stowage/internal/node/status"
	"github.com/stowage/stowage/internal/sandbox"
	"github.com/stowage/stowage/internal/terminal"
)

func init() { register(groupTools, newWaitCommand) }

func newWaitCommand() *cobra.Command {
	var (
		dir      sandboxDir
		pod      awaitedPod
		stateDir string
		output   *outputFormat
	)
	cmd := &cobra.Command{
		Use:   "wait [pod/ | NAMESPACE/]POD",
		Short: "Wait until a pod's volumes are mounted, by the node agent or in the sandbox",
		Long: `Wait until a pod's volumes are mounted, and print the directory that holds them.
On timeout, say why not and exit with status 1.

It asks the node agent of --state-dir, as whose user it must run, or the sandbox of
--dir. With neither it asks the agent, unless this host has only a default sandbox.`,
		Example: `  # Start a service once its volumes are there
  dir=$(stowage wait shop/db) && flock --shared "$dir/." postgres -D "$dir/data"

  # In a sandbox: give up sooner, and print each volume's path as JSON
  stowage wait pod/db -n shop --dir ./sandbox --timeout 30s -o json`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx, cancel, err := pod.prepare(cmd, args[0])
			if err != nil {
				return err
			}
			defer cancel()
			var mounted sandbox.MountedPod
			switch s, openErr := dir.with(sandbox.Open); {
			case !cmd.Flags().Changed("dir") && (cmd.Flags().Changed("state-dir") || openErr != nil || !isAbsent(stateDir)):
				mounted.OnNode, err = status.Wait(ctx, stateDir, pod.Namespace, pod.Name)
			case openErr != nil:
				return openErr
			default:
				mounted, err = s.WaitForPod(ctx, pod.NamespacedName)
			}

			var reasons status.NotMounted
			switch {
			case errors.As(err, &reasons):
				cmd.PrintErrf("The volumes of pod %s are not mounted:\n", pod)
				for _, reason := range reasons {
					cmd.PrintErrln("  " + terminal.Safe(reason))
				}
				return errFinding
			case err != nil:
				return err
			case output.value == "json":
				return terminal.JSON(cmd.OutOrStdout(), mounted.OnNode)
			}
			_, err = fmt.Fprintln(cmd.OutOrStdout(), terminal.Safe(mounted.OnNode.Directory))
			return err
		},
	}
	dir.addTo(cmd)
	pod.addTo(cmd)
	cmd.Flags().StringVar(&stateDir, "state-dir", defaultNodeStateDir, "the agent's state `directory`")
	cmd.MarkFlagsMutuallyExclusive("dir", "state-dir")
	output = addOutputFormat(cmd, "text", "json")
	return cmd
}

func isAbsent(path string) bool {
	_, err := os.Stat(path)
	return errors.Is(err, fs.ErrNotExist)
}

// awaitedPod is the argument of wait and run, and the flags that go with it.
type awaitedPod struct {
	types.NamespacedName
	timeout time.Duration
}

func (p *awaitedPod) addTo(cmd *cobra.Command) {
	cmd.Flags().StringVarP(&p.Namespace, "namespace", "n", "default", "the pod's `namespace`")
	cmd.Flags().DurationVar(&p.timeout, "timeout", 2*time.Minute, "how long to wait for the volumes; 0 is for ever")
}

// prepare reads NAME, pod/NAME or NAMESPACE/NAME, and returns the context to wait in.
func (p *awaitedPod) prepare(cmd *cobra.Command, arg string) (context.Context, context.CancelFunc, error) {
	switch before, after, qualified := strings.Cut(arg, "/"); {
	case !qualified:
		p.Name = arg
	case before == "pod" || before == "pods":
		p.Name = after
	case cmd.Flags().Changed("namespace") && before != p.Namespace:
		return nil, nil, fmt.Errorf("%q is not in the namespace %q", arg, p.Namespace)
	default:
		p.Namespace, p.Name = before, after
	}
	switch {
	case len(validation.IsDNS1123Label(p.Namespace))+len(validation.IsDNS1123Subdomain(p.Name)) > 0:
		return nil, nil, fmt.Errorf("%q is not a pod's namespace and name", p)
	case p.timeout < 0:
		return nil, nil, errors.New("--timeout cannot be negative")
	}
	ctx, cancel := context.WithTimeout(cmd.Context(), cmp.Or(p.timeout, math.MaxInt64))
	return ctx, cancel, nil
}
