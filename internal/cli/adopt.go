package cli

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/stowage/stowage/internal/adopt"
	"github.com/stowage/stowage/internal/manifest"
	"github.com/stowage/stowage/internal/terminal"
	"github.com/stowage/stowage/internal/version"
)

func init() { register(groupTools, newAdoptCommand) }

// imageRepository is the chart's.
const imageRepository = "ghcr.io/stowage/stowage"

func newAdoptCommand() *cobra.Command {
	var (
		options adopt.Options
		files   []string
	)
	cmd := &cobra.Command{
		Use:   "adopt -f MANIFEST",
		Short: "Replace a CSI driver's sidecars with one Stowage container",
		Long: `Prints a driver's manifests with its provisioner, attacher, resizer and
snapshotter replaced by one container, and with the rights that its account
lacks. Flags are carried over, or refused by name. All other objects are
printed as they are. Notes go to standard error. No cluster is contacted.`,
		Example: `  # Look, then apply
  stowage adopt -f driver.yaml -f rbac.yaml --image registry.example.com/stowage:v1 > adopted.yaml
  kubectl apply -f adopted.yaml

  # A chart, but for its snapshotter
  helm template nfs ./csi-driver-nfs -n storage | stowage adopt -f - --keep snapshotter`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			objects, err := manifest.Read(files, cmd.InOrStdin())
			if err != nil {
				return err
			}
			// A tag cannot hold the plus of a version's build suffix.
			options.Image = cmp.Or(options.Image, imageRepository+":"+strings.ReplaceAll(version.String(), "+", "_"))
			result, err := adopt.Rewrite(objects, options)
			if err != nil {
				return err
			}
			text, err := result.YAML()
			if err != nil {
				return err
			}
			for _, note := range result.Notes {
				_, _ = fmt.Fprintln(cmd.ErrOrStderr(), terminal.Safe(note))
			}
			_, err = cmd.OutOrStdout().Write(text)
			return err
		},
	}
	flags := cmd.Flags()
	flags.StringArrayVarP(&files, "filename", "f", nil, "`manifest`, directory of manifests, or - for standard input (repeatable)")
	cobra.CheckErr(cmd.MarkFlagRequired("filename"))
	flags.StringVar(&options.Image, "image", "", "Stowage's `image` (default "+imageRepository+" at this program's version)")
	flags.StringVarP(&options.Namespace, "namespace", "n", "", "`namespace` of a workload that names none (default: as its bindings say)")
	addSidecarsFlag(flags, &options.Keep, "keep", "`sidecars` to leave in place")
	flags.StringSliceVar(&options.Drop, "drop", nil, "`names` of the sidecars' flags and feature gates to leave out, whatever they do")
	flags.Uint16Var(&options.MetricsPort, "metrics-port", 0, "`port` for Stowage's metrics, over TLS to authorized callers (default off)")
	return cmd
}
