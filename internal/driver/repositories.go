//go:build linux || darwin

package driver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/stowage/stowage/internal/driver/backup"
	"github.com/stowage/stowage/internal/driver/store"
)

// upkeepInterval is how often each driver looks whether a repository's maintenance is due.
const upkeepInterval = time.Hour

// Repository says where backups go.
type Repository struct {
	URL string
	// SecretDir holds its password and keys, a file each. Empty means that they are in the environment.
	SecretDir string
	// Hasty is for tests of maintenance, which then runs again and again. See backup.Options.
	Hasty bool
}

// repository is opened when it is first needed, so that one which is down stops nothing else.
type repository struct {
	Repository
	work string

	mu   sync.Mutex
	open *backup.Repository
	// users counts those who have open, which is closed once it is replaced and the last has done.
	users *sync.WaitGroup
}

func (r *repository) connect(ctx context.Context, create bool) (*backup.Repository, error) {
	// The files are read each time, so that new keys are taken up.
	location, err := backup.Locate(r.URL, r.SecretDir)
	if err != nil {
		return nil, err
	}
	return backup.Open(ctx, location, backup.Options{Work: r.work, Create: create, Hasty: r.Hasty})
}

// use calls work with an up-to-date view of the repository, which it makes first if create is set and there is none.
func (r *repository) use(ctx context.Context, create bool, work func(*backup.Repository) error) error {
	open, users, err := r.acquire(ctx, create)
	if err != nil {
		return err
	}
	defer users.Done()
	return work(open)
}

func (r *repository) acquire(ctx context.Context, create bool) (_ *backup.Repository, _ *sync.WaitGroup, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.open != nil {
		err = r.open.Refresh(ctx)
		if errors.Is(err, backup.ErrReplaced) || errors.Is(err, backup.ErrRefused) {
			go r.retire()()
		} else if err != nil {
			return nil, nil, fmt.Errorf("%s: %w", r.URL, err)
		}
	}
	if r.open == nil {
		if r.open, err = r.connect(ctx, create); err != nil {
			return nil, nil, err
		}
		r.users = new(sync.WaitGroup)
	}
	r.users.Add(1)
	return r.open, r.users, nil
}

// retire forgets the open repository, and returns the function that closes it. The caller holds mu.
func (r *repository) retire() (closeIt func()) {
	open, users := r.open, r.users
	r.open = nil
	return func() {
		if open == nil {
			return
		}
		users.Wait()
		if err := open.Close(); err != nil {
			slog.Warn("a repository cannot be closed", "error", err)
		}
	}
}

// keepRepositories checks their settings, and starts their upkeep.
func (s *service) keepRepositories(ctx context.Context, group *errgroup.Group, all map[string]Repository) error {
	if len(all) > 0 && os.Getenv("GOGC") == "" {
		// A backup's heap is mostly buffers, which cost the collector nothing to scan.
		debug.SetGCPercent(35)
	}
	for name, settings := range all {
		_, err := backup.Locate(settings.URL, settings.SecretDir)
		if err != nil && settings.SecretDir == "" {
			return fmt.Errorf("backup repository %s: %w", name, err)
		}
		if err != nil {
			// A Secret may come later, and mounts must not wait for it.
			slog.Error("backups will fail", "repository", name, "error", err)
		}
		r := &repository{Repository: settings, work: s.pools.open[0].ScratchRoot()}
		s.repositories[name] = r
		group.Go(func() error { return r.keepUp(ctx, s.metrics) })
	}
	return nil
}

func (s *service) closeRepositories() {
	for _, r := range s.repositories {
		r.mu.Lock()
		r.retire()()
		r.mu.Unlock()
	}
}

func (s *service) repository(name string) (*repository, error) {
	if r := s.repositories[name]; r != nil {
		return r, nil
	}
	known := cmp.Or(strings.Join(slices.Sorted(maps.Keys(s.repositories)), ", "), "none")
	return nil, fmt.Errorf("%w: this driver has no backup repository %.80q (it has: %s)", store.ErrState, name, known)
}

// keepUp does a repository's maintenance whenever it is due and no other driver does.
func (r *repository) keepUp(ctx context.Context, m *metrics) error {
	interval := upkeepInterval
	if r.Hasty {
		interval = time.Second
	}
	for pause := interval / 12; ; pause = interval {
		select {
		case <-time.After(wait.Jitter(pause, 0.5)):
		case <-ctx.Done():
			return nil
		}
		open, err := r.connect(ctx, false)
		if err == nil {
			err = errors.Join(open.Maintain(ctx), open.Close())
		}
		if err != nil && ctx.Err() == nil && !errors.Is(err, backup.ErrNoRepository) {
			m.warnings.WithLabelValues("RepositoryMaintenanceFailed").Inc()
			slog.Warn("the maintenance of a backup repository failed", "repository", r.URL, "error", err)
		}
	}
}
