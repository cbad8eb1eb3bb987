//go:build linux || darwin

package backup

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"runtime/debug"
	"slices"
	"sync/atomic"
	"time"

	kopiafs "github.com/kopia/kopia/fs"
	"github.com/kopia/kopia/repo"
	"github.com/kopia/kopia/repo/manifest"
	"github.com/kopia/kopia/repo/object"
	"github.com/kopia/kopia/snapshot"

	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/driver/copier"
	"github.com/stowage/stowage/internal/driver/peer"
	"github.com/stowage/stowage/internal/driver/store"
)

// Version is the format of what Stowage adds to a kopia snapshot.
const Version = 1

// A backup is described in the tags of its snapshot, which the kopia program shows and keeps.
const (
	idTag          = "tag:stowage-id"
	descriptionTag = "tag:stowage-volume"
)

// Backup describes one backup.
type Backup struct {
	Version int    `json:"version"`
	ID      string `json:"id"`
	// Time is the instant that it shows.
	Time      time.Time `json:"time"`
	Namespace string    `json:"namespace"`
	Claim     string    `json:"claim"`
	// Spec is what it takes to make the claim again, if the controller told the driver.
	Spec control.ClaimSpec `json:"spec,omitzero"`
	// Volume is the ID of the volume, and Shape is how that was kept.
	Volume string     `json:"volume"`
	Shape  peer.Shape `json:"shape"`
	// Chunk is the size of the pieces of an image.
	Chunk int64 `json:"chunk,omitempty"`
	// Bytes is how much data it holds, before compression and sharing.
	Bytes int64 `json:"bytes"`

	manifest manifest.ID
}

// List returns the backups, oldest first. Damaged are those whose description cannot be read.
func (r *Repository) List(ctx context.Context) (_ []Backup, damaged []error, _ error) {
	return r.find(ctx, map[string]string{})
}

// Find returns the backup with this ID, or ErrNoBackup.
func (r *Repository) Find(ctx context.Context, id string) (Backup, error) {
	found, damaged, err := r.find(ctx, map[string]string{idTag: id})
	if len(found) > 0 {
		return found[0], nil
	}
	return Backup{}, fmt.Errorf("backup %q: %w", id, cmp.Or(err, errors.Join(damaged...), ErrNoBackup))
}

func (r *Repository) manifests(ctx context.Context, labels map[string]string) (found []*manifest.EntryMetadata, _ error) {
	labels[manifest.TypeLabelKey] = snapshot.ManifestType
	err := r.storage.whileUp(ctx, func(ctx context.Context) (err error) {
		found, err = r.kopia.FindManifests(ctx, labels)
		return readFailure(err)
	})
	return found, err
}

func (r *Repository) find(ctx context.Context, labels map[string]string) (backups []Backup, damaged []error, _ error) {
	found, err := r.manifests(ctx, labels)
	for _, m := range found {
		if m.Labels[idTag] == "" {
			continue
		}
		b, err := parseBackup(m.Labels[descriptionTag])
		if err != nil {
			damaged = append(damaged, fmt.Errorf("backup %q: %w", m.Labels[idTag], err))
			continue
		}
		b.manifest = m.ID
		backups = append(backups, b)
	}
	slices.SortFunc(backups, func(a, b Backup) int { return cmp.Or(a.Time.Compare(b.Time), cmp.Compare(a.manifest, b.manifest)) })
	return backups, damaged, err
}

func parseBackup(text string) (b Backup, _ error) {
	err := json.Unmarshal([]byte(text), &b)
	if b.Version > Version {
		return b, fmt.Errorf("format version %d, but this Stowage reads version %d", b.Version, Version)
	}
	if err == nil && b.Shape.Backend == store.ImageBackend && (b.Chunk < leastChunk || copier.PieceSize%b.Chunk != 0) {
		err = fmt.Errorf("chunks of %d bytes", b.Chunk)
	}
	return b, readFailure(cmp.Or(err, b.Shape.Check()))
}

// Delete forgets a backup, if there is one. Maintenance frees its data a day or two later.
func (r *Repository) Delete(ctx context.Context, id string) error {
	found, err := r.manifests(ctx, map[string]string{idTag: id})
	if err != nil || len(found) == 0 {
		return err
	}
	return r.write(ctx, func(ctx context.Context, w repo.RepositoryWriter) error {
		for _, m := range found {
			if err := w.DeleteManifest(ctx, m.ID); err != nil {
				return err
			}
		}
		return nil
	})
}

func (r *Repository) write(ctx context.Context, work func(context.Context, repo.RepositoryWriter) error) error {
	return r.transfer(ctx, func(ctx context.Context) error {
		return repo.WriteSession(ctx, r.kopia, repo.WriteSessionOptions{Purpose: "backup"}, work)
	})
}

