//go:build linux || darwin

// Package driver is the CSI driver stowage.local, which serves volumes from directories on the node's own disks.
//
// This package speaks CSI. Each pool is a store, which keeps the records, and a back end (image or directory) keeps the data.
package driver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"os"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"

	"github.com/stowage/stowage/internal/driver/backend"
	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/socket"
)

const (
	// Name is the driver's name.
	Name = "stowage.local"
	// TopologyKey is the label that ties a volume to its node. Its value is the node's name, shortened if need be.
	TopologyKey = Name + "/node"
	// DefaultInlineLimit is the size of the largest inline volume, unless Options says otherwise.
	DefaultInlineLimit = 1 << 30
)

// Mode names the back end of classes that name none.
type Mode = store.Mode

// The modes.
const (
	// ModeLoop keeps each volume as a file on a loop device. It needs root.
	ModeLoop = store.Loop
	// ModeDirectory keeps each volume as a directory.
	ModeDirectory = store.Directory
)

// Options configure Run. Address, Store and NodeName are required.
type Options struct {
	// Address is the socket to serve CSI on.
	Address string
	// Store is the directory of the default pool, and Pools has those of the others by name.
	Store string
	Pools map[string]string
	// IdentityDir records which store each pool is. It defaults to a directory beside Address.
	IdentityDir string
	// Reserve is for each pool that PoolReserves does not name.
	Reserve      store.Reserve
	PoolReserves map[string]store.Reserve
	NodeName     string
	// Mode defaults to the one that the default pool was made in, else to loop as root and to directory otherwise.
	Mode Mode
	// Symlink publishes directory volumes as symlinks even where mounting is possible.
	Symlink bool
	// InlineLimit is the size of the largest inline volume.
	InlineLimit int64
	// RegistrationDir is the kubelet's plugins_registry directory. Empty means no registration.
	RegistrationDir string
	// KubeletAddress is the path of Address as the kubelet sees it, where that differs.
	KubeletAddress string
	// PeerAddress is the host:port at which other drivers send volumes to this one. Empty means that none can.
	PeerAddress string
	// ImportRoot is where the host's / is seen, for imports. ImportPaths, if any, are the host's directories that those must lie in.
	ImportRoot  string
	ImportPaths []string
	// Repositories are for backups, by the name that a VolumeSnapshotClass gives.
	Repositories map[string]Repository
	// HealthAddress and MetricsAddress are host:port. Empty means off.
	HealthAddress, MetricsAddress string
}

// Run serves the driver until ctx ends. It leaves mounted volumes as they are.
func Run(ctx context.Context, o Options) (err error) {
	o, err = o.complete()
	if err != nil {
		return err
	}
	all, err := openPools(o)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, all.close()) }()

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	group, ctx := errgroup.WithContext(ctx)
	s := newService(ctx, all, o)
	defer s.closeRepositories()
	defer s.chains.end(func(string) bool { return true })
	defer s.jobs.workers.Wait()
	defer s.errands.workers.Wait()
	defer s.receptions.revokeAll()
	err = s.start(ctx, group, o)
	if err != nil {
		cancel()
	}
	return errors.Join(err, group.Wait())
}

// complete checks the options and fills in the defaults.
func (o Options) complete() (_ Options, err error) {
	if o.Address == "" || o.Store == "" || o.NodeName == "" {
		return o, errors.New("the driver needs a CSI address, a store and a node name")
	}
	o.InlineLimit = cmp.Or(o.InlineLimit, DefaultInlineLimit)
	o.IdentityDir = cmp.Or(o.IdentityDir, socket.Path(o.Address)+".pools")
	o.Mode, err = chooseMode(o)
	return o, err
}

func (s *service) start(ctx context.Context, group *errgroup.Group, o Options) error {
	// Applications may be waiting for a thaw, so this comes before anything that can fail or take long.
	if err := s.eachVolume("thaw", backend.Backend.Thaw); err != nil {
		slog.Error("a volume may still be frozen", "error", err)
	}
	s.maintain()
	if err := s.keepRepositories(ctx, group, o.Repositories); err != nil {
		return err
	}
	if err := s.servePeers(ctx, group, o.PeerAddress); err != nil {
		return err
	}

	listener, err := socket.Listen(o.Address)
	if err != nil {
		return err
	}
	server := grpc.NewServer(grpc.UnaryInterceptor(s.intercept))
	csi.RegisterIdentityServer(server, s)
	csi.RegisterControllerServer(server, s)
	csi.RegisterGroupControllerServer(server, s)
	csi.RegisterNodeServer(server, s)
	s.registerControl(server)
	serve(ctx, group, server, listener)

	checks := []func(context.Context) error{func(ctx context.Context) error { return probe(ctx, o.Address) }}
	if o.RegistrationDir != "" {
		r, err := register(ctx, group, o.RegistrationDir, cmp.Or(o.KubeletAddress, o.Address))
		if err != nil {
			return err
		}
		checks = append(checks, r.check)
	}
	if err := serveHealth(ctx, group, o.HealthAddress, checks); err != nil {
		return err
	}
	if err := s.metrics.serve(ctx, group, o.MetricsAddress); err != nil {
		return err
	}
	group.Go(func() error { return s.keepMaintaining(ctx) })
	slog.Info("driver is serving", "address", o.Address, "store", o.Store, "pools", len(s.pools.open), "mode", o.Mode, "node", s.node)
	return nil
}

// serve lets calls finish when ctx ends, so that none is left half done.
func serve(ctx context.Context, group *errgroup.Group, server *grpc.Server, listener net.Listener) {
	group.Go(func() error {
		if err := server.Serve(listener); !errors.Is(err, grpc.ErrServerStopped) {
			return err
		}
		return nil
	})
	group.Go(func() error {
		<-ctx.Done()
		server.GracefulStop()
		return nil
	})
}

func chooseMode(o Options) (Mode, error) {
	mode := o.Mode
	if mode == "" {
		switch existing, err := store.Inspect(o.Store); {
		case err == nil:
			mode = existing.Mode
		case !errors.Is(err, fs.ErrNotExist):
			return "", err
		case os.Geteuid() == 0:
			mode = ModeLoop
		default:
			mode = ModeDirectory
		}
	}
	switch mode {
	case ModeDirectory:
		return mode, nil
	case ModeLoop:
		return mode, imageSupport()
	}
	return "", fmt.Errorf("unknown mode %q: want loop or directory", mode)
}
