//go:build linux

package sandbox

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"

	"k8s.io/client-go/rest"

	"github.com/stowage/stowage/internal/localcluster"
	"github.com/stowage/stowage/internal/sandbox/chart"
	"github.com/stowage/stowage/internal/socket"
)

// supervisor is the parent of the control plane and of the nodes.
type supervisor struct {
	*fleet
	central *family
}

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

	nodes := &fleet{sandbox: s, lock: lock, layout: layout, running: map[string]*machine{}, tenants: map[*tenant]bool{}}
	v := supervisor{nodes, newFamily(s, lock, "")}
	serving, cancel := context.WithCancel(ctx)
	stop := func() {
		cancel()
		v.stop()
		v.central.stop()
	}
	defer stop()
	if err := v.central.unlessOneExits(serving, func(ctx context.Context) error { return v.start(ctx, programs) }); err != nil {
		return err
	}
	go v.answer(serving, control)

	select {
	case <-ctx.Done():
		// Mounts are released here as well as by down, which may run in another
		// mount namespace.
		stop()
		return s.release()
	case <-etcd.Server.StopNotify():
		return fmt.Errorf("etcd stopped; see %s", s.logFile("etcd"))
	}
}

func (v supervisor) start(ctx context.Context, programs Programs) error {
	s := v.sandbox
	schedulerConfig, controllerConfig := s.path(runDir, "scheduler.kubeconfig"), s.path(runDir, "controller.kubeconfig")
	admin, adminErr := grant(v.layout, s.Kubeconfig(), "admin", localcluster.Admins)
	_, schedulerErr := grant(v.layout, schedulerConfig, "system:kube-scheduler")
	_, controllerErr := grant(v.layout, controllerConfig, chart.User(chart.ControllerAccount))
	recorded, markerErr := s.readMarker()
	repository, repositoryErr := s.repository()
	if err := errors.Join(adminErr, schedulerErr, controllerErr, markerErr, repositoryErr); err != nil {
		return err
	}

	v.central.start("kube-apiserver", programs.APIServer, v.layout.APIServerArgs()...)
	v.plug(s.nodes(recorded), repository)
	err := localcluster.WaitReady(ctx, admin)
	if err != nil {
		return err
	}
	v.api, err = newClient(admin)
	if err != nil {
		return err
	}
	if err := bootstrap(ctx, admin, v.api); err != nil {
		return err
	}
	if err := handOverToFirstNode(ctx, v.api); err != nil {
		return fmt.Errorf("hand the central controller's records to node %s: %w", firstNode, err)
	}

	// With no node lifecycle controller, a sandbox that was down for long does
	// not come back to evicted pods.
	off := append([]string{"node-lifecycle-controller", "taint-eviction-controller"}, localcluster.VolumeControllers...)
	managerArgs := append(v.layout.ControllerManagerArgs(s.Kubeconfig()),
		"--controllers=*,-"+strings.Join(off, ",-"), "--kube-api-qps=200", "--kube-api-burst=200")
	v.central.startSelf("controller", "controller", "--kubeconfig="+controllerConfig, "--leader-elect=false")
	v.central.start("kube-scheduler", programs.Scheduler, localcluster.ClientArgs(schedulerConfig)...)
	v.central.start("kube-controller-manager", programs.ControllerManager, managerArgs...)
	return v.up(ctx, Shape{})
}

func grant(layout *localcluster.Layout, kubeconfig, user string, groups ...string) (*rest.Config, error) {
	config, err := layout.Config(user, groups...)
	if err != nil {
		return nil, err
	}
	return config, localcluster.WriteKubeconfig(kubeconfig, config)
}
