//go:build linux || darwin

package filecopy

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// Size is what a tree takes up. A file with several names counts once.
type Size struct{ Files, Bytes int64 }

// Measure adds up a tree that may be in use. It leaves out what is mounted in it, and directories that it may not read.
func Measure(ctx context.Context, path string) (Size, error) {
	top, err := openTop(path)
	if err != nil {
		return Size{}, err
	}
	defer func() { _ = top.Close() }()
	t := tally{Size: Size{Files: 1}, linked: map[inode]bool{}}
	err = t.directory(ctx, top, 0)
	return t.Size, err
}

type tally struct {
	Size
	linked map[inode]bool
}

func (t *tally) directory(ctx context.Context, dir *os.File, depth int) error {
	if depth > maxDepth {
		return errTooDeep
	}
	for ctx.Err() == nil {
		names, err := dir.Readdirnames(1024)
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		for _, name := range names {
			err := t.entry(ctx, dir, name, depth)
			if err != nil && !moved(err) && !errors.Is(err, errMounted) && !errors.Is(err, fs.ErrPermission) {
				return err
			}
		}
	}
	return ctx.Err()
}

func (t *tally) entry(ctx context.Context, dir *os.File, name string, depth int) error {
	st, err := statAt(dir, name)
	if err != nil || t.linked[inodeOf(st)] {
		return err
	}
	t.Files++
	t.Bytes += allocated(st)
	if typeOf(st) != unix.S_IFDIR {
		if st.Nlink > 1 {
			t.linked[inodeOf(st)] = true
		}
		return nil
	}
	child, err := openSource(dir, name, st)
	if err != nil {
		return err
	}
	defer func() { _ = child.Close() }()
	return t.directory(ctx, child, depth+1)
}
