//go:build linux

package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/api/resource"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/driver/fsck"
	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/kube"
	"github.com/stowage/stowage/internal/terminal"
)

type fsckFlags struct {
	store, kubeconfig, address string
	output                     *outputFormat
	doomed, pools              []string
}

func newFsckCommand() *cobra.Command {
	var f fsckFlags
	cmd := &cobra.Command{
		Use:   "fsck",
		Short: "List disks with no volume object, and volume objects with no disk",
		Long: `Compare a store with the cluster's volumes and snapshots. It is safe while the driver runs.

It deletes only what --delete names, and only if that has no object and is not in use.
The exit code is 1 if anything is left to report.`,
		Example: `  stowage driver fsck --store /var/lib/stowage

  # Delete one disk that it listed as NoObject, through the running driver
  stowage driver fsck --store /var/lib/stowage --delete pvc-1234 \
    --csi-address /var/lib/kubelet/plugins/stowage.local/csi.sock`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd.Context(), cmd.OutOrStdout()) },
	}
	flags := cmd.Flags()
	flags.StringVar(&f.store, "store", "", "`directory` of the default pool (required)")
	flags.StringArrayVar(&f.pools, "pool", nil, "another pool of the node, as `NAME=DIRECTORY` (repeatable)")
	flags.StringVar(&f.kubeconfig, "kubeconfig", "", "kubeconfig `file` (default: $KUBECONFIG, else in-cluster)")
	flags.StringArrayVar(&f.doomed, "delete", nil, "delete the data with this `ID`, which must have no object (repeatable)")
	flags.StringVar(&f.address, "csi-address", "", "`socket` of the store's driver, to delete while it runs")
	f.output = addOutputFormat(cmd, "text", "json")
	return cmd
}

func (f *fsckFlags) run(ctx context.Context, out io.Writer) error {
	if f.store == "" {
		return errors.New("--store is required")
	}
	views, err := f.inspect()
	if err != nil {
		return err
	}
	config, err := kube.Load(f.kubeconfig, "fsck")
	if err != nil {
		return err
	}
	cluster, err := client.New(config, client.Options{Scheme: kube.Scheme})
	if err != nil {
		return err
	}
	report, err := fsck.Check(ctx, views[0], cluster, views[1:]...)
	if err != nil {
		return err
	}
	orphans, err := report.Orphans(f.doomed)
	if err != nil {
		return err
	}
	for _, orphan := range orphans {
		err = driver.Delete(ctx, orphan.Store(), f.address, orphan.StoreKind(), orphan.ID)
		if err != nil {
			break
		}
		orphan.Deleted = true
	}
	if errors.Is(err, store.ErrLocked) {
		err = fmt.Errorf("%w: name its socket with --csi-address", err)
	}
	err = errors.Join(err, printFsck(out, f.output.value, report))
	if err == nil && slices.ContainsFunc(report.Findings, func(f fsck.Finding) bool { return !f.Deleted }) {
		return errFinding
	}
	return err
}

// inspect returns the default pool's store, and then the others.
func (f *fsckFlags) inspect() ([]*store.View, error) {
	pools, err := driver.ParsePools(f.pools)
	if err != nil {
		return nil, fmt.Errorf("--pool: %w", err)
	}
	var views []*store.View
	for _, dir := range slices.Concat([]string{f.store}, slices.Sorted(maps.Values(pools))) {
		view, err := store.Inspect(dir)
		if err != nil {
			return nil, err
		}
		views = append(views, view)
	}
	return views, nil
}

func printFsck(out io.Writer, format string, report *fsck.Report) error {
	if format == "json" {
		return terminal.JSON(out, report)
	}
	if len(report.Findings) == 0 {
		_, err := fmt.Fprintf(out, "The store of node %s and the cluster agree.\n", terminal.Safe(report.Node))
		return err
	}
	var rows [][]string
	for _, f := range report.Findings {
		size := ""
		if f.Bytes > 0 {
			size = resource.NewQuantity(f.Bytes, resource.BinarySI).String()
		}
		if f.Deleted {
			f.Message = "deleted"
		}
		rows = append(rows, []string{f.Problem, f.Kind, f.ID, size, f.Claim, f.Message})
	}
	return terminal.Table(out, []string{"PROBLEM", "KIND", "ID", "SIZE", "CLAIM", "DETAIL"}, rows)
}
