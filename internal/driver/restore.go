//go:build linux || darwin

package driver

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/stowage/stowage/internal/driver/backend"
	"github.com/stowage/stowage/internal/driver/backup"
	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/driver/filecopy"
	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/host/remove"
)

// findSnapshot returns a snapshot of this node or, for a backup's handle, an entry that describes the backup and lies nowhere.
func (s *service) findSnapshot(ctx context.Context, id string) (e *store.Entry, _ error) {
	if _, _, isBackup := control.ParseBackupHandle(id); !isBackup {
		return s.pools.get(store.Snapshot, id)
	}
	err := s.withBackup(ctx, id, func(_ *backup.Repository, b backup.Backup) error {
		e = &store.Entry{Kind: store.Snapshot, ID: id, Record: store.Record{
			Name: b.ID, Created: b.Time, Claim: b.Namespace + "/" + b.Claim, Source: store.Source{Kind: store.Volume, ID: b.Volume},
		}}
		b.Shape.Put(&e.Record)
		return nil
	})
	return e, err
}

func (s *service) withBackup(ctx context.Context, handle string, use func(*backup.Repository, backup.Backup) error) error {
	name, id, _ := control.ParseBackupHandle(handle)
	r, err := s.repository(name)
	if err != nil {
		return err
	}
	return r.use(ctx, false, func(open *backup.Repository) error {
		b, err := open.Find(ctx, id)
		if err != nil {
			return err
		}
		return use(open, b)
	})
}

// findSource returns what a volume of this claim is to be filled from.
func (s *service) findSource(ctx context.Context, key store.Source, claim string) (*store.Entry, error) {
	if key.Kind == store.Volume {
		return s.pools.get(key.Kind, key.ID)
	}
	e, err := s.findSnapshot(ctx, key.ID)
	if _, _, isBackup := control.ParseBackupHandle(key.ID); err != nil || !isBackup {
		return e, err
	}
	// A repository outlives the cluster's own checks.
	theirs, _, _ := strings.Cut(e.Claim, "/")
	if ours, _, _ := strings.Cut(claim, "/"); ours != theirs && theirs != "" {
		return nil, invalid("backup %s is of another namespace, and can be restored only there", e.Name)
	}
	return e, nil
}

func (s *service) deleteBackup(ctx context.Context, name, id string) error {
	r, err := s.repository(name)
	if err != nil {
		return err
	}
	return r.use(ctx, false, func(open *backup.Repository) error { return open.Delete(ctx, id) })
}

// restoreBackup fills a draft, from the start.
func (s *service) restoreBackup(
	ctx context.Context, draft *store.Entry, open *backup.Repository, b backup.Backup, report progressor,
) error {
	if err := errors.Join(remove.Tree(draft.Image()), remove.Tree(draft.Tree())); err != nil {
		return err
	}
	draft.Created, draft.SectorSize = b.Time, b.Shape.SectorSize
	if !draft.Block {
		draft.FilesystemSize, draft.Fresh = b.Shape.FilesystemSize, b.Shape.Fresh
	}
	progress := tally(report, b.Bytes)
	switch kind := s.backendOf(draft).(type) {
	case backend.Disks:
		disk, err := kind.WriteDisk(draft, false)
		if err != nil {
			return err
		}
		if err = open.RestoreDisk(ctx, b, disk, progress); err == nil {
			err = disk.Apply()
		}
		return errors.Join(err, disk.Close())
	case backend.Trees:
		if err := s.backendOf(draft).Create(ctx, draft); err != nil {
			return err
		}
		inbox := &filecopy.Inbox{To: kind.Tree(draft), Room: s.pools.of(draft).HasRoom}
		if err := open.RestoreTree(ctx, b, inbox.Apply, progress); err != nil {
			return err
		}
		return inbox.Sync()
	}
	return fmt.Errorf("%w: the %s back end has no backups", store.ErrState, draft.Backend)
}
