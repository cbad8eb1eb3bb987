//go:build linux

// Package btrfs makes, snapshots, limits and destroys subvolumes, by the ioctls of linux/btrfs.h.
package btrfs

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// topInode is the inode number of every subvolume's top directory.
const topInode = 256

// Holds reports whether an open file lies on btrfs.
func Holds(f *os.File) bool {
	var st unix.Statfs_t
	return unix.Fstatfs(int(f.Fd()), &st) == nil && uint32(st.Type) == unix.BTRFS_SUPER_MAGIC
}

// IsSubvolume reports whether an open directory is the top of a subvolume.
func IsSubvolume(dir *os.File) bool {
	var st unix.Stat_t
	return unix.Fstat(int(dir.Fd()), &st) == nil && st.Ino == topInode && Holds(dir)
}

// Create makes an empty subvolume in parent. It is durable after Commit.
func Create(parent *os.File, name string) error {
	return byName(parent, name, "create subvolume", subvolumeCreate, 0)
}

// Snapshot durably makes a writable subvolume in parent, which holds what source holds at one instant,
// but for the subvolumes inside it. The error is EXDEV if the two lie on different filesystems.
func Snapshot(parent *os.File, name string, source *os.File) error {
	return byName(parent, name, "create snapshot", snapshotCreate, source.Fd())
}

// Destroy removes the subvolume of this name, which is open as top, at once. The kernel frees its space later.
// The error is ENOTEMPTY if it holds another subvolume, and EPERM without the privilege.
func Destroy(parent *os.File, name string, top *os.File) error {
	id, err := idOf(top)
	if err != nil {
		return err
	}
	if err := byName(parent, name, "destroy subvolume", snapshotDestroy, 0); err != nil {
		return err
	}
	// A zero before the ID asks for removal. Older kernels never remove the qgroup themselves.
	// Newer ones refuse this, and remove it once the space is free.
	args := struct{ _, id uint64 }{id: id}
	_ = ioctl(parent, "remove qgroup", write, qgroupCreate, &args)
	return nil
}

// MakeWritable clears a subvolume's read-only flag.
func MakeWritable(top *os.File) error {
	return ioctl(top, "make subvolume writable", write, subvolumeSetFlags, new(uint64))
}

// HasChildren reports whether there is a subvolume inside this one. It takes CAP_SYS_ADMIN.
func HasChildren(top *os.File) (bool, error) {
	id, err := idOf(top)
	if err != nil {
		return false, err
	}
	_, found, err := search(top, rootTree, id, rootRefItem, 0, lastID)
	return found, err
}

// Alone reports whether the filesystem has no subvolume but its top and the one that holds f. It takes CAP_SYS_ADMIN.
func Alone(f *os.File) (bool, error) {
	id, err := idOf(f)
	if err != nil {
		return false, err
	}
	for _, r := range []struct{ parent, first, last uint64 }{{topTree, 0, id - 1}, {topTree, id + 1, lastID}, {id, 0, lastID}} {
		if _, found, err := search(f, rootTree, r.parent, rootRefItem, r.first, r.last); found || err != nil {
			return false, err
		}
	}
	return true, nil
}

// Commit makes the filesystem's metadata durable. Unlike syncfs, it does not wait for everyone's data.
func Commit(f *os.File) error {
	var transaction uint64
	if err := ioctl(f, "commit", read, startSync, &transaction); err != nil {
		return err
	}
	return ioctl(f, "commit", write, waitSync, &transaction)
}

func byName(parent *os.File, name, op string, number, source uintptr) error {
	args := struct {
		source int64
		name   [4088]byte
	}{source: int64(source)}
	copy(args.name[:len(args.name)-1], name)
	if err := ioctl(parent, op, write, number, &args); err != nil {
		return &fs.PathError{Op: op, Path: filepath.Join(parent.Name(), name), Err: errors.Unwrap(err)}
	}
	return nil
}

// idOf returns the ID of the subvolume that holds f, which is also that of its qgroup.
func idOf(f *os.File) (uint64, error) {
	args := struct {
		tree, inode uint64
		_           [4080]byte
	}{inode: topInode}
	err := ioctl(f, "identify subvolume", read|write, inodeLookup, &args)
	return args.tree, err
}
