//go:build linux || darwin

package backup

import (
	"cmp"
	"context"
	"io"
	"path"

	"github.com/kopia/kopia/snapshot"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/driver/copier"
	"github.com/stowage/stowage/internal/driver/filecopy"
	"github.com/stowage/stowage/internal/driver/store"
)

// RestoreTree has apply make the files of a backup, as a filecopy.Inbox does. It is called concurrently, for different files.
func (r *Repository) RestoreTree(ctx context.Context, b Backup, apply func([]filecopy.Step) ([]byte, error), progress func(int64)) error {
	return r.transfer(ctx, func(ctx context.Context) error { return r.restoreTree(ctx, b, apply, progress) })
}

func (r *Repository) restoreTree(ctx context.Context, b Backup, apply func([]filecopy.Step) ([]byte, error), progress func(int64)) error {
	root, err := r.root(ctx, b)
	if err != nil {
		return err
	}
	u := &unpacker{Repository: r, progress: progress, links: map[string]string{}}
	u.apply = func(steps ...filecopy.Step) error {
		_, err := apply(steps)
		return err
	}
	u.files, ctx = errgroup.WithContext(ctx)
	u.files.SetLimit(readers)
	err = u.directory(ctx, root, ".")
	if err := cmp.Or(u.files.Wait(), err); err != nil {
		return err
	}
	return u.apply(append(u.otherNames, u.directories...)...)
}

type unpacker struct {
	*Repository
	apply    func(...filecopy.Step) error
	progress func(int64)
	files    *errgroup.Group
	// links has the first path of each file with several, by its stamp.
	links map[string]string
	// These steps wait until all files are made.
	otherNames, directories []filecopy.Step
}

func finish(at string, e *snapshot.DirEntry, x extra) filecopy.Step {
	step := filecopy.Step{
		Action: filecopy.Finish, Path: at, Mode: modeOf(e, x), Owner: e.UserID, Group: e.GroupID,
		Accessed: e.ModTime.ToTime(), Modified: e.ModTime.ToTime(), Attributes: map[string][]byte{},
	}
	for _, a := range x.Attributes {
		step.Attributes[string(a.Name)] = a.Value
	}
	return step
}

func (u *unpacker) directory(ctx context.Context, e *snapshot.DirEntry, at string) error {
	l, err := readListing(ctx, u.kopia, e.ObjectID)
	if err == nil {
		err = u.apply(filecopy.Step{Action: filecopy.MakeDirectory, Path: at})
	}
	if err != nil {
		return err
	}
	for i, child := range l.Entries {
		x, at := l.Extras[i], path.Join(at, l.name(i))
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case child.Type == snapshot.EntryTypeDirectory:
			if err := u.directory(ctx, child, at); err != nil {
				return err
			}
		case x.Linked && u.links[x.Stamp] != "":
			u.otherNames = append(u.otherNames, filecopy.Step{Action: filecopy.MakeLink, Path: at, Target: u.links[x.Stamp]})
		default:
			if x.Linked {
				u.links[x.Stamp] = at
			}
			u.files.Go(func() error { return u.file(ctx, child, x, at) })
		}
	}
	u.directories = append(u.directories, finish(at, e, l.Own))
	return nil
}

func (u *unpacker) file(ctx context.Context, e *snapshot.DirEntry, x extra, at string) error {
	switch {
	case x.Node != 0:
		return u.apply(filecopy.Step{Action: filecopy.MakeNode, Path: at, Mode: x.Node}, finish(at, e, x))
	case e.Type == snapshot.EntryTypeSymlink:
		target := make([]byte, min(max(e.FileSize, 0), unix.PathMax))
		if err := u.readAll(ctx, e.ObjectID, target); err != nil {
			return err
		}
		return u.apply(filecopy.Step{Action: filecopy.MakeSymlink, Path: at, Target: string(target)}, finish(at, e, x))
	}
	reader, err := u.kopia.OpenObject(ctx, e.ObjectID)
	if err != nil {
		return readFailure(err)
	}
	defer func() { _ = reader.Close() }()
	return copier.WithBuffer(func(buffer *copier.Buffer) error {
		steps := []filecopy.Step{{Action: filecopy.MakeFile, Path: at, End: e.FileSize}}
		for offset := int64(0); ; offset += copier.PieceSize {
			data := buffer[:min(copier.PieceSize, max(0, e.FileSize-offset))]
			if _, err := io.ReadFull(reader, data); err != nil {
				return readFailure(err)
			}
			// Zeros become holes.
			for part, zero := range copier.Runs(data) {
				if !zero && part.Len() > 0 {
					steps = append(steps, filecopy.Step{
						Action: filecopy.Write, Path: at, Start: offset + part.Start, Data: data[part.Start:part.End],
					})
				}
			}
			u.progress(int64(len(data)))
			if offset+copier.PieceSize >= e.FileSize {
				return u.apply(append(steps, finish(at, e, x))...)
			}
			if err := cmp.Or(ctx.Err(), u.apply(steps...)); err != nil {
				return err
			}
			steps = steps[:0]
		}
	})
}

// Verify reads all of a backup, which checks each part against its hash.
func (r *Repository) Verify(ctx context.Context, b Backup, progress func(bytes int64)) error {
	if b.Shape.Backend == store.ImageBackend {
		return r.RestoreDisk(ctx, b, nowhere{}, progress)
	}
	return r.RestoreTree(ctx, b, func([]filecopy.Step) ([]byte, error) { return nil, nil }, progress)
}

type nowhere struct{}

func (nowhere) WriteAt(data []byte, _ int64) (int, error) { return len(data), nil }
