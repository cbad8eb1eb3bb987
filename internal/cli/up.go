//go:build linux

package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/stowage/stowage/internal/driver/backup"
	"github.com/stowage/stowage/internal/explain"
	"github.com/stowage/stowage/internal/manifest"
	"github.com/stowage/stowage/internal/sandbox"
	"github.com/stowage/stowage/internal/terminal"
)

func init() { register(groupSandbox, newUpCommand) }

var errUpTimeout = errors.New("--timeout has passed")

type upFlags struct {
	dir     sandboxDir
	files   []string
	example bool
	timeout time.Duration
	nodes   int
	pools   []string
	backups string
	drivers []string
	batch   sandbox.BatchOptions
}

func newUpCommand() *cobra.Command {
	var flags upFlags
	cmd := &cobra.Command{
		Use:   "up",
		Short: "Start a cluster on this machine, apply manifests and mount their volumes",
		Long: `Start a one-machine cluster, apply the manifests, and return once their volumes
are mounted and their snapshots taken. It is safe to repeat, with new files or more
nodes too, and brings back a node that was taken away.

The cluster has a real API server, scheduler and controller manager, but runs no
containers: a pod turns Running once its volumes are mounted. As root, sizes are
enforced; otherwise a volume is a plain directory.`,
		Example: `  # A claim and a pod, built in
  stowage up --example

  # Your own manifests, in a sandbox of their own
  stowage up --dir ./sandbox -f claims/ -f app.yaml

  # A chart
  helm template db ./postgresql -n shop | stowage up -f - -n shop --create-namespace

  # The driver that you are writing
  stowage up --csi-address /run/my-driver/csi.sock -f class.yaml -f app.yaml

  # Three nodes: stowage, stowage-2 and stowage-3
  stowage up --nodes 3`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return flags.run(cmd) },
	}
	flags.dir.addTo(cmd)
	cmd.Flags().IntVar(&flags.nodes, "nodes", 0, "how many nodes to run (default: as many as before, at first 1)")
	cmd.Flags().StringArrayVar(&flags.pools, "pool", nil,
		"give every node another pool, as `NAME=DIRECTORY`, for classes with the parameter pool: NAME (repeatable; remembered)")
	cmd.Flags().StringArrayVar(&flags.drivers, "csi-address", nil,
		"drive the CSI driver that listens on this `socket`, with no sidecars, on the first node (repeatable; until down)")
	cmd.Flags().StringVar(&flags.backups, "backup-repository", "",
		"send snapshots of the class stowage-backup to this `DIR_OR_URL`, encrypted with $STOWAGE_BACKUP_PASSWORD (remembered)")
	cmd.Flags().StringArrayVarP(&flags.files, "filename", "f", nil,
		"manifests to apply: a file, a directory, or - for standard input (repeatable)")
	cmd.Flags().StringVarP(&flags.batch.Namespace, "namespace", "n", "default", "the `namespace` of the objects that name none")
	cmd.Flags().BoolVar(&flags.batch.CreateNamespace, "create-namespace", false, "create the objects' namespaces if they are missing")
	cmd.Flags().BoolVar(&flags.batch.SkipUnknownKinds, "skip-unknown-kinds", false,
		"leave out custom resources that have no definition, such as a chart's ServiceMonitor")
	cmd.Flags().BoolVar(&flags.example, "example", false, "apply the quick start's claim and pod")
	cmd.Flags().DurationVar(&flags.timeout, "timeout", 2*time.Minute, "how long to wait for the volumes once the cluster runs")
	return cmd
}

