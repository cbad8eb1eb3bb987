//go:build linux || darwin

package backend

import (
	"context"
	"io"

	"github.com/stowage/stowage/internal/driver/copier"
	"github.com/stowage/stowage/internal/driver/store"
)

// Disks is a Backend whose volumes can be read and written by ranges, and so sent to another node while they are written.
type Disks interface {
	// ReadDisk starts to track the writes to the job's source.
	ReadDisk(ctx context.Context, job Job) (DiskSource, error)
	// WriteDisk opens a copy that cannot be staged, and makes it if need be. If whole is set, what is written takes effect
	// only at Apply, all of it or none.
	WriteDisk(v *store.Entry, whole bool) (DiskTarget, error)
}

// DiskSource is a volume that is being read.
type DiskSource interface {
	copier.Source
	io.Closer
	// Record returns the volume's record as it was when the source last had its lock.
	Record() store.Record
}

// DiskTarget is a copy that is being written. It takes the buffers of copier.WithBuffer, in whole pages.
type DiskTarget interface {
	io.ReaderAt
	io.WriterAt
	io.Closer
	Zero(r copier.Range) error
	Extend(size int64) error
	Sync() error
	// Apply makes all that was written part of the copy, durably.
	Apply() error
}

// Trees is a Backend whose volumes are directories of the host, which are sent by files.
type Trees interface {
	Tree(v *store.Entry) string
	// ReadTree calls read with a directory that shows the volume. If that is still, it shows the volume as it was at the call.
	ReadTree(v *store.Entry, read func(path string, still bool) error) error
}
