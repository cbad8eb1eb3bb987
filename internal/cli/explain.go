package cli

import (
	"cmp"
	"errors"
	"io"
	"os"
	"runtime/debug"
	"strings"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/explain"
	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/manifest"
	"github.com/stowage/stowage/internal/terminal"
)

func init() { register(groupTools, newExplainCommand) }

func newExplainCommand() *cobra.Command {
	var query explain.Query
	var files []string
	cmd := &cobra.Command{
		Use:   "explain [KIND/NAME]",
		Short: "Say why a claim, volume or pod is stuck, and what to do",
		Long: `Explain draws the chain from pod to node, marks the broken link, states the
cause and prints the fix. With no argument it explains all that is stuck in the
namespace. KIND is pvc, pv, pod, deployment, statefulset, daemonset, job,
volumesnapshot, namespace or node. It ends with what it could not check.

It works on any cluster, and only reads. It exits 0 if nothing is stuck, 1 if
something is, and 2 on an error.`,
		Example: `  # Why is this claim pending?
  stowage explain pvc/data

  # Everything that is stuck in the cluster, by cause
  stowage explain -A

  # With no cluster: a saved dump, or manifests before they are applied
  stowage explain -f dump.yaml
  kubectl get storageclass,pv -o yaml | stowage explain -f - -f app/`,
		Args: cobra.MaximumNArgs(2),
	}
	format := addOutputFormat(cmd, "text", "json")
	cmd.Flags().BoolVarP(&query.AllNamespaces, "all-namespaces", "A", false, "explain the whole cluster")
	cmd.Flags().StringArrayVarP(&files, "filename", "f", nil,
		"file or directory to explain in place of a cluster; - for standard input; repeatable")
	kubectl := addKubectlFlags(cmd.Flags())

	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		if len(args) == 2 && strings.Contains(args[0], "/") {
			return withHelpHint(cmd, errors.New("name one object, or none for all that is stuck"))
		}
		if len(args) > 0 {
			query.Target, err = explain.ParseTarget(strings.Join(args, "/"))
			if err != nil {
				return err
			}
		}
		query.KubectlFlags = clusterFlags(cmd)
		var found *report.Report
		if len(files) > 0 {
			found, err = explainFiles(cmd, files, kubectl.Context.Namespace, query)
		} else {
			found, err = explainCluster(cmd, kubectl, query)
		}
		if err != nil {
			return err
		}
		out := cmd.OutOrStdout()
		if format.value == "json" {
			err = terminal.JSON(out, found)
		} else {
			err = found.Render(out, reportStyle(out))
		}
		if err == nil && len(found.Findings) > 0 {
			return errFinding
		}
		return err
	}
	return cmd
}

func explainFiles(cmd *cobra.Command, files []string, namespace string, query explain.Query) (*report.Report, error) {
	// All of a dump stays in memory, and by default the heap would grow to twice that.
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(12)
	}
	objects, err := manifest.Read(files, cmd.InOrStdin())
	if err != nil {
		return nil, err
	}
	query.AllNamespaces = query.AllNamespaces || namespace == ""
	query.Namespace = cmp.Or(namespace, metav1.NamespaceDefault)
	return explain.Files(objects, query)
}

func explainCluster(cmd *cobra.Command, kubectl *kubectlFlags, query explain.Query) (*report.Report, error) {
	if query.AllNamespaces && query.Target.Name != "" && query.Target.Kind != input.KindNode {
		return nil, errors.New("an object cannot be found by name across all namespaces; drop -A, and use -n")
	}
	config, namespace, err := kubectlTarget(kubectl)
	if err != nil {
		return nil, err
	}
	query.Namespace = namespace
	return explain.Cluster(cmd.Context(), config, query)
}

func reportStyle(w io.Writer) report.Style {
	const widestProse = 110 // Longer lines are hard to read.
	return report.Style{Color: wantsColor(w), Width: min(terminalWidth(w), widestProse)}
}
