//go:build linux || darwin

package stowagetest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/rules/locality"
)

const (
	// Provisioner is the name to give in a StorageClass, VolumeSnapshotClass or VolumeAttributesClass of your own.
	Provisioner = driver.Name
	// Class is the name of the StorageClass and of the VolumeSnapshotClass that are created for you.
	// Each is the default, unless the cluster has one already.
	Class = "stowage"
)

// T is the part of testing.TB that Start uses. GinkgoT() has it too.
type T interface {
	Helper()
	Cleanup(func())
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
}

// Storage is a handle on the storage of one API server.
type Storage struct {
	stack *stack
	// open ends when the handle is closed.
	open context.Context
	stop func() error
}

// Options changes what Start and Open serve. Tests that share an API server must give the same.
type Options struct {
	// Nodes is how many Node objects to create, named stowage, stowage-2 and so on. Each
	// volume then lies on one of them. With none, volumes have no node affinity.
	Nodes int
	// NoStatefulSetClaims is for a suite that creates the claims of its StatefulSets by itself.
	NoStatefulSetClaims bool
}

// running holds one stack for each API server. Parallel tests share it, since
// two drivers of one name would each look for the other's volumes.
var running = struct {
	sync.Mutex
	stacks map[string]*stack
}{stacks: map[string]*stack{}}

// Start serves storage until the test ends. The config must be an administrator's.
// Tests that run at the same time against one API server may each call it.
func Start(t T, config *rest.Config) *Storage {
	t.Helper()
	return Options{}.Start(t, config)
}

// Start is the package's Start with these options.
func (o Options) Start(t T, config *rest.Config) *Storage {
	t.Helper()
	storage, err := o.Open(context.Background(), config)
	if err != nil {
		t.Fatalf("%v", err)
		return nil
	}
	t.Cleanup(func() {
		if err := storage.Close(); err != nil {
			t.Errorf("%v", err)
		}
	})
	return storage
}

// Open is Start for a TestMain, where there is no test. The context bounds only
// the start. Call Close before stopping the API server.
func Open(ctx context.Context, config *rest.Config) (*Storage, error) {
	return Options{}.Open(ctx, config)
}

// Open is the package's Open with these options.
func (o Options) Open(ctx context.Context, config *rest.Config) (*Storage, error) {
	if o.Nodes < 0 {
		return nil, fmt.Errorf("stowagetest: Options.Nodes is %d, want 0 or more", o.Nodes)
	}
	if config == nil {
		return nil, errors.New("stowagetest: the config is nil: start the API server first")
	}
	host := config.Host
	running.Lock()
	defer running.Unlock()
	s := running.stacks[host]
	if s == nil {
		var err error
		if s, err = start(ctx, config, o); err != nil {
			return nil, fmt.Errorf("stowagetest: %w", err)
		}
		running.stacks[host] = s
	}
	if s.options != o {
		return nil, fmt.Errorf("stowagetest: the storage of this API server already runs with %+v, not %+v", s.options, o)
	}
	s.users++
	open, closed := context.WithCancel(context.Background())
	return &Storage{stack: s, open: open, stop: sync.OnceValue(func() error {
		closed()
		running.Lock()
		defer running.Unlock()
		s.users--
		if s.users > 0 {
			return nil
		}
		delete(running.stacks, host)
		if err := s.stop(); err != nil {
			return fmt.Errorf("stowagetest: %w", err)
		}
		return nil
	})}, nil
}

// Close gives up this handle, and may be called more than once. With the last
// handle the storage stops, and its data, classes, CSIDriver and Nodes are deleted.
func (s *Storage) Close() error { return s.stop() }

// Dir returns the directory that holds a bound claim's data, so that a test can
// write what a pod would, or read what a restore brought back.
func (s *Storage) Dir(ctx context.Context, namespace, claim string) (string, error) {
	dir, err := s.stack.dirOf(ctx, client.ObjectKey{Namespace: namespace, Name: claim})
	if err != nil {
		return "", fmt.Errorf("stowagetest: find the data of claim %s/%s: %w", namespace, claim, err)
	}
	return dir, nil
}

func (s *stack) dirOf(ctx context.Context, key client.ObjectKey) (string, error) {
	var claim corev1.PersistentVolumeClaim
	if err := s.client.Get(ctx, key, &claim); err != nil {
		return "", err
	}
	if claim.Status.Phase != corev1.ClaimBound {
		return "", fmt.Errorf("it is %s", claim.Status.Phase)
	}
	var volume corev1.PersistentVolume
	if err := s.client.Get(ctx, client.ObjectKey{Name: claim.Spec.VolumeName}, &volume); err != nil {
		return "", err
	}
	source := volume.Spec.CSI
	if source == nil || source.Driver != Provisioner || !store.ValidID(source.VolumeHandle) {
		return "", fmt.Errorf("volume %s was not provisioned by %s", volume.Name, Provisioner)
	}
	i := slices.IndexFunc(s.nodes, func(n *node) bool { return locality.Reaches(n.labels(), &volume) })
	if i < 0 {
		return "", fmt.Errorf("volume %s is on none of the nodes", volume.Name)
	}
	view, err := store.Inspect(s.nodes[i].path("store"))
	if err != nil {
		return "", err
	}
	entry, err := view.Get(store.Volume, source.VolumeHandle)
	if err != nil {
		return "", err
	}
	return entry.Tree(), nil
}
