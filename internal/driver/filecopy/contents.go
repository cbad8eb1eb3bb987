//go:build linux || darwin

package filecopy

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// maxUnwritten bounds the copy's dirty pages, behind which another program's fsync could have to wait.
const maxUnwritten = 8 << 20

// contents is the data of one file, and of its copy.
type contents struct {
	*Mirror
	from, to *os.File
	// These are the source's when it was stamped. Reading no further ends the pass over a file that keeps growing.
	size, allocated int64
	// had is the copy's size beforehand, and needs is how much more space it will take.
	had, needs int64

	differed  bool
	unwritten int64
}

func (c *contents) reflink() (bool, error) {
	if c.size == 0 {
		return false, nil
	}
	// A file's partial last block cannot be linked into the middle of a longer file.
	if c.had > c.size {
		c.had = c.size
		if err := c.to.Truncate(c.size); err != nil {
			return false, err
		}
	}
	linked, err := Reflink(c.to, c.from)
	if !linked {
		return false, err
	}
	c.report(c.allocated)
	return true, c.to.Truncate(c.size)
}

// correct writes only where the copy differs from the source.
func (c *contents) correct(ctx context.Context) error {
	if c.needs > 0 && c.Room != nil {
		if err := c.Room(c.needs); err != nil {
			return err
		}
	}
	// A write through mmap stamps the file only if it finds the page clean.
	if err := writeBack(c.from); err != nil {
		return err
	}
	stopReadahead(c.from)
	if c.had != c.size {
		c.differed = true
		if err := c.to.Truncate(c.size); err != nil {
			return err
		}
	}
	var done int64
	err := extents(c.from, func(start, end int64) error {
		start, end = min(start, c.size), min(end, c.size)
		if err := errors.Join(c.hole(ctx, done, start), c.data(ctx, start, end)); err != nil {
			return err
		}
		if done = end; done == c.size {
			return io.EOF
		}
		return nil
	})
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	return c.hole(ctx, done, c.size)
}

func (c *contents) data(ctx context.Context, start, end int64) error {
	buffer := buffers.Get().(*[chunk]byte)
	defer buffers.Put(buffer)
	for ; start < end; start += chunk {
		want := buffer[:min(chunk, end-start)]
		if _, err := c.from.ReadAt(want, start); errors.Is(err, io.EOF) {
			return errMoved
		} else if err != nil {
			return err
		}
		same, err := c.holds(ctx, want, start)
		if err == nil && !same {
			err = c.write(want, start)
		}
		if err != nil {
			return err
		}
		c.report(int64(len(want)))
	}
	return nil
}

// hole clears whatever the copy has where the source has nothing.
func (c *contents) hole(ctx context.Context, start, end int64) error {
	for end = min(end, c.had); start < end; start += chunk {
		var err error
		if start, err = c.to.Seek(start, unix.SEEK_DATA); errors.Is(err, unix.ENXIO) || err == nil && start >= end {
			return nil
		} else if err != nil {
			return err
		}
		want := zeros[:min(chunk, end-start)]
		same, err := c.holds(ctx, want, start)
		if err != nil {
			return err
		}
		c.differed = c.differed || !same
		if punch(c.to, start, int64(len(want))) != nil && !same {
			if err := c.write(want, start); err != nil {
				return err
			}
		}
	}
	return nil
}

// holds reports whether the copy has these bytes at offset.
func (c *contents) holds(ctx context.Context, want []byte, offset int64) (bool, error) {
	if err := ctx.Err(); err != nil || offset >= c.had {
		return bytes.Equal(want, zeros[:len(want)]), err
	}
	buffer := buffers.Get().(*[chunk]byte)
	defer buffers.Put(buffer)
	_, err := c.to.ReadAt(buffer[:len(want)], offset)
	return bytes.Equal(want, buffer[:len(want)]), err
}

func (c *contents) write(data []byte, offset int64) error {
	c.differed = true
	if _, err := c.to.WriteAt(data, offset); err != nil {
		return err
	}
	if c.unwritten += int64(len(data)); c.unwritten < maxUnwritten {
		return nil
	}
	c.unwritten = 0
	return writeBack(c.to)
}

func (c *contents) report(bytes int64) {
	if c.Progress != nil {
		c.Progress(bytes)
	}
}
