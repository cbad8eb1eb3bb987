package served

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/client-go/discovery"
	"sigs.k8s.io/controller-runtime/pkg/manager"
)

// AwaitRelease returns once the API server behaves as a release or a later one, which may take an upgrade of the cluster.
func AwaitRelease(ctx context.Context, mgr manager.Manager, release *version.Version) error {
	server, err := discovery.NewDiscoveryClientForConfigAndClient(mgr.GetConfig(), mgr.GetHTTPClient())
	if err != nil {
		return err
	}
	for pause := time.Second; ; pause = min(2*pause, time.Minute) {
		if info, err := server.ServerVersionWithContext(ctx); err == nil {
			text := info.GitVersion
			if info.EmulationMinor != "" {
				text = info.EmulationMajor + "." + info.EmulationMinor
			}
			if have, err := version.ParseGeneric(text); err == nil && have.AtLeast(release) {
				return nil
			}
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(pause):
		}
	}
}
