//go:build linux

package sandbox

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/node/status"
	"github.com/stowage/stowage/internal/podrun"
	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// leastGrace is what a kubelet leaves a container whose pod is deleted by force.
const leastGrace = 2 * time.Second

// Run runs a program among a pod's volumes, and returns its exit status. The volumes stay while it lives, and it is
// stopped when the pod ends or its node goes down. ctx only keeps it from starting.
func (s *Sandbox) Run(ctx context.Context, pod MountedPod, request podrun.Request) (int, error) {
	recorded, err := s.readMarker()
	if err != nil {
		return 0, err
	}
	if recorded.Version == oneNodeVersion {
		return 0, errOldSupervisor
	}
	n, err := s.nodeNamed(recorded, pod.Object.Spec.NodeName)
	if err != nil {
		return 0, err
	}
	plan, err := podrun.NewPlan(pod.Object, pod.OnNode, request)
	if err != nil {
		return 0, err
	}
	plan.Hidden = slices.Concat(s.paths(ownDirs), slices.Collect(maps.Values(recorded.Pools)))
	config, err := s.Config()
	if err != nil {
		return 0, err
	}
	core, err := corev1client.NewForConfig(config)
	if err != nil {
		return 0, err
	}

	life, end := context.WithCancel(context.WithoutCancel(ctx))
	defer end()
	stops := make(chan podrun.Stop)
	stop := func(reason string, grace time.Duration) {
		select {
		case stops <- podrun.Stop{Reason: reason, Grace: grace}:
		case <-life.Done():
		}
	}
	leave, err := s.lodge(ctx, n.name, stop)
	if err != nil {
		return 0, err
	}
	defer leave()
	lock, err := n.hold(ctx, core, pod)
	if err != nil {
		return 0, err
	}
	defer func() { _ = lock.Close() }()
	go watchPod(life, core, pod.Object, stop)
	return podrun.Run(ctx, plan, lock, stops)
}

// hold takes the lock that keeps the agent from releasing a pod's volumes. The agent may have looked just before,
// so the lock counts only if the pod is mounted and wanted afterwards.
func (n node) hold(ctx context.Context, core corev1client.PodsGetter, pod MountedPod) (_ *os.File, err error) {
	lock, err := os.Open(pod.OnNode.Directory)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, lock.Close())
		}
	}()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_SH); err != nil {
		return nil, fmt.Errorf("lock %s: %w", lock.Name(), err)
	}
	state, stateErr := status.Fetch(ctx, n.dir(agentDir))
	fresh, podErr := core.Pods(pod.Object.Namespace).Get(ctx, pod.Object.Name, metav1.GetOptions{})
	if err := errors.Join(stateErr, podErr); err != nil {
		return nil, err
	}
	mounted := slices.ContainsFunc(state.Pods, func(p status.Pod) bool { return p.UID == pod.OnNode.UID && p.Mounted })
	if !mounted || fresh.UID != pod.Object.UID || !podvolumes.Wanted(fresh) {
		return nil, errors.New("it has just lost its volumes")
	}
	return lock, nil
}

// watchPod calls stop each time that it sees the pod ending.
func watchPod(ctx context.Context, core *corev1client.CoreV1Client, pod *corev1.Pod, stop func(string, time.Duration)) {
	var store cache.Store
	look := func() {
		object, _, _ := store.Get(pod)
		switch now, _ := object.(*corev1.Pod); {
		case now == nil || now.UID != pod.UID:
			stop("its pod is gone", leastGrace)
		case now.DeletionTimestamp != nil:
			stop("its pod is being deleted", graceOf(now.DeletionGracePeriodSeconds))
		case !podvolumes.Wanted(now):
			stop("its pod has ended", graceOf(now.Spec.TerminationGracePeriodSeconds))
		}
	}
	byName := fields.OneTermEqualSelector("metadata.name", pod.Name)
	store, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(core.RESTClient(), "pods", pod.Namespace, byName),
		ObjectType:    &corev1.Pod{},
		Handler:       cache.ResourceEventHandlerFuncs{UpdateFunc: func(_, _ any) { look() }, DeleteFunc: func(any) { look() }},
	})
	go informer.RunWithContext(ctx)
	// A pod that went before the first list raises no event.
	if cache.WaitForCacheSync(ctx.Done(), informer.HasSynced) {
		look()
	}
}

func graceOf(seconds *int64) time.Duration {
	const year = 365 * 24 * 60 * 60
	return max(time.Duration(min(ptr.Deref(seconds, 0), year))*time.Second, leastGrace)
}
