//go:build linux || darwin

// Package backup keeps backups of volumes in a kopia repository, in a bucket or a directory.
//
// Each backup is an ordinary kopia snapshot that depends on no other: a file disk.img for an image, and the files
// themselves for a directory volume.
package backup

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"
	"time"

	"github.com/kopia/kopia/repo"
	"github.com/kopia/kopia/repo/blob"
	"github.com/kopia/kopia/repo/content"
	"github.com/kopia/kopia/repo/format"
	"github.com/kopia/kopia/repo/maintenance"
	"github.com/kopia/kopia/snapshot/snapshotmaintenance"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/stowage/stowage/internal/host/remove"
)

// Every driver is the same user to kopia. That user owns the maintenance, so the kopia program leaves it alone.
var client = repo.ClientOptions{Username: "driver", Hostname: "stowage"}

// Repository is an open repository. It may be used concurrently, and beside other processes.
type Repository struct {
	kopia   repo.DirectRepository
	storage *storage
	work    string
	hasty   bool
}

// Options say how a repository is opened.
type Options struct {
	// Work is an existing directory in which the open repository keeps kopia's configuration.
	Work string
	// Create makes the repository if its place is empty.
	Create bool
	// Now stands in for the clock.
	Now func() time.Time
	// Hasty is for tests. Maintenance is then always due, and frees at once, which is safe only while nobody else writes.
	Hasty bool
}

// Open connects to a repository.
func Open(ctx context.Context, l Location, o Options) (*Repository, error) {
	dropKopiaSettings()
	r, err := open(ctx, l, o)
	if err != nil {
		return nil, fmt.Errorf("open the repository %s: %w", l.URL, err)
	}
	return r, nil
}

// dropKopiaSettings hides what was meant for the kopia program, since its library reads that too. It would crash on
// KOPIA_CACHE_DIRECTORY, and others let maintenance pass over damage.
func dropKopiaSettings() {
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "KOPIA_") {
			_ = os.Unsetenv(name)
		}
	}
}

func open(ctx context.Context, l Location, o Options) (_ *Repository, err error) {
	brief, cancel := context.WithTimeout(ctx, longestSilence)
	defer cancel()
	base, err := l.connect(brief)
	if err != nil {
		return nil, storageFailure(err)
	}
	r := &Repository{storage: newStorage(base), hasty: o.Hasty}
	made, err := r.exists(brief)
	switch {
	case err != nil:
		return nil, err
	case !made && !o.Create:
		return nil, ErrNoRepository
	case !made:
		if err := r.create(ctx, l.password); err != nil {
			return nil, err
		}
	}
	if r.work, err = os.MkdirTemp(o.Work, "repository-"); err != nil {
		return nil, err
	}
	if err := r.attach(ctx, l.password, o.Now); err != nil {
		return nil, errors.Join(err, remove.Tree(r.work))
	}
	return r, nil
}

// exists asks by listing, since reading cannot tell a missing bucket from a missing object.
func (r *Repository) exists(ctx context.Context) (bool, error) {
	found, err := blob.ListAllBlobs(ctx, r.storage, format.KopiaRepositoryBlobID)
	return len(found) > 0, err
}

