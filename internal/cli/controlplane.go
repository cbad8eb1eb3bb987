package cli

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"os"
	"slices"

	"github.com/spf13/cobra"
	"sigs.k8s.io/yaml"

	"github.com/stowage/stowage/controlplane"
	"github.com/stowage/stowage/internal/manifest"
	"github.com/stowage/stowage/internal/terminal"
)

func init() { register(groupTools, newControlPlaneCommand) }

func newControlPlaneCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "control-plane",
		Short: "Plan and check the host mounts of a kubeadm control plane",
		Example: `  stowage control-plane mounts --config kubeadm.yaml
  stowage control-plane check /etc/kubernetes/manifests`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(newMountsCommand(), newCheckCommand())
	return cmd
}

// onePath returns the input that was named, as an argument or by a flag, if exactly one was.
func onePath(paths []string) (string, bool) {
	paths = slices.DeleteFunc(paths, func(path string) bool { return path == "" })
	return cmp.Or(paths...), len(paths) == 1
}

// readInput reads a file, or standard input for "-", so that it can be parsed twice.
func readInput(cmd *cobra.Command, path string) (source string, text []byte, err error) {
	source, input := "standard input", io.NopCloser(cmd.InOrStdin())
	if path != "-" {
		source = path
		input, err = os.Open(path)
		if err != nil {
			return "", nil, err
		}
	}
	text, err = io.ReadAll(io.LimitReader(input, manifest.MaxSize+1))
	return source, text, errors.Join(err, input.Close())
}

func readKubeadmConfig(cmd *cobra.Command, source string, text []byte) (*controlplane.Config, error) {
	config, err := controlplane.ReadConfig(source, bytes.NewReader(text))
	if err != nil {
		return nil, err
	}
	for _, warning := range config.Warnings {
		cmd.PrintErrln("warning:", terminal.Safe(warning))
	}
	return config, nil
}

func printYAML(w io.Writer, value any) error {
	text, err := yaml.Marshal(value)
	if err != nil {
		return err
	}
	_, err = io.WriteString(w, terminal.SafeLines(string(text)))
	return err
}
