//go:build linux

package sandbox

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/host/mounts"
	"github.com/stowage/stowage/internal/localcluster"
	"github.com/stowage/stowage/internal/node/status"
	"github.com/stowage/stowage/internal/socket"
)

// answerLimit is how long a user's driver has to answer.
const answerLimit = 30 * time.Second

// Drive has the first node serve the CSI drivers at these addresses, in place of any given before, and returns their
// names. The sandbox forgets them when it stops, since another program may have such a socket by its next start.
func (s *Sandbox) Drive(ctx context.Context, addresses []string) ([]string, error) {
	recorded, err := s.readMarker()
	if err != nil {
		return nil, err
	}
	if recorded.Version == oneNodeVersion {
		return nil, errOldSupervisor
	}
	var sockets []string
	for _, address := range addresses {
		path, err := filepath.Abs(socket.Path(address))
		if err != nil {
			return nil, err
		}
		sockets = append(sockets, path)
	}
	talk, err := s.open(ctx, &request{Drive: sockets})
	if err != nil {
		return nil, err
	}
	talk.close()
	return talk.outcome.Drivers, nil
}

// drive restarts the first node's servers, which mounts outlive, so that they see what a rebuilt driver can do.
func (f *fleet) drive(ctx context.Context, sockets []string) (names []string, _ error) {
	first := f.sandbox.nodes(marker{Nodes: 1})[0]
	for _, path := range sockets {
		name, err := inspectDriver(ctx, path, first.dir(agentDir))
		if err == nil && (name == driver.Name || slices.Contains(names, name)) {
			err = fmt.Errorf("the sandbox has a driver named %s already", name)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		names = append(names, name)
	}
	f.setDrivers(sockets)
	err := f.up(ctx, Shape{})
	if err == nil {
		err = first.awaitDrivers(ctx, len(sockets)+1)
	}
	if err != nil {
		f.setDrivers(nil)
		return nil, errors.Join(err, f.up(ctx, Shape{}))
	}
	return names, nil
}

func (f *fleet) setDrivers(sockets []string) {
	f.changing.Lock()
	defer f.changing.Unlock()
	f.drivers = sockets
	if m := f.machine(firstNode); m != nil {
		m.stop()
		f.unplug(m)
	}
}

// startSidecars gives them every right, since the chart's role serves Stowage's driver alone.
func (f *fleet) startSidecars(m *machine) error {
	if len(m.drivers) == 0 {
		return nil
	}
	kubeconfig := m.runFile("sidecars", ".kubeconfig")
	if _, err := grant(f.layout, kubeconfig, "stowage-sidecars", localcluster.Admins); err != nil {
		return err
	}
	m.startSelf("sidecars", slices.Concat([]string{"controller"}, sidecarArgs(kubeconfig), m.driverAddressArgs())...)
	return nil
}

func (n node) awaitDrivers(ctx context.Context, count int) error {
	var state status.State
	err := wait.PollUntilContextTimeout(ctx, pace, answerLimit, true, func(ctx context.Context) (bool, error) {
		if now, err := status.Fetch(ctx, n.dir(agentDir)); err == nil {
			state = now
		}
		return len(state.Drivers) >= count, nil
	})
	if err != nil {
		return fmt.Errorf("the node cannot use the driver: %s", strings.Join(state.Problems, "; "))
	}
	return nil
}

// inspectDriver returns the name of a driver that can mount volumes in stateDir.
func inspectDriver(ctx context.Context, path, stateDir string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, answerLimit)
	defer cancel()
	var conn net.Conn
	var dialErr error
	// The driver may have been started a moment ago.
	err := wait.PollUntilContextTimeout(ctx, pace, answerLimit/6, true, func(context.Context) (bool, error) {
		conn, dialErr = socket.Dial(ctx, path)
		return !notRunning(dialErr), nil
	})
	if err != nil || dialErr != nil {
		return "", fmt.Errorf("no driver listens there; start it first: %w", dialErr)
	}
	if err := errors.Join(checkPeer(conn, stateDir), conn.Close()); err != nil {
		return "", err
	}
	plugin, err := csiclient.Connect(ctx, path, csiclient.Options{Services: csiclient.NodeService})
	if err != nil {
		return "", err
	}
	return plugin.Name, plugin.Close()
}

// checkPeer refuses a driver whose mounts the agent would not see. A pod would write to the bare mount point, on the host's disk.
func checkPeer(conn net.Conn, stateDir string) error {
	peer, err := peerOf(conn)
	switch {
	case err != nil:
		return err
	case int(peer.Uid) != os.Geteuid():
		return fmt.Errorf("the driver runs as user %d and the sandbox as user %d; run both as one user", peer.Uid, os.Geteuid())
	case peer.Pid <= 0:
		return errors.New("the driver runs outside the sandbox's PID namespace, so its mounts cannot be checked")
	}
	shared, err := mounts.SharedWith(int(peer.Pid), stateDir)
	if err != nil || shared {
		return err
	}
	return fmt.Errorf("the driver is in another mount namespace, and its mounts would not reach the sandbox. "+
		"Start it under nsenter --mount=/proc/%d/ns/mnt, or give its container %s at that path with shared propagation",
		os.Getpid(), stateDir)
}
