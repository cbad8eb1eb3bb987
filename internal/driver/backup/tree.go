//go:build linux || darwin

package backup

import (
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/kopia/kopia/repo"
	"github.com/kopia/kopia/repo/object"
	"github.com/kopia/kopia/snapshot"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/driver/copier"
	"github.com/stowage/stowage/internal/driver/filecopy"
)

// Tree is a directory to back up.
type Tree struct {
	Path string
	// Still says that nothing can write to it, so one pass is enough.
	Still    bool
	Progress func(bytes int64)
}

// SaveTree backs up a directory. It reads only the files that have changed since parent, if that is not nil. It makes
// passes until one finds no change, so the backup shows one instant, or fails with filecopy.ErrBusy.
func (r *Repository) SaveTree(ctx context.Context, b *Backup, from Tree, parent *Backup) error {
	return r.write(ctx, func(ctx context.Context, w repo.RepositoryWriter) (err error) {
		var root *snapshot.DirEntry
		if parent != nil {
			if root, err = r.root(ctx, *parent); err != nil {
				return err
			}
		}
		s := &saver{Tree: from, w: w, flush: flusher{w: w}, slots: semaphore.NewWeighted(writers)}
		instant, err := filecopy.Settle(ctx, func(ctx context.Context) (outcome filecopy.Outcome, err error) {
			outcome.Began = time.Now()
			s.changed.Store(new(""))
			root, err = s.pass(ctx, root)
			if !from.Still {
				outcome.Changed = *s.changed.Load()
			}
			return outcome, err
		})
		if err != nil {
			return err
		}
		if !from.Still {
			b.Time = instant.UTC()
		}
		b.Bytes = root.FileSize
		return r.publish(ctx, w, b, root, parent)
	})
}

type saver struct {
	Tree
	w     repo.RepositoryWriter
	flush flusher
	// slots bounds the files that are read at once.
	slots *semaphore.Weighted
	// changed names a file that the present pass found changed.
	changed atomic.Pointer[string]
}

// saved is a file as a listing holds it.
type saved struct {
	*snapshot.DirEntry
	extra
}

func (s *saver) pass(ctx context.Context, last *snapshot.DirEntry) (*snapshot.DirEntry, error) {
	top, err := filecopy.OpenTree(s.Path)
	if err != nil {
		return nil, err
	}
	defer top.Close()
	node, _, err := top.Node(".")
	if err != nil {
		return nil, err
	}
	root, err := s.directory(ctx, node, ".", last)
	return root.DirEntry, err
}

func describe(node filecopy.Node, name string) (saved, error) {
	status := node.Finish()
	stamp, settled := node.Stamp()
	file := saved{
		&snapshot.DirEntry{
			Name: name, Type: snapshot.EntryTypeFile, Permissions: permissionsOf(status.Mode), ModTime: timestamp(status.Modified),
			UserID: status.Owner, GroupID: status.Group,
		},
		extra{Stamp: stamp, Unsettled: !settled, Linked: node.Linked()},
	}
	values, err := node.Attributes()
	for _, name := range slices.Sorted(maps.Keys(values)) {
		file.Attributes = append(file.Attributes, attribute{[]byte(name), values[name]})
	}
	return file, err
}

func (s *saver) directory(ctx context.Context, node filecopy.Node, at string, last *snapshot.DirEntry) (saved, error) {
	var old listing
	own, err := describe(node, path.Base(at))
	if err == nil && last != nil && last.Type == snapshot.EntryTypeDirectory {
		old, err = readListing(ctx, s.w, last.ObjectID)
	}
	if err != nil {
		return saved{}, err
	}
	children, err := s.children(ctx, node, at, old)
	if err != nil {
		return saved{}, err
	}
	l := listing{Own: extra{Stamp: own.Stamp, Attributes: own.Attributes}}
	for _, child := range children {
		if child.DirEntry != nil {
			l.add(child.DirEntry, child.extra)
		}
	}
	if own.Stamp != old.Own.Stamp || len(l.Entries) != len(old.Entries) {
		s.changed.CompareAndSwap(s.unchanged(), &at)
	}
	return saved{DirEntry: own.DirEntry}, l.save(ctx, s.w, own.DirEntry)
}

