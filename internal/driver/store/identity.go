//go:build linux || darwin

package store

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
)

// An identity file lies outside its store. A disk that is not mounted leaves an empty directory,
// and only this tells that from a store that has yet to be made.
type identity struct {
	Version int    `json:"version"`
	ID      string `json:"id"`
	// Path is where the store was last served from, for messages.
	Path string `json:"path"`
}

const identityVersion = 1

// ErrWrongStore means that a directory does not hold the store that was served before.
var ErrWrongStore = errors.New("the store that was served before is not there")

// Expect fails unless dir holds the store that the identity file names. With no such file, anything will do.
func Expect(file, dir string) error {
	want, err := readIdentity(file)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	found, err := Inspect(dir)
	holds := "another store"
	switch {
	case dir == "":
		holds = "no longer one of the driver's pools"
		return fmt.Errorf("%w: %s is %s. Name it again, or give up its volumes by deleting %s", ErrWrongStore, want.Path, holds, file)
	case errors.Is(err, fs.ErrNotExist):
		holds = "no store"
	case err != nil:
		return err
	case found.ID == want.ID:
		return nil
	}
	return fmt.Errorf("%w: %s holds %s, and the one with ID %s was last at %s. Mount its disk and restart the driver, "+
		"or give up its volumes by deleting %s", ErrWrongStore, dir, holds, want.ID, want.Path, file)
}

func readIdentity(file string) (id identity, _ error) {
	data, err := readFile(file)
	if err != nil {
		return identity{}, err
	}
	if err := json.Unmarshal(data, &id); err != nil {
		return identity{}, fmt.Errorf("%s: %w", file, err)
	}
	if id.Version != identityVersion {
		return identity{}, fmt.Errorf("%s: format version %d, but this Stowage reads version %d", file, id.Version, identityVersion)
	}
	return id, nil
}

// Remember writes the store's identity file, durably.
func (s *Store) Remember(file string) error {
	id := identity{Version: identityVersion, ID: s.ID, Path: s.Root}
	if old, err := readIdentity(file); err == nil && old == id {
		return nil
	}
	data, err := json.Marshal(id)
	if err != nil {
		return err
	}
	dir := filepath.Dir(file)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	if err := renameio.WriteFile(file, append(data, '\n'), 0o600, renameio.WithTempDir(dir)); err != nil {
		return err
	}
	return errors.Join(Sync(dir), Sync(filepath.Dir(dir)))
}
