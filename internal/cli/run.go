//go:build linux

package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/stowage/stowage/internal/node/status"
	"github.com/stowage/stowage/internal/podrun"
	"github.com/stowage/stowage/internal/sandbox"
)

func init() {
	register(groupSandbox, newRunCommand)
	register(groupSandbox, newRunInitCommand)
}

func newRunCommand() *cobra.Command {
	var (
		dir     sandboxDir
		pod     awaitedPod
		request podrun.Request
		user    string
	)
	cmd := &cobra.Command{
		Use:   "run POD -- COMMAND [ARGUMENT...]",
		Short: "Run a program of this machine with a pod's volumes at their mountPaths",
		Long: `Run a program of this machine as the pod's container would see its volumes: at their
mountPaths, in a private mount namespace, as the pod's user and groups. It waits
until they are mounted, and they stay mounted while the program lives.

When the pod is deleted, the program gets SIGTERM, and SIGKILL after the grace
period. It is also stopped with its node. Signals and the exit status pass through.`,
		Example: `  stowage run app -- ls -l /data

  # A chart's database, served by this machine's PostgreSQL
  stowage run db-0 -n shop -- postgres -D /bitnami/postgresql/data -k /tmp`,
		Annotations: map[string]string{takesItsTime: "true"},
		RunE: func(cmd *cobra.Command, args []string) error {
			if cmd.ArgsLenAtDash() != 1 || len(args) < 2 {
				return withHelpHint(cmd, errors.New("give one pod, then --, then the command"))
			}
			request.Command = args[1:]
			if cmd.Flags().Changed("user") {
				if err := request.SetUser(user); err != nil {
					return fmt.Errorf("--user: %w", err)
				}
			}
			waiting, cancel, err := pod.prepare(cmd, args[0])
			if err != nil {
				return err
			}
			defer cancel()
			s, err := dir.with(sandbox.Open)
			if err != nil {
				return err
			}
			mounted, err := s.WaitForPod(waiting, pod.NamespacedName)
			if _, late := errors.AsType[status.NotMounted](err); late {
				return fmt.Errorf("the volumes of pod %s are not mounted:\n%w", pod, err)
			} else if err != nil {
				return err
			}
			code, err := s.Run(cmd.Context(), mounted, request)
			if err != nil {
				return fmt.Errorf("run in pod %s: %w", pod, err)
			}
			return exitStatus(code)
		},
	}
	dir.addTo(cmd)
	pod.addTo(cmd)
	cmd.Flags().StringVarP(&request.Container, "container", "c", "",
		"the `name` of the container or init container whose mounts and user to take (default: the one that kubectl exec takes)")
	cmd.Flags().StringVar(&user, "user", "", "run as this `UID[:GID]`, as the image would say, in place of the pod's user")
	return cmd
}

// newRunInitCommand is the process between run and its program.
func newRunInitCommand() *cobra.Command {
	return &cobra.Command{
		Use:    podrun.InitCommand,
		Hidden: true,
		Args:   cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			code, err := podrun.Init()
			if err != nil {
				return err
			}
			return exitStatus(code)
		},
	}
}
