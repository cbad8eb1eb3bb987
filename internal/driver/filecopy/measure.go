//go:build linux || darwin

package filecopy

import (
	"context"
	"errors"
	"io"
	"io/fs"

	"golang.org/x/sys/unix"
)

// Size is what a tree takes up. A file with several names counts once.
type Size struct{ Files, Bytes int64 }

// Measure adds up a tree that may be in use. It leaves out what is mounted in it, and directories that it may not read.
func Measure(ctx context.Context, path string) (Size, error) {
	top, err := OpenTree(path)
	if err != nil {
		return Size{}, err
	}
	defer top.Close()
	t := tally{Size: Size{Files: 1}, linked: map[inode]bool{}}
	err = t.directory(ctx, top)
	return t.Size, err
}

type tally struct {
	Size
	linked map[inode]bool
}

func (t *tally) directory(ctx context.Context, dir Directory) error {
	for ctx.Err() == nil {
		names, err := dir.file.Readdirnames(1024)
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		for _, name := range names {
			err := t.entry(ctx, dir, name)
			if err != nil && !moved(err) && !errors.Is(err, errMounted) && !errors.Is(err, fs.ErrPermission) {
				return err
			}
		}
	}
	return ctx.Err()
}

func (t *tally) entry(ctx context.Context, dir Directory, name string) error {
	n, _, err := dir.Node(name)
	if err != nil || t.linked[inodeOf(n.status)] {
		return err
	}
	t.Files++
	t.Bytes += allocated(n.status)
	if n.Linked() {
		t.linked[inodeOf(n.status)] = true
	}
	if n.Type() != unix.S_IFDIR {
		return nil
	}
	child, err := n.Enter()
	if err != nil {
		return err
	}
	defer child.Close()
	return t.directory(ctx, child)
}
