//go:build linux

package soak

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/testkit/testhost"
)

const longestAppend = 64 << 10

// contents is what a volume or snapshot must hold: random bytes that only grow,
// in the one file of a filesystem or at the start of a device, and nothing else.
// So a volume that is shared, reused or swapped cannot pass.
type contents struct {
	class class
	data  []byte
	// raced is an append that met a snapshot being taken, of which any part may follow data.
	raced []byte
	// size is what was requested, and usable the least that the mount must offer.
	size, usable int64
}

// use opens the volume's file or device once it is mounted.
func (t *tenant) use(ctx context.Context, v *volume, action func(path string, file *os.File) error) error {
	var path string
	err := until(ctx, "the mount of "+v.pod.Name+" on "+v.node.name, func(ctx context.Context) (err error) {
		v.node.power.RLock()
		path, err = testhost.Mounted(ctx, v.node.stateDir, v.pod)
		if err != nil {
			v.node.power.RUnlock()
		}
		return err
	})
	if err != nil {
		return err
	}
	defer v.node.power.RUnlock()

	var mount, parent unix.Stat_t
	if err := errors.Join(unix.Stat(path, &mount), unix.Stat(v.node.dir, &parent)); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	name := filepath.Join(path, "data")
	switch {
	case v.class.block && mount.Mode&unix.S_IFMT == unix.S_IFBLK:
		name = path
	case v.class.block || mount.Dev == parent.Dev:
		return fmt.Errorf("the agent says that %s is mounted, but it is not", path)
	}
	file, err := os.OpenFile(name, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	if err := errors.Join(action(path, file), file.Close()); err != nil {
		return fmt.Errorf("%s volume %s at %s: %w", v.class.name, v.claim.Spec.VolumeName, path, err)
	}
	return nil
}

func (t *tenant) write(ctx context.Context, v *volume) error {
	chunk := make([]byte, 1+t.random.IntN(longestAppend))
	for i := range chunk {
		chunk[i] = byte(t.random.Uint32())
	}
	return t.use(ctx, v, func(path string, file *os.File) error {
		if _, err := file.WriteAt(chunk, int64(len(v.data))); err != nil {
			return err
		}
		if err := file.Sync(); err != nil {
			return err
		}
		v.data = append(v.data, chunk...)
		t.counts.add("bytes fsynced", len(chunk))
		if v.class.block {
			return nil
		}
		dir, err := os.Open(path)
		if err != nil {
			return err
		}
		return errors.Join(dir.Sync(), dir.Close())
	})
}

func (t *tenant) verify(ctx context.Context, v *volume) error {
	return t.use(ctx, v, func(path string, file *os.File) error {
		if err := unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED); err != nil {
			return err
		}
		found, err := io.ReadAll(io.LimitReader(file, int64(len(v.data)+longestAppend)))
		if err != nil {
			return err
		}
		if err := v.compare(found); err != nil {
			return err
		}
		t.counts.add("bytes verified", len(v.data))
		return v.checkShape(path, file)
	})
}

// compare also settles how much of a raced append is there.
func (c *contents) compare(found []byte) error {
	tail, intact := bytes.CutPrefix(found, c.data)
	if !intact {
		return fmt.Errorf("DATA LOST: %d bytes were fsynced, and the %d that were read differ", len(c.data), len(found))
	}
	for i, b := range tail {
		if b != 0 && (i >= len(c.raced) || b != c.raced[i]) {
			return errors.New("DATA EXPOSED: it holds bytes that its tenant never wrote")
		}
	}
	if c.raced != nil {
		c.data, c.raced = found, nil
	}
	return nil
}

func (v *volume) checkShape(path string, file *os.File) (err error) {
	var usable int64
	if v.class.block {
		usable, err = file.Seek(0, io.SeekEnd)
	} else {
		var filesystem unix.Statfs_t
		err = unix.Statfs(path, &filesystem)
		usable = int64(filesystem.Blocks) * filesystem.Bsize
		if entries, failure := os.ReadDir(path); failure != nil || len(entries) != 1 {
			return errors.Join(failure, fmt.Errorf("DATA EXPOSED: it holds %v", entries))
		}
	}
	if err == nil && (usable < v.usable || usable > v.size) {
		err = fmt.Errorf("it offers %d bytes, want from %d to %d", usable, v.usable, v.size)
	}
	v.usable = usable
	return err
}
