//go:build linux || darwin

package store

import (
	"errors"
	"fmt"
	"log/slog"
)

// Backend is how an entry's data is kept.
type Backend string

// The back ends.
const (
	ImageBackend     Backend = "image"
	DirectoryBackend Backend = "directory"
)

// Mode names a default back end, in the words of the driver's --mode.
type Mode string

// The modes.
const (
	Loop      Mode = "loop"
	Directory Mode = "directory"
)

// Backend returns the back end that the mode stands for.
func (m Mode) Backend() Backend {
	if m == Loop {
		return ImageBackend
	}
	return DirectoryBackend
}

// Header describes a store as a whole.
type Header struct {
	Version int `json:"version"`
	// ID tells this store from every other, wherever it is moved. Format 1 has none.
	ID string `json:"id,omitempty"`
	// Mode is the one that the store was made in. It never changes, since it is the back end of each record of format 1.
	Mode Mode `json:"mode"`
	// Node is the node that last served the store.
	Node string `json:"node"`
}

const headerFile = "store.json"

func parseHeader(data []byte) (h Header, _ error) {
	if err := decode(data, &h); err != nil {
		return Header{}, err
	}
	switch {
	case h.Mode != Loop && h.Mode != Directory:
		return Header{}, fmt.Errorf("mode: unknown value %q", h.Mode)
	case h.Version > 1 && h.ID == "":
		return Header{}, errors.New("id: missing")
	}
	return h, nil
}

// migrate rewrites the records of format 1. The header is of format 2 by now, which keeps older drivers out, and Get
// reads both formats. So it may stop anywhere, and it touches neither data nor mounts.
func (s *Store) migrate() {
	for _, kind := range []Kind{Volume, Snapshot} {
		entries, _, err := s.List(kind)
		for _, e := range entries {
			if e.Version < Version {
				err = errors.Join(err, s.Save(e))
			}
		}
		if err != nil {
			slog.Warn("some records stay in the older format until the next start", "store", s.Root, "error", err)
		}
	}
}
