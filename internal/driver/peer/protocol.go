//go:build linux || darwin

// Package peer carries a volume from one driver to another, over TLS with both ends authenticated.
//
// The sender makes requests of the form POST /v1/COPY/OPERATION. Each body comes with its checksum. All but "open" and
// "commit" belong to a session, which the next "open" ends, so nothing that an earlier attempt sent can arrive late.
package peer

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/stowage/stowage/internal/driver/store"
)

// Shape is what the receiver must know of a volume besides its data.
type Shape struct {
	Backend        store.Backend `json:"backend"`
	Size           int64         `json:"size"`
	Thin           bool          `json:"thin,omitempty"`
	Block          bool          `json:"block,omitempty"`
	SectorSize     uint32        `json:"sectorSize,omitempty"`
	Filesystem     string        `json:"filesystem,omitempty"`
	FilesystemSize int64         `json:"filesystemSize,omitempty"`
	Fresh          bool          `json:"fresh,omitempty"`
	// AsOf is the instant that the data shows, when a copy is sealed.
	AsOf time.Time `json:"asOf,omitzero"`
}

// ShapeOf returns the shape of a volume.
func ShapeOf(r store.Record) Shape {
	return Shape{
		Backend: r.Backend, Size: r.Size, Thin: r.Thin, Block: r.Block, SectorSize: r.SectorSize,
		Filesystem: r.Filesystem, FilesystemSize: r.FilesystemSize, Fresh: r.Fresh,
	}
}

// Put gives a record this shape. It never makes it smaller.
func (s Shape) Put(r *store.Record) {
	r.Backend, r.Size, r.Thin, r.Block, r.SectorSize = s.Backend, max(r.Size, s.Size), s.Thin, s.Block, s.SectorSize
	r.Filesystem, r.FilesystemSize, r.Fresh = s.Filesystem, s.FilesystemSize, s.Fresh
}

// Check fails unless a volume can have this shape.
func (s Shape) Check() error {
	switch {
	case s.Backend != store.ImageBackend && s.Backend != store.DirectoryBackend:
		return fmt.Errorf("unknown back end %.40q", s.Backend)
	case s.Filesystem != "" && s.Filesystem != store.Ext4 && s.Filesystem != store.XFS:
		return fmt.Errorf("unknown filesystem %.40q", s.Filesystem)
	case s.Size <= 0:
		return fmt.Errorf("the size %d is not positive", s.Size)
	}
	return nil
}

// Opened answers "open".
type Opened struct {
	Session string `json:"session"`
	// Empty means that the copy is new. Otherwise it may hold anything.
	Empty bool `json:"empty,omitempty"`
}

const (
	sessionHeader  = "Stowage-Session"
	checksumHeader = "Stowage-Checksum"
	page           = 4096
	// grain is how much of a disk each sum of a comparison covers.
	grain = 16 << 10
	// maxMessage bounds a body that is not a disk's data. The largest is the listing of a directory.
	maxMessage = 256 << 20
)

var errChecksum = errors.New("the data does not match its checksum")

func checksum(data []byte) string { return strconv.FormatUint(xxhash.Sum64(data), 16) }

// sums returns eight bytes for each grain.
func sums(data []byte) (all []byte) {
	for part := range slices.Chunk(data, grain) {
		all = binary.BigEndian.AppendUint64(all, xxhash.Sum64(part))
	}
	return all
}
