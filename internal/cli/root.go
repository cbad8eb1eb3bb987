// Package cli is the command line: one file a command, holding its flags and
// its output and nothing else.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/stowage/stowage/internal/terminal"
)

// The sections of the help text.
const (
	groupSandbox = "sandbox"
	groupServers = "servers"
	groupTools   = "tools"
)

// errFinding ends a command that has done its job and already printed
// something that the user must act on.
var errFinding = errors.New("finding")

// exitStatus ends a command with the status of a program that it ran, and prints nothing.
type exitStatus int

func (e exitStatus) Error() string { return fmt.Sprint("exit status ", int(e)) }

// takesItsTime is the annotation of a command that answers Ctrl-C and SIGTERM by itself.
const takesItsTime = "takesItsTime"

type registration struct {
	group string
	build func() *cobra.Command
}

// Commands register themselves, so that build constraints alone decide which
// of them a platform has.
var registrations []registration

func register(group string, build func() *cobra.Command) {
	registrations = append(registrations, registration{group, build})
}

// Main runs the command that os.Args names and returns the exit code: 0 for
// fine, 1 for a finding, 2 for an error.
func Main() int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	root := NewRoot()
	root.SetIn(interruptible{ctx, os.Stdin})
	if strings.HasPrefix(filepath.Base(os.Args[0]), "kubectl-") {
		root.Annotations = map[string]string{cobra.CommandDisplayNameAnnotation: pluginName}
		rewordExamples(root)
	}
	err := execute(ctx, root)
	switch status, ran := errors.AsType[exitStatus](err); {
	case err == nil:
		return 0
	case ran:
		return int(status)
	case errors.Is(err, errFinding):
		return 1
	default:
		// Cobra indents the commands that it suggests with a tab.
		text := strings.TrimSpace(strings.ReplaceAll(err.Error(), "\n\t", "\n  "))
		fmt.Fprintln(os.Stderr, "stowage:", terminal.SafeLines(text))
		return 2
	}
}

// stopGrace is how long a command has to tidy up after Ctrl-C or SIGTERM.
const stopGrace = 2 * time.Second

// execute runs a command until it ends, or until it has outlived ctx by
// stopGrace, as one does that is deep in a computation or a blocked call. A
// server, or a hidden process that runs servers, takes as long as it needs.
func execute(ctx context.Context, root *cobra.Command) error {
	cmd, _, err := root.Find(os.Args[1:])
	if err == nil && (cmd.GroupID == groupServers || cmd.Hidden || cmd.Annotations[takesItsTime] != "") {
		return root.ExecuteContext(ctx)
	}
	done := make(chan error, 1)
	go func() { done <- root.ExecuteContext(ctx) }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
	}
	select {
	case err := <-done:
		return err
	case <-time.After(stopGrace):
		return context.Cause(ctx)
	}
}

// NewRoot returns the tree of commands.
func NewRoot() *cobra.Command {
	var logs logFlags
	root := &cobra.Command{
		Use:   "stowage",
		Short: "Take a Kubernetes volume from claim to mount",
		Long: `Stowage takes a Kubernetes volume from claim to mount, in one binary,
and says why when a claim is stuck.`,
		Example: `  # A one-machine cluster with a mounted volume
  stowage up --example

  # Why is this claim pending?
  stowage explain pvc/data`,
		Version:           versionLine(),
		SilenceErrors:     true,
		SilenceUsage:      true,
		PersistentPreRunE: func(*cobra.Command, []string) error { return logs.setUpLogging() },
	}
	logs.addTo(root.PersistentFlags())
	root.SetFlagErrorFunc(withHelpHint)
	root.SetVersionTemplate("{{.Version}}\n")

	for _, group := range []*cobra.Group{
		{ID: groupSandbox, Title: "A cluster on this machine:"},
		{ID: groupTools, Title: "Tools:"},
		{ID: groupServers, Title: "Servers:"},
	} {
		for _, r := range registrations {
			if r.group != group.ID {
				continue
			}
			if !root.ContainsGroup(group.ID) {
				root.AddGroup(group)
			}
			cmd := r.build()
			cmd.GroupID = group.ID
			root.AddCommand(cmd)
		}
	}
	root.AddCommand(newVersionCommand())
	rewordArgErrors(root)
	return root
}