// create takes a turn, because two nodes that made the repository at once would each have a key of their own.
func (r *Repository) create(ctx context.Context, password string) error {
	for {
		err := r.inTurn(ctx, "creation", 30*time.Second, func(ctx context.Context) error { return r.initialize(ctx, password) })
		if !errors.Is(err, errTaken) {
			return err
		}
		select {
		case <-time.After(wait.Jitter(100*time.Millisecond, 10)):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (r *Repository) initialize(ctx context.Context, password string) error {
	if made, err := r.exists(ctx); made || err != nil {
		return err
	}
	err := r.storage.ListBlobs(ctx, "", func(about blob.Metadata) error {
		if about.BlobID == format.KopiaBlobCfgBlobID || strings.HasPrefix(string(about.BlobID), turnPrefix) {
			return nil
		}
		return fmt.Errorf("%w, and it is not empty: it holds %q", ErrNoRepository, about.BlobID)
	})
	if err != nil {
		return err
	}
	// It is written first, so a crash may have left it.
	if err := r.storage.DeleteBlob(ctx, format.KopiaBlobCfgBlobID); err != nil {
		return err
	}
	// Several packs are in memory at once, so they are the smallest that kopia allows.
	options := &repo.NewRepositoryOptions{BlockFormat: format.ContentFormat{
		Hash: "BLAKE3-256-128", MutableParameters: format.MutableParameters{MaxPackSize: 10 << 20},
	}}
	defer debug.FreeOSMemory()
	return repo.Initialize(ctx, r.storage, options, password)
}

func (r *Repository) attach(ctx context.Context, password string, now func() time.Time) error {
	l, path := &loan{rand.Text()}, filepath.Join(r.work, "repository.config")
	lent.Store(l.Token, r.storage)
	defer lent.Delete(l.Token)
	config, err := json.Marshal(repo.LocalConfig{
		Storage: &blob.ConnectionInfo{Type: lentType, Config: l}, ClientOptions: client,
		// With a cache on disk kopia would write every chunk that it reads to a file of its own.
		Caching: &content.CachingOptions{},
	})
	if err != nil {
		return err
	}
	if err := os.WriteFile(path, config, 0o600); err != nil {
		return err
	}
	// Deriving the key takes 64 MiB.
	defer debug.FreeOSMemory()
	// The repository keeps this context for its work in the background.
	opened, err := repo.Open(context.WithoutCancel(ctx), path, password, &repo.Options{
		TimeNowFunc: now, DisableRepositoryLog: true, DoNotWaitForUpgrade: true,
		OnFatalError: func(err error) {
			slog.Error("the backup repository has changed in a way that cannot be served", "error", err)
		},
	})
	if err != nil {
		return readFailure(err)
	}
	r.kopia = opened.(repo.DirectRepository)
	return nil
}

// Close frees the repository.
func (r *Repository) Close() error {
	return errors.Join(r.kopia.Close(context.Background()), remove.Tree(r.work))
}

// ErrReplaced means that the repository was deleted or made anew since it was opened. It must be opened again.
var ErrReplaced = errors.New("the repository was deleted or replaced")

// Refresh makes other processes' changes visible.
func (r *Repository) Refresh(ctx context.Context) error { return r.storage.whileUp(ctx, r.refresh) }

func (r *Repository) refresh(ctx context.Context) error {
	var data buffer
	err := r.storage.GetBlob(ctx, format.KopiaRepositoryBlobID, 0, -1, &data)
	if errors.Is(err, blob.ErrBlobNotFound) {
		return ErrReplaced
	}
	if err != nil {
		return err
	}
	found, err := format.ParseKopiaRepositoryJSON(data.Bytes())
	if err != nil {
		return readFailure(err)
	}
	if !bytes.Equal(found.UniqueID, r.kopia.UniqueID()) {
		return ErrReplaced
	}
	return readFailure(r.kopia.Refresh(ctx))
}

// Maintain compacts the index and frees what no backup needs, if that is due and no other driver is at it.
// Kopia stops refreshing the repository for that, so open one for the purpose.
func (r *Repository) Maintain(ctx context.Context) error { return r.transfer(ctx, r.maintain) }

func (r *Repository) maintain(ctx context.Context) error {
	mode, safety, lapse := maintenance.ModeAuto, maintenance.SafetyFull, 10*time.Minute
	if r.hasty {
		mode, safety, lapse = maintenance.ModeFull, maintenance.SafetyNone, 4*time.Second
	}
	err := r.inTurn(ctx, "maintenance", lapse, func(ctx context.Context) error {
		options := repo.WriteSessionOptions{Purpose: "maintenance"}
		return repo.DirectWriteSession(ctx, r.kopia, options, func(ctx context.Context, w repo.DirectRepositoryWriter) error {
			if err := claimMaintenance(ctx, w); err != nil {
				return err
			}
			return snapshotmaintenance.Run(ctx, w, mode, false, safety)
		})
	})
	if _, theirs := errors.AsType[maintenance.NotOwnedError](err); theirs || errors.Is(err, errTaken) {
		return nil
	}
	return err
}

// claimMaintenance leaves a repository to the owner that it has.
func claimMaintenance(ctx context.Context, w repo.RepositoryWriter) error {
	params, err := maintenance.GetParams(ctx, w)
	if err != nil || params.Owner != "" {
		return err
	}
	params.Owner = client.UsernameAtHost()
	if err := maintenance.SetParams(ctx, w, params); err != nil {
		return err
	}
	return w.Flush(ctx)
}
