//go:build linux

package cli

import (
	"cmp"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/stowage/stowage/internal/node/status"
	"github.com/stowage/stowage/internal/rules/keep"
	"github.com/stowage/stowage/internal/sandbox"
	"github.com/stowage/stowage/internal/terminal"
)

// sandboxDir is the --dir flag of the commands that work on a sandbox.
type sandboxDir struct{ given string }

func (d *sandboxDir) addTo(cmd *cobra.Command) {
	cmd.Flags().StringVar(&d.given, "dir", "",
		"directory of the sandbox (default $XDG_STATE_HOME/stowage/sandbox, or under ~/.local/state)")
	cobra.CheckErr(cmd.MarkFlagDirname("dir"))
}

func (d *sandboxDir) with(open func(dir string) (*sandbox.Sandbox, error)) (*sandbox.Sandbox, error) {
	if d.given != "" {
		return open(d.given)
	}
	dir, err := sandbox.DefaultDir()
	if err != nil {
		return nil, err
	}
	return open(dir)
}

// command returns a stowage command line for this sandbox.
func (d *sandboxDir) command(name string) string {
	if d.given == "" {
		return "stowage " + name
	}
	return "stowage " + name + " --dir " + terminal.ShellWord(d.given)
}

func printSandbox(w io.Writer, s *sandbox.Sandbox, state sandbox.Status) error {
	header := []string{"POD", "VOLUME", "CLAIM", "SIZE", "NODE", "DIRECTORY"}
	var rows [][]string
	for _, v := range state.Volumes {
		pod, place := qualified(v.Namespace, v.Pod), v.Path
		if v.State != status.Mounted {
			place = "(" + v.State + ": " + cmp.Or(v.Reason, "in progress") + ")"
		}
		rows = append(rows, []string{pod, v.Volume, cmp.Or(v.Claim, "-"), cmp.Or(v.Capacity, "-"), cmp.Or(v.Node, "-"), place})
	}
	if len(rows) == 0 {
		header = []string{"No pod has a volume."}
	}
	if err := terminal.Table(w, header, rows); err != nil {
		return err
	}
	if err := printKept(w, state.Kept); err != nil {
		return err
	}
	_, err := fmt.Fprintf(w, "\nTo point kubectl at the cluster:\n  export KUBECONFIG=%s\n", terminal.ShellWord(s.Kubeconfig()))
	return err
}

func printKept(w io.Writer, kept []sandbox.Kept) error {
	if len(kept) == 0 {
		return nil
	}
	var rows [][]string
	for _, k := range kept {
		until := keep.State{Until: k.Until}.Phrase()
		rows = append(rows, []string{qualified(k.Namespace, k.Claim), k.PersistentVolume, k.Capacity, cmp.Or(k.Node, "-"), until})
	}
	if _, err := fmt.Fprintln(w); err != nil {
		return err
	}
	if err := terminal.Table(w, []string{"DELETED CLAIM", "PV", "SIZE", "NODE", "KEPT"}, rows); err != nil {
		return err
	}
	_, err := fmt.Fprintln(w, "\nTo get one back:\n  stowage restore pvc/NAME -n NAMESPACE --from deleted")
	return err
}

func qualified(namespace, name string) string {
	if namespace == "default" {
		return name
	}
	return namespace + "/" + name
}
