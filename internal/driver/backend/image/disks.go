//go:build linux

package image

import (
	"context"
	"errors"
	"math"

	"github.com/stowage/stowage/internal/driver/backend"
	"github.com/stowage/stowage/internal/driver/store"
)

// ReadDisk implements backend.Disks.
func (*Backend) ReadDisk(ctx context.Context, job backend.Job) (backend.DiskSource, error) {
	from, err := openSource(ctx, job)
	if err != nil {
		return nil, err
	}
	return from, nil
}

// Record implements backend.DiskSource.
func (s *source) Record() store.Record { return s.entry.Record }

// WriteDisk implements backend.Disks.
func (b *Backend) WriteDisk(v *store.Entry, whole bool) (backend.DiskTarget, error) {
	own := *v
	// The file may have grown past its record.
	base, err := b.openTarget(&own, math.MaxInt64)
	if err != nil {
		return nil, err
	}
	j := &journal{base: base}
	err = base.Extend(v.Size)
	if err == nil {
		err = j.recover()
	}
	switch {
	case err != nil:
		return nil, errors.Join(err, base.Close())
	case whole:
		return j, nil
	}
	return inPlace{base}, nil
}

type inPlace struct{ *target }

func (t inPlace) Apply() error { return t.Sync() }
