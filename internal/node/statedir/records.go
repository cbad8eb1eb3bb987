//go:build linux

package statedir

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/stowage/stowage/internal/rules/podvolumes"
)

type record struct {
	Version int `json:"version"`
	podvolumes.Mount
}

const uidPattern = `[0-9A-Za-z-]+`

// A record's name repeats the three facts that keep a mount safe when its content is lost.
var recordName = regexp.MustCompile(`^(` + uidPattern + `)_([0-9a-z-]+)_([0-9a-f]{32})\.json$`)

// RecordFile returns the file that holds a mount's record.
func (d *Dir) RecordFile(m podvolumes.Mount) string {
	return d.path("records", fmt.Sprintf("%s_%s_%s.json", m.Pod, m.Name, m.Volume))
}

// Record notes that a mount may exist from now on.
func (d *Dir) Record(m podvolumes.Mount) error {
	text, err := json.Marshal(record{Version, m})
	if err != nil {
		return err
	}
	return d.write(d.RecordFile(m), text)
}

// Forget removes a record. It needs no room on the disk. If a power cut undoes it, the teardown is repeated.
func (d *Dir) Forget(m podvolumes.Mount) error { return remove(d.RecordFile(m)) }

func (d *Dir) marker(m podvolumes.Mount) string {
	return filepath.Join(d.pod(m.Pod), m.Name+".mounted")
}

// MarkMounted notes that a mount's setup is finished. Losing the mark only makes the setup repeat.
func (d *Dir) MarkMounted(m podvolumes.Mount) error { return os.WriteFile(d.marker(m), nil, 0o600) }

// UnmarkMounted takes the mark away.
func (d *Dir) UnmarkMounted(m podvolumes.Mount) error { return remove(d.marker(m)) }

// Entry is a record as it was found.
type Entry struct {
	podvolumes.Mount
	// Finished is true if the mount was marked as mounted.
	Finished bool
	// Damage is set if the record cannot be read. Then the mount has only its Pod, Name and Volume.
	Damage error
}

// Records returns every record, and removes the temporary files of writes that were cut short.
func (d *Dir) Records() ([]Entry, error) {
	files, err := os.ReadDir(d.path("records"))
	if err != nil {
		return nil, err
	}
	var entries []Entry
	for _, file := range files {
		path := d.path("records", file.Name())
		if strings.HasPrefix(file.Name(), ".") {
			// It does no harm if it stays.
			_ = remove(path)
		}
		parts := recordName.FindStringSubmatch(file.Name())
		if parts == nil {
			continue
		}
		entry := Entry{Mount: podvolumes.Mount{Pod: types.UID(parts[1]), Name: parts[2], Volume: podvolumes.VolumeID(parts[3])}}
		text, err := readRegular(path)
		if err == nil {
			entry.Mount, err = parseRecord(text, entry.Mount)
		}
		if err != nil {
			entry.Damage = fmt.Errorf("%s is damaged: %w", path, err)
		}
		_, err = os.Lstat(d.marker(entry.Mount))
		entry.Finished = err == nil
		entries = append(entries, entry)
	}
	return entries, nil
}

// parseRecord returns named if the text is not a record of that mount. Its fields become paths, and
// decide whether a directory is emptied, so all of them are checked.
func parseRecord(text []byte, named podvolumes.Mount) (podvolumes.Mount, error) {
	var r record
	if err := json.Unmarshal(text, &r); err != nil {
		return named, err
	}
	otherKinds := []podvolumes.Kind{podvolumes.CSI, podvolumes.HostPath, podvolumes.Local, podvolumes.EmptyDir}
	badName := func(name string) bool { return len(validation.IsDNS1123Subdomain(name)) > 0 }
	switch {
	case r.Version != Version:
		return named, fmt.Errorf("it has format version %d, and this program knows only version %d", r.Version, Version)
	case r.Pod != named.Pod || r.Name != named.Name || r.Volume != named.Volume:
		return named, errors.New("its content does not match its name")
	case badName(r.Namespace) || badName(r.PodName):
		return named, errors.New("the pod's name is invalid")
	case slices.ContainsFunc(r.SubPaths, func(s podvolumes.SubPath) bool { return badName(s.Container) }):
		return named, errors.New("a container's name is invalid")
	case r.Kind == podvolumes.CSI && (r.Driver == "" || r.Handle == ""):
		return named, errors.New("the driver or the volume handle is missing")
	case !r.Kind.HoldsFiles() && !slices.Contains(otherKinds, r.Kind):
		return named, fmt.Errorf("the kind %q is unknown", r.Kind)
	}
	return r.Mount, nil
}
