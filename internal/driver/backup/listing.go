//go:build linux || darwin

package backup

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"net/url"
	"slices"
	"time"
	"unicode/utf8"

	kopiafs "github.com/kopia/kopia/fs"
	"github.com/kopia/kopia/repo"
	"github.com/kopia/kopia/repo/object"
	"github.com/kopia/kopia/snapshot"
	"golang.org/x/sys/unix"
)

// listing is kopia's record of a directory, with fields of ours that kopia passes over.
type listing struct {
	snapshot.DirManifest
	// Extras has one for each entry, and Own is the directory's own, which no parent holds for the top one.
	Extras []extra `json:"stowageExtras"`
	Own    extra   `json:"stowageOwn,omitzero"`
	// Zero is the chunk of zeros, beside an image.
	Zero string `json:"stowageZero,omitempty"`
}

// extra is what kopia does not keep of a file.
type extra struct {
	// Name is the true one, where that is not UTF-8.
	Name []byte `json:"name,omitempty"`
	// Stamp changes when the file does. Unsettled says that it may have changed again within the clock's tick.
	Stamp     string `json:"stamp,omitempty"`
	Unsettled bool   `json:"unsettled,omitempty"`
	// Linked files with the same stamp are one file.
	Linked bool `json:"linked,omitempty"`
	// Node is the type of a pipe or a whiteout, which kopia sees as an empty file.
	Node       uint32      `json:"node,omitempty"`
	Attributes []attribute `json:"attributes,omitempty"`
}

type attribute struct {
	Name  []byte `json:"name"`
	Value []byte `json:"value"`
}

func timestamp(t time.Time) kopiafs.UTCTimestamp { return kopiafs.UTCTimestampFromTime(t) }

func readListing(ctx context.Context, from repo.Repository, id object.ID) (listing, error) {
	l, err := getJSON[listing](ctx, from, id)
	if err == nil && (len(l.Extras) != len(l.Entries) || slices.Contains(l.Entries, nil)) {
		err = readFailure(fmt.Errorf("the directory %s is not as Stowage wrote it", id))
	}
	return l, err
}

func (l *listing) name(i int) string { return cmp.Or(string(l.Extras[i].Name), l.Entries[i].Name) }

// add takes an entry whose Name is the true one.
func (l *listing) add(e *snapshot.DirEntry, x extra) {
	x.Name = nil
	if !utf8.ValidString(e.Name) {
		x.Name, e.Name = []byte(e.Name), url.PathEscape(e.Name)
	}
	l.Entries, l.Extras = append(l.Entries, e), append(l.Extras, x)
}

// save writes the listing, and makes dir the entry of it.
func (l *listing) save(ctx context.Context, w repo.RepositoryWriter, dir *snapshot.DirEntry) (err error) {
	sum := &kopiafs.DirectorySummary{TotalDirCount: 1, MaxModTime: dir.ModTime}
	for _, e := range l.Entries {
		sum.MaxModTime = max(sum.MaxModTime, e.ModTime)
		switch {
		case e.DirSummary != nil:
			sum.TotalFileSize += e.DirSummary.TotalFileSize
			sum.TotalFileCount += e.DirSummary.TotalFileCount
			sum.TotalSymlinkCount += e.DirSummary.TotalSymlinkCount
			sum.TotalDirCount += e.DirSummary.TotalDirCount
		case e.Type == snapshot.EntryTypeSymlink:
			sum.TotalSymlinkCount++
		default:
			sum.TotalFileSize += e.FileSize
			sum.TotalFileCount++
		}
	}
	l.StreamType, l.Summary = "kopia:directory", sum
	dir.Type, dir.DirSummary, dir.FileSize = snapshot.EntryTypeDirectory, sum, sum.TotalFileSize
	dir.ObjectID, err = putJSON(ctx, w, listingObject, *l)
	return err
}

// Kopia keeps a mode as Go does.
var specialBits = map[uint32]fs.FileMode{unix.S_ISUID: fs.ModeSetuid, unix.S_ISGID: fs.ModeSetgid, unix.S_ISVTX: fs.ModeSticky}

func permissionsOf(mode uint32) snapshot.Permissions {
	p := fs.FileMode(mode).Perm()
	for bit, flag := range specialBits {
		if mode&bit != 0 {
			p |= flag
		}
	}
	return snapshot.Permissions(p)
}

func modeOf(e *snapshot.DirEntry, x extra) uint32 {
	mode := uint32(fs.FileMode(e.Permissions).Perm())
	for bit, flag := range specialBits {
		if fs.FileMode(e.Permissions)&flag != 0 {
			mode |= bit
		}
	}
	switch e.Type {
	case snapshot.EntryTypeDirectory:
		return mode | unix.S_IFDIR
	case snapshot.EntryTypeSymlink:
		return mode | unix.S_IFLNK
	}
	return mode | cmp.Or(x.Node, unix.S_IFREG)
}
