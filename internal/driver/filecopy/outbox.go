//go:build linux || darwin

package filecopy

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"hash/maphash"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"

	"golang.org/x/sys/unix"
)

const (
	// batchBytes is how much an Outbox gathers before it sends, and window how much of a file it compares at once.
	batchBytes = 2 << 20
	window     = 64 * chunk
)

// Outbox is a Mirror whose copy lies with an Inbox elsewhere. After an error, start another.
type Outbox struct {
	From string
	// Send has the Inbox take these steps, and returns its answer.
	Send func([]Step) ([]byte, error)
	// Empty says that the copy holds nothing yet, so the first pass need not compare.
	Empty    bool
	Progress func(bytes int64)

	// sent is what the last pass left, by the hash of its path.
	sent map[uint64]origin
}

// Pass sends what has changed since the last. If nothing writes to the source meanwhile, the copy is then exact.
func (o *Outbox) Pass(ctx context.Context) error {
	top, err := OpenTree(o.From)
	if err != nil {
		return err
	}
	defer top.Close()
	d := dispatch{Outbox: o, after: map[uint64]origin{}, links: map[inode]string{}}
	if err := d.entry(ctx, top, ".", "."); err != nil {
		return err
	}
	_, err = d.flush()
	o.sent, o.Empty = d.after, false
	return err
}

// dispatch is one pass of an Outbox.
type dispatch struct {
	*Outbox
	after map[uint64]origin
	// links has the first path of each file with several names.
	links  map[inode]string
	batch  []Step
	weight int
}

func (d *dispatch) add(step Step) error {
	d.batch = append(d.batch, step)
	d.weight += 256 + len(step.Data) + len(step.Path) + 32*len(step.Names)
	for _, value := range step.Attributes {
		d.weight += len(value)
	}
	if d.weight < batchBytes {
		return nil
	}
	_, err := d.flush()
	return err
}

func (d *dispatch) flush() ([]byte, error) {
	batch := d.batch
	d.batch, d.weight = nil, 0
	return d.Send(batch)
}

func (d *dispatch) entry(ctx context.Context, in Directory, name, path string) error {
	n, ok, err := in.Node(name)
	if err := cmp.Or(ctx.Err(), err); err != nil || !ok {
		return err
	}
	if first, ok := d.links[inodeOf(n.status)]; ok {
		return d.add(Step{Action: MakeLink, Path: path, Target: first})
	}
	if n.Type() == unix.S_IFDIR {
		return d.directory(ctx, n, path)
	}
	key, stamp := maphash.String(seed, path), stampOf(n.status)
	state := origin{stamp: stamp.hash(), settled: true}
	if d.sent[key] != state {
		state.settled = stamp.settled(n.seen, false)
		if n.Type() == unix.S_IFREG {
			err = d.file(ctx, n, path)
		} else {
			err = d.special(n, path)
		}
		if err != nil {
			return err
		}
	}
	d.after[key] = state
	if n.Linked() {
		d.links[inodeOf(n.status)] = path
	}
	return nil
}

func (d *dispatch) directory(ctx context.Context, n Node, at string) error {
	dir, err := n.Enter()
	if err != nil {
		return err
	}
	defer dir.Close()
	entries, err := dir.file.ReadDir(0)
	if err != nil {
		return err
	}
	// What is not copied must not keep the copy of an earlier file of its name.
	var names []string
	for _, e := range entries {
		if e.Type()&(fs.ModeSocket|fs.ModeDevice) != 0 {
			if _, ok, _ := dir.Node(e.Name()); !ok {
				continue
			}
		}
		names = append(names, e.Name())
	}
	slices.Sort(names)
	if err := d.add(Step{Action: MakeDirectory, Path: at, Names: names}); err != nil {
		return err
	}
	for _, name := range names {
		if err := d.entry(ctx, dir, name, path.Join(at, name)); err != nil && !moved(err) {
			return err
		}
	}
	return d.finish(n, at, attributesOf(dir.file))
}

func (d *dispatch) special(n Node, path string) (err error) {
	step := Step{Action: MakeNode, Path: path, Mode: n.Type()}
	if n.Type() == unix.S_IFLNK {
		step.Action = MakeSymlink
		step.Target, err = n.Target()
	}
	if err == nil {
		err = d.add(step)
	}
	if err != nil {
		return err
	}
	return d.finish(n, path, attributesAt(n.at.from, n.at.name))
}

func (d *dispatch) finish(n Node, path string, from attributes) (err error) {
	step := n.Finish()
	step.Path = path
	if step.Attributes, err = n.read(from); err != nil {
		return err
	}
	return d.add(step)
}

func (d *dispatch) file(ctx context.Context, n Node, path string) error {
	f, err := n.Open()
	if err != nil {
		return err
	}
	defer func() { _ = f.Close() }()
	stopReadahead(f)
	if err := d.add(Step{Action: MakeFile, Path: path, End: n.Size()}); err != nil {
		return err
	}
	var done int64
	clearTo := func(end int64) error {
		if end <= done {
			return nil
		}
		return d.add(Step{Action: Clear, Path: path, Start: done, End: end})
	}
	err = extents(f, func(start, end int64) error {
		if start >= n.Size() {
			return io.EOF
		}
		err := clearTo(start)
		done = min(end, n.Size())
		for ; start < done && err == nil; start += window {
			err = cmp.Or(ctx.Err(), d.data(f, path, start, min(done, start+window)))
		}
		return err
	})
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if err := clearTo(n.Size()); err != nil {
		return err
	}
	return d.finish(n, path, attributesOf(f))
}

// data sends the chunks of a range that the copy lacks. Sending a short range is quicker than asking about it.
func (d *dispatch) data(f *os.File, path string, start, end int64) error {
	var theirs []byte
	if !d.Empty && end-start >= chunk {
		d.batch = append(d.batch, Step{Action: Sum, Path: path, Start: start, End: end})
		answer, err := d.flush()
		if err != nil {
			return err
		}
		theirs = answer
	}
	buffer := buffers.Get().(*[chunk]byte)
	defer buffers.Put(buffer)
	for ; start < end; start, theirs = start+chunk, theirs[min(sumSize, len(theirs)):] {
		data := buffer[:min(chunk, end-start)]
		_, err := f.ReadAt(data, start)
		switch {
		case errors.Is(err, io.EOF):
			return errMoved
		case err == nil && (theirs == nil || !bytes.HasPrefix(theirs, appendSum(nil, data))):
			err = d.add(Step{Action: Write, Path: path, Start: start, Data: bytes.Clone(data)})
		}
		if err != nil {
			return err
		}
		if d.Progress != nil {
			d.Progress(int64(len(data)))
		}
	}
	return nil
}
