//go:build linux || darwin

package driver

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/stowage/stowage/internal/driver/backend"
	"github.com/stowage/stowage/internal/driver/backup"
	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/driver/copier"
	"github.com/stowage/stowage/internal/driver/filecopy"
	"github.com/stowage/stowage/internal/driver/peer"
	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/keylock"
)

// takeBackup answers once the backup is whole in the repository.
func (s *service) takeBackup(ctx context.Context, req *csi.CreateSnapshotRequest) (*store.Entry, error) {
	name := req.GetParameters()[control.RepositoryParameter]
	r, err := s.repository(name)
	if err != nil {
		return nil, err
	}
	b := backup.Backup{ID: store.IDFor(req.GetName()), Volume: req.GetSourceVolumeId()}
	if spec := req.GetParameters()[control.ClaimParameter]; spec != "" && json.Unmarshal([]byte(spec), &b.Spec) != nil {
		return nil, invalid("parameter %q is not valid", control.ClaimParameter)
	}
	j := &job{
		Job:  control.Job{Name: req.GetName(), Purpose: control.ForSnapshot, Source: b.Volume},
		from: store.Source{Kind: store.Volume, ID: b.Volume},
	}
	// The backup may be done, and its volume gone since.
	if v, err := s.pools.get(store.Volume, b.Volume); err == nil {
		j.Claim = v.Claim
		b.Namespace, b.Claim, _ = strings.Cut(v.Claim, "/")
	}
	b.Namespace = cmp.Or(req.GetParameters()[kubernetesPrefix+"volumesnapshot/namespace"], b.Namespace)
	a := attempt{reporter: reporter{s, control.Notice{Volume: b.Volume, Claim: j.Claim, Job: j.Name}}, job: j}
	running := s.jobs.start(s.life, j, func(ctx context.Context) error {
		return r.use(ctx, true, func(open *backup.Repository) error {
			if _, err := open.Find(ctx, b.ID); !errors.Is(err, backup.ErrNoBackup) {
				return err
			}
			return s.saveBackup(ctx, open, chainKey{b.Volume, name}, &b, a)
		})
	})
	if err := s.jobs.wait(ctx, running); err != nil {
		return nil, fmt.Errorf("back up volume %s: %w", req.GetSourceVolumeId(), err)
	}
	e, err := s.findSnapshot(ctx, control.BackupHandle(name, store.IDFor(req.GetName())))
	if err != nil {
		// After a final error the caller would forget a backup that exists.
		return nil, status.Error(codes.Unavailable, err.Error())
	}
	return e, nil
}

func (s *service) saveBackup(ctx context.Context, open *backup.Repository, key chainKey, b *backup.Backup, a attempt) error {
	done, err := s.chains.turns.Take(ctx, key)
	if err != nil {
		return err
	}
	defer done()
	v, unlock, err := a.Source(ctx)
	if err != nil {
		return err
	}
	unlock()
	all, _, err := open.List(ctx)
	if err != nil {
		return err
	}
	earlier := slices.DeleteFunc(all, func(other backup.Backup) bool { return other.Volume != v.ID || other.Shape.Backend != v.Backend })
	switch kind := s.backendOf(v).(type) {
	case backend.Disks:
		err = s.saveDisk(ctx, open, key, b, kind, earlier, a)
	case backend.Trees:
		err = s.saveTree(ctx, open, v, b, kind, earlier, a)
	}
	if errors.Is(err, copier.ErrOutrun) || errors.Is(err, filecopy.ErrBusy) {
		return fmt.Errorf("%w: %w: slow or pause the writer", store.ErrChanged, err)
	}
	return err
}

func (s *service) saveDisk(
	ctx context.Context, open *backup.Repository, key chainKey, b *backup.Backup, disks backend.Disks, earlier []backup.Backup, a attempt,
) (err error) {
	c := s.chains.take(key)
	c.attempt = a
	var parent *backup.Backup
	if i := slices.IndexFunc(earlier, func(other backup.Backup) bool { return other.ID == c.last && other.Time.Equal(c.at) }); i >= 0 {
		parent = &earlier[i]
	} else if len(earlier) > 0 {
		a.Warn(copier.ReasonCompared, "The backup reads all of the volume, and sends what the repository lacks, "+
			"because the writes since the last backup are not known: the driver restarted, or that backup failed or was deleted.")
	}
	if c.source == nil {
		if c.source, err = disks.ReadDisk(ctx, c); err != nil {
			return err
		}
	}
	if err := open.SaveDisk(ctx, b, c.source, parent, a); err != nil {
		return errors.Join(err, c.source.Close())
	}
	c.last, c.at = b.ID, b.Time
	s.chains.keep(key, c)
	return nil
}

func (s *service) saveTree(
	ctx context.Context, open *backup.Repository, v *store.Entry, b *backup.Backup, trees backend.Trees, earlier []backup.Backup, a attempt,
) error {
	var parent *backup.Backup
	if len(earlier) > 0 {
		parent = &earlier[len(earlier)-1]
	}
	b.Time = time.Now().UTC()
	return trees.ReadTree(v, func(path string, still bool) error {
		size, err := filecopy.Measure(ctx, path)
		if err != nil {
			return err
		}
		b.Shape = peer.ShapeOf(v.Record)
		return open.SaveTree(ctx, b, backup.Tree{Path: path, Still: still, Progress: tally(a, size.Bytes)}, parent)
	})
}

// chain keeps the writes to a volume tracked from one backup to the next. To its source it is whichever job has it.
type chain struct {
	attempt
	source backend.DiskSource
	// last is the backup at the source's mark.
	last string
	at   time.Time
}

type chainKey struct{ volume, repository string }

// chains holds those that no job has.
type chains struct {
	turns keylock.Set[chainKey]
	mu    sync.Mutex
	idle  map[chainKey]*chain
}

func (cs *chains) take(key chainKey) *chain {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	c := cmp.Or(cs.idle[key], &chain{})
	delete(cs.idle, key)
	return c
}

func (cs *chains) keep(key chainKey, c *chain) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	cs.idle[key] = c
}

// end closes the chains of the volumes that match. No job may be reading them.
func (cs *chains) end(match func(volume string) bool) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	for key, c := range cs.idle {
		if match(key.volume) {
			// It was only read.
			_ = c.source.Close()
			delete(cs.idle, key)
		}
	}
}

// letGo ends all that keeps a volume's data open between calls, before that data is replaced or deleted.
func (s *service) letGo(id string) {
	s.errands.end(forVolume(id))
	s.chains.end(func(volume string) bool { return volume == id })
}
