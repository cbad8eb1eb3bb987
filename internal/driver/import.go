//go:build linux || darwin

package driver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/stowage/stowage/internal/driver/backend"
	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/driver/filecopy"
	"github.com/stowage/stowage/internal/driver/store"
)

func (s *service) importDirectory(ctx context.Context, in control.Importing) (control.Transfer, error) {
	if err := checkCopyID(in.Copy); err != nil {
		return control.Transfer{}, err
	}
	switch in.Step {
	case control.Abandon:
		s.errands.end(forCopy(in.Copy))
		return s.dropCopy(ctx, in.Copy)
	case control.Follow, control.HandOver:
	default:
		return control.Transfer{}, invalid("unknown step %.40q", in.Step)
	}
	wanted := control.Outgoing{Volume: in.Copy, Copy: in.Copy, Step: in.Step}
	state, err := s.errands.ask(s.life, wanted, func(ctx context.Context, e *errand) error { return s.attemptImport(ctx, e, in) })
	if v, err := s.pools.get(store.Volume, in.Copy); err == nil {
		state.Size = v.Size
	}
	return state, err
}

func (s *service) attemptImport(ctx context.Context, e *errand, in control.Importing) error {
	v, err := s.pools.existing(store.Volume, in.Copy)
	if err == nil && (v == nil || v.Role.IsCopy()) {
		err = s.importFiles(ctx, e, in)
	}
	if err == nil {
		e.reach(control.HandedOver)
	}
	return err
}

func (s *service) importFiles(ctx context.Context, e *errand, in control.Importing) error {
	dir, err := s.imports.open(in.Path, s.pools)
	if err != nil {
		return err
	}
	defer func() { _ = dir.Close() }()
	// Going through the descriptor keeps to the directory that was checked.
	from := fmt.Sprintf("/proc/self/fd/%d/.", dir.Fd())
	size, err := filecopy.Measure(ctx, from)
	if err != nil {
		return err
	}
	if size.Bytes > in.Size {
		return tooSmall(in, size)
	}
	v, to, err := s.openImport(ctx, in)
	if err != nil {
		return err
	}
	mirror := filecopy.Mirror{From: from, To: to, Progress: tally(e, size.Bytes)}
	if v.Thin || !s.backendOf(v).Traits().Reserves {
		mirror.Room = s.pools.of(v).HasRoom
	}
	pass := func() error {
		_, err := mirror.Pass(ctx)
		return cmp.Or(err, mirror.Sync())
	}
	err = e.follow(ctx, treeRest, pass, func() (bool, error) {
		if e.asked().Step != control.HandOver {
			return false, nil
		}
		// This fails if anything still writes to the directory.
		_, err := mirror.Settle(ctx)
		return true, err
	})
	if errors.Is(err, unix.ENOSPC) && s.backendOf(v).Traits().Devices || errors.Is(err, unix.EDQUOT) {
		size, _ = filecopy.Measure(ctx, from)
		return tooSmall(in, size)
	}
	if err != nil {
		return err
	}
	return s.changeVolume(ctx, v.ID, func(v *store.Entry) error {
		v.Role = store.Live
		return s.backendOf(v).Unstage(v, importMount(v))
	})
}

// tooSmall names a size with room for a filesystem's own tables, and for an inode in every 16 KiB as ext4 has.
func tooSmall(in control.Importing, data filecopy.Size) error {
	const tables = 64 * mebibyte
	needed := max(data.Bytes, data.Files*16<<10, in.Size)/4*5 + tables
	return status.Errorf(codes.OutOfRange, "%q holds %s in %d files, which does not fit in %s: it needs %s",
		in.Path, store.Bytes(data.Bytes), data.Files, store.Bytes(in.Size), store.Bytes(needed))
}

// importMount is where the driver itself has an incoming volume while it fills it.
func importMount(v *store.Entry) string { return filepath.Join(v.Dir, "import") }

// openImport returns the volume, and the directory at which its files can be written.
func (s *service) openImport(ctx context.Context, in control.Importing) (_ *store.Entry, dir string, _ error) {
	c, err := parseClass(in.Parameters)
	if err != nil {
		return nil, "", err
	}
	unlock, err := s.lock(ctx, store.Volume, in.Copy)
	if err != nil {
		return nil, "", err
	}
	defer unlock()
	v, err := s.ensureVolume(ctx, wantedVolume{
		Record: store.Record{Name: in.Copy, Claim: in.Claim, Backend: c.backend, Thin: c.thin, Role: store.Incoming},
		pool:   c.pool, capacity: &csi.CapacityRange{RequiredBytes: in.Size},
		capabilities: []*csi.VolumeCapability{{
			AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
			AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{FsType: in.Filesystem}},
		}},
	})
	if err != nil {
		return nil, "", err
	}
	if v.Role != store.Incoming {
		return nil, "", status.Errorf(codes.AlreadyExists, "volume %s exists, and is no import", v.ID)
	}
	if trees, ok := s.backendOf(v).(backend.Trees); ok {
		return v, trees.Tree(v), nil
	}
	return v, importMount(v), s.backendOf(v).Stage(v, importMount(v), []string{"nodev", "nosuid", "noexec"})
}
