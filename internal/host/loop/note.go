//go:build linux

package loop

import (
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"strconv"
	"strings"
	"sync"
)

// A device with no file bears no mark of who made it, and the kernel has no way to add one and give
// it a file in one step. So a note beside the file names the device, from before it is added until
// after it is removed. The note is a symbolic link, which appears whole and takes no block of the
// disk. It holds the ID of the boot, since no device outlives that, and so need not be durable.

func notePath(file string) string { return file + ".loop" }

var bootID = sync.OnceValues(func() (string, error) {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id)), err
})

// remember writes the note, unless there is one. A disk that refuses it must not keep the owner from the data.
func (d Device) remember() {
	boot, err := bootID()
	if err == nil {
		err = os.Symlink(boot+":"+strconv.Itoa(d.index), notePath(d.file))
	}
	if err != nil && !errors.Is(err, fs.ErrExist) {
		slog.Warn("cannot note the loop device, so a crash could leave it behind", "device", d.Path(), "error", err)
	}
}

func (d Device) forget() error {
	if err := os.Remove(notePath(d.file)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// parseNote returns the index that a note names, if add could have chosen it during this boot.
func parseNote(note, boot string) (index int, ok bool) {
	digits, ok := strings.CutPrefix(note, boot+":")
	index, err := strconv.Atoi(digits)
	return index, ok && err == nil && index >= firstIndex && index < firstIndex+indexes
}

// Recall returns the device that Attach made for the file at path, if that still has the file.
// If it was left with no file, it is removed. Nothing else may attach or detach the file meanwhile.
func Recall(path string) (_ Device, ok bool, _ error) {
	note, err := os.Readlink(notePath(path))
	if errors.Is(err, fs.ErrNotExist) {
		return Device{}, false, nil
	}
	boot, bootErr := bootID()
	if bootErr != nil {
		return Device{}, false, bootErr
	}
	index, ok := parseNote(note, boot)
	noted := Device{index: index, file: path}
	if !ok {
		return Device{}, false, noted.forget()
	}
	if d, ok, err := match(noted.Name(), path); err != nil || ok && d.Ours {
		return d, err == nil, err
	}
	if _, err := noted.read("loop/backing_file"); err == nil {
		// Another program took it while it was free, and it is theirs now.
		return Device{}, false, noted.forget()
	}
	return Device{}, false, noted.remove()
}
