//go:build linux || darwin

package store

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/stowage/stowage/internal/host/remove"
)

// A copy is built under drafts/, which unlike scratch/ outlives a restart, so that the copy can go on.
const draftsDir = "drafts"

// DraftName names the draft that is built for a purpose, such as a snapshot, under a valid ID.
func DraftName(purpose, id string) string { return purpose + "-" + id }

// Draft reads the draft of that name, which is to become the entry that its record names.
func (s *Store) Draft(name string, kind Kind) (*Entry, error) {
	dir := filepath.Join(s.Root, draftsDir, name)
	data, err := readFile(filepath.Join(dir, recordFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("draft %s: %w", name, ErrNotFound)
	}
	if err != nil {
		return nil, err
	}
	record, err := parseRecord(data, s.Mode)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", dir, err)
	}
	return &Entry{Kind: kind, ID: IDFor(record.Name), Dir: dir, Pool: s.Pool, Record: record}, nil
}

// BeginDraft returns a draft with this record. It holds the data of an earlier attempt, if that was at the same thing.
func (s *Store) BeginDraft(name string, kind Kind, record Record) (_ *Entry, resumed bool, _ error) {
	e := &Entry{Kind: kind, ID: IDFor(record.Name), Dir: filepath.Join(s.Root, draftsDir, name), Pool: s.Pool, Record: record}
	if old, err := s.Draft(name, kind); err == nil && sameGoal(old.Record, record) {
		return e, true, s.Save(e)
	}
	if err := s.DropDraft(name); err != nil {
		return nil, false, err
	}
	if err := os.Mkdir(e.Dir, 0o700); err != nil {
		return nil, false, err
	}
	return e, false, s.Save(e)
}

func sameGoal(a, b Record) bool {
	return a.Name == b.Name && a.Source == b.Source && a.Backend == b.Backend && a.Size <= b.Size &&
		a.Thin == b.Thin && a.Block == b.Block && a.Filesystem == b.Filesystem
}

// DropDraft removes a draft, if there is one.
func (s *Store) DropDraft(name string) error {
	dir := filepath.Join(s.Root, draftsDir, name)
	// With its record gone, what a crash leaves of it is never resumed.
	if err := os.Remove(filepath.Join(dir, recordFile)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return remove.Tree(dir)
}

// Drafts returns the names of all drafts.
func (s *Store) Drafts() ([]string, error) {
	files, err := os.ReadDir(filepath.Join(s.Root, draftsDir))
	var names []string
	for _, file := range files {
		names = append(names, file.Name())
	}
	return names, err
}

// Replace puts a whole draft in the place of an entry, in one step. The entry's data is left in the draft's place.
func (s *Store) Replace(e, draft *Entry) error {
	if err := remove.RefuseMounts(e.Dir); err != nil {
		return err
	}
	if err := s.Save(draft); err != nil {
		return err
	}
	if err := exchange(e.Dir, draft.Dir); err != nil {
		return fmt.Errorf("exchange %s and %s: %w", e.Dir, draft.Dir, err)
	}
	e.Record = draft.Record
	return errors.Join(Sync(filepath.Dir(e.Dir)), Sync(filepath.Dir(draft.Dir)))
}
