package cli

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/stowage/stowage/internal/df"
	"github.com/stowage/stowage/internal/terminal"
	"github.com/stowage/stowage/internal/usage"
)

func init() { register(groupTools, newDfCommand) }

type dfFlags struct {
	all, nodes, watch     bool
	selector              string
	interval, nodeTimeout time.Duration
	format                *outputFormat
}

func newDfCommand() *cobra.Command {
	var f dfFlags
	cmd := &cobra.Command{
		Use:   "df",
		Short: "Show how full each PVC is, the fullest first",
		Long: `Show how full each PVC is, with its node, pod, last snapshot and last backup.
Retained PVs and snapshots follow.

It works with any driver that gives its kubelet statistics, which are up to two
minutes old. Reading them needs the right to get nodes/proxy. A node that does
not answer in time is named, and its PVCs are listed without figures.`,
		Example: `  # Every PVC of the cluster
  stowage df -A

  # Follow one application's
  stowage df -l app=shop --watch

  # The size, promised and free space of each pool
  stowage df --nodes`,
		Args: cobra.NoArgs,
	}
	f.format = addOutputFormat(cmd, "text", "json")
	flags := cmd.Flags()
	flags.BoolVarP(&f.all, "all-namespaces", "A", false, "list the PVCs of all namespaces")
	flags.StringVarP(&f.selector, "selector", "l", "", "list only PVCs, or with --nodes only nodes, whose labels match this `query`")
	flags.BoolVar(&f.nodes, "nodes", false, "list the nodes' pools in place of PVCs")
	flags.BoolVarP(&f.watch, "watch", "w", false, "list again and again, until interrupted")
	flags.DurationVar(&f.interval, "interval", 2*time.Second, "the pause between two lists of --watch")
	flags.DurationVar(&f.nodeTimeout, "node-timeout", usage.DefaultTimeout, "how long a node has to answer")
	kubectl := addKubectlFlags(flags)

	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if f.interval <= 0 || f.nodeTimeout <= 0 {
			return fmt.Errorf("--interval is %s and --node-timeout is %s, want both more than 0", f.interval, f.nodeTimeout)
		}
		selector, err := labels.Parse(f.selector)
		if err != nil {
			return fmt.Errorf("--selector: %w", err)
		}
		config, namespace, err := kubectlTarget(kubectl)
		if err != nil {
			return err
		}
		if f.all {
			namespace = ""
		}
		cluster, err := df.Connect(config, f.nodeTimeout)
		if err != nil {
			return err
		}
		list := func(out, warnings io.Writer) error {
			return f.list(cmd.Context(), cluster, df.Query{Namespace: namespace, Selector: selector}, out, warnings)
		}
		if f.watch {
			return f.repeat(cmd, list)
		}
		return list(cmd.OutOrStdout(), cmd.ErrOrStderr())
	}
	return cmd
}

func (f *dfFlags) list(ctx context.Context, cluster *df.Cluster, query df.Query, out, warnings io.Writer) error {
	if f.nodes {
		pools, err := cluster.Pools(ctx, query.Selector)
		switch {
		case err != nil:
			return err
		case f.format.value == "json":
			return terminal.JSON(out, pools)
		}
		return pools.Render(out)
	}
	report, err := cluster.Claims(ctx, query)
	switch {
	case err != nil:
		return err
	case f.format.value == "json":
		return terminal.JSON(out, report)
	}
	err = report.Render(out, f.all, time.Now())
	for _, line := range report.Warnings() {
		_, _ = fmt.Fprintln(warnings, "Warning:", line)
	}
	return err
}

// repeat prints each list that differs from the last, on a terminal in its place. Only the first must succeed.
func (f *dfFlags) repeat(cmd *cobra.Command, list func(out, warnings io.Writer) error) error {
	out, last := cmd.OutOrStdout(), ""
	for {
		var next bytes.Buffer
		switch err := list(&next, &next); {
		case cmd.Context().Err() != nil:
			return nil
		case err != nil && last == "":
			return err
		case err != nil:
			_, _ = fmt.Fprintln(cmd.ErrOrStderr(), "Warning:", terminal.Safe(err.Error()))
		case next.String() != last:
			lead := ""
			if f.format.value == "text" && wantsColor(out) {
				lead = "\x1b[H\x1b[2J"
			} else if last != "" {
				lead = "\n"
			}
			last = next.String()
			if _, err := io.WriteString(out, lead+last); err != nil {
				return err
			}
		}
		select {
		case <-cmd.Context().Done():
			return nil
		case <-time.After(f.interval):
		}
	}
}
