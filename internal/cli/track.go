package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"
	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/stowage/stowage/internal/terminal"
	"github.com/stowage/stowage/tracker"
)

func init() { register(groupTools, newTrackCommand) }

func newTrackCommand() *cobra.Command {
	var options tracker.Options
	var duration time.Duration
	cmd := &cobra.Command{
		Use:   "track -l SELECTOR --annotation KEY",
		Short: "Record an annotation across the pods of an indexed workload",
		Long: `Track prints each pod as it is seen. When --duration is over, or on an
interrupt, it prints the values that the annotation had for each index.

It exits 1 if a pod's index was not an integer or its annotation changed, and 2
on an error, such as a selector that has matched no pod by the end.`,
		Example: `  # How often did each index of a Job fail?
  stowage track -l job-name=x --annotation batch.kubernetes.io/job-index-failure-count

  # Follow a StatefulSet's rollout for five minutes
  stowage track -l app=db --index-label apps.kubernetes.io/pod-index --annotation checksum/config --duration 5m`,
		Args: cobra.NoArgs,
	}
	format := addOutputFormat(cmd, "text", "json")
	flags := cmd.Flags()
	flags.StringVarP(&options.Selector, "selector", "l", "", "label selector of the pods")
	flags.StringVar(&options.Annotation, "annotation", "", "annotation to record")
	flags.StringVar(&options.IndexAnnotation, "index-annotation", "",
		"annotation that holds a pod's index (default "+tracker.JobIndexAnnotation+")")
	flags.StringVar(&options.IndexLabel, "index-label", "", "label that holds a pod's index, such as apps.kubernetes.io/pod-index")
	flags.DurationVar(&duration, "duration", 0, "how long to watch; 0 is until an interrupt")
	kubectl := addKubectlFlags(flags)

	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if options.Annotation == "" {
			return errors.New("give the annotation to record with --annotation")
		}
		if duration < 0 {
			return fmt.Errorf("--duration is %s, want 0 or more", duration)
		}
		config, namespace, err := kubectlTarget(kubectl)
		if err != nil {
			return err
		}
		client, err := corev1client.NewForConfig(config)
		if err != nil {
			return err
		}
		log := &trackLog{cmd: cmd, live: cmd.OutOrStdout(), Pods: []tracker.Pod{}, Violations: []*tracker.Violation{}}
		if format.value == "json" {
			log.live = cmd.ErrOrStderr() // Standard output is one document.
		}
		pods := client.Pods(namespace)
		advise := sync.OnceFunc(func() { suggestIndexLabel(cmd, pods, options) })
		options.OnPod, options.OnError = log.pod, func(err error) {
			log.error(err)
			if violation, ok := errors.AsType[*tracker.Violation](err); ok && violation.Key == tracker.JobIndexAnnotation {
				advise()
			}
		}
		running, err := tracker.Start(cmd.Context(), pods, options)
		if err != nil {
			return err
		}
		if len(running.Snapshot()) == 0 && running.Err() == nil {
			cmd.PrintErrf("Waiting for pods: none in namespace %s matches yet.\n", terminal.Safe(namespace))
		}
		var over <-chan time.Time
		if duration > 0 {
			over = time.After(duration)
		}
		select {
		case <-over:
		case <-cmd.Context().Done():
		}
		stopErr := running.Stop()
		log.Values = running.Snapshot()
		err = log.finish(format.value, stopErr)
		if err == nil && len(log.Pods) == 0 && options.Selector != "" {
			return fmt.Errorf("the selector %q matched no pod in namespace %s", options.Selector, namespace)
		}
		return err
	}
	return cmd
}

// suggestIndexLabel speaks if a selected pod has the label in which a StatefulSet keeps the index.
func suggestIndexLabel(cmd *cobra.Command, pods tracker.Pods, options tracker.Options) {
	selector := strings.TrimPrefix(strings.TrimSpace(options.Selector)+","+appsv1.PodIndexLabel, ",")
	if found, err := pods.List(cmd.Context(), metav1.ListOptions{LabelSelector: selector}); err == nil && len(found.Items) > 0 {
		cmd.PrintErrln("For the pods of a StatefulSet, add --index-label " + appsv1.PodIndexLabel)
	}
}

// trackLog prints what a tracker sees. It is also the JSON output.
type trackLog struct {
	Values     map[int][]string     `json:"values"`
	Pods       []tracker.Pod        `json:"pods"`
	Violations []*tracker.Violation `json:"violations"`

	cmd      *cobra.Command
	live     io.Writer
	watchErr error
	writeErr error
}

func (l *trackLog) pod(pod tracker.Pod) {
	l.Pods = append(l.Pods, pod)
	l.print(fmt.Sprintf("pod %s: index %d, value %q", terminal.Safe(pod.Name), pod.Index, pod.Value))
}

func (l *trackLog) print(line string) {
	_, err := fmt.Fprintln(l.live, line)
	l.writeErr = cmp.Or(l.writeErr, err)
}

func (l *trackLog) error(err error) {
	if violation, ok := errors.AsType[*tracker.Violation](err); ok {
		l.Violations = append(l.Violations, violation)
		l.print(alarm(l.live, "violation: "+terminal.Safe(err.Error())))
		return
	}
	l.watchErr = err
	l.cmd.PrintErrln("warning:", terminal.Safe(err.Error()))
}

func (l *trackLog) finish(format string, stopErr error) error {
	switch err := errors.Join(l.writeErr, l.summarize(l.cmd.OutOrStdout(), format)); {
	case err != nil:
		return err
	case l.watchErr != nil && errors.Is(stopErr, l.watchErr):
		return fmt.Errorf("the watch was broken at the end, so pods may be missing: %w", l.watchErr)
	case len(l.Violations) > 0:
		return errFinding
	default:
		return nil
	}
}

func (l *trackLog) summarize(w io.Writer, format string) error {
	if format == "json" {
		return terminal.JSON(w, l)
	}
	if len(l.Values) == 0 {
		_, err := fmt.Fprintln(w, "No pod with an index was seen.")
		return err
	}
	var rows [][]string
	for _, index := range slices.Sorted(maps.Keys(l.Values)) {
		var quoted []string
		for _, value := range l.Values[index] {
			quoted = append(quoted, strconv.Quote(value))
		}
		rows = append(rows, []string{strconv.Itoa(index), strings.Join(quoted, " ")})
	}
	if _, err := fmt.Fprintln(w); err != nil {
		return err
	}
	return terminal.Table(w, []string{"INDEX", "VALUES"}, rows)
}
