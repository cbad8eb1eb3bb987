//go:build linux

package sandbox

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/stowage/stowage/internal/node/status"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/terminal"
)

// remindAfter is when Wait says what it is waiting for, so that a slip in a
// manifest does not cost the whole timeout.
const remindAfter = 10 * time.Second

// Wait returns the sandbox's volumes once those of the applied objects are
// mounted, and those of the pods that ran before, and the applied snapshots and
// clones are taken. With nothing applied it waits for every pod and workload.
// When ctx ends first, the error says what each is waiting for.
func (s *Sandbox) Wait(ctx context.Context, applied sets.Set[types.UID], progress io.Writer) ([]Volume, error) {
	api, err := s.client()
	if err != nil {
		return nil, err
	}
	var volumes []Volume
	var waiting []string
	announced := sets.New[string]()
	announce := func(line string) {
		if !announced.Has(line) {
			announced.Insert(line)
			_, _ = fmt.Fprintln(progress, terminal.Safe(line))
		}
	}
	remind := time.After(remindAfter)
	err = wait.PollUntilContextCancel(ctx, 100*time.Millisecond, true, func(ctx context.Context) (bool, error) {
		// Workloads are read first: one that is complete has all its pods in the later list.
		workloads, workloadErr := listWorkloads(ctx, api)
		processes, supervisorErr := s.processes(ctx)
		seen, podErr := s.observe(ctx, api, processes)
		copies, copyErr := listCopies(ctx, api, seen, applied)
		if err := cmp.Or(supervisorErr, workloadErr, podErr, copyErr); err != nil {
			if ctx.Err() == nil {
				waiting = []string{err.Error()}
			}
			return false, nil
		}
		if ctx.Err() != nil {
			return false, nil
		}
		volumes, waiting = seen.volumes(), awaited(seen, workloads, applied)
		for _, v := range volumes {
			if v.State == status.Mounted {
				announce("Mounted volume " + v.Volume + " of pod " + v.Namespace + "/" + v.Pod)
			}
		}
		for _, c := range copies {
			switch {
			case c.lacks == "":
				announce("Took " + c.name)
				continue
			case c.failed:
				announce("Waiting for " + c.name + ": " + c.lacks)
			}
			waiting = append(waiting, c.name+": "+c.lacks)
		}
		if len(waiting) == 0 {
			return true, nil
		}
		select {
		case <-remind:
			_, _ = fmt.Fprintln(progress, "Still waiting for:"+indented(waiting))
		default:
		}
		return false, nil
	})
	if err != nil {
		return volumes, fmt.Errorf("wait for the volumes: %w%s", context.Cause(ctx), indented(waiting))
	}
	return volumes, nil
}

func indented(lines []string) string {
	var text strings.Builder
	for _, line := range lines {
		text.WriteString("\n  " + terminal.Safe(line))
	}
	return text.String()
}

// awaited returns a line for each thing that up still waits for.
func awaited(seen observation, workloads []workload, applied sets.Set[types.UID]) []string {
	var lines []string
	ours := applied.Clone()
	for _, w := range workloads { // Owners come before what they own.
		if len(applied) > 0 && !ours.Has(w.GetUID()) && !ours.Has(ownerOf(w)) {
			continue
		}
		ours.Insert(w.GetUID())
		if w.lacks != "" && w.GetDeletionTimestamp() == nil {
			lines = append(lines, fmt.Sprintf("%s %s/%s: %s", w.kind, w.GetNamespace(), w.GetName(), w.lacks))
		}
	}
	for i := range seen.pods {
		pod := &seen.pods[i]
		running := pod.Status.Phase == corev1.PodRunning
		concerned := len(applied) == 0 || running || ours.Has(pod.UID) || ours.Has(ownerOf(pod))
		onNode, known := seen.onNode[string(pod.UID)]
		if !concerned || inspect.Finished(pod) || pod.DeletionTimestamp != nil || (onNode.Mounted && running) {
			continue
		}
		name := "pod " + pod.Namespace + "/" + pod.Name
		before := len(lines)
		for _, v := range seen.volumesOf(pod) {
			if v.State != status.Mounted {
				lines = append(lines, fmt.Sprintf("%s, volume %s: %s", name, v.Volume, cmp.Or(v.Reason, "it is being mounted")))
			}
		}
		switch {
		case len(lines) > before:
		case known:
			lines = append(lines, name+": "+cmp.Or(onNode.Reason, "it is not Running yet"))
		default:
			lines = append(lines, name+": "+seen.whyNotOnNode(pod))
		}
	}
	return lines
}

func ownerOf(object metav1.Object) types.UID {
	if owner := metav1.GetControllerOf(object); owner != nil {
		return owner.UID
	}
	return ""
}
