//go:build linux || darwin

package filecopy

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// Inbox keeps the copy that an Outbox sends. No step can reach outside To, whatever it says.
type Inbox struct {
	// To is a directory that nobody else writes to.
	To string
	// Room is asked before the copy takes up about this many more bytes.
	Room func(bytes int64) error
}

// Apply takes steps in order, and returns the sums that they ask for. The copy is not durable until Sync.
func (in *Inbox) Apply(steps []Step) (sums []byte, _ error) {
	var size int64
	for _, step := range steps {
		size += int64(len(step.Data))
	}
	if err := in.Room(size); err != nil {
		return nil, err
	}
	root, err := os.OpenRoot(in.To)
	if err != nil {
		return nil, err
	}
	defer func() { _ = root.Close() }()
	d := delivery{pass: pass{Mirror: &Mirror{To: in.To}, root: root}}
	for _, step := range steps {
		if err := d.take(step); err != nil {
			return nil, fmt.Errorf("%q: %w", step.Path, err)
		}
	}
	return d.sums, nil
}

// Sync makes the copy durable.
func (in *Inbox) Sync() error { return (&Mirror{To: in.To}).Sync() }

// delivery is one batch of steps. It is the writing half of a pass.
type delivery struct {
	pass
	sums []byte
}

func (d *delivery) take(step Step) error {
	if !filepath.IsLocal(step.Path) || path.Clean(step.Path) != step.Path || step.Start < 0 {
		return errors.New("the step is not valid")
	}
	parent, err := d.root.OpenFile(path.Dir(step.Path), os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer func() { _ = parent.Close() }()
	at := place{to: parent, name: path.Base(step.Path), path: step.Path}
	held, err := statAt(parent, at.name)
	if errors.Is(err, fs.ErrNotExist) {
		held, err = nil, nil
	}
	switch {
	case err != nil:
		return err
	case step.Action == MakeDirectory:
		return d.makeDirectory(at, held, step.Names)
	case step.Action == MakeLink:
		first, err := d.root.Lstat(step.Target)
		if err != nil {
			return err
		}
		if same, err := d.root.Lstat(step.Path); err == nil && os.SameFile(first, same) {
			return nil
		}
		return d.link(at, nil, link{path: step.Target})
	case step.Action == MakeSymlink, step.Action == MakeNode:
		return d.makeSpecial(at, step)
	case step.Action == Finish && held != nil && typeOf(held) == step.Mode&unix.S_IFMT:
		return d.finishAs(at, *held, step)
	case step.Action == MakeFile && held != nil && (typeOf(held) != unix.S_IFREG || held.Nlink > 1):
		// Its other names may no longer be those of the source.
		if err := d.remove(at.path); err != nil {
			return err
		}
		return d.change(at, nil, step)
	case step.Action == MakeFile, held != nil && typeOf(held) == unix.S_IFREG:
		return d.change(at, held, step)
	}
	return errors.New("the step does not fit what is there")
}

func (d *delivery) makeDirectory(at place, held *unix.Stat_t, names []string) error {
	if held == nil || typeOf(held) != unix.S_IFDIR {
		if err := d.remove(at.path); err != nil {
			return err
		}
		return unix.Mkdirat(int(at.to.Fd()), at.name, 0o700)
	}
	dir, _, err := openCopy(at, held, unix.O_RDONLY|unix.O_DIRECTORY, 0o700)
	if err != nil {
		return err
	}
	return errors.Join(d.prune(dir, at.path, names), dir.Close())
}

func (d *delivery) makeSpecial(at place, step Step) error {
	if err := d.remove(at.path); err != nil {
		return err
	}
	switch {
	case step.Action == MakeSymlink:
		return unix.Symlinkat(step.Target, int(at.to.Fd()), at.name)
	case step.Mode == unix.S_IFIFO, step.Mode == unix.S_IFCHR:
		return makeNode(at.to, at.name, step.Mode)
	}
	return errors.New("that kind of file is not copied")
}

// change takes a step on a regular file.
func (d *delivery) change(at place, held *unix.Stat_t, step Step) (err error) {
	f, _, err := openCopy(at, held, unix.O_RDWR|unix.O_CREAT, 0o600)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, f.Close()) }()
	switch step.Action {
	case MakeFile:
		return f.Truncate(step.End)
	case Write:
		if _, err := f.WriteAt(step.Data, step.Start); err != nil || len(step.Data) < chunk || step.Start%maxUnwritten >= chunk {
			return err
		}
		return writeBack(f)
	case Clear:
		return (&contents{Mirror: d.Mirror, to: f, had: held.Size}).hole(context.Background(), step.Start, step.End)
	case Sum:
		return d.sum(f, step.Start, min(step.End, step.Start+window))
	}
	return errors.New("the step is not valid")
}

func (d *delivery) sum(f *os.File, start, end int64) error {
	buffer := buffers.Get().(*[chunk]byte)
	defer buffers.Put(buffer)
	for ; start < end; start += chunk {
		data := buffer[:min(chunk, end-start)]
		if _, err := f.ReadAt(data, start); err != nil {
			return err
		}
		d.sums = appendSum(d.sums, data)
	}
	return nil
}

// finishAs changes a copy of a file's status into what the step asks for, and gives it to the file.
func (d *delivery) finishAs(at place, st unix.Stat_t, step Step) (err error) {
	setMode(&st.Mode, step.Mode)
	st.Uid, st.Gid = step.Owner, step.Group
	if st.Atim, err = unix.TimeToTimespec(step.Accessed); err != nil {
		return err
	}
	if st.Mtim, err = unix.TimeToTimespec(step.Modified); err != nil {
		return err
	}
	return d.finish(at, &st, attributesIn(step.Attributes), attributesAt(at.to, at.name), false)
}

// A mode has 16 bits on macOS.
func modeBits[T uint16 | uint32](mode T) uint32        { return uint32(mode) }
func setMode[T uint16 | uint32](field *T, mode uint32) { *field = T(mode) }

// attributesIn offers values as the attributes of a file that is only read.
func attributesIn(values map[string][]byte) attributes {
	names := strings.Join(slices.Collect(maps.Keys(values)), "\x00")
	return attributes{
		list: func(into []byte) (int, error) {
			if into == nil {
				return len(names), nil
			}
			return copy(into, names), nil
		},
		get: func(name string, into []byte) (int, error) { return copy(into, values[name]), nil },
	}
}