// transfer runs work that moves much data, and then gives its memory back.
func (r *Repository) transfer(ctx context.Context, work func(context.Context) error) error {
	defer debug.FreeOSMemory()
	defer r.storage.forget()
	return r.storage.whileUp(ctx, work)
}

// root returns the directory of a backup.
func (r *Repository) root(ctx context.Context, b Backup) (*snapshot.DirEntry, error) {
	m, err := snapshot.LoadSnapshot(ctx, r.kopia, b.manifest)
	if err == nil && m.RootEntry == nil {
		err = errors.New("the snapshot has no directory")
	}
	if err != nil {
		return nil, readFailure(err)
	}
	return m.RootEntry, nil
}

// publish makes a backup exist, once all of its data is durable in the repository. It shares some with parent, if that is set.
func (r *Repository) publish(ctx context.Context, w repo.RepositoryWriter, b *Backup, root *snapshot.DirEntry, parent *Backup) error {
	if err := w.Flush(ctx); err != nil {
		return err
	}
	if err := r.Refresh(ctx); err != nil {
		return err
	}
	// Maintenance keeps the data of a deleted backup for hours, and takes it back if it is named again. This shuts out the rest.
	if parent != nil {
		if _, err := r.Find(ctx, parent.ID); errors.Is(err, ErrNoBackup) {
			if err := indexed(ctx, w, root); err != nil {
				return err
			}
		}
	}
	b.Version = Version
	description, err := json.Marshal(b)
	if err != nil {
		return err
	}
	instant := kopiafs.UTCTimestampFromTime(b.Time)
	b.manifest, err = snapshot.SaveSnapshot(ctx, w, &snapshot.Manifest{
		Source:    snapshot.SourceInfo{Host: client.Hostname, UserName: cmp.Or(b.Namespace, "-"), Path: "/" + cmp.Or(b.Claim, b.Volume)},
		StartTime: instant, EndTime: instant, RootEntry: root,
		Tags: map[string]string{idTag: b.ID, descriptionTag: string(description)},
		// A pin keeps the kopia program's own retention from expiring it.
		Pins: []string{"stowage"},
	})
	return err
}

// indexed fails unless the repository knows all that an entry is made of.
func indexed(ctx context.Context, from repo.Repository, e *snapshot.DirEntry) error {
	if _, err := from.VerifyObject(ctx, e.ObjectID); err != nil || e.Type != snapshot.EntryTypeDirectory {
		return readFailure(err)
	}
	l, err := readListing(ctx, from, e.ObjectID)
	if err != nil {
		return err
	}
	for _, child := range l.Entries {
		if err := indexed(ctx, from, child); err != nil {
			return err
		}
	}
	return nil
}

// The options of objects. The prefixes are kopia's for directories and indexes, which it packs apart from data.
var (
	dataObject    = object.WriterOptions{Compressor: "s2-default", MetadataCompressor: "zstd-fastest", Splitter: "FIXED-1M"}
	listingObject = object.WriterOptions{Compressor: "zstd-fastest", MetadataCompressor: "zstd-fastest", Prefix: "k"}
	indexObject   = object.WriterOptions{Compressor: "zstd-fastest", MetadataCompressor: "zstd-fastest", Prefix: "x"}
)

// writers is how many objects a backup writes at once. Each may end up sending a whole pack, which it holds in memory.
const writers = 4

func put(ctx context.Context, w repo.RepositoryWriter, options object.WriterOptions, data io.WriterTo) (object.ID, error) {
	writer := w.NewObjectWriter(ctx, options)
	// Closing only frees its buffers.
	defer func() { _ = writer.Close() }()
	if _, err := data.WriteTo(writer); err != nil {
		return object.EmptyID, err
	}
	return writer.Result()
}

func putJSON[T listing | index](ctx context.Context, w repo.RepositoryWriter, options object.WriterOptions, value T) (object.ID, error) {
	data, err := json.Marshal(value)
	if err != nil {
		return object.EmptyID, err
	}
	return put(ctx, w, options, bytes.NewReader(data))
}

func getJSON[T listing | index](ctx context.Context, from repo.Repository, id object.ID) (value T, _ error) {
	reader, err := from.OpenObject(ctx, id)
	if err != nil {
		return value, readFailure(err)
	}
	defer func() { _ = reader.Close() }()
	err = json.NewDecoder(reader).Decode(&value)
	return value, readFailure(err)
}

// flusher writes the index now and then. That bounds its memory, and lets an interrupted backup go on where it was.
type flusher struct {
	w     repo.RepositoryWriter
	since atomic.Int64
}

func (f *flusher) wrote(ctx context.Context, size int64) error {
	const every, perObject = 1 << 30, 32 << 10
	if f.since.Add(max(size, perObject)) < every || f.since.Swap(0) < every {
		return nil
	}
	return f.w.Flush(ctx)
}
