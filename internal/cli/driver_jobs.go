//go:build linux

package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/status"

	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/socket"
	"github.com/stowage/stowage/internal/terminal"
)

type jobsFlags struct {
	address, cancel string
	output          *outputFormat
}

func newJobsCommand() *cobra.Command {
	var f jobsFlags
	cmd := &cobra.Command{
		Use:   "jobs",
		Short: "List the copies that a driver is making, or cancel one",
		Long: `List the snapshots, clones and restores that a running driver is copying, with their progress.

A cancelled copy frees its space, and starts afresh when its controller asks again.
To end it for good, delete its VolumeSnapshot or PersistentVolumeClaim.`,
		Example: `  stowage driver jobs --csi-address /var/lib/kubelet/plugins/stowage.local/csi.sock`,
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return f.run(cmd.Context(), cmd.OutOrStdout()) },
	}
	flags := cmd.Flags()
	flags.StringVar(&f.address, "csi-address", "", "`socket` of the driver (required)")
	flags.StringVar(&f.cancel, "cancel", "", "cancel the copy of this `name`")
	f.output = addOutputFormat(cmd, "text", "json")
	return cmd
}

func (f *jobsFlags) run(ctx context.Context, out io.Writer) (err error) {
	if f.address == "" {
		return errors.New("--csi-address is required")
	}
	conn, err := socket.GRPC(f.address)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, conn.Close()) }()
	if f.cancel != "" {
		found, err := control.CancelJob.Call(ctx, conn, f.cancel)
		if err != nil {
			return fmt.Errorf("ask the driver at %s: %s", f.address, status.Convert(err).Message())
		}
		if !found {
			return fmt.Errorf("no copy named %q is under way", f.cancel)
		}
	}
	jobs, err := control.ListJobs.Call(ctx, conn, struct{}{})
	if err != nil {
		return fmt.Errorf("ask the driver at %s: %s", f.address, status.Convert(err).Message())
	}
	return printJobs(out, f.output.value, jobs)
}

func printJobs(out io.Writer, format string, jobs []control.Job) error {
	if format == "json" {
		return terminal.JSON(out, jobs)
	}
	if len(jobs) == 0 {
		_, err := fmt.Fprintln(out, "No copy is under way.")
		return err
	}
	var rows [][]string
	for _, j := range jobs {
		progress := store.Bytes(j.DoneBytes) + " of " + store.Bytes(j.TotalBytes)
		age := time.Since(j.Started).Round(time.Second).String()
		rows = append(rows, []string{j.Name, string(j.Purpose), j.Source, j.Claim, progress, age})
	}
	return terminal.Table(out, []string{"NAME", "MAKES", "FROM", "CLAIM", "COPIED", "AGE"}, rows)
}
