//go:build linux || darwin

package filecopy

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/host/remove"
)

// pass is one walk over both trees.
type pass struct {
	*Mirror
	Outcome
	root *os.Root
	// A copy that is in after is taken: no other file of the source may use it.
	before, after map[inode]origin
	// links has the files with several names that this pass has met, by the source's inode.
	links map[inode]link
}

type link struct {
	path string
	copy inode
}

// place is a name in a directory of the source, and in that directory's copy.
type place struct {
	from, to *os.File
	name     string
	// path is relative to the top.
	path  string
	depth int
}

func (p *pass) run(ctx context.Context) error {
	from, err := openTop(p.From)
	if err != nil {
		return err
	}
	defer func() { _ = from.Close() }()
	to, err := openTop(p.To)
	if err != nil {
		return err
	}
	defer func() { _ = to.Close() }()
	if p.root, err = os.OpenRoot(p.To); err != nil {
		return err
	}
	defer func() { _ = p.root.Close() }()
	return p.entry(ctx, place{from: from, to: to, name: ".", path: "."})
}

// note records a change. The longest path tells the owner most.
func (p *pass) note(path string) {
	if len(path) > len(p.Changed) || p.Changed == "." {
		p.Changed = path
	}
}

// entry brings one name up to date.
func (p *pass) entry(ctx context.Context, at place) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	now := time.Now()
	source, err := statAt(at.from, at.name)
	if errors.Is(err, fs.ErrNotExist) {
		return errMoved
	} else if err != nil {
		return err
	}
	held, err := statAt(at.to, at.name)
	if errors.Is(err, fs.ErrNotExist) {
		held = nil
	} else if err != nil {
		return err
	}

	if first, ok := p.links[inodeOf(source)]; ok {
		return p.link(at, held, first)
	}
	if held != nil && !p.reusable(held, source) {
		if err := p.remove(at.path); err != nil {
			return err
		}
		held = nil
	}
	if !copied(source) {
		return nil
	}

	var last origin
	if held != nil {
		last = p.before[inodeOf(held)]
		// It may be left half written, and then be met again under another name.
		delete(p.before, inodeOf(held))
	}
	stamp := stampOf(source)
	next := origin{stamp: stamp.hash(), settled: true}
	known := last.stamp == next.stamp
	if !known {
		p.note(at.path)
	}
	// A directory's stamp says nothing of the files in it.
	if !known || !last.settled || typeOf(source) == unix.S_IFDIR {
		reflinked, err := p.update(ctx, at, source, held, known)
		if err != nil {
			return err
		}
		if held, err = statAt(at.to, at.name); err != nil {
			return err
		}
		next.settled = stamp.settled(now, reflinked)
	}
	p.after[inodeOf(held)] = next
	if source.Nlink > 1 && typeOf(source) != unix.S_IFDIR {
		p.links[inodeOf(source)] = link{at.path, inodeOf(held)}
	}
	return nil
}

func copied(st *unix.Stat_t) bool {
	switch typeOf(st) {
	case unix.S_IFREG, unix.S_IFDIR, unix.S_IFLNK, unix.S_IFIFO:
		return true
	}
	whiteout := typeOf(st) == unix.S_IFCHR && st.Rdev == 0
	return whiteout
}

func (p *pass) reusable(held, source *unix.Stat_t) bool {
	_, taken := p.after[inodeOf(held)]
	return !taken && typeOf(held) == typeOf(source) && copied(held) && copied(source)
}

// update makes or corrects a copy, of which held is nil if there is none. Known means that the source's stamp is as it was.
func (p *pass) update(ctx context.Context, at place, source, held *unix.Stat_t, known bool) (reflinked bool, _ error) {
	switch typeOf(source) {
	case unix.S_IFREG:
		return p.file(ctx, at, source, held, known)
	case unix.S_IFDIR:
		return false, p.directory(ctx, at, source, held)
	}
	return false, p.special(at, source, held)
}

func (p *pass) link(at place, held *unix.Stat_t, first link) error {
	if held != nil && inodeOf(held) == first.copy {
		return nil
	}
	if err := p.remove(at.path); err != nil {
		return err
	}
	return p.root.Link(first.path, at.path)
}

func (p *pass) remove(path string) error {
	p.note(path)
	return remove.TreeIn(p.To, path)
}

