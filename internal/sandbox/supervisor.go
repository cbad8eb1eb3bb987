//go:build linux

package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"

	"github.com/stowage/stowage/internal/localcluster"
	"github.com/stowage/stowage/internal/node/status"
	"github.com/stowage/stowage/internal/socket"
)

// Supervise runs the sandbox until ctx ends. Only Start may call for it, in a
// process that inherits the lock.
func (s *Sandbox) Supervise(ctx context.Context, programs Programs) (err error) {
	lock, err := s.inheritedLock()
	if err != nil {
		return err
	}
	defer runtime.KeepAlive(lock)

	control, err := socket.Listen(s.controlSocket())
	if err != nil {
		return err
	}
	defer func() { _ = control.Close() }()

	layout, err := localcluster.New(s.path(clusterDir))
	if err != nil {
		return err
	}
	etcd, err := layout.StartEtcd(ctx, s.logFile("etcd"))
	if err != nil {
		return err
	}
	defer etcd.Close()

	starting, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	children := &family{sandbox: s, lock: lock, exited: fail}
	defer children.stop()
	if err := s.startCluster(starting, layout, programs, children); err != nil {
		return cmp.Or(context.Cause(starting), err)
	}
	go answer(control, children)

	select {
	case <-ctx.Done():
		// Mounts are released here as well as by down, which may run in another
		// mount namespace.
		children.stop()
		return s.release()
	case <-etcd.Server.StopNotify():
		return fmt.Errorf("etcd stopped; see %s", s.logFile("etcd"))
	}
}

func (s *Sandbox) startCluster(ctx context.Context, layout *localcluster.Layout, programs Programs, children *family) error {
	schedulerConfig, nodeConfig := s.path(runDir, "scheduler.kubeconfig"), s.path(runDir, "node.kubeconfig")
	admin, adminErr := grant(layout, s.Kubeconfig(), "admin", localcluster.Admins)
	_, schedulerErr := grant(layout, schedulerConfig, "system:kube-scheduler")
	_, nodeErr := grant(layout, nodeConfig, "system:node:"+NodeName, "system:nodes")
	if err := errors.Join(adminErr, schedulerErr, nodeErr); err != nil {
		return err
	}

	csi := "--csi-address=" + s.path(runDir, "csi.sock")
	node := "--node-name=" + NodeName
	children.start("kube-apiserver", programs.APIServer, layout.APIServerArgs()...)
	children.startSelf("driver", csi, node, "--store="+s.path(storeDir))
	if err := localcluster.WaitReady(ctx, admin); err != nil {
		return err
	}
	if err := bootstrap(ctx, admin); err != nil {
		return err
	}

	// With no node lifecycle controller, a sandbox that was down for long does
	// not come back to evicted pods.
	off := append([]string{"node-lifecycle-controller", "taint-eviction-controller"}, localcluster.VolumeControllers...)
	children.startSelf("node", csi, node, "--kubeconfig="+nodeConfig, "--state-dir="+s.path(nodeDir))
	children.startSelf("controller", csi, "--kubeconfig="+s.Kubeconfig(), "--leader-elect=false", "--enable-capacity", "--extra-create-metadata")
	children.start("kube-scheduler", programs.Scheduler, localcluster.ClientArgs(schedulerConfig)...)
	children.start("kube-controller-manager", programs.ControllerManager,
		append(layout.ControllerManagerArgs(s.Kubeconfig()), "--controllers=*,-"+strings.Join(off, ",-"), "--kube-api-qps=200", "--kube-api-burst=200")...)

	return wait.PollUntilContextCancel(ctx, pace, true, func(ctx context.Context) (bool, error) {
		state, err := status.Fetch(ctx, s.path(nodeDir))
		return err == nil && state.Ready, nil
	})
}

func grant(layout *localcluster.Layout, kubeconfig, user string, groups ...string) (*rest.Config, error) {
	config, err := layout.Config(user, groups...)
	if err != nil {
		return nil, err
	}
	return config, localcluster.WriteKubeconfig(kubeconfig, config)
}
