//go:build linux || darwin

// Package backend is what the CSI services need of a way to keep volumes. Packages image and directory are the two ways.
package backend

import (
	"context"
	"time"

	"github.com/stowage/stowage/internal/driver/copier"
	"github.com/stowage/stowage/internal/driver/filecopy"
	"github.com/stowage/stowage/internal/driver/store"
)

// Backend keeps the data of one pool's volumes. The caller holds the lock of each entry that it passes,
// except to Shows, Usage and Problems.
type Backend interface {
	Traits() Traits

	Create(ctx context.Context, draft *store.Entry) error
	// Copy makes draft a durable copy of the job's source, which is of this back end but may lie in another pool.
	// It sets the draft's Created to the instant that the copy shows, and raises its Size if the source has grown past it.
	Copy(ctx context.Context, draft *store.Entry, job Job) error
	// Begin starts a copy whose instant is the caller's to choose, so that several volumes can share one.
	Begin(ctx context.Context, draft *store.Entry, job Job) (*Copying, error)
	Grow(v *store.Entry, size int64) error
	GrowFilesystem(v *store.Entry) error

	Stage(v *store.Entry, path string, options []string) error
	Unstage(v *store.Entry, path string) error
	// Publish takes an empty staging path for an inline volume.
	Publish(v *store.Entry, staging, target string, options []string) error
	Unpublish(v *store.Entry, target string) error
	// Release lets go of a volume that is published nowhere, or fails with store.ErrInUse.
	Release(v *store.Entry) error
	// Thaw ends a freeze that an earlier process left.
	Thaw(v *store.Entry) error
	// Maintain is called at start and every half minute. It must be quick, because mounts wait for it.
	Maintain(v *store.Entry) error

	Shows(v *store.Entry, path string) (bool, error)
	Usage(v *store.Entry, path string) (store.Usage, error)
	// Problems is called for health checks, and every half minute. Each new problem becomes an event on the volume's claim.
	Problems(v *store.Entry) ([]store.Problem, error)
}

// Copying is a copy that has begun. It has either a Disk or a Tree, which the caller brings to an instant.
type Copying struct {
	Disk *copier.Copy
	Tree *filecopy.Mirror
	// End then leaves the draft as Copy would.
	End func(instant time.Time) error
	// Close is called whatever the outcome.
	Close func() error
}

// Traits say which requests a back end can meet.
type Traits struct {
	// Devices means that a volume is a device: it is raw or holds a filesystem of its own, which the node must grow.
	Devices bool
	// Reserves means that a volume which is not thin takes all of its space when it is made.
	Reserves bool
	// Units are what a volume's size may be a multiple of, best first.
	Units []int64
}

// Job is one copy, as the back end that makes it sees it.
type Job interface {
	// Source locks the source, and returns it as it is now. Mounting and growing it wait for unlock, so hold it only
	// for moments. Between them the source may be staged, unstaged or grown, but it is neither deleted nor rolled back.
	Source(ctx context.Context) (from *store.Entry, unlock func(), err error)
	// Resumed reports that the draft holds what an interrupted attempt left. None of that can be trusted unread.
	Resumed() bool
	// Progress says how many bytes are copied, and how many there will be as far as is known.
	Progress(done, total int64)
	// Froze says for how long the source's writes were blocked, once for each freeze.
	Froze(length time.Duration)
	// Warn tells the source's owner, in an event. The reason is one CamelCase word.
	Warn(reason, message string)
}
