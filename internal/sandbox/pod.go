//go:build linux

package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/node/status"
	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// MountedPod is a pod as the API has it, and as its node has.
type MountedPod struct {
	Object *corev1.Pod
	OnNode status.Pod
}

// WaitForPod returns a pod once its volumes are mounted, on whichever node. It outlasts a sandbox that is down.
// When ctx ends first, the error is a status.NotMounted.
func (s *Sandbox) WaitForPod(ctx context.Context, name types.NamespacedName) (MountedPod, error) {
	var api client.Client
	var found MountedPod
	reasons := status.NotMounted{"the sandbox has not answered"}
	err := wait.PollUntilContextCancel(ctx, 100*time.Millisecond, true, func(ctx context.Context) (bool, error) {
		processes, err := s.processes(ctx)
		if err == nil && api == nil {
			api, err = s.client()
		}
		var seen observation
		if err == nil {
			seen, err = s.observe(ctx, api, processes)
		}
		switch {
		case ctx.Err() != nil:
		case errors.Is(err, fs.ErrPermission):
			return false, err
		case notRunning(err):
			// Each start has its own port and keys.
			api, reasons = nil, status.NotMounted{"the sandbox is not running"}
		case err != nil:
			api, reasons = nil, status.NotMounted{err.Error()}
		default:
			found, reasons = seen.find(name)
		}
		return found.Object != nil, nil
	})
	if wait.Interrupted(err) {
		return MountedPod{}, reasons
	}
	return found, err
}

func (o observation) find(name types.NamespacedName) (MountedPod, status.NotMounted) {
	i := slices.IndexFunc(o.pods, func(pod corev1.Pod) bool { return client.ObjectKeyFromObject(&pod) == name })
	if i < 0 {
		return MountedPod{}, status.NotMounted{fmt.Sprintf("namespace %s has no pod %s", name.Namespace, name.Name)}
	}
	pod := &o.pods[i]
	switch onNode := o.onNode[string(pod.UID)]; {
	case !podvolumes.Wanted(pod):
		return MountedPod{}, status.NotMounted{"the pod has ended or is being deleted"}
	case onNode.Mounted:
		return MountedPod{pod, onNode}, nil
	}
	o.pods = o.pods[i : i+1]
	return MountedPod{}, awaited(o, nil, sets.New(pod.UID))
}
