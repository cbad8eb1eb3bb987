//go:build linux || darwin

package store

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// Severity says how bad a Problem is.
type Severity int

// The severities.
const (
	Degraded Severity = iota
	Inaccessible
	DataLoss
)

// Problem is something wrong with an entry.
type Problem struct {
	Severity Severity
	// Reason is one CamelCase word.
	Reason  string
	Message string
}

// Amount is a quantity of bytes or inodes.
type Amount struct{ Total, Used, Available int64 }

// Usage is how full a volume is. Inodes is zero where it is not known.
type Usage struct{ Bytes, Inodes Amount }

// UsageAt measures the filesystem at path.
func UsageAt(path string) (Usage, error) {
	var st unix.Statfs_t
	if err := unix.Statfs(path, &st); err != nil {
		return Usage{}, fmt.Errorf("measure %q: %w", path, err)
	}
	block := uint64(st.Bsize)
	return Usage{
		Bytes:  Amount{int64(st.Blocks * block), int64((st.Blocks - st.Bfree) * block), int64(st.Bavail * block)},
		Inodes: Amount{int64(st.Files), int64(st.Files - st.Ffree), int64(st.Ffree)},
	}, nil
}

// CheckData returns the problems that show in an entry's files alone.
func (v *View) CheckData(e *Entry) []Problem {
	path, want := e.Image(), unix.S_IFREG
	if e.Backend == DirectoryBackend {
		path, want = e.Tree(), unix.S_IFDIR
	}
	var st unix.Stat_t
	switch err := unix.Lstat(path, &st); {
	case err != nil:
		return []Problem{{DataLoss, "DataMissing", fmt.Sprintf("%s: %v", path, err)}}
	case int(st.Mode&unix.S_IFMT) != want:
		return []Problem{{DataLoss, "DataMissing", path + " was replaced by another kind of file"}}
	case e.Backend == ImageBackend && e.Kind == Volume && !e.Thin && st.Blocks*512 < e.Size:
		message := fmt.Sprintf("%s of its %s are reserved on the host", Bytes(st.Blocks*512), Bytes(e.Size))
		return []Problem{{Degraded, "ReservationShort", message}}
	}
	return nil
}
