//go:build linux

package image

import (
	"errors"
	"os"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"

	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/host/loop"
	"github.com/stowage/stowage/internal/host/mounts"
)

// Usage measures a volume that appears at path.
func (*Backend) Usage(v *store.Entry, path string) (store.Usage, error) {
	if v.Block {
		return store.Usage{Bytes: store.Amount{Total: v.Size}}, nil
	}
	return store.UsageAt(path)
}

// Problems returns what is wrong with the volume.
func (b *Backend) Problems(v *store.Entry) ([]store.Problem, error) {
	problems := b.store.CheckData(v)
	space, err := b.store.Space()
	if err != nil {
		return nil, err
	}
	if v.Thin && space.Free == 0 {
		message := "the volume is thin, and its pool has no room left but its reserve, so writes may soon fail"
		problems = append(problems, store.Problem{Reason: "StoreFull", Message: message})
	}
	devices, err := loop.Find(v.Image())
	if err != nil || len(devices) == 0 || v.Block {
		return problems, err
	}
	if count, err := os.ReadFile(ext4Setting(devices[0], "errors_count")); err == nil && strings.TrimSpace(string(count)) != "0" {
		const message = "ext4 has recorded errors, and is checked at its next mount"
		problems = append(problems, store.Problem{Reason: "FilesystemErrors", Message: message})
	}
	found, err := mounts.Of(devices[0].Number)
	if slices.ContainsFunc(found, turnedReadOnly) {
		const message = "the filesystem has turned read-only, as ext4 does after an error, and stays so until its next mount"
		problems = append(problems, store.Problem{Reason: "FilesystemReadOnly", Message: message})
	}
	if len(found) > 0 {
		if _, err := os.Lstat(found[0].Mountpoint); err != nil && !errors.Is(err, os.ErrNotExist) {
			problems = append(problems, store.Problem{Severity: store.Inaccessible, Reason: "FilesystemShutDown", Message: err.Error()})
		}
	}
	return problems, err
}

// turnedReadOnly reports a mount for writing whose filesystem takes none. Newer kernels mark ext4 emergency_ro in place of ro.
func turnedReadOnly(m *mountinfo.Info) bool {
	filesystem := strings.Split(m.VFSOptions, ",")
	return strings.HasPrefix(m.Options, "rw") && (slices.Contains(filesystem, "ro") || slices.Contains(filesystem, "emergency_ro"))
}

// Maintain puts right what a crash or a workload has left: a frozen filesystem,
// growth half done, holes in a reservation, or a device that is no longer mounted anywhere.
func (b *Backend) Maintain(v *store.Entry) error {
	return errors.Join(b.Thaw(v), b.settleSize(v), restoreReservation(v), b.detachLeftover(v))
}

func restoreReservation(v *store.Entry) error {
	return withImage(v.Image(), os.O_RDWR, func(f *os.File) error { return reserve(f, v) })
}
