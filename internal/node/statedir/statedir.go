//go:build linux

// Package statedir is the node agent's directory: where things are in it, and the files that let an
// agent pick up where another was killed.
//
//	state.json                  the format's version, and the node's name
//	records/UID_NAME_ID.json    one for each mount, from before its first step until after its last
//	pods/UID/volumes/NAME       a pod's volume
//	pods/UID/NAME.mounted       says that the volume's setup was finished
//	volumes/NAMESPACE/POD       a link to pods/UID/volumes, from when all are usable until the last is unmounted
//	volumes/NAMESPACE/.POD      that link, while it is hidden
//	staging/ID                  a volume's one staged copy
//	staging/UID_NAME.loop       names the loop device through which a pod reads a read-only device
//	manifests/FILE              the last good text of a static manifest
package statedir

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"sync"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// Version is the format that this program reads and writes.
const Version = 1

// passable directories can be walked through by all, and listed only by the agent's user.
const passable = 0o711

// writers bounds the threads that wait for the disk at once.
const writers = 16

// Dir is a state directory that this process alone has open.
type Dir struct {
	root  string
	lock  *os.File
	turns chan struct{}
	names sync.Mutex
}

type header struct {
	Version int    `json:"version"`
	Node    string `json:"node"`
}

// Open locks a node's state directory, which it creates if need be.
func Open(path, node string) (*Dir, error) {
	d := &Dir{turns: make(chan struct{}, writers)}
	if err := d.open(path, node); err != nil {
		if d.lock != nil {
			err = errors.Join(err, d.Close())
		}
		return nil, fmt.Errorf("open the state directory %s: %w", path, err)
	}
	return d, nil
}

func (d *Dir) open(path, node string) (err error) {
	path, err = filepath.Abs(path)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), passable); err != nil {
		return err
	}
	if err := mkdir(path, passable); err != nil {
		return err
	}
	// The kernel lists mounts by their real paths.
	d.root, err = filepath.EvalSymlinks(path)
	if err != nil {
		return err
	}
	d.lock, err = os.Open(d.root)
	if err != nil {
		return err
	}
	if err := unix.Flock(int(d.lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		return errors.New("another agent is using it")
	} else if err != nil {
		return err
	}
	if err := d.checkHeader(node); err != nil {
		return err
	}
	for name, mode := range map[string]fs.FileMode{
		"pods": passable, "volumes": passable, "records": 0o700, "staging": 0o700, "manifests": 0o700,
	} {
		if err := mkdir(d.path(name), mode); err != nil {
			return err
		}
	}
	return d.lock.Sync()
}

// checkHeader keeps an agent from mistaking another node's pods for deleted ones, and another program's
// files for its own.
func (d *Dir) checkHeader(node string) error {
	file := d.path("state.json")
	text, err := os.ReadFile(file)
	if errors.Is(err, fs.ErrNotExist) {
		_, noPods := os.Lstat(d.path("pods"))
		if _, noRecords := os.Lstat(d.path("records")); noPods == nil && noRecords != nil {
			return errors.New("it holds another program's pods directory")
		}
		text, err = json.Marshal(header{Version, node})
		if err != nil {
			return err
		}
		return d.write(file, text)
	}
	if err != nil {
		return err
	}
	return matchHeader(file, text, node)
}

func matchHeader(file string, text []byte, node string) error {
	var h header
	switch err := json.Unmarshal(text, &h); {
	case err != nil:
		return fmt.Errorf("%s is damaged (%w): nothing was changed; "+
			"if this is the directory of node %s, remove that file and start again", file, err, node)
	case h.Version != Version:
		return fmt.Errorf("it has format version %d, and this program knows only version %d", h.Version, Version)
	case h.Node != node:
		return fmt.Errorf("it belongs to node %q, not %q", h.Node, node)
	}
	return nil
}

// Close lets another agent open the directory.
func (d *Dir) Close() error { return d.lock.Close() }

// Root returns the directory's real, absolute path.
func (d *Dir) Root() string { return d.root }

func (d *Dir) path(elements ...string) string {
	return filepath.Join(append([]string{d.root}, elements...)...)
}

func (d *Dir) pod(uid types.UID) string { return d.path("pods", string(uid)) }

// Volumes returns the directory of a pod's mount points.
func (d *Dir) Volumes(uid types.UID) string { return d.path("pods", string(uid), "volumes") }

// Named returns a pod's stable directory.
func (d *Dir) Named(namespace, pod string) string { return d.path("volumes", namespace, pod) }

// Target returns where a volume is mounted for its pod.
func (d *Dir) Target(m podvolumes.Mount) string { return filepath.Join(d.Volumes(m.Pod), m.Name) }

// SubPathTarget returns where a part of a volume is mounted. No volume's name has a dot.
func (d *Dir) SubPathTarget(m podvolumes.Mount, sub podvolumes.SubPath) string {
	return d.Target(m) + "." + sub.Container + "." + strconv.Itoa(sub.Index)
}

// Staging returns where a volume is staged.
func (d *Dir) Staging(m podvolumes.Mount) string { return d.path("staging", string(m.Volume)) }

// View returns the name of the loop device through which a pod reads a read-only device.
func (d *Dir) View(m podvolumes.Mount) string {
	return filepath.Join(Views(d.root), string(m.Pod)+"_"+m.Name)
}

// Views returns the directory in which a state directory has the names that View returns.
func Views(root string) string { return filepath.Join(root, "staging") }

// write replaces a file whole or not at all, and returns once that would survive a power cut.
func (d *Dir) write(file string, text []byte) error {
	d.turns <- struct{}{}
	defer func() { <-d.turns }()
	parent := filepath.Dir(file)
	if err := renameio.WriteFile(file, text, 0o600, renameio.WithTempDir(parent)); err != nil {
		return err
	}
	directory, err := os.Open(parent)
	if err != nil {
		return err
	}
	return errors.Join(directory.Sync(), directory.Close())
}

// mkdir makes a directory whatever the umask, and leaves one that exists as it is.
func mkdir(path string, mode fs.FileMode) error {
	if err := os.Mkdir(path, mode); errors.Is(err, fs.ErrExist) {
		return nil
	} else if err != nil {
		return err
	}
	return os.Chmod(path, mode)
}

// remove unlinks a file or an empty directory, if it is there.
func remove(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// readRegular is os.ReadFile, but does not wait on a FIFO.
func readRegular(path string) ([]byte, error) {
	info, err := os.Stat(path)
	if err == nil && !info.Mode().IsRegular() {
		return nil, errors.New("it is not a regular file")
	}
	return os.ReadFile(path)
}
