//go:build linux || darwin

package store

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

const (
	groupsDir    = "groups"
	groupSuffix  = ".json"
	groupVersion = 1
)

// Group records snapshots that show one instant. They may lie in several pools, so no one rename can make or delete them.
type Group struct {
	Version int    `json:"version"`
	ID      string `json:"id"`
	// Snapshots holds the members' IDs.
	Snapshots []string `json:"snapshots"`
	// Whole is set after the last member is in place, and cleared before the first is deleted.
	// The members of a group that a crash left without it are nobody's data.
	Whole bool `json:"whole"`
}

func (v *View) groupFile(id string) string { return filepath.Join(v.Root, groupsDir, id+groupSuffix) }

// Group reads the record of a group.
func (v *View) Group(id string) (g Group, err error) {
	data, err := []byte(nil), fs.ErrNotExist
	if ValidID(id) {
		data, err = readFile(v.groupFile(id))
	}
	if errors.Is(err, fs.ErrNotExist) {
		return g, fmt.Errorf("group snapshot %q: %w", id, ErrNotFound)
	} else if err != nil {
		return g, err
	}
	// A record that says nothing of being whole must not get its members deleted.
	g.Whole = true
	err = json.Unmarshal(data, &g)
	switch {
	case err != nil:
	case g.Version != groupVersion:
		err = fmt.Errorf("format version %d, but this Stowage reads version %d", g.Version, groupVersion)
	case g.ID != id || len(g.Snapshots) == 0:
		err = errors.New("it names another group, or no snapshots")
	default:
		return g, nil
	}
	return Group{}, fmt.Errorf("%s: %w", v.groupFile(id), err)
}

// Groups returns the IDs of all groups.
func (v *View) Groups() (ids []string, _ error) {
	files, err := os.ReadDir(filepath.Join(v.Root, groupsDir))
	for _, file := range files {
		if id, ok := strings.CutSuffix(file.Name(), groupSuffix); ok && ValidID(id) {
			ids = append(ids, id)
		}
	}
	return ids, err
}

// SaveGroup writes a group's record, atomically and durably.
func (s *Store) SaveGroup(g Group) error {
	g.Version = groupVersion
	return writeJSON(s, s.groupFile(g.ID), g)
}

// ForgetGroup removes the record of a group that has no members left.
func (s *Store) ForgetGroup(g Group) error {
	if err := os.Remove(s.groupFile(g.ID)); err != nil {
		return err
	}
	return Sync(filepath.Join(s.Root, groupsDir))
}
