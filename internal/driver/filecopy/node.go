//go:build linux || darwin

package filecopy

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// Node is a file of a tree that is read as safely as a Mirror reads it, by one who has no copy beside it to walk in step.
type Node struct {
	at     place
	status *unix.Stat_t
	seen   time.Time
}

// Directory is a Node that is open.
type Directory struct {
	file  *os.File
	depth int
}

// ErrMoved means that a file changed while it was read.
var ErrMoved = errMoved

// Moved reports an error that comes of the tree's changing while it is read.
func Moved(err error) bool { return moved(err) }

// OpenTree returns the directory that holds the top of a tree under the name ".".
func OpenTree(path string) (Directory, error) {
	top, err := openTop(path)
	return Directory{file: top}, err
}

// Close frees the directory. Its nodes cannot be opened afterwards.
func (d Directory) Close() { _ = d.file.Close() }

// Names returns those in the directory, in order.
func (d Directory) Names() ([]string, error) {
	names, err := d.file.Readdirnames(0)
	slices.Sort(names)
	return names, err
}

// Node looks at a name. It reports false for the kinds of file that are never copied.
func (d Directory) Node(name string) (_ Node, ok bool, _ error) {
	seen := time.Now()
	st, err := statAt(d.file, name)
	return Node{place{from: d.file, name: name, depth: d.depth + 1}, st, seen}, err == nil && copied(st), err
}

// Type is one of the kernel's S_IF values.
func (n Node) Type() uint32 { return typeOf(n.status) }

// Size is the file's length.
func (n Node) Size() int64 { return n.status.Size }

// Linked reports a file with several names.
func (n Node) Linked() bool { return n.status.Nlink > 1 && n.Type() != unix.S_IFDIR }

// Stamp changes whenever the file does, if it is settled. It is the same in a snapshot of the filesystem, and after a reboot.
func (n Node) Stamp() (_ string, settled bool) {
	s := stampOf(n.status)
	return fmt.Sprintf("%x-%x-%x-%x", s.number, s.size, s.modified, s.changed), s.settled(n.seen, false)
}

// Finish returns the step that gives a copy the file's owner, mode and times. Attributes has the rest.
func (n Node) Finish() Step {
	return Step{
		Action: Finish, Mode: modeBits(n.status.Mode), Owner: n.status.Uid, Group: n.status.Gid,
		Accessed: time.Unix(n.status.Atim.Unix()), Modified: time.Unix(n.status.Mtim.Unix()),
	}
}

// Attributes returns the extended ones.
func (n Node) Attributes() (map[string][]byte, error) {
	return n.read(attributesAt(n.at.from, n.at.name))
}

func (n Node) read(from attributes) (map[string][]byte, error) {
	values, err := from.read()
	if errors.Is(err, errNoAttribute) {
		err = errMoved
	}
	return values, failure("read attributes of", n.at.from, n.at.name, err)
}

// Target returns where a symlink points.
func (n Node) Target() (string, error) {
	target, err := readlink(n.at.from, n.at.name)
	if errors.Is(err, unix.EINVAL) {
		err = errMoved
	}
	return target, err
}

// Open opens a regular file.
func (n Node) Open() (*os.File, error) {
	f, err := openSource(n.at.from, n.at.name, n.status)
	if err != nil {
		return nil, err
	}
	// A write through mmap stamps the file only if it finds the page clean.
	if err := writeBack(f); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// Enter opens a directory.
func (n Node) Enter() (Directory, error) {
	if n.at.depth > maxDepth {
		return Directory{}, errTooDeep
	}
	f, err := openSource(n.at.from, n.at.name, n.status)
	return Directory{f, n.at.depth}, err
}
