//go:build linux || darwin

package store

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"time"
)

// Version is the format of the store and of each record in it.
const Version = 2

// Kind tells volumes from snapshots. Its value is the directory that holds them.
type Kind string

// The kinds of entry.
const (
	Volume   Kind = "volumes"
	Snapshot Kind = "snapshots"
)

// String returns the singular noun, for messages.
func (k Kind) String() string {
	if k == Snapshot {
		return "snapshot"
	}
	return "volume"
}

// The filesystems that an image can hold.
const (
	Ext4 = "ext4"
	XFS  = "xfs"
)

// Role says whether a volume is the copy of its data that counts.
type Role string

// The roles. Only a live volume can be staged.
const (
	Live Role = ""
	// Incoming is being moved here, and Standby follows a volume elsewhere.
	Incoming Role = "incoming"
	Standby  Role = "standby"
	// MovedAway was given up for a copy that has all of its data.
	MovedAway Role = "movedAway"
	// Stale was replaced by its standby, and may hold writes that the standby lacks.
	Stale Role = "stale"
)

// IsCopy reports whether the role is that of a volume which has never been live.
func (r Role) IsCopy() bool { return r == Incoming || r == Standby }

// Entry is a volume or a snapshot, and the place where it lies.
type Entry struct {
	Kind Kind
	ID   string
	Dir  string
	Pool string
	Record
}

// Key names the entry.
func (e *Entry) Key() Source { return Source{e.Kind, e.ID} }

// Image is the path of the entry's data in the image back end.
func (e *Entry) Image() string { return filepath.Join(e.Dir, "disk.img") }

// FreezeMarker is the path of a file that exists while the driver may have the volume frozen.
func (e *Entry) FreezeMarker() string { return filepath.Join(e.Dir, "frozen") }

// Tree is the path of the entry's data in the directory back end.
func (e *Entry) Tree() string { return filepath.Join(e.Dir, "data") }

// Record is what the store remembers about an entry.
type Record struct {
	Version int       `json:"version"`
	Name    string    `json:"name"`
	Created time.Time `json:"created"`
	// Claim is "namespace/name", for people who read the store with no cluster.
	Claim   string  `json:"claim,omitempty"`
	Backend Backend `json:"backend"`
	Size    int64   `json:"size"`
	Thin    bool    `json:"thin,omitempty"`
	Block   bool    `json:"block,omitempty"`
	// SectorSize never changes, because partition tables and filesystems depend on it.
	SectorSize uint32 `json:"sectorSize,omitempty"`
	Filesystem string `json:"filesystem,omitempty"`
	// FilesystemSize is less than Size while the filesystem has yet to grow.
	FilesystemSize int64 `json:"filesystemSize,omitempty"`
	// Fresh is set until the filesystem's root has been prepared, at its first writable mount.
	Fresh  bool   `json:"fresh,omitempty"`
	Source Source `json:"source,omitzero"`
	// Group is the ID of the group that a snapshot was taken with, and is deleted with.
	Group string `json:"group,omitempty"`
	// Inline volumes belong to one pod, and go with it.
	Inline bool `json:"inline,omitempty"`
	// Targets are written before publishing and pruned later, so each must be checked against the system.
	Targets []Target `json:"targets,omitempty"`
	Role    Role     `json:"role,omitempty"`
	// AsOf is the instant that an incoming or standby copy shows, while it is whole.
	AsOf time.Time `json:"asOf,omitzero"`
	// MovedTo is the ID of the copy that has taken this volume's place.
	MovedTo string `json:"movedTo,omitempty"`
	// AwaitedRollback is the ID of a rollback that comes before any new pod, until AwaitedUntil.
	AwaitedRollback string    `json:"awaitedRollback,omitempty"`
	AwaitedUntil    time.Time `json:"awaitedUntil,omitzero"`
	// RolledBack is the ID of the last rollback that was done.
	RolledBack string `json:"rolledBack,omitempty"`
	// Restage says that the driver may have unstaged the volume by itself, and so must stage it before it publishes it.
	Restage bool `json:"restage,omitempty"`
}

// Source names the entry that another was copied from.
type Source struct {
	Kind Kind   `json:"kind"`
	ID   string `json:"id"`
}

// Target is a path at which a volume was published.
type Target struct {
	Path      string `json:"path"`
	ReadOnly  bool   `json:"readOnly,omitempty"`
	Exclusive bool   `json:"exclusive,omitempty"`
}

var (
	plainID  = regexp.MustCompile(`^[a-z0-9][a-z0-9-]{0,99}$`)
	hashedID = regexp.MustCompile(`^sha256_[0-9a-f]{64}$`)
)

// IDFor returns the ID of the entry with this name: the name itself where that is a harmless
// file name, else its hash. No plain ID has an underscore, so the two cannot collide.
func IDFor(name string) string {
	if plainID.MatchString(name) {
		return name
	}
	sum := sha256.Sum256([]byte(name))
	return "sha256_" + hex.EncodeToString(sum[:])
}

// ValidID reports whether IDFor could have returned id.
func ValidID(id string) bool { return plainID.MatchString(id) || hashedID.MatchString(id) }

// parseRecord reads a record of a store that was made in a mode.
func parseRecord(data []byte, mode Mode) (Record, error) {
	var r Record
	if err := decode(data, &r); err != nil {
		return Record{}, err
	}
	if r.Version == 1 {
		r.Backend = mode.Backend()
	}
	switch {
	case r.Backend != ImageBackend && r.Backend != DirectoryBackend:
		return Record{}, fmt.Errorf("backend: unknown value %q", r.Backend)
	case r.Size <= 0:
		return Record{}, fmt.Errorf("size: %d is not positive", r.Size)
	case r.Filesystem != "" && r.Filesystem != Ext4 && r.Filesystem != XFS:
		return Record{}, fmt.Errorf("filesystem: unknown type %q", r.Filesystem)
	}
	return r, nil
}

// decode refuses later versions and unknown fields, which a rewrite would drop.
func decode[T Record | Header](data []byte, into *T) error {
	var head struct {
		Version int `json:"version"`
	}
	if err := json.Unmarshal(data, &head); err != nil {
		return err
	}
	switch head.Version {
	case 1, Version:
	case 0:
		return errors.New("version: missing")
	default:
		return fmt.Errorf("format version %d, but this Stowage reads versions up to %d", head.Version, Version)
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	return decoder.Decode(into)
}