func (p *pass) directory(ctx context.Context, at place, source, held *unix.Stat_t) error {
	if at.depth > maxDepth {
		return errTooDeep
	}
	from, err := openSource(at.from, at.name, source)
	if err != nil {
		return err
	}
	defer func() { _ = from.Close() }()
	if held == nil {
		if err := unix.Mkdirat(int(at.to.Fd()), at.name, 0o700); err != nil {
			return failure("make", at.to, at.name, err)
		}
	}
	to, unlocked, err := openCopy(at, held, unix.O_RDONLY|unix.O_DIRECTORY, 0o700)
	if err != nil {
		return err
	}
	defer func() { _ = to.Close() }()

	names, err := from.Readdirnames(0)
	if errors.Is(err, fs.ErrNotExist) {
		return errMoved
	} else if err != nil {
		return err
	}
	slices.Sort(names)
	if err := p.prune(to, at.path, names); err != nil {
		return err
	}
	for _, name := range names {
		child := place{from: from, to: to, name: name, path: path.Join(at.path, name), depth: at.depth + 1}
		if err := p.entry(ctx, child); errors.Is(err, errMoved) {
			p.note(child.path)
		} else if err != nil {
			return err
		}
	}
	return p.finish(at, source, attributesOf(from), attributesOf(to), unlocked)
}

// prune removes from a copied directory whatever is not among the sorted names.
func (p *pass) prune(dir *os.File, dirPath string, keep []string) error {
	names, err := dir.Readdirnames(0)
	if err != nil {
		return err
	}
	for _, name := range names {
		if _, found := slices.BinarySearch(keep, name); found {
			continue
		}
		if err := p.remove(path.Join(dirPath, name)); err != nil {
			return err
		}
	}
	return nil
}

func (p *pass) file(ctx context.Context, at place, source, held *unix.Stat_t, known bool) (reflinked bool, err error) {
	from, err := openSource(at.from, at.name, source)
	if err != nil {
		return false, err
	}
	defer func() { _ = from.Close() }()
	to, unlocked, err := openCopy(at, held, unix.O_RDWR|unix.O_CREAT, 0o600)
	if err != nil {
		return false, err
	}
	defer func() { err = errors.Join(err, to.Close()) }()

	c := contents{Mirror: p.Mirror, from: from, to: to, size: source.Size, allocated: allocated(source), needs: allocated(source)}
	if held != nil {
		c.had, c.needs = held.Size, c.needs-allocated(held)
	}
	// A new reflink would not tell whether the old one was right.
	if !known {
		reflinked, err = c.reflink()
	}
	if err == nil && !reflinked {
		err = c.correct(ctx)
	}
	if err != nil {
		return false, failure("copy", at.from, at.name, err)
	}
	if c.differed {
		p.note(at.path)
	}
	return reflinked, p.finish(at, source, attributesOf(from), attributesOf(to), unlocked)
}

// special copies a symlink, a pipe or a whiteout. None of them is ever opened.
func (p *pass) special(at place, source, held *unix.Stat_t) error {
	var err error
	switch {
	case typeOf(source) == unix.S_IFLNK:
		err = p.symlink(at, held != nil)
	case held == nil:
		err = failure("make", at.to, at.name, makeNode(at.to, at.name, typeOf(source)))
	}
	if err != nil {
		return err
	}
	return p.finish(at, source, attributesAt(at.from, at.name), attributesAt(at.to, at.name), false)
}

func (p *pass) symlink(at place, held bool) error {
	target, err := readlink(at.from, at.name)
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EINVAL) {
		return errMoved
	} else if err != nil {
		return err
	}
	if held {
		if old, err := readlink(at.to, at.name); err != nil || old == target {
			return err
		}
		if err := p.remove(at.path); err != nil {
			return err
		}
	}
	return failure("make", at.to, at.name, unix.Symlinkat(target, int(at.to.Fd()), at.name))
}

func readlink(dir *os.File, name string) (string, error) {
	var target [unix.PathMax]byte
	n, err := unix.Readlinkat(int(dir.Fd()), name, target[:])
	return string(target[:max(n, 0)]), failure("read link", dir, name, err)
}

// openCopy first gives the owner these rights, if it lacks them and is not root, and reports that.
func openCopy(at place, held *unix.Stat_t, flags int, rights uint32) (_ *os.File, unlocked bool, _ error) {
	unlocked = held != nil && uint32(modeOf(held))&rights != rights && os.Geteuid() != 0
	if unlocked {
		if err := unix.Fchmodat(int(at.to.Fd()), at.name, rights, 0); err != nil {
			return nil, false, failure("unlock", at.to, at.name, err)
		}
	}
	fd, err := unix.Openat(int(at.to.Fd()), at.name, flags|unix.O_NOFOLLOW|unix.O_CLOEXEC, rights)
	if err != nil {
		return nil, false, failure("open", at.to, at.name, err)
	}
	return os.NewFile(uintptr(fd), filepath.Join(at.to.Name(), at.name)), unlocked, nil
}
