//go:build linux || darwin

package driver

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/stowage/stowage/internal/socket"
)

// registrar answers the kubelet, which calls every socket that appears in its plugins_registry directory.
type registrar struct {
	registration.UnimplementedRegistrationServer
	path, endpoint string
	// verdict is the kubelet's last word, if it has given one.
	verdict atomic.Pointer[registration.RegistrationStatus]
}

func register(ctx context.Context, group *errgroup.Group, dir, address string) (*registrar, error) {
	endpoint, err := filepath.Abs(socket.Path(address))
	if err != nil {
		return nil, err
	}
	r := &registrar{path: filepath.Join(dir, Name+"-reg.sock"), endpoint: endpoint}
	listener, err := socket.Listen(r.path)
	if err != nil {
		return nil, fmt.Errorf("register with the kubelet: %w", err)
	}
	server := grpc.NewServer()
	registration.RegisterRegistrationServer(server, r)
	serve(ctx, group, server, listener)
	return r, nil
}

func (r *registrar) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{
		Type: registration.CSIPlugin, Name: Name, Endpoint: r.endpoint, SupportedVersions: []string{"1.0.0"},
	}, nil
}

func (r *registrar) NotifyRegistrationStatus(
	_ context.Context, verdict *registration.RegistrationStatus,
) (*registration.RegistrationStatusResponse, error) {
	r.verdict.Store(verdict)
	if verdict.GetPluginRegistered() {
		slog.Info("registered with the kubelet")
	} else {
		slog.Error("the kubelet refused the driver", "reason", verdict.GetError())
	}
	return &registration.RegistrationStatusResponse{}, nil
}

// check fails where a restart helps, since a new socket makes the kubelet start over.
func (r *registrar) check(context.Context) error {
	if verdict := r.verdict.Load(); verdict != nil && !verdict.GetPluginRegistered() {
		return fmt.Errorf("the kubelet refused the driver: %s", verdict.GetError())
	}
	if _, err := os.Lstat(r.path); err != nil {
		return fmt.Errorf("the registration socket is gone: %w", err)
	}
	return nil
}
