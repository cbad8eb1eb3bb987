//go:build linux

package btrfs

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// Quotas is the state of a whole filesystem's quotas.
type Quotas int

// The states.
const (
	Off Quotas = iota
	// Exact quotas count all that each subvolume refers to.
	Exact
	// Simple quotas count a block only for the subvolume that wrote it, so a snapshot starts at zero.
	Simple
	// Stale counts are wrong until a rescan has run.
	Stale
)

// NoLimit lifts a limit.
const NoLimit = -1

// limitsReferenced is the flag of a limit on all that a subvolume refers to, shared or not.
const limitsReferenced = 1

// QuotasOf returns the state of the filesystem that holds f, as of its last commit.
// The error is EPERM without CAP_SYS_ADMIN, which everything in this file takes.
func QuotasOf(f *os.File) (Quotas, error) {
	const on, rescanning, inconsistent, simple = 1, 2, 4, 8
	status, found, err := search(f, quotaTree, 0, quotaStatusItem, 0, 0)
	switch flags := status[2]; {
	case errors.Is(err, unix.ENOENT):
		return Off, nil
	case err != nil || !found || flags&on == 0:
		return Off, err
	case flags&simple != 0:
		return Simple, nil
	case flags&(rescanning|inconsistent) != 0:
		return Stale, nil
	}
	return Exact, nil
}

// EnableQuotas turns quotas on for the whole filesystem, for good. The kernel then counts what is there, in the background.
func EnableQuotas(f *os.File) error {
	const enable = 1
	args := struct{ command, _ uint64 }{command: enable}
	return ioctl(f, "turn on quotas", read|write, quotaControl, &args)
}

// Rescan has the kernel count again in the background, unless it is doing so.
func Rescan(f *os.File) error {
	if err := ioctl(f, "rescan quotas", write, quotaRescan, new([8]uint64)); !errors.Is(err, unix.EINPROGRESS) {
		return err
	}
	return nil
}

// Qgroup is what quotas know of one subvolume, in bytes.
type Qgroup struct {
	// Used counts data and metadata, as of the last commit.
	Used  int64
	Limit int64
}

// QgroupOf returns the qgroup of a subvolume. Quotas must be on.
func QgroupOf(top *os.File) (Qgroup, error) {
	id, err := idOf(top)
	if err != nil {
		return Qgroup{}, err
	}
	info, _, err := search(top, quotaTree, 0, qgroupInfoItem, id, id)
	if err != nil {
		return Qgroup{}, err
	}
	group := Qgroup{Used: int64(info[1]), Limit: NoLimit}
	limit, _, err := search(top, quotaTree, 0, qgroupLimitItem, id, id)
	if limit[0]&limitsReferenced != 0 {
		group.Limit = int64(limit[1])
	}
	return group, err
}

// SetLimit makes writes to a subvolume fail with EDQUOT past this many bytes. It is durable after Commit.
func SetLimit(top *os.File, bytes int64) error {
	// The qgroup with ID 0 is that of the open subvolume.
	args := struct {
		_, flags, referenced uint64
		_                    [3]uint64
	}{flags: limitsReferenced, referenced: uint64(bytes)}
	return ioctl(top, "limit subvolume", read, qgroupLimit, &args)
}
