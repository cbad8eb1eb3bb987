//go:build linux || darwin

package directory

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/stowage/stowage/internal/driver/filecopy"
	"github.com/stowage/stowage/internal/driver/store"
)

// measure leaves Files at zero where the filesystem keeps the count of bytes.
func (b *Backend) measure(v *store.Entry) (filecopy.Size, error) {
	if bytes, counted := b.subvolumes.used(v.Tree()); counted {
		return filecopy.Size{Bytes: bytes}, nil
	}
	return b.meter.size(v.Tree())
}

// Usage returns what the volume holds, beside its size.
func (b *Backend) Usage(v *store.Entry, _ string) (store.Usage, error) {
	host, err := store.UsageAt(v.Dir)
	if err != nil {
		return store.Usage{}, err
	}
	used, err := b.measure(v)
	usage := store.Usage{
		Bytes: store.Amount{Total: v.Size, Used: used.Bytes, Available: max(0, min(v.Size-used.Bytes, host.Bytes.Available))},
	}
	// btrfs has no number of inodes to run out of.
	if host.Inodes.Total > 0 {
		usage.Inodes = store.Amount{Total: used.Files + host.Inodes.Available, Used: used.Files, Available: host.Inodes.Available}
	}
	return usage, err
}

// Problems returns what is wrong with the volume.
func (b *Backend) Problems(v *store.Entry) ([]store.Problem, error) {
	if problems := b.store.CheckData(v); len(problems) > 0 {
		return problems, nil
	}
	used, err := b.measure(v)
	switch {
	case used.Bytes > v.Size:
		message := fmt.Sprintf("it holds %s, which is more than its size of %s: delete files, or raise the claim's request",
			store.Bytes(used.Bytes), store.Bytes(v.Size))
		return []store.Problem{{Severity: store.Degraded, Reason: "SizeExceeded", Message: message}}, nil
	// A rollback removes the tree that was being walked.
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return []store.Problem{{Severity: store.Degraded, Reason: "SizeUnknown", Message: "it cannot be measured: " + err.Error()}}, nil
	}
	return nil, nil
}