// unchanged returns what changed holds if no file has changed yet. A file tells its owner more than a directory.
func (s *saver) unchanged() *string {
	if present := s.changed.Load(); *present == "" {
		return present
	}
	return nil
}

func (s *saver) children(ctx context.Context, parent filecopy.Node, at string, old listing) ([]saved, error) {
	dir, err := parent.Enter()
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	names, err := dir.Names()
	if err != nil {
		return nil, err
	}
	known := make(map[string]saved, len(old.Entries))
	for i, e := range old.Entries {
		known[old.name(i)] = saved{e, old.Extras[i]}
	}
	children := make([]saved, len(names))
	group, working := errgroup.WithContext(ctx)
	for i, name := range names {
		at, last := path.Join(at, name), known[name]
		keep := func(file saved, err error) error {
			if filecopy.Moved(err) {
				s.changed.Store(&at)
				return nil
			}
			children[i] = file
			return err
		}
		node, ok, err := dir.Node(name)
		stamp, _ := node.Stamp()
		switch {
		case !ok:
			err = keep(saved{}, err)
		case node.Type() == unix.S_IFDIR:
			err = keep(s.directory(working, node, at, last.DirEntry))
		case last.Stamp == stamp && !last.Unsettled:
			children[i] = last
			last.DirEntry.Name = name
		default:
			if err = s.slots.Acquire(working, 1); err == nil {
				group.Go(func() error {
					defer s.slots.Release(1)
					return keep(s.file(working, node, at, last))
				})
			}
		}
		if err := cmp.Or(err, working.Err()); err != nil {
			return nil, cmp.Or(group.Wait(), err)
		}
	}
	return children, group.Wait()
}

func (s *saver) file(ctx context.Context, node filecopy.Node, at string, last saved) (saved, error) {
	file, err := describe(node, path.Base(at))
	if err != nil {
		return saved{}, err
	}
	var target string
	switch node.Type() {
	case unix.S_IFREG:
		file.FileSize = node.Size()
		file.ObjectID, err = s.contents(ctx, node)
	case unix.S_IFLNK:
		file.Type = snapshot.EntryTypeSymlink
		target, err = node.Target()
	default:
		file.Node = node.Type()
	}
	if err == nil && node.Type() != unix.S_IFREG {
		file.FileSize = int64(len(target))
		file.ObjectID, err = put(ctx, s.w, dataObject, strings.NewReader(target))
	}
	if err != nil {
		return saved{}, err
	}
	if last.Stamp != file.Stamp || last.ObjectID != file.ObjectID {
		s.changed.Store(&at)
	}
	return file, nil
}

func (s *saver) contents(ctx context.Context, node filecopy.Node) (object.ID, error) {
	f, err := node.Open()
	if err != nil {
		return object.EmptyID, err
	}
	defer func() { _ = f.Close() }()
	return put(ctx, s.w, dataObject, fileContents{ctx, s, f, node.Size()})
}

// fileContents reads a file up to the length that it was seen with.
type fileContents struct {
	ctx  context.Context
	s    *saver
	file *os.File
	size int64
}

func (c fileContents) WriteTo(w io.Writer) (done int64, _ error) {
	err := copier.WithBuffer(func(buffer *copier.Buffer) error {
		for done < c.size {
			data := buffer[:min(copier.PieceSize, c.size-done)]
			_, err := io.ReadFull(c.file, data)
			if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
				return filecopy.ErrMoved
			}
			if err == nil {
				_, err = w.Write(data)
			}
			if err := cmp.Or(err, c.ctx.Err(), c.s.flush.wrote(c.ctx, int64(len(data)))); err != nil {
				return err
			}
			done += int64(len(data))
			c.s.Progress(int64(len(data)))
		}
		return nil
	})
	return done, err
}
