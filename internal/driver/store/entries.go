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

const recordFile = "record.json"

func (v *View) locate(kind Kind, id string) *Entry {
	return &Entry{Kind: kind, ID: id, Dir: filepath.Join(v.Root, string(kind), id), Pool: v.Pool}
}

// Guess returns what the files tell of an entry with a valid ID and a damaged record.
func (v *View) Guess(kind Kind, id string) *Entry {
	e := v.locate(kind, id)
	e.Backend = DirectoryBackend
	if _, err := os.Lstat(e.Image()); err == nil {
		e.Backend = ImageBackend
	}
	return e
}

// Get reads one entry. An ID that the store could not have issued is ErrNotFound, and touches no file.
func (v *View) Get(kind Kind, id string) (*Entry, error) {
	if !ValidID(id) {
		return nil, fmt.Errorf("%s %q: %w", kind, id, ErrNotFound)
	}
	e := v.locate(kind, id)
	path := filepath.Join(e.Dir, recordFile)
	data, readErr := readFile(path)
	// Looking at the directory second means that an entry deleted meanwhile is gone, not damaged.
	info, err := os.Lstat(e.Dir)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		// A store whose disk has dropped out must not pass for one with no such entry.
		if _, err := os.Lstat(filepath.Dir(e.Dir)); err != nil {
			return nil, fmt.Errorf("the store is gone: %w", err)
		}
		return nil, fmt.Errorf("%s %q: %w", kind, id, ErrNotFound)
	case err != nil:
		return nil, err
	case !info.IsDir():
		return nil, fmt.Errorf("%s is not a directory", e.Dir)
	case errors.Is(readErr, fs.ErrNotExist):
		data, readErr = readFile(path) // It may have been created meanwhile.
	}
	if readErr != nil {
		return nil, readErr
	}
	e.Record, err = parseRecord(data, v.Mode)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return e, nil
}

// Frozen returns the volumes that have a freeze marker, whatever the state of their records.
func (v *View) Frozen() (frozen []*Entry, _ error) {
	files, err := os.ReadDir(filepath.Join(v.Root, string(Volume)))
	for _, file := range files {
		if _, err := os.Lstat(v.locate(Volume, file.Name()).FreezeMarker()); err != nil {
			continue
		}
		e, err := v.Get(Volume, file.Name())
		if err != nil {
			e = v.Guess(Volume, file.Name())
		}
		frozen = append(frozen, e)
	}
	return frozen, err
}

// Damage is something among the entries that cannot be read as one.
type Damage struct {
	ID  string
	Err error
}

// List returns the entries of a kind in order of ID. One damaged entry does not hide the others.
func (v *View) List(kind Kind) ([]*Entry, []Damage, error) {
	files, err := os.ReadDir(filepath.Join(v.Root, string(kind)))
	if err != nil {
		return nil, nil, err
	}
	var entries []*Entry
	var damaged []Damage
	for _, file := range files {
		e, err := v.Get(kind, file.Name())
		switch {
		case err == nil:
			entries = append(entries, e)
		case !ValidID(file.Name()):
			damaged = append(damaged, Damage{file.Name(), errors.New("the driver did not make this file")})
		case !errors.Is(err, ErrNotFound):
			damaged = append(damaged, Damage{file.Name(), err})
		}
	}
	return entries, damaged, nil
}

// Create has fill put data into a draft, and then makes the draft an entry in one step.
// fill must make its data durable.
func (s *Store) Create(kind Kind, record Record, fill func(draft *Entry) error) (_ *Entry, err error) {
	dir, err := s.Scratch()
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, remove.Tree(dir))
		}
	}()
	e := &Entry{Kind: kind, ID: IDFor(record.Name), Dir: dir, Pool: s.Pool, Record: record}
	if err := fill(e); err != nil {
		return nil, err
	}
	return e, s.Commit(e)
}

// Commit makes a draft with durable data an entry, in one step.
func (s *Store) Commit(draft *Entry) error {
	if err := s.Save(draft); err != nil {
		return err
	}
	dir := s.locate(draft.Kind, draft.ID).Dir
	// os.Rename refuses to replace a directory.
	if err := os.Rename(draft.Dir, dir); err != nil {
		return err
	}
	draft.Dir = dir
	return Sync(filepath.Dir(dir))
}

// Rename saves an entry, and then gives it the ID of another name. Its record keeps the old name until it is next saved.
func (s *Store) Rename(e *Entry, name string) error {
	e.ID = IDFor(name)
	if err := s.Commit(e); err != nil {
		return err
	}
	e.Name = name
	return nil
}

// Save replaces the entry's record, atomically and durably.
func (s *Store) Save(e *Entry) error {
	e.Version = Version
	return writeJSON(s, filepath.Join(e.Dir, recordFile), e.Record)
}

// Delete removes an entry and its data.
func (s *Store) Delete(e *Entry) error {
	if err := remove.RefuseMounts(e.Dir); errors.Is(err, remove.ErrMounted) {
		return fmt.Errorf("%w: %w", ErrInUse, err)
	} else if err != nil {
		return err
	}
	// A rename needs no new inode or block, so it works on a full disk.
	doomed := filepath.Join(s.Root, scratchDir, fmt.Sprintf("deleted-%s-%s", e.Kind, e.ID))
	if err := remove.Tree(doomed); err != nil {
		return err
	}
	if err := s.evenIfFull(func() error { return os.Rename(e.Dir, doomed) }); err != nil {
		return err
	}
	if err := Sync(filepath.Dir(e.Dir)); err != nil {
		return err
	}
	return remove.Tree(doomed)
}

// ScratchRoot is the directory that each start empties.
func (s *Store) ScratchRoot() string { return filepath.Join(s.Root, scratchDir) }

// Scratch makes a directory that the next start removes, unless the caller has.
func (s *Store) Scratch() (string, error) {
	return os.MkdirTemp(s.ScratchRoot(), "new-")
}

func (s *Store) clearScratch() error {
	dir := filepath.Join(s.Root, scratchDir)
	files, err := os.ReadDir(dir)
	for _, file := range files {
		err = errors.Join(err, remove.Tree(filepath.Join(dir, file.Name())))
	}
	return err
}
