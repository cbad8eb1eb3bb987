// Package testworld is the harness of the controllers' tests. It runs them inside the test, against
// a real API server and package faultdriver.
package testworld

import (
	"context"
	"log/slog"
	"os"
	"sync"
	"testing"

	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/controller/csi/sidecar"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
)

// Main is a package's TestMain. Set STOWAGE_TEST_LOGS to see the controllers' logs.
func Main(m *testing.M) {
	if os.Getenv("STOWAGE_TEST_LOGS") == "" {
		slog.SetDefault(slog.New(slog.DiscardHandler))
		klog.SetSlogLogger(slog.Default())
	}
	testcluster.Main(m)
}

// World is one test's corner of a cluster.
type World struct {
	*testing.T
	*testcluster.Cluster
	// ID is the name of the test's namespace, and of its driver and classes.
	ID string
	// Driver is nil in a world that has none.
	Driver *faultdriver.Driver
}

// New returns a world in the package's shared cluster, where nothing runs yet. The cluster's
// controllers act on every world, so a test that runs its own must not be parallel.
func New(t *testing.T) *World {
	t.Helper()
	cluster := testcluster.Shared(t)
	return &World{T: t, Cluster: cluster, ID: cluster.Namespace(t)}
}

// WithDriver is New with a driver.
func WithDriver(t *testing.T, options faultdriver.Options) *World {
	t.Helper()
	w := New(t)
	if options.Name == "" {
		options.Name = w.ID
	}
	w.Driver = faultdriver.Start(t, options)
	return w
}

var common struct {
	sync.Mutex
	users int
	stop  func() error
}

// Parallel is WithDriver for a parallel test. Such tests share one run of the cluster's
// controllers, and each drives its own driver.
func Parallel(t *testing.T, options faultdriver.Options) *World {
	t.Helper()
	t.Parallel()
	w := WithDriver(t, options)
	w.InstallSnapshots()
	common.Lock()
	defer common.Unlock()
	if common.users == 0 {
		common.stop = launch(w.Config, controller.Options{})
	}
	common.users++
	t.Cleanup(func() {
		common.Lock()
		defer common.Unlock()
		common.users--
		if common.users == 0 {
			must.Do(t, common.stop())
		}
	})
	return w
}

func launch(config *rest.Config, options controller.Options) (stop func() error) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- controller.Run(ctx, config, options) }()
	return func() error {
		cancel()
		return <-done
	}
}

// RunController runs the controller until stop is called or the test ends.
func (w *World) RunController(config *rest.Config, options controller.Options) (stop func()) {
	end := launch(config, options)
	stop = sync.OnceFunc(func() {
		if err := end(); err != nil {
			w.Errorf("the controller ended with: %v", err)
		}
	})
	w.Cleanup(stop)
	return stop
}

// Drive runs the sidecars' work, for the world's driver unless the options name another.
func (w *World) Drive(options sidecar.Options) (stop func()) {
	return w.DriveThrough(w.Config, options)
}

// DriveThrough is Drive over another way to the API server.
func (w *World) DriveThrough(config *rest.Config, options sidecar.Options) (stop func()) {
	options.Namespace = w.ID
	if options.Addresses == nil {
		options.Addresses = []string{w.Driver.Address}
	}
	return w.RunController(config, controller.Options{Controllers: []string{}, CSI: options})
}

var snapshotsInstalled sync.Once

// InstallSnapshots gives the shared cluster the snapshot API.
func (w *World) InstallSnapshots() {
	w.Helper()
	snapshotsInstalled.Do(func() { w.InstallDefinitions(w) })
}