func (f *upFlags) run(cmd *cobra.Command) error {
	if f.timeout <= 0 {
		return fmt.Errorf("--timeout is %s, want more than 0", f.timeout)
	}
	if faults := validation.IsDNS1123Label(f.batch.Namespace); len(faults) > 0 {
		return fmt.Errorf("--namespace %q is invalid: %s", f.batch.Namespace, faults[0])
	}
	shape, err := f.shape(cmd)
	if err != nil {
		return err
	}
	batch, err := f.read(cmd)
	if err != nil {
		return fmt.Errorf("%w\nnothing was applied", err)
	}
	s, err := f.prepare(cmd)
	if err != nil {
		return err
	}
	progress := cmd.ErrOrStderr()
	if err := s.Start(cmd.Context(), shape, progress); err != nil {
		return fmt.Errorf("%w\n%s stops what has started", err, f.dir.command("down"))
	}
	_, _ = fmt.Fprintln(progress, "The cluster runs no containers: a pod turns Running once its volumes are mounted.")
	if !sandbox.EnforcesSizes() {
		_, _ = fmt.Fprintln(progress, "Without root, volumes are plain directories and sizes are not enforced.")
	}
	if len(f.drivers) > 0 {
		names, err := s.Drive(cmd.Context(), f.drivers)
		if err != nil {
			return fmt.Errorf("--csi-address: %w\nthe sandbox is still running; %s stops it", err, f.dir.command("down"))
		}
		for _, name := range names {
			_, _ = fmt.Fprintf(progress, "Driving %s. Name it as the provisioner of a StorageClass.\n", terminal.Safe(name))
		}
	}

	applied, err := s.Apply(cmd.Context(), batch, progress)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeoutCause(cmd.Context(), f.timeout, errUpTimeout)
	defer cancel()
	volumes, err := s.Wait(ctx, applied, progress)
	if errors.Is(err, errUpTimeout) {
		err = errors.Join(err, explainStuck(cmd.Context(), s, progress))
	}
	if err != nil {
		return fmt.Errorf("%w\nthe sandbox is still running; %s stops it", err, f.dir.command("down"))
	}
	_, _ = fmt.Fprintln(progress)
	return printSandbox(cmd.OutOrStdout(), s, sandbox.Status{Volumes: volumes})
}

// prepare returns the sandbox, with its backup repository if one is asked for.
func (f *upFlags) prepare(cmd *cobra.Command) (*sandbox.Sandbox, error) {
	if !cmd.Flags().Changed("backup-repository") {
		return f.dir.with(sandbox.Create)
	}
	location, err := backup.Locate(f.backups, "")
	if err != nil {
		return nil, fmt.Errorf("--backup-repository: %w", err)
	}
	s, err := f.dir.with(sandbox.Create)
	if err != nil {
		return nil, err
	}
	if err := s.UseRepository(cmd.Context(), location); err != nil {
		return nil, fmt.Errorf("--backup-repository: %w", err)
	}
	return s, nil
}

func (f *upFlags) shape(cmd *cobra.Command) (sandbox.Shape, error) {
	shape := sandbox.Shape{Nodes: f.nodes}
	if cmd.Flags().Changed("nodes") && (f.nodes < 1 || f.nodes > sandbox.MaxNodes) {
		return shape, fmt.Errorf("--nodes is %d, want 1 to %d", f.nodes, sandbox.MaxNodes)
	}
	for _, pool := range f.pools {
		if err := shape.AddPool(pool); err != nil {
			return shape, fmt.Errorf("--pool: %w", err)
		}
	}
	return shape, nil
}

func (f *upFlags) read(cmd *cobra.Command) (sandbox.Batch, error) {
	objects, err := manifest.Read(f.files, cmd.InOrStdin())
	if err != nil {
		return sandbox.Batch{}, err
	}
	if len(f.files) > 0 && len(objects) == 0 {
		return sandbox.Batch{}, fmt.Errorf("there is no object in -f %s", strings.Join(f.files, " -f "))
	}
	if f.example {
		example, err := sandbox.Example()
		if err != nil {
			return sandbox.Batch{}, err
		}
		objects = append(objects, example...)
	}
	warnOfDoubtfulSizes(cmd.ErrOrStderr(), objects)
	return sandbox.NewBatch(objects, f.batch)
}

// explainStuck prints what stowage explain finds in the sandbox.
func explainStuck(ctx context.Context, s *sandbox.Sandbox, w io.Writer) error {
	config, err := s.Config()
	if err != nil {
		return err
	}
	// The API server may be the very thing that is stuck.
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	query := explain.Query{AllNamespaces: true, KubectlFlags: []string{"--kubeconfig=" + s.Kubeconfig()}}
	report, err := explain.Cluster(ctx, config, query)
	if err != nil || len(report.Findings) == 0 {
		return err
	}
	_, _ = fmt.Fprintln(w)
	defer func() { _, _ = fmt.Fprintln(w) }()
	return report.Render(w, reportStyle(w))
}
