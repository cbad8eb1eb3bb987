//go:build linux || darwin

package directory

import (
	"hash/maphash"
	"io/fs"
	"os"
	"syscall"

	"github.com/stowage/stowage/internal/driver/filecopy"
)

// census sums up a tree. A change to the tree changes its fingerprint.
type census struct {
	files, bytes int64
	fingerprint  uint64
}

var seed = maphash.MakeSeed()

func takeCensus(root *os.Root) (census, error) {
	type identity struct {
		name    string
		inode   uint64
		size    int64
		changed syscall.Timespec
	}
	var c census
	err := filecopy.Walk(root, func(name string, info fs.FileInfo) error {
		st := info.Sys().(*syscall.Stat_t)
		c.files++
		c.fingerprint += maphash.Comparable(seed, identity{name, st.Ino, st.Size, changeTime(st)})
		c.bytes += min(st.Blocks*512, (st.Size+4095)&^4095)
		return nil
	})
	return c, err
}
