package cli

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/controlplane"
	"github.com/stowage/stowage/internal/manifest"
	"github.com/stowage/stowage/internal/terminal"
)

func newCheckCommand() *cobra.Command {
	var config, manifests, hostRoot string
	cmd := &cobra.Command{
		Use:   "check (FILE | DIR)",
		Short: "Find the files that a component is told to use but cannot reach",
		Long: `Check reads a kubeadm configuration, or static pod manifests. It finds each
file that a component's flags name but no mount covers, or that must be written
and is mounted read-only, and prints the extraVolumes entry that fixes it.

It exits 0 if there is none, 1 if there is one, and 2 on an error.`,
		Example: `  stowage control-plane check --config kubeadm.yaml
  stowage control-plane check /etc/kubernetes/manifests`,
		Args: cobra.MaximumNArgs(1),
	}
	format := addOutputFormat(cmd, "text", "json")
	cmd.Flags().StringVar(&config, "config", "", "kubeadm configuration or kubeadm-config ConfigMap; - for standard input")
	cmd.Flags().StringVar(&manifests, "manifests", "", "directory of static pod manifests")
	cmd.Flags().StringVar(&hostRoot, "host-root", "/", "where the control-plane host's filesystem is")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		path, ok := onePath(append(args, config, manifests))
		if !ok {
			return errors.New("give one kubeadm configuration, or one directory of static pod manifests")
		}
		problems, err := checkPath(cmd, path, hostRoot)
		if err != nil {
			return err
		}
		if format.value == "json" {
			err = terminal.JSON(cmd.OutOrStdout(), map[string][]controlplane.Problem{
				"problems": append([]controlplane.Problem{}, problems...),
			})
		} else {
			err = printProblems(cmd.OutOrStdout(), problems)
		}
		if err == nil && len(problems) > 0 {
			return errFinding
		}
		return err
	}
	return cmd
}

func checkPath(cmd *cobra.Command, path, hostRoot string) ([]controlplane.Problem, error) {
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		objects, err := manifest.Read([]string{path}, nil)
		if err != nil {
			return nil, err
		}
		return checkPods(cmd, path, objects)
	}
	source, text, err := readInput(cmd, path)
	if err != nil {
		return nil, err
	}
	objects, err := manifest.Parse(source, bytes.NewReader(text))
	if err != nil {
		return nil, err
	}
	if slices.ContainsFunc(objects, isPod) &&
		!slices.ContainsFunc(objects, func(o manifest.Object) bool { return o.GVK.Group == "kubeadm.k8s.io" }) {
		return checkPods(cmd, source, objects)
	}
	config, err := readKubeadmConfig(cmd, source, text)
	if err != nil {
		return nil, err
	}
	return config.Check(hostRoot)
}

func isPod(object manifest.Object) bool {
	return object.GVK == corev1.SchemeGroupVersion.WithKind("Pod")
}

func checkPods(cmd *cobra.Command, source string, objects []manifest.Object) (problems []controlplane.Problem, _ error) {
	checked := false
	for _, object := range objects {
		if !isPod(object) {
			cmd.PrintErrln("warning:", terminal.Safe(object.Errorf("it is not a Pod of apiVersion v1, and is not checked").Error()))
			continue
		}
		var pod corev1.Pod
		if err := object.DecodeKnown(&pod); err != nil {
			return nil, err
		}
		found, ok := controlplane.CheckPod(&pod)
		problems, checked = append(problems, found...), checked || ok
	}
	if !checked {
		return nil, fmt.Errorf("%s: holds no pod of kube-apiserver, kube-controller-manager, kube-scheduler or etcd", source)
	}
	return problems, nil
}

// printProblems writes the sentences as YAML comments, so that the whole output
// can be pasted into a configuration.
func printProblems(w io.Writer, problems []controlplane.Problem) error {
	if len(problems) == 0 {
		_, err := fmt.Fprintln(w, "Every file that the flags name is mounted.")
		return err
	}
	var lines []string
	sections := map[string]map[string][]controlplane.ExtraVolume{}
	for _, problem := range problems {
		lines = append(lines, "# "+alarm(w, terminal.Safe(problem.Component+": "+problem.String())))
		fix := problem.Fix
		if problem.Section == "" {
			advice := fmt.Sprintf("etcd has no extraVolumes. Patch its pod to mount the host's %s at %s, with readOnly: %t.",
				fix.HostPath, fix.MountPath, fix.ReadOnly)
			lines = append(lines, "#   "+terminal.Safe(advice))
			continue
		}
		if entries := sections[problem.Section]["extraVolumes"]; !slices.Contains(entries, fix) {
			sections[problem.Section] = map[string][]controlplane.ExtraVolume{"extraVolumes": append(entries, fix)}
		}
	}
	if len(sections) > 0 {
		lines = append(lines, "", "# Add to the ClusterConfiguration, in place of any entry of the same name:")
	}
	if _, err := fmt.Fprintln(w, strings.Join(lines, "\n")); err != nil || len(sections) == 0 {
		return err
	}
	return printYAML(w, sections)
}
