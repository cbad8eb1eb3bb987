//go:build linux

package image

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/host/loop"
	"github.com/stowage/stowage/internal/host/mounts"
)

// format makes the filesystem of a draft.
func format(ctx context.Context, v *store.Entry) error {
	if v.Filesystem == store.XFS {
		return run(ctx, "mkfs.xfs", "-q", "-K", "-s", "size=4096", v.Image())
	}
	// The file is new, so its journal already reads as zeros. The inode tables are done now, which
	// costs nothing in a file, because the kernel would do them later by punching holes.
	return run(ctx, "mkfs.ext4", "-q", "-F", "-b", "4096", "-m", "0", "-e", "remount-ro",
		"-E", "nodiscard,lazy_itable_init=0,lazy_journal_init=1", v.Image())
}

// ownOptions are the mount options that the driver depends on.
func ownOptions(v *store.Entry) []string {
	if v.Filesystem == store.XFS {
		// A clone has the UUID of its source.
		return []string{"nouuid"}
	}
	// Growth adds inode tables, which the kernel would zero by punching holes.
	return []string{"noinit_itable"}
}

// canGrowMounted reports whether the kernel lets this process grow the filesystem while it is mounted.
func canGrowMounted(v *store.Entry) bool {
	return v.Filesystem == store.XFS || mounts.Capable(unix.CAP_SYS_RESOURCE)
}

// beforeMount checks an ext4 filesystem that is mounted nowhere, and grows it if that cannot be done later.
// Neither step is ever cancelled, since stopping half way is what does harm.
func (b *Backend) beforeMount(v *store.Entry, d loop.Device) error {
	if v.Filesystem != store.Ext4 || v.Fresh && v.FilesystemSize >= v.Size {
		return nil
	}
	grow := v.FilesystemSize < v.Size && !canGrowMounted(v)
	if err := checkExt4(d, grow); err != nil {
		return fmt.Errorf("the filesystem in %s needs repair by hand, and is left as it is: %w", v.Image(), err)
	}
	if !grow {
		return nil
	}
	return b.grown(v, run(context.Background(), "resize2fs", d.Path()))
}

// afterMount finishes what a writable filesystem needs. It is safe to repeat.
func (b *Backend) afterMount(v *store.Entry, d loop.Device, path string) error {
	if v.Filesystem == store.Ext4 {
		// Databases refuse a directory that is not empty. e2fsck makes this one when a repair by hand needs it.
		// Looking first keeps a repeated call from blocking on a frozen filesystem.
		if found := filepath.Join(path, "lost+found"); unix.Access(found, unix.F_OK) == nil {
			_ = unix.Rmdir(found)
		}
		// ext4 zeroes the space around small writes, which the loop device does by punching holes.
		if err := mounts.WriteSysfs(ext4Setting(d, "extent_max_zeroout_kb"), "0"); err != nil {
			return err
		}
	}
	if v.Fresh {
		// Pods run as any user. The directories above keep the host's other users out.
		if err := errors.Join(os.Chmod(path, 0o777), store.Sync(path)); err != nil {
			return err
		}
		v.Fresh = false
		if err := b.store.Save(v); err != nil {
			return err
		}
	}
	if v.FilesystemSize < v.Size && canGrowMounted(v) {
		return b.growMounted(v, d, path)
	}
	return nil
}

func ext4Setting(d loop.Device, name string) string {
	return filepath.Join("/sys/fs/ext4", d.Name(), name)
}

// GrowFilesystem makes a staged volume's device and filesystem as large as its record says.
func (b *Backend) GrowFilesystem(v *store.Entry) error {
	d, err := staged(v)
	if err != nil {
		return err
	}
	if err := errors.Join(b.settleSize(v), d.Resize()); err != nil || v.Block || v.FilesystemSize >= v.Size {
		return err
	}
	if !canGrowMounted(v) {
		return fmt.Errorf("%w while it is mounted: growing ext4 takes CAP_SYS_RESOURCE, which the driver lacks, "+
			"so it grows when its pods are next started", store.ErrState)
	}
	found, err := mounts.Of(d.Number)
	if err != nil {
		return err
	}
	for _, m := range found {
		if m.Root == "/" && strings.HasPrefix(m.Options, "rw") {
			return b.growMounted(v, d, m.Mountpoint)
		}
	}
	return fmt.Errorf("%w: the volume is not mounted for writing", store.ErrState)
}

func (b *Backend) growMounted(v *store.Entry, d loop.Device, path string) error {
	if v.Filesystem == store.XFS {
		return b.grown(v, run(context.Background(), "xfs_growfs", "-d", path))
	}
	return b.grown(v, run(context.Background(), "resize2fs", d.Path()))
}

// grown records the outcome of growing a filesystem, which may have punched holes.
func (b *Backend) grown(v *store.Entry, err error) error {
	if err = errors.Join(err, restoreReservation(v)); err != nil {
		return err
	}
	v.FilesystemSize = v.Size
	return b.store.Save(v)
}

// run runs a filesystem tool. Every path given to one is absolute, so none can pass for an option.
func run(ctx context.Context, program string, args ...string) error {
	return runWith(ctx, func(*exec.Cmd) {}, program, args...)
}

func runWith(ctx context.Context, prepare func(*exec.Cmd), program string, args ...string) error {
	path, err := exec.LookPath(program)
	// Root's PATH under sudo or cron often lacks the sbin directories.
	for _, dir := range []string{"/usr/sbin", "/sbin"} {
		if err != nil {
			path, err = exec.LookPath(filepath.Join(dir, program))
		}
	}
	if err != nil {
		return fmt.Errorf("%w: %s is not installed (ext4 needs e2fsprogs, and xfs needs xfsprogs)", store.ErrState, program)
	}
	cmd := exec.CommandContext(ctx, path, args...)
	prepare(cmd)
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %q", program, err, bytes.TrimSpace(output))
	}
	return nil
}
